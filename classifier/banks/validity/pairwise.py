"""Validity indices based on pairwise distances, for all cuts of a tree from one pass.

Cuts are nested, so statistics between the clusters of the finest cut give those of every coarser
one. A pair's depth is the number of cuts that keep it in one cluster.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist

from classifier._numba import jit_kernel
from classifier.banks.neighbors import compute_distances, to_coordinates
from classifier.banks.preprocessing import FloatArray, IntArray, compute_centroids

# Gamma, Gplus and Tau rank pairs. Above this many (2,896 points) they rank a systematic sample.
MAX_RANKED_PAIRS = 2**22
# A pair's distance and depth are packed into one sortable integer key.
_DEPTH_BITS = 4
_DEPTH_COUNT = 1 << _DEPTH_BITS


@dataclass(frozen=True)
class PairwiseStatistics:
    """A group is a cluster of the finest cut, and `points` are sorted by group."""

    points: FloatArray
    cuts: IntArray  # (n_cuts, n_points)
    group_labels: IntArray  # (n_cuts, n_groups): each group's cluster in each cut.
    distance_sums: FloatArray  # (n_points, n_groups)
    squared_distance_sums: FloatArray  # (n_points,): to all points.
    min_distances: FloatArray  # (n_groups, n_groups), as is `max_distances`.
    max_distances: FloatArray
    # [a, b]: the comparisons in which a pair of depth b is closer than a pair of depth a.
    closer_counts: FloatArray

    @classmethod
    def from_cuts(cls, points: FloatArray, cuts: IntArray) -> Self:
        """`cuts` has shape (n_cuts, n_points), with the labels for 1, 2, ... clusters."""
        order = np.argsort(cuts[-1], kind="stable")
        points, cuts, n = points[order], cuts[:, order], len(points)
        bounds = np.append(0, np.cumsum(np.bincount(cuts[-1])))
        group_labels = cuts[:, bounds[:-1]]
        depths = (group_labels[:, :, None] == group_labels[:, None, :]).sum(axis=0)
        pair_count = n * (n - 1) // 2
        stride = -(-pair_count // MAX_RANKED_PAIRS)
        keys = np.empty(-(-pair_count // stride), np.int64)
        # Distances under 2^-120 of the data's extent count as 0, which frees exponent bits.
        min_bits = int((np.linalg.norm(np.ptp(points, axis=0)) * 2.0**-120).view(np.int64))
        sums, buffer = np.zeros((len(depths), n)), np.empty(n)
        minima, maxima = np.full(depths.shape, np.inf), np.zeros(depths.shape)
        _scan_pairs(
            to_coordinates(points),
            bounds,
            depths,
            min_bits,
            stride,
            keys,
            sums,
            minima,
            maxima,
            buffer,
        )
        keys.sort()
        counts = np.zeros((_DEPTH_COUNT, _DEPTH_COUNT), np.int64)
        _count_closer_pairs(keys, counts, np.zeros(_DEPTH_COUNT, np.int64))
        closer_counts = counts.astype(np.float64) * (pair_count / len(keys)) ** 2
        squared_radii = ((points - points.mean(axis=0)) ** 2).sum(axis=1)
        squared_sums = n * squared_radii + squared_radii.sum()
        return cls(points, cuts, group_labels, sums.T, squared_sums, minima, maxima, closer_counts)

    def compute_indices(self, k: int) -> dict[str, float]:
        """Return each index for the cut into `k` clusters, by its name in NbClust."""
        labels, group_labels, n = self.cuts[k - 1], self.group_labels[k - 1], len(self.points)
        sizes, is_within = np.bincount(labels), group_labels[:, None] == group_labels
        pair_count, within_count = n * (n - 1) / 2, (sizes * (sizes - 1) / 2).sum()
        between_count = pair_count - within_count
        within, between = self._compute_mean_distances(k)
        next_within, next_between = self._compute_mean_distances(k + 1)
        scatter = self.squared_distance_sums.sum() - self.distance_sums.sum() ** 2 / pair_count / 2
        distance_std = np.sqrt(scatter / 2 / (pair_count - 1))
        # R counts a singleton cluster as a within-cluster distance of 1.
        singleton = [1.0] * int(sizes.min() == 1)
        diameter = self.max_distances[is_within].max()
        low = min([self.min_distances[is_within].min(), *singleton])
        high = max([diameter, *singleton])
        concordant, discordant = self.closer_counts[:k, k:].sum(), self.closer_counts[k:, :k].sum()
        comparison_count = within_count * between_count
        tie_count = (comparison_count - concordant - discordant) * (pair_count <= MAX_RANKED_PAIRS)
        return {
            "Cindex": (within - low) / (high - low),
            "Silhouette": compute_silhouette(self._sum_by_cluster(k), labels),
            "PtBiserial": (between - within)
            * np.sqrt(comparison_count)
            / pair_count
            / distance_std,
            "Frey": (next_between - between) / (next_within - within),
            "McClain": (within / within_count) / (between / between_count),
            "Gamma": (concordant - discordant) / (concordant + discordant),
            "Gplus": discordant / pair_count,
            "Tau": (concordant - discordant) / np.sqrt((pair_count - tie_count) * pair_count),
            "Dunn": self.min_distances[~is_within].min() / diameter,
            "Hubert": self._compute_hubert(k),
        }

    def _sum_by_cluster(self, k: int) -> FloatArray:
        """Return each point's summed distance to each cluster, shape (n_points, k)."""
        return self.distance_sums @ np.eye(k)[self.group_labels[k - 1]]

    def _compute_mean_distances(self, k: int) -> tuple[np.float64, np.float64]:
        """Return the mean distance within clusters, and between them."""
        labels, n = self.cuts[k - 1], len(self.points)
        cell_count = (np.bincount(labels) ** 2).sum()
        within = self._sum_by_cluster(k)[np.arange(n), labels].sum()
        return within / (cell_count - n), (self.distance_sums.sum() - within) / (n * n - cell_count)

    def _compute_hubert(self, k: int) -> float:
        """Return the normalized covariance of point distances and their centroids' distances."""
        labels, n = self.cuts[k - 1], len(self.points)
        centroids, weights = compute_centroids(self.points, labels), np.bincount(labels) / n
        separations = cdist(centroids, centroids)
        mean, mean_separation = self.distance_sums.sum() / n**2, weights @ separations @ weights
        product_sum = (self._sum_by_cluster(k) * separations[labels]).sum()
        # Over all n * n cells except the diagonal.
        covariance = product_sum - (n + 1) * n * mean * mean_separation
        variances = self.squared_distance_sums / n - (self.distance_sums.sum(axis=1) / n) ** 2
        separation_variances = (separations**2 @ weights - (separations @ weights) ** 2)[labels]
        return covariance / (
            n * (n - 1) * np.linalg.norm(variances) * np.linalg.norm(separation_variances)
        )


