"""Detects firms whose figures are far from those of the other firms with their code."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from classifier.data import BoolArray, FloatArray, IndexArray
from classifier.figures.preprocessing import RankArray
from classifier.serialization import StoredKeys

_MIN_LABEL_SIZE = 12
_MAX_DEVIATIONS = 4


@dataclass(frozen=True)
class OutlierDetector:
    centroids: RankArray
    """The median ranks, shape (n_labels, n_features)."""
    max_distances: FloatArray
    """The L1 distance from its centroid beyond which a firm is an outlier, shape (n_labels,)."""

    @classmethod
    def fit(cls, ranks: RankArray, y: IndexArray, label_count: int) -> OutlierDetector:
        """Fit to `ranks`, shape (n_samples, n_features). A label with few rows has no outliers."""
        centroids = np.zeros((label_count, ranks.shape[1]), np.uint8)
        max_distances = np.full(label_count, np.inf, np.float32)
        for label in np.flatnonzero(np.bincount(y) >= _MIN_LABEL_SIZE):
            members = ranks[y == label]
            centroids[label] = np.median(members, axis=0)
            distances = _compute_paired_distances(members, centroids[label])
            median = np.median(distances)
            deviation = max(1.4826 * np.median(np.abs(distances - median)), 0.1 * median, 1)
            # A centroid is closer to its training rows than to new ones.
            max_distances[label] = (median + _MAX_DEVIATIONS * deviation) * (1 + 2 / len(members))
        return cls(centroids, max_distances)

    def is_outlier(self, ranks: RankArray, y: IndexArray) -> BoolArray:
        """Return whether each row is far from the centroid of its label. Label -1 means none."""
        distances = _compute_paired_distances(ranks, self.centroids[y])
        return (y >= 0) & (distances > self.max_distances[y])


DETECTOR_KEYS = StoredKeys(OutlierDetector, centroids="centres", max_distances="limits")


def _compute_paired_distances(ranks: RankArray, others: RankArray) -> NDArray[np.int32]:
    return (np.maximum(ranks, others) - np.minimum(ranks, others)).sum(axis=1, dtype=np.int32)
