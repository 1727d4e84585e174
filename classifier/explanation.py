"""Explains a suggested code by comparing the firm with a stored sample of the coded firms."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from classifier.data import BoolArray, FirmBatch, FloatArray, IndexArray
from classifier.ensemble.fold_models import TEXT
from classifier.ensemble.modalities.base import COMPLETE, FeatureConfig, TrainingData
from classifier.ensemble.modalities.figures import FigureModality
from classifier.ensemble.modalities.text import TextModality
from classifier.ensemble.model import FittedEnsemble
from classifier.figures.kernel_ridge import compute_manhattan_distances
from classifier.figures.preprocessing import (
    CHANGE,
    MEAN,
    NO_TOTAL,
    TRANSFORMER_KEYS,
    FigureTables,
    RankArray,
    RankTransformer,
    undersample_rows,
)
from classifier.label_space import LabelSpace
from classifier.model_selection import select_fold_models
from classifier.serialization import (
    add_key_prefix,
    pack_artifact,
    select_key_prefix,
    unpack_artifact,
)

_MAX_FIRMS = 20_000
_MAX_FIRMS_WITH_FIGURES = 6000
_BUCKET_COUNT = 2**18
_WORD_PATTERN = re.compile(r"[^\W\d_]{2,}")
_MAX_WORDS, _MAX_FIGURES, _MAX_PERMISSIONS, _MAX_SIMILAR_FIRMS = 5, 3, 3, 5
_MIN_PEERS = 2
_MIN_RANK_MARGIN = 5
"""In ranks, of which a feature's positive values span 32."""
_MIN_PERMISSION_MARGIN = 0.2


