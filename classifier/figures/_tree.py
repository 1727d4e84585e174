"""Decision trees on ranks as flat arrays, and the builder of one tree by Gini impurity.

scikit-learn sorts the rows at each node and visits every class at each threshold. With a few dozen
ranks and hundreds of classes, counting is many times faster. Most ranks are ZERO_RANK, so only the
rows on the other side of a threshold are counted.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from classifier._numba import jit_helper, jit_kernel
from classifier.data import FloatArray, IndexArray
from classifier.figures.preprocessing import MAX_RANK_OFFSET, ZERO_RANK, RankArray
from classifier.serialization import StoredKeys

UIntArray = NDArray[np.uint32]

_MAX_COMPARISON_SORT_SIZE = 8
"""Up to this many keys, pairwise comparison is faster than a counting sort."""
_LABEL_BITS = 24
_LABEL_MASK = 2**_LABEL_BITS - 1


class TreeArrays(NamedTuple):
    """The trees of the forest or of XGBoost.

    From node i a row goes to `left_child[i]`, or to the node after that if its `feature[i]` exceeds
    `threshold[i]`. A leaf has `left_child` 0, and the entries of `leaf_label` and `leaf_value` from
    `leaf_start[i]` to `leaf_start[i + 1]`.
    """

    root: UIntArray
    feature: UIntArray
    threshold: RankArray
    left_child: UIntArray
    leaf_start: UIntArray
    leaf_label: UIntArray
    leaf_value: FloatArray

    @classmethod
    def from_trees(cls, trees: Sequence[TreeArrays]) -> TreeArrays:
        """Concatenate single trees, each of which has its root at node 0."""
        node_counts = [len(tree.left_child) for tree in trees]
        roots = np.cumsum([0, *node_counts[:-1]]).astype(np.uint32)
        merged = cls(*map(np.concatenate, zip(*trees, strict=True)))
        left_child = merged.left_child + (merged.left_child > 0) * np.repeat(roots, node_counts)
        starts = np.cumsum(np.concatenate([[0], *(np.diff(tree.leaf_start) for tree in trees)]))
        return merged._replace(
            root=roots, left_child=left_child, leaf_start=starts.astype(np.uint32)
        )

    def sum_leaf_values(self, ranks: RankArray, label_count: int) -> FloatArray:
        """Return the sum over the trees, shape (n_samples, label_count)."""
        sums = np.zeros((len(ranks), label_count), np.float32)
        _add_leaf_values(ranks, sums, *np.empty((2, len(ranks)), np.uint32), *self)
        return sums


TREE_KEYS = StoredKeys(
    TreeArrays,
    root="root",
    feature="column",
    threshold="cut",
    left_child="left",
    leaf_start="start",
    leaf_label="label",
    leaf_value="vote",
)


@jit_kernel
def _add_leaf_values(
    ranks: RankArray,
    sums: FloatArray,
    row_nodes: UIntArray,
    active_rows: UIntArray,
    roots: UIntArray,
    feature: UIntArray,
    threshold: RankArray,
    left_child: UIntArray,
    leaf_start: UIntArray,
    leaf_label: UIntArray,
    leaf_value: FloatArray,
) -> None:
    for root in roots:
        for row in range(len(ranks)):
            row_nodes[row], active_rows[row] = root, row
        # All rows descend one level at a time, which avoids branch mispredictions.
        active_count = len(ranks) if left_child[root] else 0
        while active_count:
            next_count = np.uint32(0)
            for index in range(active_count):
                active_row = active_rows[index]
                node = row_nodes[active_row]
                goes_right = ranks[active_row, feature[node]] > threshold[node]
                node = np.uint32(left_child[node] + goes_right)
                row_nodes[active_row], active_rows[next_count] = node, active_row
                next_count = np.uint32(next_count + (left_child[node] > 0))
            active_count = int(next_count)
        for row in range(len(ranks)):
            for entry in range(leaf_start[row_nodes[row]], leaf_start[row_nodes[row] + 1]):
                sums[row, leaf_label[entry]] += leaf_value[entry]


class TreeParams(NamedTuple):
    max_features: int
    """The features tried at a node; more if none of them can be split."""
    min_samples_leaf: int
    use_random_splits: bool
    """Try one random threshold per feature, as extra trees do, instead of all."""


class _Nodes(NamedTuple):
    """As in `TreeArrays`. A node's rows are those from `start` to `end`."""

    feature: UIntArray
    threshold: RankArray
    left_child: UIntArray
    start: UIntArray
    end: UIntArray


