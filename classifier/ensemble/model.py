"""A fitted ensemble: its fold models and stackers, batch prediction, and serialization."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from classifier.data import BoolArray, FirmBatch, FloatArray
from classifier.ensemble.fold_models import (
    FIGURES,
    MODALITIES,
    BaseModelOutputs,
    FoldModels,
    ModalityMask,
    get_modality_masks,
)
from classifier.ensemble.modalities.base import ABSENT, COMPLETE, CONFIG_KEYS, FeatureConfig
from classifier.ensemble.modalities.figures import FigureModality
from classifier.ensemble.ranking import select_top_branches
from classifier.ensemble.stacking import Stacker, compute_initial_weights
from classifier.exceptions import translate_load_errors
from classifier.hierarchy import CodeTree
from classifier.label_noise import FLAG_THRESHOLD, PRIOR_ERROR_RATE, compute_error_probability
from classifier.label_space import LabelSpace, is_in_range
from classifier.model_selection import FULL_MODEL_INDEX, select_fold_models
from classifier.serialization import pack_artifact, unpack_artifact

_MAX_BATCH_CELLS = 400_000
"""Firms times classes in a batch, so that it fits in the CPU cache."""
_MAX_BATCH_SIZE = 2048
_EMPTY_MASK = (ABSENT,) * len(MODALITIES)


@dataclass(frozen=True)
class Predictions:
    """Each field has one row per firm."""

    codes: NDArray[Any]
    """Shape (n_samples, 5), most probable first; fewer columns if the scheme has fewer codes."""
    probabilities: FloatArray
    confidence: FloatArray
    """The first probability minus the second."""
    is_auto_codable: BoolArray
    """Whether the first code may be assigned automatically, within the target error."""
    suspicion: FloatArray
    """The probability that the recorded code is wrong; NaN for none, or a non-trading one."""
    is_flagged: BoolArray
    is_anomaly: BoolArray
    """Whether an unflagged firm's figures are an outlier among the firms with its code."""
    tree_distance: FloatArray
    """The fraction of levels at which the best other code differs from the recorded one, or 0."""
    unknown_word_ratio: FloatArray
    """The proportion of informative words that are out of vocabulary; NaN if there are none."""
    level_codes: NDArray[Any]
    """The code with the highest summed probability at each depth, shape (n_samples, n_depths)."""
    level_probabilities: FloatArray

    def __len__(self) -> int:
        return len(self.codes)

    @classmethod
    def from_batches(cls, batches: Sequence[tuple[list[int], Predictions]]) -> Predictions:
        """Merge (row indices, predictions) pairs in row order."""
        if len(batches) == 1:
            return batches[0][1]
        order = np.argsort(np.concatenate([rows for rows, _ in batches]))
        columns = ([getattr(batch, field.name) for _, batch in batches] for field in fields(cls))
        return cls(*(np.concatenate(column)[order] for column in columns))