@dataclass(frozen=True)
class PeerSample:
    space: LabelSpace
    config: FeatureConfig
    references: list[str]
    labels: list[str]
    permissions: list[list[str]]
    words: sparse.csr_array
    """1 for each hashed word of the name and description, shape (n_peers, n_buckets)."""
    figure_rows: IndexArray
    """The peers that have a row in `values`."""
    values: FloatArray
    """The result of `transformer.compute_values`."""
    transformer: RankTransformer | None

    @classmethod
    def fit(cls, data: TrainingData, config: FeatureConfig) -> PeerSample:
        """Sample `data`, preferring firms that have figures and firms of rare codes."""
        is_complete = FigureModality.get_availability(data.firms, config) == COMPLETE
        rows = data.rows[np.argsort(~is_complete[data.rows], kind="stable")]
        rows = rows[undersample_rows(data.encode_labels(rows)[1], _MAX_FIRMS)]
        firms = data.firms.take_rows(rows)
        figure_rows = np.flatnonzero(is_complete[rows])
        _, y = data.encode_labels(rows[figure_rows])
        figure_rows = figure_rows[undersample_rows(y, _MAX_FIRMS_WITH_FIGURES)]
        transformer, values = None, np.zeros((0, 0), np.float32)
        if len(figure_rows):
            names = config.figure_names
            figures = FigureTables.from_firms(firms.take_rows(figure_rows), names)
            transformer = RankTransformer.fit(figures, names, config.selected_terms, config.totals)
            values = transformer.compute_values(figures)
        return cls(
            space=data.space,
            config=config,
            references=list(map(str, firms.references)),
            labels=data.labels[rows].tolist(),
            permissions=[sorted(set(map(str.casefold, held))) for held in firms.permissions],
            words=_hash_words(firms),
            figure_rows=figure_rows,
            values=values,
            transformer=transformer,
        )

    @cached_property
    def ranks(self) -> RankArray:
        assert self.transformer
        return self.transformer.rank_values(self.values)

    def can_compare_figures(self, firm: FirmBatch) -> bool:
        """Return whether both the peers and the one firm in `firm` have enough figures."""
        availability = FigureModality.get_availability(firm, self.config)[0]
        return self.transformer is not None and availability == COMPLETE

    def match_code(self, code: str | None, excluded_reference: str) -> BoolArray:
        """Return whether each peer's label is `code` or a descendant, except for one firm."""
        start, end = self.space.get_range(code)
        matches = (self._class_ranges[:, 0] >= start) & (self._class_ranges[:, 1] <= end)
        return matches & (self._reference_array != excluded_reference)

    def find_similar_firms(self, firm: FirmBatch, count: int) -> list[tuple[str, float]]:
        """Return up to `count` (reference, similarity in (0, 1]) pairs, by words and figures."""
        words = _hash_words(firm)
        measures = [self._compute_word_similarity(words)] if words.nnz and self.words.nnz else []
        if self.transformer and self.can_compare_figures(firm):
            figures = FigureTables.from_firms(firm, self.config.figure_names)
            ranks = self.transformer.transform(figures)
            distances = compute_manhattan_distances(ranks, self.ranks)[0]
            measures.append(np.zeros(len(self.references)))
            measures[-1][self.figure_rows] = np.maximum(1 - distances / max(distances.mean(), 1), 0)
        if not measures:
            return []
        similarity = np.mean(measures, axis=0) * (self._reference_array != firm.references[0])
        return [
            (self.references[row], min(float(similarity[row]), 1.0))
            for row in np.argsort(-similarity, kind="stable")[:count]
            if similarity[row] > 0
        ]

    def _compute_word_similarity(self, words: sparse.csr_array) -> NDArray[np.float64]:
        """Return the IDF-weighted cosine similarity of each peer to the one row of `words`."""
        squared_idf, squared_norms = self._word_weights
        weights = words.toarray()[0] * squared_idf
        return self.words @ weights / np.sqrt(squared_norms * weights.sum() + 1e-12)

    @cached_property
    def _word_weights(self) -> tuple[FloatArray, FloatArray]:
        """Each bucket's squared IDF, and their sum for each peer."""
        squared_idf = np.log((len(self.references) + 2) / (self.words.sum(axis=0) + 1)) ** 2
        return squared_idf, self.words @ squared_idf

    @cached_property
    def _reference_array(self) -> NDArray[np.object_]:
        return np.array(self.references, object)

    @cached_property
    def _class_ranges(self) -> IndexArray:
        return self.space.get_ranges(self.labels)

    def to_bytes(self) -> bytes:
        header = {
            "references": self.references,
            "labels": self.labels,
            "permissions": self.permissions,
        }
        arrays = {
            "words": self.words.indices,
            "word_starts": self.words.indptr,
            "with_figures": self.figure_rows,
            "values": self.values,
        }
        if self.transformer:
            arrays |= add_key_prefix("design", TRANSFORMER_KEYS.to_dict(self.transformer))
        return pack_artifact(header, arrays)

    @classmethod
    def from_bytes(cls, data: bytes, space: LabelSpace, config: FeatureConfig) -> PeerSample:
        header, arrays = unpack_artifact(data)
        transformer_arrays = select_key_prefix("design", arrays)
        return cls(
            space=space,
            config=config,
            references=header["references"],
            labels=header["labels"],
            permissions=header["permissions"],
            words=_build_word_matrix(arrays["words"], arrays["word_starts"]),
            figure_rows=arrays["with_figures"],
            values=arrays["values"],
            transformer=TRANSFORMER_KEYS.from_dict(transformer_arrays)
            if transformer_arrays
            else None,
        )


def _hash_words(firms: FirmBatch) -> sparse.csr_array:
    texts = map(" ".join, zip(firms.names, firms.descriptions, strict=True))
    word_lists = (_WORD_PATTERN.findall(text.casefold()) for text in texts)
    rows = [
        sorted({crc32(word.encode()) % _BUCKET_COUNT for word in words}) for words in word_lists
    ]
    buckets = [bucket for row in rows for bucket in row]
    return _build_word_matrix(buckets, np.cumsum([0, *map(len, rows)]))


