"""The figure modality: a forest, XGBoost and kernel ridge regression on a firm's figures."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import softmax

from classifier.data import SIZE_FIGURE, BoolArray, FirmBatch, IndexArray
from classifier.ensemble.modalities.base import (
    COMPLETE,
    AvailabilityArray,
    FeatureConfig,
    ModalityModel,
    ModalityOutput,
    TrainingData,
)
from classifier.figures import boosting, forest, kernel_ridge
from classifier.figures.outliers import DETECTOR_KEYS, OutlierDetector
from classifier.figures.preprocessing import (
    TRANSFORMER_KEYS,
    FigureTables,
    RankArray,
    RankTransformer,
    undersample_rows,
)
from classifier.model_selection import hash_references
from classifier.serialization import NamedArrays, add_key_prefix, select_key_prefix

_ESTIMATOR_MODULES = {"forest": forest, "boosting": boosting, "kernel": kernel_ridge}
"""By stored name. Each has `PARAMETER_GRID`, `fit_model` and `load_scorer`."""
_MAX_ROWS = 30_000
_MAX_TUNING_ROWS = 4000
_MIN_TUNING_ROWS = 1000
"""On fewer firms, noise decides the grid search."""
_INVERSE_TEMPERATURES = (0.7, 1, 1.4, 1.9, 2.5, 3.2)
_BLOCK_SIZE = 20_000


def count_figures(firms: FirmBatch, names: Sequence[str]) -> IndexArray:
    """Return how many of the figures `names` each firm has, shape (n_samples,)."""
    name_set = set(names)
    is_used = np.array([name in name_set for name in firms.figure_names], bool)
    counts = np.zeros(len(firms), np.intp)
    for start in range(0, len(firms) * is_used.any(), _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        counts[block] = (np.isfinite(firms.latest[block]) & is_used).sum(axis=1)
    return counts


def compute_min_complete_figures(figure_counts: IndexArray) -> int:
    """Return half of the lower quartile of `figure_counts`.

    The quartile is weighted by the counts, so firms that have only a size barely affect it.
    """
    counts = np.sort(np.append(figure_counts, 0))
    quartile = counts[np.searchsorted(np.cumsum(counts), counts.sum() / 4)]
    return int(max(min(quartile, 2), quartile // 2, 1))


class FigureModality(ModalityModel):
    name = "figures"
    base_estimators: ClassVar = {"forest": 0.7, "boosting": 0.15, "kernel": 1.0}

    def __init__(self, config: FeatureConfig, labels: Sequence[str], arrays: NamedArrays) -> None:
        super().__init__(config, labels, arrays)
        if labels:
            self._transformer = TRANSFORMER_KEYS.from_dict(select_key_prefix("design", arrays))
            self._detector = DETECTOR_KEYS.from_dict(select_key_prefix("profiles", arrays))
            self._scorers = [
                module.load_scorer(select_key_prefix(name, arrays))
                for name, module in _ESTIMATOR_MODULES.items()
            ]

    @classmethod
    def get_availability(cls, firms: FirmBatch, config: FeatureConfig) -> AvailabilityArray:
        if not len(firms.figure_names):
            return np.zeros(len(firms), np.int8)
        counts = count_figures(firms, config.figure_names)
        return (counts > 0).astype(np.int8) + (counts >= config.min_complete_figures)

    @classmethod
    def drop_features(cls, firms: FirmBatch, config: FeatureConfig) -> FirmBatch | None:
        """Reduce each COMPLETE firm to its size and a random few of its other figures."""
        if config.min_complete_figures < 2:
            return None
        figures = FigureTables.from_firms(firms, config.figure_names)
        rng = np.random.default_rng(config.seed)
        sort_keys = np.where(np.isnan(figures.latest), 2, rng.random(figures.latest.shape))
        sort_keys[:, [name == SIZE_FIGURE for name in config.figure_names]] -= 1
        limits = config.min_complete_figures ** rng.random(len(firms))
        limits[count_figures(firms, config.figure_names) < config.min_complete_figures] = np.inf
        kept = figures.mask_values(sort_keys.argsort(axis=1).argsort(axis=1) + 1 <= limits[:, None])
        return replace(firms, figure_names=config.figure_names, **vars(kept))

    @classmethod
    def list_tunable_estimators(cls, data: TrainingData, config: FeatureConfig) -> list[str]:
        row_count = (cls.get_availability(data.firms, config)[data.rows] == COMPLETE).sum()
        return list(_ESTIMATOR_MODULES) if row_count >= _MIN_TUNING_ROWS else []

    @classmethod
    def tune_estimator(
        cls, estimator: str, data: TrainingData, rows: IndexArray, config: FeatureConfig
    ) -> Any:
        rng = np.random.default_rng(config.seed)
        rows = rng.permutation(_sample_rows(data, rows, config))[:_MAX_TUNING_ROWS]
        train_rows, validation_rows = np.split(rows, [len(rows) * 2 // 3])
        labels, y = data.encode_labels(train_rows)
        if len(labels) < 2:
            return None
        transformer, figures = _fit_transformer(data, train_rows, config)
        ranks = transformer.transform(figures)
        validation_ranks = transformer.transform(
            FigureTables.from_firms(data.firms.take_rows(validation_rows), config.figure_names)
        )
        one_hot = data.labels[validation_rows, None] == np.array([*labels, None], object)
        module = _ESTIMATOR_MODULES[estimator]

        def compute_brier_score(params: dict[str, Any]) -> float:
            scorer = module.load_scorer(module.fit_model(ranks, y, params, config.seed))
            scores = scorer(validation_ranks)
            # Stacking rescales the scores later, so each candidate gets its best temperature.
            scaled = (softmax(scores * scale, axis=1) for scale in _INVERSE_TEMPERATURES)
            return min(float(((y_prob - one_hot) ** 2).sum()) for y_prob in scaled)

        return min(module.PARAMETER_GRID, key=compute_brier_score)

    @classmethod
    def fit(
        cls, data: TrainingData, rows: IndexArray, config: FeatureConfig, params: Mapping[str, Any]
    ) -> Self:
        rows = _sample_rows(data, rows, config)
        labels, y = data.encode_labels(rows)
        if len(labels) < 2:
            return cls(config, [], {})
        transformer, figures = _fit_transformer(data, rows, config)
        ranks = transformer.transform(figures)
        is_complete = np.isfinite(figures.latest).sum(axis=1) >= config.min_complete_figures
        detector = OutlierDetector.fit(ranks[is_complete], y[is_complete], len(labels))
        arrays = add_key_prefix("design", TRANSFORMER_KEYS.to_dict(transformer))
        arrays |= add_key_prefix("profiles", DETECTOR_KEYS.to_dict(detector))
        for name, module in _ESTIMATOR_MODULES.items():
            selected = params.get(name) or module.PARAMETER_GRID[0]
            arrays |= add_key_prefix(name, module.fit_model(ranks, y, selected, config.seed))
        return cls(config, labels, arrays)

    def _run_estimators(self, firms: FirmBatch) -> ModalityOutput:
        figures = FigureTables.from_firms(firms, self.config.figure_names)
        ranks = self._transformer.transform(figures)
        scores = np.stack([scorer(ranks) for scorer in self._scorers])
        return ModalityOutput(scores, {"ranks": ranks})

    def is_outlier(self, ranks: RankArray, labels: Sequence[str | None]) -> BoolArray:
        """Return whether each row of `ranks` is an outlier among the firms with its label."""
        indices = {label: index for index, label in enumerate(self.labels)}
        y = np.array([indices.get(label or "", -1) for label in labels], np.intp)
        return self._detector.is_outlier(ranks, y)


def _sample_rows(data: TrainingData, rows: IndexArray, config: FeatureConfig) -> IndexArray:
    """Subsample `rows`, keeping rare labels in full and few of the firms with few figures."""
    is_complete = FigureModality.get_availability(data.firms, config)[rows] == COMPLETE
    rows = rows[is_complete | (np.cumsum(~is_complete) <= max(is_complete.sum() // 2, 200))]
    return rows[undersample_rows(data.encode_labels(rows)[1], _MAX_ROWS)]


def _fit_transformer(
    data: TrainingData, rows: IndexArray, config: FeatureConfig
) -> tuple[RankTransformer, FigureTables]:
    firms = data.firms.take_rows(rows)
    figures = FigureTables.from_firms(firms, config.figure_names)
    # Some firms are reduced to one period, since new firms often have only one.
    is_reduced = hash_references(firms.references) % 7 == 0
    figures.means[is_reduced], figures.changes[is_reduced] = figures.latest[is_reduced], np.nan
    names, terms = config.figure_names, config.selected_terms
    return RankTransformer.fit(figures, names, terms, config.totals), figures
