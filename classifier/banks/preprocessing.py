"""Validation, standardization and variable selection for arrays of points."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from classifier.exceptions import ClusteringError

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]


def validate_points(points: ArrayLike, min_count: int = 2) -> FloatArray:
    """Return `points` as a finite, C-contiguous array of shape (n_points, n_dimensions)."""
    array = np.ascontiguousarray(points, dtype=np.float64)
    if array.ndim != 2 or not array.shape[1]:
        raise ValueError(f"points must have shape (n_points, n_dimensions), got {array.shape}.")
    if len(array) < min_count:
        raise ValueError(f"points must have at least {min_count} rows, got {len(array)}.")
    if not (np.abs(array) < 1e100).all():
        raise ValueError("points must not contain NaN, infinity or magnitudes of 1e100 or more.")
    return array


def compute_centroids(points: FloatArray, labels: IntArray) -> FloatArray:
    """Return the mean of each cluster, shape (n_clusters, n_dimensions)."""
    sums = [np.bincount(labels, coordinates) for coordinates in points.T]
    return np.column_stack(sums) / np.bincount(labels)[:, None]


def find_varying_columns(values: FloatArray) -> NDArray[np.bool_]:
    """Return a mask of the columns of `values` that are not constant, up to rounding."""
    return np.ptp(values, axis=0) > 1e-12 * np.abs(values).max(axis=0)


def standardize_columns(values: FloatArray) -> FloatArray:
    """Drop the constant columns, and scale the others to mean 0 and standard deviation 1."""
    values = values[:, find_varying_columns(values)]
    if values.shape[1] < 2:
        raise ClusteringError(
            f"A study needs 2 variables that differ between banks, got {values.shape[1]}."
        )
    return (values - values.mean(axis=0)) / values.std(axis=0, ddof=1)


def find_near_duplicates(correlations: FloatArray, max_correlation: float) -> list[tuple[int, int]]:
    """Return `(dropped, kept)` column indices, until no correlation exceeds `max_correlation`.

    Each step takes the most correlated pair, and drops the one more correlated with the rest.
    """
    magnitudes = np.abs(correlations) * ~np.eye(len(correlations), dtype=bool)
    pairs = []
    while magnitudes.max() > max_correlation:
        pair = divmod(int(magnitudes.argmax()), len(magnitudes))
        kept, dropped = sorted(pair, key=lambda index: magnitudes[index].sum())
        magnitudes[dropped] = magnitudes[:, dropped] = 0
        pairs.append((dropped, kept))
    return pairs