def _build_word_matrix(buckets: Sequence[int] | np.ndarray, indptr: np.ndarray) -> sparse.csr_array:
    structure = np.asarray(buckets, np.int32), np.asarray(indptr, np.int32)
    ones = np.ones(len(buckets), np.float32)
    return sparse.csr_array((ones, *structure), (len(indptr) - 1, _BUCKET_COUNT))


class FigureContrast(NamedTuple):
    """A figure, or its ratio to `total`, and its median under each code. NaN counts as 0."""

    name: str
    value: float
    recorded: float | None
    suggested: float | None
    total: str | None = None
    is_averaged: bool = False
    """Whether the ratio is of the means over several periods."""

    def format_sentence(
        self, recorded_code: str | None, suggested_code: str, labels: Mapping[str, str]
    ) -> str:
        """Return the contrast in English. `labels` maps figure names to display names."""
        name = labels.get(self.name, self.name)
        total = f" of {labels.get(self.total, self.total)}" if self.total else ""
        medians = " and ".join(
            f"{self._format_value(median)} in {code}"
            for median, code in ((self.recorded, recorded_code), (self.suggested, suggested_code))
            if median is not None
        )
        prefix = "on average " if self.is_averaged else ""
        return f"{name}: {prefix}{self._format_value(self.value)}{total}; the median is {medians}."

    def _format_value(self, value: float) -> str:
        if self.total:
            return f"{value:.1%}" if 0 < abs(value) < 0.1 else f"{value:,.0%}"
        # A float32 has seven significant digits.
        return f"{float(f'{value:.7g}'):,.0f}" if abs(value) >= 100 else f"{value:.3g}"


class PermissionContrast(NamedTuple):
    """A permission of the firm, and its frequency under each code among peers that have any."""

    name: str
    recorded: float | None
    suggested: float


@dataclass(frozen=True)
class Explanation:
    """Each list is in descending order of importance."""

    words: list[tuple[str, float]]
    figures: list[FigureContrast]
    permissions: list[PermissionContrast]
    similar_firms: list[tuple[str, float]]
    """(reference, similarity from 0 to 1) pairs."""


def build_explanation(
    model: FittedEnsemble,
    peers: PeerSample,
    firm: FirmBatch,
    recorded_code: str | None,
    suggested_code: str,
) -> Explanation:
    """Explain `suggested_code`. If the codes agree, the figures shown are the least typical."""
    if len(firm) != 1:
        raise ValueError(f"firm must be a batch of one firm, got {len(firm)}.")
    space, reference = model.space, firm.references[0]
    suggested_peers = peers.match_code(suggested_code, reference)
    recorded_peers = peers.match_code(recorded_code, reference)
    suggested_path = space.tree.get_path(space.get_label(suggested_code) or suggested_code)
    agree = bool(recorded_code) and recorded_code in suggested_path
    figures = _contrast_figures(peers, firm, recorded_peers, None if agree else suggested_peers)
    permissions = _contrast_permissions(
        peers, firm, None if agree else recorded_peers, suggested_peers
    )
    return Explanation(
        _get_important_words(model, firm, suggested_code)[:_MAX_WORDS],
        figures[:_MAX_FIGURES],
        permissions[:_MAX_PERMISSIONS],
        peers.find_similar_firms(firm, _MAX_SIMILAR_FIRMS),
    )


def _get_important_words(
    model: FittedEnsemble, firm: FirmBatch, code: str
) -> list[tuple[str, float]]:
    has_text = TextModality.get_availability(firm, model.config)[0]
    if TextModality.name not in model.modality_names or not has_text:
        return []
    [fold] = select_fold_models(firm.references, model.id_hashes)
    text_model, label = model.fold_models[fold].get_model(TEXT), model.space.get_label(code)
    assert isinstance(text_model, TextModality)
    if not text_model.coder or label is None:
        return []
    words = text_model.coder.telling_words(firm.descriptions[0], label, name=firm.names[0])
    return [(word, float(weight)) for word, weight in words if weight > 0]