class _NodeWorkspace(NamedTuple):
    labels: UIntArray
    """The labels of the node's rows."""
    label_counts: UIntArray
    side_counts: UIntArray
    """The label counts on one side of a threshold."""
    keys: UIntArray
    """Ranks and labels, each pair packed into one integer."""
    sorted_keys: UIntArray
    histogram: UIntArray


def build_tree(
    columns: RankArray, y: IndexArray, sample: IndexArray, params: TreeParams, seed: int
) -> TreeArrays:
    """Build a tree on the rows `sample`, which may repeat. `columns` is (n_features, n_samples)."""
    rows, label_count = np.sort(sample).astype(np.uint32), int(y.max()) + 1
    feature, left_child, start, end = np.zeros((4, 2 * len(rows)), np.uint32)
    nodes = _Nodes(feature, np.zeros(len(feature), np.uint8), left_child, start, end)
    shape = len(_NodeWorkspace._fields), max(len(rows), label_count, 256)
    workspace = _NodeWorkspace(*np.zeros(shape, np.uint32))
    order = np.arange(len(columns), dtype=np.uint32)
    count = _split_nodes(columns, y.astype(np.uint32), rows, order, params, seed, nodes, workspace)

    leaves, sizes = np.flatnonzero(left_child[:count] == 0), end - start
    leaves = leaves[np.argsort(start[leaves])]
    pairs = np.repeat(leaves, sizes[leaves]) * label_count + y[rows]
    pairs, pair_counts = np.unique(pairs, return_counts=True)
    pair_nodes, pair_labels = np.divmod(pairs, label_count)
    return TreeArrays(
        root=np.zeros(1, np.uint32),
        feature=feature[:count],
        threshold=nodes.threshold[:count],
        left_child=left_child[:count],
        leaf_start=np.searchsorted(pair_nodes, np.arange(count + 1)).astype(np.uint32),
        leaf_label=pair_labels.astype(np.uint32),
        leaf_value=(pair_counts / sizes[pair_nodes]).astype(np.float32),
    )


@jit_kernel
def _split_nodes(
    columns: RankArray,
    y: UIntArray,
    all_rows: UIntArray,
    feature_order: UIntArray,
    params: TreeParams,
    seed: int,
    nodes: _Nodes,
    workspace: _NodeWorkspace,
) -> int:
    """Fill `nodes` breadth first, reordering `all_rows`, and return the node count."""
    np.random.seed(seed)
    nodes.end[0], count, min_leaf = len(all_rows), 1, params.min_samples_leaf
    for node in range(len(nodes.left_child)):
        if node == count:
            break
        rows = all_rows[nodes.start[node] : nodes.end[node]]
        squares, best_purity = 0, 0.0
        for index in range(len(rows)):
            workspace.labels[index] = label = y[rows[index]]
            squares += 2 * workspace.label_counts[label] + 1
            workspace.label_counts[label] += 1
        can_split = squares < len(rows) ** 2 and len(rows) >= 2 * min_leaf
        for attempt in range(len(feature_order) if can_split else 0):
            if attempt >= params.max_features and best_purity > 0:
                break
            other = attempt + _draw_integer(len(feature_order) - attempt)
            feature = feature_order[other]
            feature_order[other], feature_order[attempt] = feature_order[attempt], feature
            ranks = columns[feature]
            if params.use_random_splits:
                purity, threshold = _draw_split(ranks, rows, squares, min_leaf, workspace)
            else:
                purity, threshold = _find_best_split(ranks, rows, squares, min_leaf, workspace)
            if purity > best_purity:
                best_purity, nodes.feature[node], nodes.threshold[node] = purity, feature, threshold
        for index in range(len(rows)):
            workspace.label_counts[workspace.labels[index]] = 0
        if best_purity > 0:
            ranks = columns[nodes.feature[node]]
            left_count = _partition_rows(ranks, nodes.threshold[node], rows, workspace.keys)
            nodes.start[count], nodes.end[count + 1] = nodes.start[node], nodes.end[node]
            nodes.start[count + 1] = nodes.end[count] = nodes.start[node] + left_count
            nodes.left_child[node], count = count, count + 2
    return count


@jit_helper
def _draw_integer(limit: int) -> int:
    return int(np.random.random() * limit)


@jit_helper
def _partition_rows(ranks: RankArray, threshold: int, rows: UIntArray, buffer: UIntArray) -> int:
    """Stably move the rows at or below `threshold` to the front, and return their count."""
    left_count = right_count = 0
    for row in rows:
        rows[left_count] = buffer[right_count] = row
        left_count += int(ranks[row] <= threshold)
        right_count += int(ranks[row] > threshold)
    for index in range(right_count):
        rows[left_count + index] = buffer[index]
    return left_count


