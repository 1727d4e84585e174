"""Clusterings of a study's banks, and their stability under subsampling (Hennig, 2007).

A clustering is a tree's cut, optionally consolidated by k-means.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from classifier._numba import jit_kernel
from classifier.banks.decomposition import fit_robust_subspace
from classifier.banks.hierarchy import build_tree, cut
from classifier.banks.neighbors import to_coordinates
from classifier.banks.preprocessing import (
    FloatArray,
    IntArray,
    compute_centroids,
    standardize_columns,
)
from classifier.banks.profiles import ClusterName, name_clusters
from classifier.banks.validity.pairwise import compute_silhouette

_ALTERNATIVE_CLUSTER_COUNTS = range(2, 8)
_MAX_BLOCK_DISTANCES = 2**20
_KMEANS_RESTART_COUNT = 30
_SUBSAMPLE_COUNT, _SUBSAMPLE_FRACTION = 20, 0.8
# Hennig's thresholds: a cluster is unstable below the first, and stable from the second.
UNSTABLE_JACCARD, _STABLE_JACCARD = 0.6, 0.75
_MIN_CLUSTER_FRACTION, _MIN_CLUSTER_SIZE = 0.01, 5


def get_tree_method(method: str) -> str:
    """Return the tree that the clustering `method` cuts, and whose vote it uses."""
    return "ward" if method == "ward" else "diana"


@dataclass(frozen=True)
class ClusteringData:
    """The banks to cluster, with the subsample results that all their clusterings share."""

    ratios: FloatArray  # Every available variable, for naming clusters.
    variables: list[str]  # The columns of `ratios`.
    selected_ratios: FloatArray  # The variables on which banks are clustered.
    scores: FloatArray
    trees: dict[str, FloatArray]
    _subsample_trees: dict[tuple[str, int], list[FloatArray]] = field(default_factory=dict)

    @cached_property
    def subsamples(self) -> list[tuple[IntArray, FloatArray]]:
        """Each subsample's row indices, and scores from its own standardization and components."""
        return [
            (rows, self._compute_scores(self.selected_ratios[rows]))
            for rows in _draw_subsamples(len(self.selected_ratios))
        ]

    def get_subsample_trees(self, tree_method: str, k: int) -> list[FloatArray]:
        """Return a tree for each subsample, valid for `k` and for every alternative's cut."""
        key = tree_method, max(k, *_ALTERNATIVE_CLUSTER_COUNTS)
        if key not in self._subsample_trees:
            self._subsample_trees[key] = [build_tree(scores, *key) for _, scores in self.subsamples]
        return self._subsample_trees[key]

    def _compute_scores(self, ratios: FloatArray) -> FloatArray:
        try:
            points = standardize_columns(ratios)
            return points @ fit_robust_subspace(points, self.scores.shape[1]).basis
        except ValueError:  # The subsample's banks are indistinguishable.
            return np.zeros((len(ratios), 1))