@dataclass
class FittedEnsemble:
    space: LabelSpace
    config: FeatureConfig
    modality_names: Sequence[str]
    """The modalities that have models."""
    class_counts: FloatArray
    """The training firms of each fold's models, shape (n_folds + 1, n_classes)."""
    id_hashes: NDArray[np.uint32]
    """The sorted reference hashes of the training firms."""
    artifacts: Mapping[str, bytes]
    stackers: dict[ModalityMask, list[Stacker]] = field(default_factory=dict)
    error_rate: float = PRIOR_ERROR_RATE
    """The assumed proportion of wrong recorded codes."""

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the loaded fold models, which are loaded again from `artifacts`."""
        return {name: value for name, value in vars(self).items() if name != "fold_models"}

    @cached_property
    def fold_models(self) -> list[FoldModels]:
        return [
            FoldModels(fold, self.space, self.config, counts, self.artifacts)
            for fold, counts in enumerate(self.class_counts)
        ]

    def get_stacker(self, fold: int, mask: ModalityMask) -> Stacker:
        """Return the fitted stacker, or one with initial weights if no training firm had `mask`."""
        if stackers := self.stackers.get(mask):
            return stackers[fold]
        return Stacker(compute_initial_weights(self.fold_models[fold], mask))

    def iterate_batches(
        self, firms: FirmBatch
    ) -> Iterator[tuple[list[int], BaseModelOutputs, Stacker]]:
        """Yield the row indices, outputs and stacker of batches that share a fold and a mask."""
        folds = select_fold_models(firms.references, self.id_hashes)
        masks = get_modality_masks(firms, self.config, self.modality_names)
        groups: dict[tuple[int, ModalityMask], list[int]] = {}
        for row, key in enumerate(zip(folds, masks, strict=True)):
            groups.setdefault(key, []).append(row)
        batch_size = min(_MAX_BATCH_SIZE, _MAX_BATCH_CELLS // len(self.space) + 1)
        # With no firm there is one empty batch, so that the predictions have the usual columns.
        for (fold, mask), group in (groups or {(FULL_MODEL_INDEX, _EMPTY_MASK): []}).items():
            for start in range(0, len(group) or 1, batch_size):
                rows = group[start : start + batch_size]
                batch = firms if len(rows) == len(firms) else firms.take_rows(rows)
                outputs = self.fold_models[fold].compute_outputs(batch, mask)
                yield rows, outputs, self.get_stacker(fold, mask)

    def predict_batch(
        self,
        outputs: BaseModelOutputs,
        stacker: Stacker,
        recorded_codes: Sequence[str | None],
        include_levels: bool,
    ) -> Predictions:
        """Return the predictions for one item of `iterate_batches`."""
        space, uncalibrated = self.space, stacker.predict_uncalibrated(outputs)
        diagnostics = self._check_recorded_codes(outputs, uncalibrated, recorded_codes)
        ranked = stacker.rank_classes(outputs, uncalibrated)
        codes = space.codes.take(ranked.top_classes)
        level_codes, level_probabilities = codes[:, :0], ranked.top_probabilities[:, :0]
        if include_levels:
            starts, level_probabilities = select_top_branches(
                ranked.probabilities, space.range_starts
            )
            level_codes = space.paths[starts, np.arange(starts.shape[1])]
        return Predictions(
            codes=codes,
            probabilities=ranked.top_probabilities,
            confidence=ranked.confidence,
            is_auto_codable=ranked.is_informative & (ranked.confidence >= stacker.threshold),
            unknown_word_ratio=1 - outputs.known_word_ratio,
            level_codes=level_codes,
            level_probabilities=level_probabilities,
            **diagnostics,
        )

    def _check_recorded_codes(
        self, outputs: BaseModelOutputs, uncalibrated: FloatArray, codes: Sequence[str | None]
    ) -> dict[str, NDArray[Any]]:
        """Return the fields of `Predictions` that concern the recorded `codes`."""
        space, row_count = self.space, outputs.row_count
        suspicion, distance = np.empty(row_count, np.float32), np.zeros(row_count, np.float32)
        is_flagged, is_anomaly = np.zeros(row_count, bool), np.zeros(row_count, bool)
        suspicion.fill(np.nan)
        if any(codes):
            is_trading = [bool(code) and code not in space.tree.non_trading for code in codes]
            ranges, noise_model = space.get_ranges(codes), outputs.models.noise_model
            likelihoods, other_classes = noise_model.compute_likelihoods(uncalibrated, ranges)
            error_probability = compute_error_probability(likelihoods, self.error_rate)
            np.copyto(suspicion, error_probability, where=is_trading)
            np.copyto(distance, space.compute_distances(ranges, other_classes), where=is_trading)
            agrees = is_in_range(uncalibrated.argmax(axis=1), ranges)
            is_flagged = (suspicion >= FLAG_THRESHOLD) & ~agrees
            is_anomaly = self._detect_outliers(outputs, codes) & ~is_flagged
        return {
            "suspicion": suspicion,
            "tree_distance": distance,
            "is_flagged": is_flagged,
            "is_anomaly": is_anomaly,
        }

    def _detect_outliers(self, outputs: BaseModelOutputs, codes: Sequence[str | None]) -> BoolArray:
        if outputs.mask[FIGURES] != COMPLETE or not outputs.by_modality[FIGURES].diagnostics:
            return np.zeros(outputs.row_count, bool)
        model = outputs.models.get_model(FIGURES)
        assert isinstance(model, FigureModality)
        labels = {code: code and self.space.get_label(code) for code in set(codes)}
        ranks = outputs.by_modality[FIGURES].diagnostics["ranks"]
        return model.is_outlier(ranks, [labels[code] for code in codes])

    def to_bytes(self) -> bytes:
        """Return the artifact "version", which holds everything but the fold models."""
        tree = self.space.tree
        header = {
            "parents": dict(sorted(tree.parents.items())),
            "titles": dict(sorted(tree.titles.items())),
            "non_trading": sorted(tree.non_trading),
            "classes": self.space.classes,
            "inputs": CONFIG_KEYS.to_dict(self.config),
            "learned": list(self.modality_names),
            "blends": [
                {"pattern": mask, "folds": [stacker.to_json() for stacker in stackers]}
                for mask, stackers in self.stackers.items()
            ],
            "error_rate": self.error_rate,
        }
        return pack_artifact(header, {"counts": self.class_counts, "prints": self.id_hashes})

    @classmethod
    @translate_load_errors()
    def from_artifacts(cls, artifacts: Mapping[str, bytes]) -> FittedEnsemble:
        header, arrays = unpack_artifact(artifacts["version"])
        tree = CodeTree(header["parents"], header["titles"], (), frozenset(header["non_trading"]))
        return cls(
            space=LabelSpace(tree, header["classes"]),
            config=CONFIG_KEYS.from_dict(header["inputs"]),
            modality_names=header["learned"],
            class_counts=arrays["counts"],
            id_hashes=arrays["prints"],
            artifacts=artifacts,
            stackers={
                tuple(entry["pattern"]): list(map(Stacker.from_json, entry["folds"]))
                for entry in header["blends"]
            },
            error_rate=header["error_rate"],
        )