@jit_helper
def _draw_split(
    ranks: RankArray, rows: UIntArray, squares: int, min_leaf: int, workspace: _NodeWorkspace
) -> tuple[float, int]:
    """Return the purity of a random threshold, or 0 if it is not allowed, and the threshold.

    `squares` is the sum of the squared `label_counts`. The purity is that sum on each side of the
    threshold, divided by the side's row count, and added up.
    """
    min_rank, max_rank, size = 255, 0, len(rows)
    for index in range(size):
        workspace.keys[index] = rank = ranks[rows[index]]
        min_rank, max_rank = min(min_rank, rank), max(max_rank, rank)
    if min_rank == max_rank:
        return 0.0, 0
    threshold, side_size = min_rank + _draw_integer(max_rank - min_rank), 0
    for index in range(size):
        workspace.sorted_keys[np.uint32(side_size)] = workspace.labels[index]
        side_size += (workspace.keys[index] > threshold) == (threshold >= ZERO_RANK)
    if min(side_size, size - side_size) < min_leaf:
        return 0.0, 0
    side_squares = cross_sum = 0
    for label in workspace.sorted_keys[:side_size]:
        side_squares += 2 * workspace.side_counts[label] + 1
        cross_sum += workspace.label_counts[label]
        workspace.side_counts[label] += 1
    for label in workspace.sorted_keys[:side_size]:
        workspace.side_counts[label] = 0
    other_squares = squares - 2 * cross_sum + side_squares
    return side_squares / side_size + other_squares / (size - side_size), threshold


@jit_helper
def _find_best_split(
    ranks: RankArray, rows: UIntArray, squares: int, min_leaf: int, workspace: _NodeWorkspace
) -> tuple[float, int]:
    """As `_draw_split`, for the purest threshold. It scans from each end towards ZERO_RANK."""
    size, key_count = len(rows), 0
    for index in range(size):
        row_rank = ranks[rows[index]]
        workspace.keys[np.uint32(key_count)] = row_rank << _LABEL_BITS | workspace.labels[index]
        key_count += row_rank != ZERO_RANK
    _sort_keys(workspace.keys[:key_count], workspace)
    best_purity, threshold = 0.0, 0
    for direction in (1, -1):
        keys = workspace.sorted_keys[:key_count][::direction]
        side_size = side_squares = cross_sum = 0
        for key in keys:
            rank, label = key >> _LABEL_BITS, np.uint32(key & _LABEL_MASK)
            if (ZERO_RANK - rank) * direction < 0:
                break
            side_squares += 2 * workspace.side_counts[label] + 1
            cross_sum += workspace.label_counts[label]
            workspace.side_counts[label] += 1
            side_size += 1
            next_rank = keys[side_size] >> _LABEL_BITS if side_size < key_count else ZERO_RANK
            next_rank = min(next_rank, ZERO_RANK) if direction > 0 else max(next_rank, ZERO_RANK)
            other_squares = squares - 2 * cross_sum + side_squares
            purity = side_squares / side_size + other_squares / (size - side_size)
            is_allowed = (next_rank != rank) & (min(side_size, size - side_size) >= min_leaf)
            if (purity > best_purity) & is_allowed:
                best_purity, threshold = purity, (rank + next_rank) // 2
        for key in keys[:side_size]:
            workspace.side_counts[np.uint32(key & _LABEL_MASK)] = 0
    return best_purity, threshold


@jit_helper
def _sort_keys(keys: UIntArray, workspace: _NodeWorkspace) -> None:
    """Write `keys` to `workspace.sorted_keys` in order of rank."""
    if len(keys) <= _MAX_COMPARISON_SORT_SIZE:
        for index in range(len(keys)):
            sorted_index = 0
            for other in range(len(keys)):
                sorted_index += keys[other] < keys[index] + (other < index)
            workspace.sorted_keys[sorted_index] = keys[index]
        return
    for rank in range(ZERO_RANK - MAX_RANK_OFFSET, ZERO_RANK + MAX_RANK_OFFSET + 2):
        workspace.histogram[rank] = 0
    for key in keys:
        workspace.histogram[(key >> _LABEL_BITS) + 1] += 1
    for rank in range(ZERO_RANK - MAX_RANK_OFFSET, ZERO_RANK + MAX_RANK_OFFSET):
        workspace.histogram[rank + 1] += workspace.histogram[rank]
    for key in keys:
        workspace.sorted_keys[workspace.histogram[key >> _LABEL_BITS]] = key
        workspace.histogram[key >> _LABEL_BITS] += 1
