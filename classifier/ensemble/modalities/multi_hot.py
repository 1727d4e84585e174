"""The category and permission modalities: logistic regression on multi-hot features."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import log_softmax

from classifier.data import FirmBatch, FloatArray, IndexArray
from classifier.ensemble.modalities.base import (
    COMPLETE,
    AvailabilityArray,
    FeatureConfig,
    ModalityModel,
    ModalityOutput,
    TrainingData,
)
from classifier.serialization import NamedArrays

_MAX_TOKENS = 2000
_MAX_CELLS = 5_000_000
"""Distinct token sets times labels, which determines the cost of an iteration."""
_MAX_ROWS = 200_000
_L2_PENALTY = 1.0


class MultiHotLogisticRegression(ModalityModel):
    """Multinomial logistic regression. It stores `bias`, and a row of `weights` for each token."""

    def __init__(self, config: FeatureConfig, labels: Sequence[str], arrays: NamedArrays) -> None:
        super().__init__(config, labels, arrays)
        if labels:
            tokens = arrays["traits"].tolist()
            self._columns = {token: column for column, token in enumerate(tokens)}
            self._weights, self._bias = arrays["weights"], arrays["bias"]

    @classmethod
    @abstractmethod
    def get_tokens(cls, firms: FirmBatch, config: FeatureConfig) -> Sequence[Sequence[str]]:
        """Return the names of each firm's active features."""

    @classmethod
    def get_availability(cls, firms: FirmBatch, config: FeatureConfig) -> AvailabilityArray:
        token_lists = cls.get_tokens(firms, config)
        return np.array([COMPLETE * bool(len(tokens)) for tokens in token_lists], np.int8)

    @classmethod
    def fit(
        cls, data: TrainingData, rows: IndexArray, config: FeatureConfig, params: Mapping[str, Any]
    ) -> Self:
        rows = rows[:_MAX_ROWS]
        labels, y = data.encode_labels(rows)
        if len(labels) < 2:
            return cls(config, [], {})
        all_tokens = cls.get_tokens(data.firms, config)
        row_tokens = [sorted(set(all_tokens[row])) for row in rows.tolist()]
        common = Counter(token for tokens in row_tokens for token in tokens).most_common(
            _MAX_TOKENS
        )
        columns = {token: column for column, (token, count) in enumerate(common) if count > 1}
        # Firms with the same tokens become one row of label counts.
        token_sets: dict[tuple[str, ...], int] = {}
        known = (tuple(token for token in tokens if token in columns) for tokens in row_tokens)
        set_indices = np.array([token_sets.setdefault(tokens, len(token_sets)) for tokens in known])
        set_count = min(len(token_sets), _MAX_CELLS // len(labels))
        counts, is_kept = np.zeros((set_count, len(labels)), np.float32), set_indices < set_count
        np.add.at(counts, (set_indices[is_kept], y[is_kept]), 1)
        weights = _fit_weights(_encode_multi_hot(list(token_sets)[:set_count], columns), counts)
        names = np.array(list(columns), str)
        return cls(config, labels, {"traits": names, "weights": weights[:-1], "bias": weights[-1]})

    def _run_estimators(self, firms: FirmBatch) -> ModalityOutput:
        features = _encode_multi_hot(self.get_tokens(firms, self.config), self._columns)
        scores = log_softmax(features @ self._weights + self._bias, axis=1)
        return ModalityOutput(np.column_stack([scores, scores.min(axis=1)])[None])


class CategoryModality(MultiHotLogisticRegression):
    name = "categories"
    base_estimators: ClassVar = {"categories": 0.8}

    @classmethod
    def get_tokens(cls, firms: FirmBatch, config: FeatureConfig) -> Sequence[Sequence[str]]:
        names = [name for name in config.category_names if name in firms.categories]
        if not names:
            return [()] * len(firms)
        return [
            [
                f"{name}: {value.casefold()}"
                for name, value in zip(names, values, strict=True)
                if value
            ]
            for values in zip(*(firms.categories[name] for name in names), strict=True)
        ]


class PermissionModality(MultiHotLogisticRegression):
    name = "permissions"
    base_estimators: ClassVar = {"permissions": 0.8}

    @classmethod
    def get_tokens(cls, firms: FirmBatch, config: FeatureConfig) -> Sequence[Sequence[str]]:
        return [[name.casefold() for name in names] for names in firms.permissions]


def _encode_multi_hot(
    token_lists: Sequence[Sequence[str]], columns: Mapping[str, int]
) -> sparse.csr_array:
    rows = [
        sorted({columns[token] for token in tokens if token in columns}) for tokens in token_lists
    ]
    indices = np.array([column for row in rows for column in row], np.int32)
    indptr, ones = np.cumsum([0, *map(len, rows)]), np.ones(len(indices), np.float32)
    return sparse.csr_array((ones, indices, indptr), shape=(len(rows), len(columns)))


def _fit_weights(features: sparse.csr_array, counts: FloatArray) -> FloatArray:
    """Return L2-penalized weights, shape (n_tokens + 1, n_labels). The last row is the bias."""
    features = sparse.hstack([features, np.ones((len(counts), 1), np.float32)], format="csr")
    row_sizes = counts.sum(axis=1, keepdims=True)
    initial = np.zeros((features.shape[1], counts.shape[1]), np.float32)
    initial[-1] = np.log(counts.sum(axis=0) + 0.1)
    # Without preconditioning by the Hessian's diagonal, rare tokens take hundreds of iterations.
    hessian = (features.T @ row_sizes) * counts.sum(axis=0) / row_sizes.sum() + _L2_PENALTY
    scale = 1 / np.sqrt(hessian)

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        offset = parameters.reshape(initial.shape).astype(np.float32) * scale
        log_prob = log_softmax(features @ (initial + offset), axis=1)
        gradient = features.T @ (np.exp(log_prob) * row_sizes - counts) + _L2_PENALTY * offset
        penalty = _L2_PENALTY / 2 * (offset**2).sum(dtype=float)
        loss = penalty - (counts * log_prob).sum(dtype=float)
        return loss, (gradient * scale).ravel().astype(float)

    options = {"maxiter": 40, "ftol": 1e-5, "maxcor": 5}
    result = minimize(
        compute_loss, np.zeros(initial.size), jac=True, method="L-BFGS-B", options=options
    )
    return (initial + result.x.reshape(initial.shape) * scale).astype(np.float32)