def _contrast_figures(
    peers: PeerSample, firm: FirmBatch, recorded_peers: BoolArray, suggested_peers: BoolArray | None
) -> list[FigureContrast]:
    """Return the figures in which the firm is nearer to the suggested peers, each figure once.

    Without `suggested_peers`, return those in which it is farthest from the recorded peers.
    """
    if not peers.transformer or not peers.can_compare_figures(firm):
        return []
    masks = [
        None
        if mask is None or mask[peers.figure_rows].sum() < _MIN_PEERS
        else mask[peers.figure_rows]
        for mask in (recorded_peers, suggested_peers)
    ]
    recorded, suggested = masks
    if recorded is None and suggested is None:
        return []
    figures = FigureTables.from_firms(firm, peers.config.figure_names)
    values = peers.transformer.compute_values(figures)
    firm_ranks = peers.transformer.rank_values(values)[0].astype(np.float32)

    def compute_median_distance(mask: BoolArray | None) -> FloatArray:
        ranks = peers.ranks if mask is None else peers.ranks[mask]
        return np.median(np.abs(ranks[:1000] - firm_ranks), axis=0)

    baseline: NDArray[np.floating]
    if suggested is None:
        ranks = peers.ranks[recorded].astype(np.float32)
        baseline = 2 * np.abs(ranks - np.median(ranks, axis=0)).mean(axis=0)
    else:
        baseline = compute_median_distance(suggested)
    margins = compute_median_distance(recorded) - baseline
    tables, columns, totals = peers.transformer.terms.T
    medians = [
        None if mask is None else np.median(np.nan_to_num(peers.values[mask]), axis=0)
        for mask in masks
    ]
    displayed = np.nan_to_num([values[0], *(median for median in medians if median is not None)])
    # A large ratio, in the firm or among its peers, is the most useful to a coder.
    value_ranges = np.ptp(displayed, axis=0)
    weights = np.where(totals == NO_TOTAL, 0.5, 0.5 + np.sqrt(value_ranges.clip(0, 1)))
    is_defined = (totals == NO_TOTAL) | (np.nan_to_num(figures.means[0, totals]) != 0)
    margins[(tables == CHANGE) | ~is_defined | (value_ranges == 0)] = 0
    names, has_periods = peers.config.figure_names, np.isfinite(figures.changes[0])
    contrasts: dict[int, FigureContrast] = {}
    for term in np.argsort(-margins * weights, kind="stable"):
        if margins[term] >= _MIN_RANK_MARGIN and columns[term] not in contrasts:
            term_medians = [None if median is None else float(median[term]) for median in medians]
            contrasts[columns[term]] = FigureContrast(
                name=names[columns[term]],
                value=float(displayed[0, term]),
                recorded=term_medians[0],
                suggested=term_medians[1],
                total=None if totals[term] == NO_TOTAL else names[totals[term]],
                is_averaged=bool(tables[term] == MEAN and has_periods[columns[term]]),
            )
    return list(contrasts.values())


def _contrast_permissions(
    peers: PeerSample, firm: FirmBatch, recorded_peers: BoolArray | None, suggested_peers: BoolArray
) -> list[PermissionContrast]:
    def compute_frequencies(mask: BoolArray) -> dict[str, float]:
        held = [names for row in np.flatnonzero(mask).tolist() if (names := peers.permissions[row])]
        return {name: count / len(held) for name, count in Counter(chain(*held)).items()}

    def compute_margin(contrast: PermissionContrast) -> float:
        return contrast.suggested - (contrast.recorded or 0)

    if not len(firm.permissions[0]):
        return []
    suggested = compute_frequencies(suggested_peers)
    recorded = {} if recorded_peers is None else compute_frequencies(recorded_peers)
    contrasts = [
        PermissionContrast(
            name,
            recorded.get(name.casefold(), 0.0) if recorded else None,
            suggested.get(name.casefold(), 0.0),
        )
        for name in sorted(set(firm.permissions[0]))
    ]
    contrasts.sort(key=compute_margin, reverse=True)
    return [item for item in contrasts if compute_margin(item) >= _MIN_PERMISSION_MARGIN]
