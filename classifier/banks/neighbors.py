"""Euclidean distances one row at a time, in linear memory, and the local outlier factor."""

import numpy as np
from numpy.typing import ArrayLike

from classifier._numba import jit_helper, jit_kernel
from classifier.banks.preprocessing import FloatArray, IntArray, validate_points


def to_coordinates(points: FloatArray) -> FloatArray:
    """Return a copy of shape (n_dimensions, n_points), the layout in which distances vectorize."""
    return np.array(points.T, order="C")


@jit_helper
def compute_squared_distances(
    coordinates: FloatArray, origin: int, start: int, out: FloatArray
) -> None:
    """Fill `out` with squared distances from point `origin` to points `start`, `start` + 1, ..."""
    for j in range(len(out)):
        out[j] = 0.0
    for axis in range(len(coordinates)):
        values, origin_value = coordinates[axis, start:], coordinates[axis, origin]
        for j in range(len(out)):
            out[j] += (values[j] - origin_value) ** 2


@jit_helper
def compute_distances(coordinates: FloatArray, origin: int, start: int, out: FloatArray) -> None:
    """Fill `out` with distances from point `origin` to points `start`, `start` + 1, ..."""
    compute_squared_distances(coordinates, origin, start, out)
    for j in range(len(out)):
        out[j] = np.sqrt(out[j])


def lof(points: ArrayLike, neighbours: int = 20) -> FloatArray:
    """Return each point's local outlier factor (Breunig, Kriegel, Ng and Sander, 2000).

    `points` has shape (n_points, n_dimensions); the result has shape (n_points,), and is about 1
    for an inlier. As in R's dbscan, whose minPts is `neighbours` + 1, every point tied with the
    last neighbour counts, more than `neighbours` identical points have factor 1, and a point whose
    neighbours include them has an infinite factor.
    """
    if neighbours < 1:
        raise ValueError(f"neighbours must be at least 1, got {neighbours}.")
    array = validate_points(points, neighbours + 1)
    radii, origins, targets, distances = _find_neighbourhoods(to_coordinates(array), neighbours)

    def average_by_origin(values: FloatArray) -> FloatArray:
        return np.bincount(origins, values, len(array)) / np.bincount(origins, None, len(array))

    with np.errstate(divide="ignore", invalid="ignore"):
        reachability = average_by_origin(np.maximum(radii[targets], distances))
        density = np.where(radii > 0, 1 / reachability, np.inf)
        return np.where(radii > 0, average_by_origin(density[targets]) / density, 1.0)


def _find_neighbourhoods(
    coordinates: FloatArray, k: int
) -> tuple[FloatArray, IntArray, IntArray, FloatArray]:
    """Return each point's k-distance, and the origin, target and distance of pairs within it."""
    (radii, buffer), capacity = np.empty((2, coordinates.shape[1])), 2 * k * coordinates.shape[1]
    while True:
        pairs, distances = np.empty((2, capacity), np.int64), np.empty(capacity)
        count = _find_pairs(coordinates, radii, pairs, distances, np.empty(k), buffer)
        if count <= capacity:
            return radii, pairs[0, :count], pairs[1, :count], distances[:count]
        capacity = count  # Ties gave more pairs than were allocated.


@jit_kernel
def _find_pairs(
    coordinates: FloatArray,
    radii: FloatArray,
    pairs: IntArray,
    distances: FloatArray,
    nearest: FloatArray,
    buffer: FloatArray,
) -> int:
    n, k, pair_count = len(buffer), len(nearest), 0
    for i in range(n):
        compute_distances(coordinates, i, np.int64(0), buffer)
        buffer[i] = nearest[:] = radius = np.inf
        # Scan from the point itself: in sorted input its neighbours have nearby indices.
        for segment in (buffer[i:], buffer[:i]):
            for candidate in segment:
                if candidate < radius:
                    rank = k - 1
                    while rank > 0 and nearest[rank - 1] > candidate:
                        nearest[rank] = nearest[rank - 1]
                        rank -= 1
                    nearest[rank] = candidate
                    radius = nearest[k - 1]
        radii[i] = radius
        for j in range(n if radius > 0 else 0):
            if buffer[j] <= radius:
                if pair_count < len(distances):
                    pairs[0, pair_count], pairs[1, pair_count] = i, j
                    distances[pair_count] = buffer[j]
                pair_count += 1
    return pair_count