def compute_silhouette(distance_sums: FloatArray, labels: IntArray) -> float:
    """Return the mean silhouette width, from `distance_sums` of shape (n_points, n_clusters)."""
    sizes, is_own = np.bincount(labels), labels[:, None] == np.arange(distance_sums.shape[1])
    own = distance_sums[is_own] / np.maximum(sizes[labels] - 1, 1)
    nearest_other = np.where(is_own, np.inf, distance_sums / sizes).min(axis=1)
    return ((nearest_other - own) / np.maximum(own, nearest_other)).mean()


@jit_kernel
def _scan_pairs(
    coordinates: FloatArray,
    bounds: IntArray,
    depths: IntArray,
    min_bits: int,
    stride: int,
    keys: IntArray,
    sums: FloatArray,
    minima: FloatArray,
    maxima: FloatArray,
    buffer: FloatArray,
) -> None:
    """Fill in `sums`, `minima` and `maxima` from all pairs, and `keys` from every `stride`-th."""
    group_count = len(depths)
    distance_bits, key_count, offset = buffer.view(np.int64), 0, 0
    for a in range(group_count):
        for i in range(bounds[a], bounds[a + 1]):
            for b in range(a, group_count):
                start, stop = max(bounds[b], i + 1), bounds[b + 1]
                compute_distances(coordinates, i, start, buffer[: stop - start])
                total, low, high, target_sums = 0.0, minima[a, b], maxima[a, b], sums[a, start:stop]
                for j in range(stop - start):
                    target_sums[j] += buffer[j]
                    total, low, high = total + buffer[j], min(low, buffer[j]), max(high, buffer[j])
                sums[b, i] += total
                minima[a, b] = minima[b, a] = low
                maxima[a, b] = maxima[b, a] = high
                while offset < stop - start:
                    bits = max(distance_bits[offset] - min_bits, 0)
                    keys[key_count] = bits << _DEPTH_BITS | depths[a, b]
                    key_count, offset = key_count + 1, offset + stride
                offset -= stop - start


@jit_kernel
def _count_closer_pairs(keys: IntArray, closer_counts: IntArray, depth_counts: IntArray) -> None:
    """Fill in `closer_counts` from sorted `keys`. `depth_counts` starts as zeros."""
    index = 0
    for key in keys:
        while keys[index] >> _DEPTH_BITS < key >> _DEPTH_BITS:
            depth_counts[keys[index] & (_DEPTH_COUNT - 1)] += 1
            index += 1
        for depth in range(_DEPTH_COUNT):
            closer_counts[key & (_DEPTH_COUNT - 1), depth] += depth_counts[depth]
