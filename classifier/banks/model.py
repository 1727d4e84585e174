"""The fitted model of a study, which assigns any bank to a cluster without refitting."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree
from scipy.special import softmax

from classifier.banks.preprocessing import FloatArray, IntArray, compute_centroids
from classifier.exceptions import translate_load_errors
from classifier.serialization import StoredKeys, pack_artifact, unpack_artifact

# The maximum sum of squared loadings over a bank's missing variables; a component's sum is 1.
_MAX_MISSING_LOADING = 0.1
# A bank is far if its nearest member is beyond this quantile of members' nearest-member distances.
_FAR_QUANTILE = 1 - 0.005


@dataclass(frozen=True)
class ClusterPredictions:
    """Each array has shape (n_banks,). Labels start at 0."""

    labels: IntArray
    runner_up_labels: IntArray
    confidence: FloatArray  # The cluster's probability minus the runner-up's.
    is_far: NDArray[np.bool_]


@dataclass(frozen=True)
class ClusterModel:
    """A nearest-member classifier. `ratios` arguments have shape (n_banks, 13), NaN if missing.

    Unlike a nearest-centroid rule, it reproduces every member's label, so a bank whose ratios do
    not change never appears to change cluster.
    """

    columns: IntArray  # The indices of the variables that the study used.
    means: FloatArray
    scales: FloatArray  # Standard deviations.
    loadings: FloatArray
    members: FloatArray  # Standardized.
    labels: IntArray
    outliers: FloatArray  # Standardized. They can be a bank's peers, but define no cluster.
    temperature: float = 1.0  # The difference in distance that multiplies a cluster's odds by e.
    max_distance: float = np.inf  # Beyond this distance from every member, a bank is far.

    def calibrate_confidence(self, assignment_counts: FloatArray) -> Self:
        """Return a copy with `temperature` and `max_distance` fitted.

        `assignment_counts`, shape (n_members, n_clusters), counts the subsamples that assigned each
        member to each cluster. The temperature minimizes the Brier score against it.
        """
        scores = self.members @ self.loadings
        residuals = scores - compute_centroids(scores, self.labels)[self.labels]
        scale = max(np.sqrt((residuals**2).mean()), 1e-6)
        distances = self._compute_cluster_distances(self.members)
        totals = assignment_counts.sum(axis=1, keepdims=True)

        def compute_brier_score(temperature: float) -> float:
            probabilities = softmax(-distances / temperature, axis=1)
            return (probabilities * (probabilities * totals - 2 * assignment_counts)).sum()

        temperature = min(scale * np.geomspace(0.05, 5, 41), key=compute_brier_score)
        distinct_members = np.unique(self.members, axis=0)
        nearest_distances = KDTree(distinct_members).query(distinct_members, [2])[0]
        max_distance = np.quantile(nearest_distances, _FAR_QUANTILE)
        return replace(self, temperature=float(temperature), max_distance=float(max_distance))

    def can_predict(self, ratios: FloatArray) -> NDArray[np.bool_]:
        """Return a mask of the banks whose missing variables matter little enough."""
        is_missing = np.isnan(ratios[:, self.columns])
        return is_missing @ (self.loadings**2).sum(axis=1) <= _MAX_MISSING_LOADING

    def predict(self, ratios: FloatArray) -> ClusterPredictions:
        """Assign each bank to a cluster. A missing variable counts as the members' median."""
        points = self._standardize_ratios(ratios)
        distances = self._compute_cluster_distances(points)
        top_two = np.argsort(distances, axis=1, kind="stable")[:, :2]
        # The farther a bank is from every member, the less a difference in distance implies.
        temperatures = self.temperature + distances.min(axis=1, keepdims=True) / 2
        first, second = np.take_along_axis(softmax(-distances / temperatures, axis=1), top_two, 1).T
        # On all variables: a bank can be far in a direction that the components omit.
        nearest, _ = self._member_index.query(points, distance_upper_bound=self.max_distance)
        return ClusterPredictions(top_two[:, 0], top_two[:, 1], first - second, np.isinf(nearest))

    def find_peers(self, ratios: FloatArray, count: int) -> tuple[FloatArray, IntArray]:
        """Return distances and indices, shape (n_banks, count), into `members` then `outliers`.

        arcsinh damps large deviations, or a variable that is 0 for most banks would dominate.
        """
        ranks = range(1, min(count, len(self.members)) + 1)
        return self._peer_index.query(np.arcsinh(self._standardize_ratios(ratios)), ranks)

    def to_bytes(self) -> bytes:
        arrays = _STORED_KEYS.to_dict(self)
        return pack_artifact({key: arrays.pop(key) for key in _HEADER_KEYS}, arrays)

    @staticmethod
    @translate_load_errors()
    def from_bytes(content: bytes) -> ClusterModel:
        header, arrays = unpack_artifact(content)
        return _STORED_KEYS.from_dict(header | arrays)

    def _standardize_ratios(self, ratios: FloatArray) -> FloatArray:
        points = (ratios[:, self.columns] - self.means) / self.scales
        return np.where(np.isnan(points), self._medians, np.clip(points, -1e9, 1e9))

    def _compute_cluster_distances(self, points: FloatArray) -> FloatArray:
        """Return the distance to each cluster's nearest member, in component space."""
        scores = points @ self.loadings
        return np.column_stack([index.query(scores)[0] for index in self._cluster_indexes])

    @cached_property
    def _medians(self) -> FloatArray:
        return np.median(self.members, axis=0)

    @cached_property
    def _member_index(self) -> KDTree:
        return KDTree(self.members)

    @cached_property
    def _peer_index(self) -> KDTree:
        return KDTree(np.arcsinh(np.vstack([self.members, self.outliers])))

    @cached_property
    def _cluster_indexes(self) -> list[KDTree]:
        scores = self.members @ self.loadings
        return [KDTree(scores[self.labels == label]) for label in range(self.labels.max() + 1)]


_STORED_KEYS = StoredKeys(
    ClusterModel,
    columns="columns",
    means="means",
    scales="deviations",
    loadings="loadings",
    members="members",
    labels="labels",
    outliers="outliers",
    temperature="softness",
    max_distance="reach",
)
_HEADER_KEYS = ("softness", "reach")
