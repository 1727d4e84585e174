"""Predicts which successor of a firm's old code applies, when a register changes its scheme."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from classifier.data import BoolArray, FirmBatch, FloatArray, IndexArray
from classifier.exceptions import translate_load_errors
from classifier.hierarchy import CodeTree
from classifier.model_selection import FOLD_COUNT, assign_folds, hash_references
from classifier.serialization import bytes_to_array, pack_artifact, unpack_artifact
from classifier.text import TextCoder
from classifier.thresholds import (
    ABSTAIN_THRESHOLD,
    ValidationPredictions,
    compute_min_sample_size,
    select_threshold,
)

_MAX_SUGGESTIONS = 5


class SuccessorPredictions(NamedTuple):
    """Up to five successors per firm, most probable first."""

    codes: list[list[str]]
    probabilities: list[list[float]]
    confidence: FloatArray
    is_auto_codable: BoolArray


class SuccessorCoder:
    """A text model trained on the new scheme's titles and notes, and on the decided splits.

    `successors` maps each old code that was split to its new codes. The register's own model cannot
    do this: a code that arises only from a split has no firms, so that model would be confident of
    its siblings. No firm is coded automatically until decided splits demonstrate the target error.
    """

    def __init__(
        self,
        successors: Mapping[str, Collection[str]],
        old_titles: Mapping[str, str],
        language: str = "english",
    ) -> None:
        self.successors = {old: sorted(new) for old, new in successors.items()}
        self.old_titles = {old: old_titles[old] for old in successors}
        self.language = language

    def fit(
        self,
        tree: CodeTree,
        firms: FirmBatch,
        old_codes: Sequence[str],
        codes: Sequence[str],
        target_error: float = 0.05,
    ) -> Self:
        """Fit to the new scheme `tree` and to `firms` whose `old_codes` were decided as `codes`."""
        candidates = set().union(*self.successors.values())
        phrases = [pair for pair in (*tree.titles.items(), *tree.phrases) if pair[0] in candidates]
        old, new = np.array(old_codes, object), np.array(codes, object)

        def fit_coder(rows: IndexArray) -> TextCoder:
            batch = firms.take_rows(rows)
            return TextCoder(self.language).fit(
                batch.descriptions,
                new[rows].tolist(),
                {"old": old[rows].tolist()},
                names=batch.names,
                phrases=phrases,
            )

        self.coder_, self.threshold_ = fit_coder(np.arange(len(firms))), ABSTAIN_THRESHOLD
        if len(firms) < compute_min_sample_size(target_error):
            return self
        folds, batches = assign_folds(hash_references(firms.references)), []
        for fold in range(FOLD_COUNT):
            rows = np.flatnonzero(folds == fold)
            # Each fold is tuned anew, since the full model's settings were tuned on this fold too.
            coder = fit_coder(np.flatnonzero(folds != fold))
            ranked = self._rank_successors(coder, firms.take_rows(rows), old[rows].tolist())
            y_prob = np.array([row[0] for row in ranked.probabilities], np.float32)
            is_correct = np.array([row[0] for row in ranked.codes], object) == new[rows]
            batches.append(
                ValidationPredictions(ranked.confidence, y_prob, is_correct, ranked.is_auto_codable)
            )
        predictions = ValidationPredictions.from_batches(batches)
        self.threshold_ = select_threshold(predictions, target_error)
        return self

    def predict(self, firms: FirmBatch, old_codes: Sequence[str]) -> SuccessorPredictions:
        """Rank the successors of each firm's entry in `old_codes`."""
        return self._rank_successors(self.coder_, firms, old_codes, self.threshold_)

    def _rank_successors(
        self, coder: TextCoder, firms: FirmBatch, old_codes: Sequence[str], threshold: float = 0
    ) -> SuccessorPredictions:
        class_columns = {code: column for column, code in enumerate(coder.classes_.tolist())}
        y_prob = coder.predict_proba(
            firms.descriptions, {"old": list(old_codes)}, names=firms.names
        )
        # Most firms go to the successor that is most similar to the old code itself.
        distinct_codes = sorted(set(old_codes))
        similarity = coder.predict_proba([self.old_titles[old] for old in distinct_codes])
        priors = dict(zip(distinct_codes, np.sqrt(similarity), strict=True))
        codes, probabilities = [], []
        for row, old in zip(y_prob, old_codes, strict=True):
            columns = [class_columns[code] for code in self.successors[old]]
            weights = (row[columns].astype(float) + 1e-12) * (priors[old][columns] + 1e-12)
            order = np.argsort(-weights, kind="stable")[:_MAX_SUGGESTIONS]
            codes.append([self.successors[old][index] for index in order])
            probabilities.append((weights[order] / weights.sum()).tolist())
        confidence = np.array([row[0] - row[1] for row in probabilities], np.float32)
        is_informative = coder.known_share(firms.descriptions, firms.names) > 0
        is_auto_codable = is_informative & (confidence >= threshold)
        return SuccessorPredictions(codes, probabilities, confidence, is_auto_codable)

    def to_bytes(self) -> bytes:
        header = {
            "successors": self.successors,
            "old_titles": self.old_titles,
            "language": self.language,
            "cut": self.threshold_,
        }
        return pack_artifact(header, {"coder": bytes_to_array(self.coder_.to_bytes())})

    @classmethod
    @translate_load_errors()
    def from_bytes(cls, data: bytes) -> Self:
        header, arrays = unpack_artifact(data)
        model = cls(header["successors"], header["old_titles"], header["language"])
        model.coder_ = TextCoder.from_bytes(arrays["coder"].tobytes())
        model.threshold_ = header["cut"]
        return model
