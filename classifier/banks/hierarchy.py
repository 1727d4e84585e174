"""Hierarchical clustering in linear memory: DIANA, Ward, and their SciPy linkage matrices."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from classifier._numba import jit_helper, jit_kernel
from classifier.banks.neighbors import compute_distances, compute_squared_distances, to_coordinates
from classifier.banks.preprocessing import FloatArray, IntArray, validate_points

# Distance sums inherited from a large cluster carry rounding errors, which would break ties in a
# small one. Up to this size they are recomputed.
_MAX_RECOMPUTED_SIZE = 64


def build_tree(points: FloatArray, method: str, max_clusters: int | None = None) -> FloatArray:
    """Return the linkage matrix of `method`, valid at least for cuts up to `max_clusters`."""
    if method not in ("diana", "ward"):
        raise ValueError(f'method must be "diana" or "ward", got "{method}".')
    return ward(points) if method == "ward" else diana(points, max_clusters)


def diana(points: ArrayLike, clusters: int | None = None) -> FloatArray:
    """Return the DIANA tree (Kaufman and Rousseeuw, 1990) as a SciPy linkage matrix.

    `points` has shape (n_points, n_dimensions). A height is the diameter of the cluster that is
    split. With `clusters`, the tree is valid only for cuts up to that many, which is faster.

    >>> diana([[0.0], [1.0], [5.0]]).tolist()
    [[0.0, 1.0, 1.0, 2.0], [3.0, 2.0, 5.0, 3.0]]
    """
    coordinates = validate_points(points).T
    n = coordinates.shape[1]
    table = np.ascontiguousarray(np.vstack([coordinates, np.zeros(n), np.arange(n)]))
    heights, split_count = np.zeros(n - 1), min(clusters or n, n) - 1
    _split_clusters(table, split_count, heights, np.full(n, -1.0), np.full(n, n), np.empty((3, n)))
    order = table[-1].astype(np.int64)
    # Among equal heights the leftmost cluster is split first, so it is merged last.
    ascending = np.argsort(-heights, kind="stable")[::-1]
    return _build_linkage(order[ascending], order[ascending + 1], heights[ascending])


@jit_kernel
def _split_clusters(
    table: FloatArray,
    split_count: int,
    heights: FloatArray,
    diameters: FloatArray,
    stops: IntArray,
    buffers: FloatArray,
) -> None:
    """Split the cluster of largest diameter `split_count` times, and fill in `heights`.

    `table` has a column for each point. Its rows are the coordinates, the point's summed distance
    to the rest of its cluster, and its input index. A cluster is a range of columns in input order,
    so a split costs one row of distances for each point that moves. At a cluster's first column,
    `stops` holds its end and `diameters` its diameter, or -1 for a single point.
    """
    coordinates, n, start = table[:-2], len(stops), np.int64(0)
    diameters[start] = _compute_diameter(coordinates, start, buffers[0], buffers[1])
    for _ in range(split_count):
        diameter = _find_max(diameters)
        start = _find_first_at_least(diameters, diameter)
        middle, stop = start + 1, stops[start]
        size = stop - start
        if diameter > 0:
            sums, buffer, moved = table[-2, start:stop], buffers[0, :size], buffers[1, :size]
            if size == n or size <= _MAX_RECOMPUTED_SIZE:
                _sum_distances(coordinates, start, sums, buffer)
            _find_splinter_group(coordinates, start, sums, moved, buffers[2, :size], buffer)
            middle = _partition_columns(table, start, moved, buffer)
        heights[middle - 1] = diameter
        for first, last in ((start, middle), (middle, stop)):
            size, stops[first], diameters[first] = last - first, last, -1
            if size > 1:
                diameters[first] = _compute_diameter(
                    coordinates, first, buffers[0, :size], buffers[1, :size]
                )


@jit_helper
def _sum_distances(
    coordinates: FloatArray, start: int, sums: FloatArray, buffer: FloatArray
) -> None:
    for i in range(len(sums)):
        compute_distances(coordinates, start + i, start, buffer)
        for j in range(len(sums)):
            sums[j] = sums[j] + buffer[j] if i else buffer[j]


@jit_helper
def _find_splinter_group(
    coordinates: FloatArray,
    start: int,
    sums: FloatArray,
    moved: FloatArray,
    splinter_sums: FloatArray,
    buffer: FloatArray,
) -> None:
    """Set `moved` to infinity for the splinter group, and `sums` to the sums within each part."""
    size = len(sums)
    for j in range(size):
        moved[j] = splinter_sums[j] = 0.0
    candidate = _find_first_at_least(sums, _find_max(sums))
    for moved_count in range(1, size):
        moved[candidate] = np.inf
        compute_distances(coordinates, start + candidate, start, buffer)
        rest_weight, splinter_weight = 1 / max(size - moved_count - 1, 1), 1 / moved_count
        for j in range(size):
            splinter_sums[j] += buffer[j]
            rest_mean = (sums[j] - splinter_sums[j]) * rest_weight
            buffer[j] = rest_mean - splinter_sums[j] * splinter_weight - moved[j]
        # Gains that differ only by rounding are tied, and the earlier row wins a tie.
        gain, tolerance = _find_max(buffer), 1e-14 * abs(sums[candidate]) / size
        if gain <= tolerance:
            break
        candidate = _find_first_at_least(buffer, gain - tolerance)
    for j in range(size):
        sums[j] = splinter_sums[j] if moved[j] else sums[j] - splinter_sums[j]


@jit_helper
def _partition_columns(table: FloatArray, start: int, moved: FloatArray, buffer: FloatArray) -> int:
    """Stably move the part with the first point to the left, and return where the other starts."""
    for row in range(len(table)):
        values, left_count = table[row, start:], 0
        for j in range(len(moved)):
            buffer[j - left_count] = values[left_count] = values[j]
            left_count += moved[j] == moved[0]
        for j in range(left_count, len(moved)):
            values[j] = buffer[j - left_count]
    return start + left_count


@jit_helper
def _compute_diameter(
    coordinates: FloatArray, start: int, squared_radii: FloatArray, buffer: FloatArray
) -> float:
    """Test only points at least half the diameter from the centroid: the farthest pair has one."""
    size = len(buffer)
    for axis in range(len(coordinates)):
        values, total = coordinates[axis, start:], 0.0
        for j in range(size):
            total += values[j]
        for j in range(size):
            squared_radii[j] = (squared_radii[j] if axis else 0) + (values[j] - total / size) ** 2
    squared_diameter = 0.0
    while True:
        squared_radius = _find_max(squared_radii)
        if 4 * squared_radius * (1 + 1e-9) < squared_diameter:
            break
        outermost = _find_first_at_least(squared_radii, squared_radius)
        squared_radii[outermost] = -1.0
        compute_squared_distances(coordinates, start + outermost, start, buffer)
        squared_diameter = max(squared_diameter, _find_max(buffer))
        if squared_diameter == 0:
            break
    return np.sqrt(squared_diameter)


@jit_helper
def _find_max(values: FloatArray) -> float:
    """Return the maximum of `values` and 0. Comparing bit patterns vectorizes; floats do not."""
    max_bits = np.int64(0)
    for j in range(len(values)):
        max_bits = max(max_bits, np.float64(values[j]).view(np.int64))
    return np.int64(max_bits).view(np.float64)


@jit_helper
def _find_first_at_least(values: FloatArray, threshold: float) -> int:
    for j in range(len(values)):
        if values[j] >= threshold:
            return j
    return 0


def ward(points: ArrayLike) -> FloatArray:
    """Return Ward's tree as a SciPy linkage matrix, with heights on the scale of R's ward.D2.

    `points` has shape (n_points, n_dimensions). This is the nearest-neighbour chain algorithm
    (Murtagh, 1983) on centroids; SciPy's stores every distance, which takes quadratic memory.
    """
    centroids = to_coordinates(validate_points(points))
    n = centroids.shape[1]
    # A column for each cluster: its centroid, its size, its height, and one of its points.
    clusters = np.vstack([centroids, np.ones(n), np.zeros(n), np.arange(n)])
    (left, right), heights = np.empty((2, n - 1), np.int64), np.empty(n - 1)
    _merge_clusters(clusters, left, right, heights, np.zeros(n + 1, np.int64), np.empty(n))
    ascending = np.argsort(heights, kind="stable")
    return _build_linkage(left[ascending], right[ascending], heights[ascending])


@jit_kernel
def _merge_clusters(
    clusters: FloatArray,
    left: IntArray,
    right: IntArray,
    heights: FloatArray,
    chain: IntArray,
    costs: FloatArray,
) -> None:
    """Fill in `left`, `right` and `heights`. Unmerged clusters are the first `clusters` columns."""
    centroids, sizes = clusters[:-3], clusters[-3]
    cluster_heights, representatives = clusters[-2], clusters[-1]
    n, chain_length = len(costs), 0
    cost_bits = costs.view(np.int64)  # They sort as the costs do, and their minimum vectorizes.
    for merge in range(n - 1):
        active_count = n - merge
        if chain_length == 0:
            chain[0], chain_length = 0, 1
        while True:
            top = chain[chain_length - 1]
            compute_squared_distances(centroids, top, np.int64(0), costs[:active_count])
            size = sizes[top]
            for j in range(active_count):
                costs[j] *= size * sizes[j] / (size + sizes[j])
            for link in range(chain_length):
                if link != chain_length - 2:
                    costs[chain[link]] = np.inf
            nearest = chain[chain_length - 2] if chain_length > 1 else top
            min_bits = cost_bits[nearest]
            for j in range(active_count):
                min_bits = min(min_bits, cost_bits[j])
            if min_bits < cost_bits[nearest]:
                nearest = 0
                while cost_bits[nearest] != min_bits:
                    nearest += 1
            cost = costs[nearest]
            if chain_length > 1 and nearest == chain[chain_length - 2]:
                break
            chain[chain_length] = nearest
            chain_length += 1
        chain_length -= 2
        kept, freed, last = min(top, nearest), max(top, nearest), active_count - 1
        left[merge], right[merge] = representatives[kept], representatives[freed]
        # Rounding must not put a merge below one of its children.
        heights[merge] = cluster_heights[kept] = max(
            np.sqrt(2 * cost), cluster_heights[kept], cluster_heights[freed]
        )
        sizes[kept] += sizes[freed]
        for axis in range(len(centroids)):
            values = centroids[axis]
            values[kept] += (values[freed] - values[kept]) * sizes[freed] / sizes[kept]
        for row in range(len(clusters)):
            clusters[row, freed] = clusters[row, last]
        for link in range(chain_length):
            if chain[link] == last:
                chain[link] = freed


def _build_linkage(left: IntArray, right: IntArray, heights: FloatArray) -> FloatArray:
    """Return the linkage matrix, shape (n_points - 1, 4), of merges sorted by `heights`.

    `left` and `right` hold the index of any one point on each side of each merge.
    """
    linkage = np.column_stack([left, right, heights, np.zeros(len(heights))])
    _label_merges(linkage, np.arange(2 * len(heights) + 1))
    return linkage


@jit_kernel
def _label_merges(linkage: FloatArray, parents: IntArray) -> None:
    """Replace each side's point with its cluster's node id by union-find, and fill in sizes."""
    n = len(linkage) + 1
    for merge in range(n - 1):
        for side in range(2):
            node = np.int64(linkage[merge, side])
            while parents[node] != node:
                parents[node] = parents[parents[node]]
                node = parents[node]
            parents[node], linkage[merge, side] = n + merge, node
            linkage[merge, 3] += 1 if node < n else linkage[node - n, 3]


def order_leaves(linkage: ArrayLike) -> tuple[IntArray, IntArray]:
    """Return the point indices from left to right, and the merge that joins each to the next."""
    merges = np.array(linkage, np.float64, order="C")
    n = len(merges) + 1
    # The kernel checks no bounds, and callers easily swap the `points` and `linkage` arguments.
    if merges.shape[1:] != (4,) or not np.array_equal(
        np.sort(merges[:, :2], None), np.arange(2 * n - 2)
    ):
        raise ValueError("linkage must be a SciPy linkage matrix, such as diana() returns.")
    starts, joins = np.zeros(2 * n - 1, np.int64), np.zeros(n - 1, np.int64)
    _locate_nodes(merges, starts, joins)
    return starts[:n].argsort(), joins


@jit_kernel
def _locate_nodes(linkage: FloatArray, starts: IntArray, joins: IntArray) -> None:
    n = len(linkage) + 1
    for merge in range(n - 2, -1, -1):
        left, right = np.int64(linkage[merge, 0]), np.int64(linkage[merge, 1])
        starts[left] = starts[n + merge]
        starts[right] = starts[left] + (1 if left < n else linkage[left - n, 3])
        joins[starts[right] - 1] = merge


def cut(linkage: ArrayLike, k: int) -> IntArray:
    """Return labels from 0 to `k` - 1, shape (n_points,), numbered by first appearance."""
    return compute_cuts(linkage, [k])[0]


def compute_cuts(linkage: ArrayLike, cluster_counts: Sequence[int]) -> IntArray:
    """Return `cut` for each of `cluster_counts`, shape (len(cluster_counts), n_points).

    SciPy's `cut_tree` takes quadratic time, and its `fcluster` cannot split tied heights.
    """
    order, joins = order_leaves(linkage)
    cuts = np.empty((len(cluster_counts), len(order)), np.int64)
    for labels, k in zip(cuts, cluster_counts, strict=True):
        if not 1 <= k <= len(order):
            raise ValueError(f"k must be from 1 to the number of points, {len(order)}, got {k}.")
        starts = np.append(0, np.flatnonzero(joins >= len(order) - k) + 1)
        run_labels = np.minimum.reduceat(order, starts).argsort().argsort()
        labels[order] = run_labels.repeat(np.diff(starts, append=len(order)))
    return cuts


def cophenetic_correlation(points: ArrayLike, linkage: FloatArray) -> float:
    """Return the correlation between pairwise distances and the heights at which pairs merge."""
    array, (order, joins) = validate_points(points), order_leaves(linkage)
    if len(array) != len(order):
        raise ValueError(f"linkage has {len(order)} leaves, but points has {len(array)} rows.")
    return _correlate_heights(to_coordinates(array[order]), linkage[joins, 2], np.empty(len(order)))


@jit_kernel
def _correlate_heights(coordinates: FloatArray, heights: FloatArray, buffer: FloatArray) -> float:
    n = len(buffer)
    # Sums of the distances (d), the cophenetic heights (h), their squares and their products.
    sum_d = sum_h = sum_dd = sum_hh = sum_dh = 0.0
    for i in range(n - 1):
        compute_distances(coordinates, i, i + 1, buffer[: n - i - 1])
        height, next_heights = 0.0, heights[i:]
        for j in range(n - i - 1):
            height = max(height, next_heights[j])
            sum_d, sum_dd = sum_d + buffer[j], sum_dd + buffer[j] ** 2
            sum_h, sum_hh, sum_dh = sum_h + height, sum_hh + height**2, sum_dh + buffer[j] * height
    pair_count = n * (n - 1) / 2
    return (sum_dh - sum_d * sum_h / pair_count) / np.sqrt(
        (sum_dd - sum_d * sum_d / pair_count) * (sum_hh - sum_h * sum_h / pair_count)
    )


def compute_structure_coefficient(linkage: FloatArray) -> float:
    """Return Kaufman and Rousseeuw's divisive or agglomerative coefficient, from 0 to 1 (best)."""
    leaf_counts = (linkage[:, :2] <= len(linkage)).sum(axis=1)
    return float(1 - np.average(linkage[:, 2], weights=leaf_counts) / linkage[-1, 2])
