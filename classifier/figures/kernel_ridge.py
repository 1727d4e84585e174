"""Kernel ridge regression with a Laplacian kernel on ranks.

Trees need many firms of a code to find it. A kernel learns it from the few that resemble a firm.
"""

from typing import Any

import numpy as np

from classifier._numba import jit_function
from classifier.data import FloatArray, IndexArray
from classifier.figures.preprocessing import (
    MAX_RANK_OFFSET,
    ZERO_RANK,
    RankArray,
    Scorer,
    compute_explained_variance,
    undersample_rows,
)
from classifier.serialization import NamedArrays

PARAMETER_GRID: list[dict[str, Any]] = [
    {"sharpness": 1.0, "ridge": 0.1},
    {"sharpness": 2.0, "ridge": 0.3},
]
"""`sharpness` is the kernel's gamma times the mean distance, and `ridge` the L2 penalty."""
_MAX_ROWS = 2000
_MAX_FEATURES = 256
_SMOOTHING = np.float32(0.04)


def fit_model(ranks: RankArray, y: IndexArray, params: dict[str, Any], seed: int) -> NamedArrays:
    """Fit to `ranks`, shape (n_samples, n_features), and label indices `y`.

    In the arrays, a score is exp(-`decay` * distance to each of the `firms`) @ `weights`. Distances
    are over the `columns`, each multiplied by its entry in `scales`.
    """
    rows = undersample_rows(y, _MAX_ROWS)
    targets = np.zeros((len(rows), y.max() + 2), np.float32)
    targets[np.arange(len(rows)), y[rows]] = 1
    relevance = _compute_relevance(ranks[rows], y[rows])
    order = np.argsort(-relevance * ranks[rows].std(axis=0), kind="stable")
    columns = np.sort(order[:_MAX_FEATURES])
    scales = relevance[columns] / relevance[columns].max() * (127 / MAX_RANK_OFFSET)
    scales = scales.astype(np.float32)
    support = _scale_features(ranks[rows], columns, scales)
    distances = compute_manhattan_distances(support, support)
    gamma = np.array(params["sharpness"] / max(float(distances.mean()), 1.0), np.float32)
    gram = np.exp(-gamma * distances) + params["ridge"] * np.eye(len(rows))
    return {
        "columns": columns,
        "scales": scales,
        "firms": support,
        "weights": np.linalg.solve(gram, targets).astype(np.float32),
        "decay": gamma,
    }


def load_scorer(arrays: NamedArrays) -> Scorer:
    """Return the scorer of a result of `fit_model`."""
    columns, scales, support = arrays["columns"], arrays["scales"], arrays["firms"]
    gamma, weights = arrays["decay"], arrays["weights"]

    def compute_scores(ranks: RankArray) -> FloatArray:
        exponents = compute_manhattan_distances(_scale_features(ranks, columns, scales), support)
        exponents *= -gamma
        return np.log(np.maximum(np.exp(exponents, out=exponents) @ weights, 0) + _SMOOTHING)

    return compute_scores


def _compute_relevance(ranks: RankArray, y: IndexArray) -> FloatArray:
    """Return each column's explained variance, discounted by its correlation with the others."""
    standardized = (ranks - ranks.mean(axis=0, dtype=np.float32)) / (ranks.std(axis=0) + 1e-6)
    standardized = standardized.astype(np.float32)
    explained: np.ndarray = compute_explained_variance(ranks, y)
    redundancy = (standardized.T @ standardized / len(ranks)) ** 2 @ explained
    return explained**2 / np.sqrt(np.maximum(redundancy, explained))


def _scale_features(ranks: RankArray, columns: IndexArray, scales: FloatArray) -> RankArray:
    centered = ranks.take(columns, axis=1) - np.float32(ZERO_RANK)
    return np.rint(centered * scales + ZERO_RANK).astype(np.uint8)


@jit_function()
def compute_manhattan_distances(ranks: RankArray, others: RankArray) -> FloatArray:
    """Return the L1 distance between each pair of rows, shape (len(ranks), len(others))."""
    distances = np.empty((len(ranks), len(others)), np.float32)
    for row in range(len(ranks)):
        for other in range(len(others)):
            total = np.int32(0)
            for column in range(ranks.shape[1]):
                delta = np.int32(np.int32(ranks[row, column]) - np.int32(others[other, column]))
                total = np.int32(total + np.int32(abs(delta)))
            distances[row, other] = total
    return distances
