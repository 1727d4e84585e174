"""The number of clusters, by majority vote of NbClust's 30 indices.

The indices that need only centroids and scatter matrices are here, and the others in `pairwise`.
The formulas are in Charrad, Ghazzali, Boiteau and Niknafs (2014). Comments mark where R differs.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist
from scipy.special import fdtrc

from classifier.banks.hierarchy import build_tree, compute_cuts
from classifier.banks.preprocessing import FloatArray, IntArray, compute_centroids, validate_points
from classifier.banks.validity.pairwise import PairwiseStatistics

_CANDIDATE_COUNTS = range(2, 11)
_CUT_COUNTS = range(1, 12)  # Some indices compare a cut with the next coarser and finer ones.
_REFERENCE_SAMPLE_COUNT = 10
# How an index selects k. The texts are stored in a study's summary.
_MAXIMUM, _MINIMUM = "the largest value", "the smallest value"
_MAX_DIFFERENCE = "the largest change from one cluster fewer"
_MAX_CURVATURE, _MIN_CURVATURE = "the largest second difference", "the smallest second difference"
_FIRST_PASS, _FREY = "the first to pass its test", "the last before a value under 1"
_GRAPHICAL = "a plot to read; it does not vote"
SELECTION_RULES = {
    **dict.fromkeys(("KL", "CH", "CCC", "Silhouette", "Ratkowsky", "PtBiserial"), _MAXIMUM),
    **dict.fromkeys(("Dunn", "Gamma", "Tau"), _MAXIMUM),
    **dict.fromkeys(("Cindex", "DB", "McClain", "SDindex", "SDbw", "Gplus"), _MINIMUM),
    **dict.fromkeys(("Hartigan", "Scott", "TrCovW", "Friedman", "Ball"), _MAX_DIFFERENCE),
    **{"Marriot": _MAX_CURVATURE, "TraceW": _MAX_CURVATURE, "Rubin": _MIN_CURVATURE},
    **dict.fromkeys(("Duda", "PseudoT2", "Beale", "Gap"), _FIRST_PASS),
    **{"Frey": _FREY, "Hubert": _GRAPHICAL, "Dindex": _GRAPHICAL},
}
_DUDA_Z_SCORE = 3.2


@dataclass(frozen=True)
class ClusterCountVote:
    values: dict[str, FloatArray]  # Each index and each test's threshold, for k from 2 to 10.
    choices: dict[str, int | None]  # Each index's k, or None if it does not vote.

    @property
    def votes(self) -> dict[int, int]:
        counts = Counter(self.choices.values())
        return {k: counts[k] for k in _CANDIDATE_COUNTS}

    @property
    def k(self) -> int:
        """The number of clusters with the most votes; the smaller wins a tie."""
        return max(self.votes, key=self.votes.__getitem__)


def vote(
    points: ArrayLike,
    method: str = "diana",
    *,
    tree: FloatArray | None = None,
    random_state: int = 0,
) -> ClusterCountVote:
    """Evaluate cuts into 2 to 10 clusters of `points`, shape (n_points, n_dimensions).

    `method` is "diana" or "ward", and `tree` is its linkage matrix if that is already built.
    `random_state` seeds the gap statistic's reference samples.
    """
    array = validate_points(points, _CUT_COUNTS[-1] + 1)
    tree = build_tree(array, method, _CUT_COUNTS[-1]) if tree is None else tree
    cuts = compute_cuts(tree, _CUT_COUNTS)
    # An index that is undefined at some k, as when clusters have no variance, is NaN there.
    with np.errstate(all="ignore"):
        partitions = [Partition(array, labels) for labels in cuts]
        pairwise = PairwiseStatistics.from_cuts(array, cuts)
        rows = [
            _compute_scatter_indices(partitions, k) | pairwise.compute_indices(k)
            for k in _CANDIDATE_COUNTS
        ]
        values = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        values["Gap"], values["Gap margin"] = _compute_gap(partitions, method, random_state)
        choices = {name: _select_cluster_count(name, values) for name in SELECTION_RULES}
        return ClusterCountVote(values, choices)


def _compute_gap(
    partitions: list[Partition], method: str, seed: int
) -> tuple[FloatArray, FloatArray]:
    """Return the gap statistic (Tibshirani, Walther and Hastie, 2001) and its margin, by k.

    Reference samples are uniform in the bounding box of the principal axes. The margin is
    Gap(k) - Gap(k + 1) + s(k + 1), and the first k where it is not negative is selected.
    """
    root, rng = partitions[0], np.random.default_rng(seed)
    edges = np.ptp(root.residuals @ np.linalg.eigh(root.within_scatter)[1], axis=0)
    log_inertias = []
    for _ in range(_REFERENCE_SAMPLE_COUNT):
        sample = rng.random(root.points.shape) * edges
        cuts = compute_cuts(build_tree(sample, method, _CUT_COUNTS[-1]), _CUT_COUNTS)
        log_inertias.append(np.log([Partition(sample, labels).inertia for labels in cuts]))
    gap = np.mean(log_inertias, axis=0) - np.log([partition.inertia for partition in partitions])
    standard_error = np.std(log_inertias, axis=0) * np.sqrt(1 + 1 / _REFERENCE_SAMPLE_COUNT)
    return gap[1:-1], gap[1:-1] - gap[2:] + standard_error[2:]


def _select_cluster_count(index_name: str, values: dict[str, FloatArray]) -> int | None:
    series, rule = values[index_name], SELECTION_RULES[index_name]
    if rule == _GRAPHICAL:
        return None
    if rule in (_FIRST_PASS, _FREY):
        passes = {
            "Duda": series >= values["Duda critical"],
            "PseudoT2": series <= values["PseudoT2 critical"],
            "Beale": values["Beale p-value"] >= 0.1,
            "Gap": values["Gap margin"] >= 0,
            "Frey": series < 1,
        }[index_name]
        k = _CANDIDATE_COUNTS[passes.argmax()] - (rule == _FREY)
        return k if passes.any() and k > 1 else None
    curvature = np.diff(series, 2, prepend=np.nan, append=np.nan)
    objective = {
        _MAXIMUM: series,
        _MINIMUM: -series,
        _MAX_DIFFERENCE: np.abs(np.diff(series, prepend=np.nan)),
        _MAX_CURVATURE: curvature,
        _MIN_CURVATURE: -curvature,
    }[rule]
    return None if np.isnan(objective).all() else _CANDIDATE_COUNTS[np.nanargmax(objective)]


class Partition:
    """The centroids and within-cluster scatter of `points`, shape (n, p), under `labels`."""

    def __init__(self, points: FloatArray, labels: IntArray) -> None:
        self.points, self.labels = points, labels
        self.sizes, self.centroids = np.bincount(labels), compute_centroids(points, labels)
        self.k = len(self.sizes)
        self.residuals = points - self.centroids[labels]
        self.within_scatter = self.residuals.T @ self.residuals
        self.inertia = self.within_scatter.trace()
        self.variances = compute_centroids(self.residuals**2, labels)

    def compute_separation(self) -> float:
        """Return the total separation term of the SD index."""
        distances = cdist(self.centroids, self.centroids)
        off_diagonal = distances[~np.eye(self.k, dtype=bool)]
        return off_diagonal.max() / off_diagonal.min() * (1 / distances.sum(axis=1)).sum()

    def compute_cluster_inertia(self, cluster: int) -> np.float64:
        if self.sizes[cluster] == 1:  # R uses the scatter of the point's own coordinates.
            return self.centroids[cluster].var() * self.centroids.shape[1]
        return self.variances[cluster].sum() * self.sizes[cluster]


def _compute_scatter_indices(partitions: list[Partition], k: int) -> dict[str, float]:
    """Return each index for `k` clusters. `partitions` has 1, 2, ... up to max(k) + 1 clusters."""
    root, (coarser, current, finer) = partitions[0], partitions[k - 2 : k + 1]
    (n, p), within = current.points.shape, current.within_scatter
    total = current.points.T @ current.points  # R takes it about the origin, not the mean.
    scaled = [partition.k ** (2 / p) * partition.inertia for partition in (coarser, current, finer)]
    dispersion = np.linalg.norm(current.variances, axis=1).mean() / np.linalg.norm(root.variances)
    explained = np.maximum(1 - within.diagonal() / root.within_scatter.diagonal(), 0)
    return {
        "KL": abs((scaled[0] - scaled[1]) / (scaled[1] - scaled[2])),
        "CH": (root.inertia / current.inertia - 1) * (n - k) / (k - 1),
        "Hartigan": (current.inertia / finer.inertia - 1) * (n - k),
        "CCC": _compute_cubic_clustering_criterion(total, current.inertia, n, k),
        "Scott": n * np.log(np.linalg.det(total) / np.linalg.det(within)),
        "Marriot": k**2 * np.linalg.det(within),
        "TrCovW": ((within - within.mean(axis=0)) ** 2).sum() / (p - 1),
        "TraceW": current.inertia,
        "Friedman": np.linalg.pinv(within).diagonal() @ (total - within).diagonal(),
        "Rubin": total.trace() / current.inertia,
        "DB": _compute_davies_bouldin(current),
        "Ratkowsky": np.sqrt(explained / k).mean(),
        "Ball": current.inertia / k,
        "SDindex": partitions[-2].compute_separation() * dispersion + current.compute_separation(),
        "Dindex": np.linalg.norm(current.residuals, axis=1).mean(),
        "SDbw": dispersion + _compute_between_density(current),
        **_compute_split_tests(current, finer),
    }


def _compute_cubic_clustering_criterion(total: FloatArray, inertia: float, n: int, k: int) -> float:
    """Sarle (1983): the explained variance against its expectation for a uniform hyperbox."""
    edges = np.sqrt(np.maximum(np.linalg.eigvalsh(total / (n - 1))[::-1], 0))

    def count_cubes(dimension_count: int) -> FloatArray:
        return edges / (edges[:dimension_count].prod() / k) ** (1 / dimension_count)

    dimension_count = min(int((count_cubes(len(edges)) >= 1).sum()), k - 1) or len(edges)
    cubes = count_cubes(dimension_count)
    weights = np.where(np.arange(len(edges)) < dimension_count, 1, cubes**2)
    unexplained = (weights / (n + cubes)).sum() / (cubes**2).sum() * (n - k) ** 2 / n * (1 + 4 / n)
    log_ratio = np.log(unexplained * total.trace() / inertia)
    return log_ratio * np.sqrt(n * dimension_count / 2) / (1.001 - unexplained) ** 1.2


def _compute_davies_bouldin(partition: Partition) -> float:
    radii, centroids = np.sqrt(partition.variances.sum(axis=1)), partition.centroids
    distances = cdist(centroids, centroids) + np.diag(np.full(partition.k, np.inf))
    return ((radii[:, None] + radii) / distances).max(axis=1).mean()


def _compute_between_density(partition: Partition) -> float:
    """Halkidi and Vazirgiannis (2001): density midway between clusters, over that at centroids."""
    k, centroids = partition.k, partition.centroids
    radius = np.sqrt(np.linalg.norm(partition.variances, axis=1).sum()) / k
    # counts[a, b]: members of a near the midpoint of a and b, which for a = b is its centroid.
    counts = np.empty((k, k), np.int64)
    for cluster, centroid in enumerate(centroids):
        members = partition.points[partition.labels == cluster]
        counts[cluster] = (cdist((centroid + centroids) / 2, members) <= radius).sum(axis=1)
    peak_counts = np.maximum.outer(counts.diagonal(), counts.diagonal())
    is_included = (peak_counts > 0) & ~np.eye(k, dtype=bool)
    return ((counts + counts.T)[is_included] / peak_counts[is_included]).sum() / (k * (k - 1))


def _compute_split_tests(current: Partition, finer: Partition) -> dict[str, float]:
    """Test the next split. R identifies its two parts by cluster sizes, which ties can mislead."""
    first = np.flatnonzero(current.sizes != finer.sizes[:-1])[0]
    second = np.flatnonzero(current.sizes != finer.sizes[1:])[-1] + 1
    inertia = current.compute_cluster_inertia(first)
    split_inertia = finer.compute_cluster_inertia(first) + finer.compute_cluster_inertia(second)
    size, p = current.sizes[first], current.points.shape[1]
    degrees_of_freedom = finer.sizes[first] + finer.sizes[second] - 2
    gain = inertia / split_inertia - 1
    standard_error = np.sqrt(2 * (1 - 8 / (np.pi**2 * p)) / (size * p))
    critical = 1 - 2 / (np.pi * p) - _DUDA_Z_SCORE * standard_error
    beale = gain / ((size - 1) / (size - 2) * (2 ** (2 / p) - 1))
    return {
        "Duda": split_inertia / inertia,
        "PseudoT2": gain * degrees_of_freedom,
        "Beale": beale,
        "Duda critical": critical,
        "PseudoT2 critical": (1 - critical) / critical * degrees_of_freedom,
        "Beale p-value": fdtrc(p, (size - 2) * p, max(beale, 0)),
    }