@dataclass(frozen=True)
class Clustering:
    """`data` partitioned by `method` into `k` clusters, which are numbered from the largest."""

    data: ClusteringData
    method: str
    k: int

    @property
    def tree_method(self) -> str:
        return get_tree_method(self.method)

    @cached_property
    def labels(self) -> IntArray:
        labels = self._fit_labels(self.data.scores, self.data.trees[self.tree_method])
        return np.argsort(-np.bincount(labels), kind="stable").argsort()[labels]

    @cached_property
    def names(self) -> list[ClusterName]:
        return name_clusters(self.data.ratios, self.data.variables, self.labels)

    @property
    def published_count(self) -> int:
        return sum(name.is_published for name in self.names)

    @property
    def silhouette(self) -> float:
        """The mean silhouette width. Partitions of one cloud can be stable, but score low here."""
        scores, one_hot = self.data.scores, np.eye(len(self.names))[self.labels]
        blocks = np.array_split(scores, 1 + len(scores) ** 2 // _MAX_BLOCK_DISTANCES)
        distance_sums = np.vstack([cdist(block, scores) @ one_hot for block in blocks])
        return compute_silhouette(distance_sums, self.labels)

    @cached_property
    def stability(self) -> Stability:
        trees = self.data.get_subsample_trees(self.tree_method, self.k)
        subsamples = (
            (rows, self._fit_labels(scores, tree))
            for (rows, scores), tree in zip(self.data.subsamples, trees, strict=True)
        )
        return _compute_stability(self.labels, subsamples)

    @property
    def is_stable(self) -> bool:
        """Whether there are `k` clusters, none tiny, each with a stable Jaccard index."""
        has_k_clusters = len(self.names) == self.k and not find_tiny_clusters(self.labels).any()
        return has_k_clusters and float(self.stability.jaccard.min()) >= _STABLE_JACCARD

    def _fit_labels(self, scores: FloatArray, tree: FloatArray) -> IntArray:
        labels = cut(tree, min(self.k, len(scores)))
        return consolidate_labels(scores, labels) if self.method == "consolidated" else labels


def find_alternative(clustering: Clustering, *, is_k_fixed: bool) -> Clustering | None:
    """Return a stable consolidated clustering, if `clustering` is unstable or has fewer names.

    The vote evaluates one tree of one sample, and several of its indices favour three clusters.
    Among the stable candidates this picks the most published names, then the fewest clusters.
    With `is_k_fixed`, another k is proposed only if the user's is unstable.
    """
    is_acceptable = clustering.stability.jaccard.min() >= UNSTABLE_JACCARD
    if is_acceptable and is_k_fixed:
        return None
    data = clustering.data
    candidates = [Clustering(data, "consolidated", k) for k in _ALTERNATIVE_CLUSTER_COUNTS]
    candidates.sort(key=lambda candidate: (-candidate.published_count, candidate.k))
    if is_acceptable:
        min_count = clustering.published_count + 1
        candidates = [other for other in candidates if other.published_count >= min_count]
    if is_k_fixed:
        candidates.insert(0, Clustering(data, "consolidated", clustering.k))
    return next((candidate for candidate in candidates if candidate.is_stable), None)


def consolidate_labels(points: FloatArray, labels: IntArray) -> IntArray:
    """Return the labels of lowest inertia that k-means reaches from `labels` or k-means++ starts.

    From `labels` alone it often stops at a local optimum that depends on the sample.
    """
    rng, coordinates = np.random.default_rng(0), to_coordinates(points)
    starts = [compute_centroids(points, labels)]
    starts += [
        _draw_initial_centroids(points, len(starts[0]), rng) for _ in range(_KMEANS_RESTART_COUNT)
    ]
    labels, min_inertia = np.empty(len(points), np.int64), np.inf
    for centroids in starts:
        buffers, sums = np.empty((2, len(points))), np.empty((len(centroids), len(coordinates) + 1))
        if (inertia := _run_lloyd(coordinates, centroids, labels, buffers, sums)) < min_inertia:
            best_labels, min_inertia = labels.copy(), inertia
    return np.unique(best_labels, return_inverse=True)[1]


def _draw_initial_centroids(points: FloatArray, k: int, rng: np.random.Generator) -> FloatArray:
    """k-means++ (Arthur and Vassilvitskii, 2007): sample in proportion to squared distance."""
    centroids, weights = [points[rng.integers(len(points))]], np.full(len(points), np.inf)
    for _ in range(k - 1):
        weights = np.minimum(weights, (points - centroids[-1]) ** 2 @ np.ones(points.shape[1]))
        cumulative = np.cumsum(weights)
        centroids.append(points[cumulative.searchsorted(rng.random() * cumulative[-1])])
    return np.array(centroids)


@jit_kernel
def _run_lloyd(
    coordinates: FloatArray,
    centroids: FloatArray,
    labels: IntArray,
    buffers: FloatArray,
    sums: FloatArray,
) -> float:
    """Iterate until the inertia stops falling, and return it. scikit-learn's overhead is higher."""
    (p, n), k = coordinates.shape, len(centroids)
    min_distances, distances, inertia = buffers[0], buffers[1], np.inf  # All are squared.
    while True:
        min_distances[:] = np.inf
        for cluster in range(k):
            distances[:] = 0.0
            for axis in range(p):
                values, center = coordinates[axis], centroids[cluster, axis]
                for j in range(n):
                    distances[j] += (values[j] - center) ** 2
            for j in range(n):
                labels[j] = cluster if distances[j] < min_distances[j] else labels[j]
                min_distances[j] = min(distances[j], min_distances[j])
        previous_inertia, inertia, sums[:] = inertia, 0.0, 0.0
        for j in range(n):
            inertia += min_distances[j]
            sums[labels[j], p] += 1
            for axis in range(p):
                sums[labels[j], axis] += coordinates[axis, j]
        if inertia >= previous_inertia:
            return inertia
        for cluster in range(k):
            for axis in range(p if sums[cluster, p] else 0):
                centroids[cluster, axis] = sums[cluster, axis] / sums[cluster, p]


@dataclass(frozen=True)
class Stability:
    jaccard: FloatArray  # (n_clusters,): mean Jaccard index with a subsample's best match.
    adjusted_rand: FloatArray  # (n_subsamples,): against the clustering of all banks.
    assignment_counts: FloatArray  # (n_banks, n_clusters): subsamples that put the bank there.


def _draw_subsamples(row_count: int) -> list[IntArray]:
    """Return the sorted row indices of each subsample, from a fixed seed."""
    rng, size = np.random.default_rng(0), round(_SUBSAMPLE_FRACTION * row_count)
    return [np.sort(rng.permutation(row_count)[:size]) for _ in range(_SUBSAMPLE_COUNT)]


def _compute_stability(
    labels: IntArray, subsamples: Iterable[tuple[IntArray, IntArray]]
) -> Stability:
    """Compare `labels` with `subsamples`: pairs of row indices and the labels fitted on them."""
    n, k = len(labels), int(labels.max()) + 1
    jaccard_sums, sampled_counts, assignment_counts = np.zeros(k), np.zeros(k), np.zeros((n, k))
    adjusted_rand = []
    for rows, subsample_labels in subsamples:
        table = build_contingency_table(labels[rows], subsample_labels, k)
        union_sizes = table.sum(axis=1, keepdims=True) + table.sum(axis=0) - table
        jaccard_sums += (table / np.maximum(union_sizes, 1)).max(axis=1)
        sampled_counts += table.any(axis=1)
        assignment_counts[rows, table.argmax(axis=0)[subsample_labels]] += 1
        adjusted_rand.append(compute_adjusted_rand(table))
    jaccard = jaccard_sums / np.maximum(sampled_counts, 1)
    return Stability(jaccard, np.array(adjusted_rand), assignment_counts)


def find_tiny_clusters(labels: IntArray) -> NDArray[np.bool_]:
    """Return a mask of the clusters with too few banks to be a business model."""
    return np.bincount(labels) < max(_MIN_CLUSTER_SIZE, _MIN_CLUSTER_FRACTION * len(labels))


def build_contingency_table(
    row_labels: IntArray, column_labels: IntArray, row_count: int
) -> IntArray:
    """Count each pair of labels, shape (row_count, column_labels.max() + 1)."""
    column_count = column_labels.max() + 1
    cells = row_labels * column_count + column_labels
    return np.bincount(cells, minlength=row_count * column_count).reshape(row_count, column_count)


def compute_adjusted_rand(table: IntArray) -> float:
    """Return the adjusted Rand index of a contingency table (Hubert and Arabie, 1985)."""
    cell_pairs, row_pairs, column_pairs, all_pairs = (
        float((counts * (counts - 1)).sum())
        for counts in (table, table.sum(axis=1), table.sum(axis=0), table.sum())
    )
    expected = row_pairs * column_pairs / all_pairs
    max_excess = (row_pairs + column_pairs) / 2 - expected
    return (cell_pairs - expected) / max_excess if max_excess else 1.0
