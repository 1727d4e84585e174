"""ONS's random forest on bit sets.

A tree's bootstrap sample is packed 32 firms to a word, with separate words for each code. A node is
one such bit set, and a term is 32: the firms at or below each threshold. An AND and a population
count then give a code's left count for all 32 thresholds at once. Consecutive candidates mostly
differ in one term, so a node is recomputed only if its firms or one of its terms changed.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from classifier._numba import jit_helper, jit_kernel
from classifier.search._simd import (
    LANE_COUNT,
    broadcast_scalar,
    convert_to_float,
    count_bits,
    extract_lane,
    find_maximum,
    load_vector,
    select_lanes,
    store_vector,
)

TREE_COUNT, MAX_DEPTH, BIN_COUNT = 7, 4, LANE_COUNT
LEAF_COUNT = 2**MAX_DEPTH
SPLIT_COUNT = LEAF_COUNT - 1  # Node n has the children 2n + 1 and 2n + 2.
_NO_SPLIT = BIN_COUNT - 1  # The threshold that sends every firm left.

UInt32Array = NDArray[np.uint32]
UInt8Array = NDArray[np.uint8]


class BootstrapLayout(NamedTuple):
    """The arrays that are the same for every candidate."""

    labels: UInt32Array  # (firms,)
    bootstraps: UInt32Array  # (trees, firms): each bootstrap sample, sorted by label.
    word_starts: UInt32Array  # (trees, words + 1): each word's first index in `bootstraps`.
    code_starts: UInt32Array  # (trees, codes + 1): each code's first word.
    oob_trees: UInt8Array  # (firms, trees): first the trees for which the firm is out of bag.
    oob_counts: UInt8Array  # (firms,): the number of those trees.
    term_orders: UInt8Array  # (trees, splits, terms): the order in which a node tries the terms.
    threshold_masks: UInt32Array  # (bins, bins): 1 where the row's bin is at most the column's.


class ForestWorkspace(NamedTuple):
    """The forest of the latest candidate."""

    left_bits: UInt32Array  # (terms, trees, words, bins): the firms at or below each threshold.
    node_bits: UInt32Array  # (trees, nodes, words): valid only for the words of `node_codes`.
    node_codes: UInt32Array  # (trees, nodes, codes + 1): the codes present in a node.
    code_counts: UInt32Array  # (trees, nodes, codes + 1): the firm count of each of those.
    node_sizes: UInt32Array  # (trees, nodes, 2): the code count and the firm count.
    purities: NDArray[np.float32]  # (trees, splits, terms): of each term's best split, or 0.
    thresholds: UInt8Array  # (trees, splits, terms): of each term's best split.
    valid_terms: UInt8Array  # (trees, splits): a bit for each term whose best split is current.
    split_terms: UInt8Array  # (trees, splits): the term that a node splits on.
    firm_nodes: UInt8Array  # (trees, depth + 1, firms): every firm's node at each depth.
    leaf_values: NDArray[np.float32]  # (trees, leaves, codes): class probabilities.
    leaf_offsets: UInt32Array  # (trees,): scratch space for one firm's offsets in `leaf_values`.


@jit_helper
def _pack_term_bits(
    layout: BootstrapLayout, workspace: ForestWorkspace, term: int, bins: UInt8Array
) -> None:
    word_count = workspace.node_bits.shape[2]
    for tree in range(TREE_COUNT):
        for word in range(layout.code_starts[tree, -1]):
            bits = broadcast_scalar(np.uint32(0))
            for index in range(layout.word_starts[tree, word], layout.word_starts[tree, word + 1]):
                firm_bin = bins[layout.bootstraps[tree, index]]
                bits = bits + bits + load_vector(layout.threshold_masks, firm_bin * BIN_COUNT)
            offset = ((term * TREE_COUNT + tree) * word_count + word) * BIN_COUNT
            store_vector(workspace.left_bits, offset, bits)


@jit_helper
def _find_split(
    layout: BootstrapLayout, workspace: ForestWorkspace, tree: int, node: int, term: int
) -> None:
    """Minimize Gini impurity by maximizing the sum over both sides of squared counts over size."""
    start = (term * TREE_COUNT + tree) * workspace.node_bits.shape[2] * BIN_COUNT
    zero, one = broadcast_scalar(np.uint32(0)), broadcast_scalar(np.uint32(1))
    left_size = left_squares = right_squares = zero
    for index in range(workspace.node_sizes[tree, node, 0]):
        code, left = workspace.node_codes[tree, node, index], zero
        for word in range(layout.code_starts[tree, code], layout.code_starts[tree, code + 1]):
            members = broadcast_scalar(workspace.node_bits[tree, node, word])
            left_bits = load_vector(workspace.left_bits, start + word * BIN_COUNT)
            left = left + count_bits(left_bits & members)
        right = broadcast_scalar(workspace.code_counts[tree, node, index]) - left
        left_size = left_size + left
        left_squares = left_squares + left * left
        right_squares = right_squares + right * right
    right_size = broadcast_scalar(workspace.node_sizes[tree, node, 1]) - left_size
    left_divisor = convert_to_float(select_lanes(left_size == zero, one, left_size))
    right_divisor = convert_to_float(select_lanes(right_size == zero, one, right_size))
    purity = convert_to_float(left_squares) / left_divisor
    purity = purity + convert_to_float(right_squares) / right_divisor
    best_purity, threshold = find_maximum(purity)
    has_gain = best_purity > extract_lane(purity, _NO_SPLIT)
    workspace.purities[tree, node, term] = best_purity if has_gain else np.float32(0)
    workspace.thresholds[tree, node, term] = threshold if has_gain else _NO_SPLIT


@jit_helper
def _select_split_term(
    layout: BootstrapLayout, workspace: ForestWorkspace, tree: int, node: int, max_features: int
) -> int:
    """Return the best of the node's first `max_features` terms, or a later one if none splits."""
    best_term, best_purity = 0, np.float32(-1)
    for attempt in range(layout.term_orders.shape[2]):
        if attempt >= max_features and best_purity > 0:
            break
        term = int(layout.term_orders[tree, node, attempt])
        if not workspace.valid_terms[tree, node] >> term & 1:
            _find_split(layout, workspace, tree, node, term)
            workspace.valid_terms[tree, node] |= 1 << term
        if workspace.purities[tree, node, term] > best_purity:
            best_term, best_purity = term, workspace.purities[tree, node, term]
    return best_term


@jit_helper
def _partition_node(
    layout: BootstrapLayout, workspace: ForestWorkspace, tree: int, node: int, term: int
) -> None:
    """Partition the node's bootstrap sample between its children."""
    threshold, left, right = workspace.thresholds[tree, node, term], 2 * node + 1, 2 * node + 2
    left_codes = right_codes = left_firms = np.uint32(0)
    for index in range(workspace.node_sizes[tree, node, 0]):
        code, left_count = workspace.node_codes[tree, node, index], np.uint32(0)
        for word in range(layout.code_starts[tree, code], layout.code_starts[tree, code + 1]):
            members = workspace.node_bits[tree, node, word]
            left_members = np.uint32(members & workspace.left_bits[term, tree, word, threshold])
            workspace.node_bits[tree, left, word] = left_members
            workspace.node_bits[tree, right, word] = members ^ left_members
            left_count = np.uint32(left_count + count_bits(left_members))
        right_count = np.uint32(workspace.code_counts[tree, node, index] - left_count)
        # Always written, and kept only if the index advances: a branch would be mispredicted.
        workspace.node_codes[tree, left, left_codes] = code
        workspace.node_codes[tree, right, right_codes] = code
        workspace.code_counts[tree, left, left_codes] = left_count
        workspace.code_counts[tree, right, right_codes] = right_count
        left_codes = np.uint32(left_codes + np.uint32(left_count > 0))
        right_codes = np.uint32(right_codes + np.uint32(right_count > 0))
        left_firms = np.uint32(left_firms + left_count)
    workspace.node_sizes[tree, left, 0] = left_codes
    workspace.node_sizes[tree, right, 0] = right_codes
    workspace.node_sizes[tree, left, 1] = left_firms
    workspace.node_sizes[tree, right, 1] = workspace.node_sizes[tree, node, 1] - left_firms


@jit_helper
def _route_firms(
    workspace: ForestWorkspace, tree: int, depth: int, node: int, bins: UInt8Array, threshold: int
) -> None:
    """Move every firm at `node`, in or out of bag, to one of its children."""
    width = workspace.firm_nodes.shape[2]
    offset = (tree * (MAX_DEPTH + 1) + depth) * width
    node_vector = broadcast_scalar(np.uint8(node))
    thresholds = broadcast_scalar(np.uint8(threshold))
    left, right = broadcast_scalar(np.uint8(2 * node + 1)), broadcast_scalar(np.uint8(2 * node + 2))
    for firm in range(0, width, LANE_COUNT):
        child = select_lanes(load_vector(bins, firm) > thresholds, right, left)
        previous = load_vector(workspace.firm_nodes, offset + width + firm)
        is_at_node = load_vector(workspace.firm_nodes, offset + firm) == node_vector
        updated = select_lanes(is_at_node, child, previous)
        store_vector(workspace.firm_nodes, offset + width + firm, updated)


@jit_helper
def _fill_leaf(workspace: ForestWorkspace, tree: int, node: int) -> None:
    leaf, width = np.uint32(node - SPLIT_COUNT), workspace.leaf_values.shape[2]
    for code in range(0, width, LANE_COUNT):
        offset = (tree * LEAF_COUNT + leaf) * width + code
        store_vector(workspace.leaf_values, offset, broadcast_scalar(np.float32(0)))
    weight = np.float32(1) / np.float32(workspace.node_sizes[tree, node, 1])
    for index in range(workspace.node_sizes[tree, node, 0]):
        probability = np.float32(workspace.code_counts[tree, node, index]) * weight
        workspace.leaf_values[tree, leaf, workspace.node_codes[tree, node, index]] = probability


@jit_helper
def _compute_oob_brier(layout: BootstrapLayout, workspace: ForestWorkspace) -> float:
    """Return the mean of |p - y|² = |p|² - 2 p[label] + 1 over the out-of-bag firms."""
    width, zero = workspace.leaf_values.shape[2], broadcast_scalar(np.float32(0))
    total, scored_count, firm, firm_count = 0.0, 0, 0, len(layout.labels)
    while firm < firm_count:
        # A run of firms with equal out-of-bag counts, short enough to sum in float32.
        oob_count, run_start, squares, true_class_sum = layout.oob_counts[firm], firm, zero, 0.0
        while firm < min(firm_count, run_start + 256) and layout.oob_counts[firm] == oob_count:
            vote_sum, true_class = zero, np.float32(0)
            for vote in range(oob_count):
                tree = layout.oob_trees[firm, vote]
                leaf = np.uint8(workspace.firm_nodes[tree, MAX_DEPTH, firm] - SPLIT_COUNT)
                workspace.leaf_offsets[vote] = row = (tree * LEAF_COUNT + leaf) * width
                vote_sum = vote_sum + load_vector(workspace.leaf_values, row)
                true_class += workspace.leaf_values[tree, leaf, layout.labels[firm]]
            squares = squares + vote_sum * vote_sum
            true_class_sum += float(true_class)
            for code in range(LANE_COUNT, width, LANE_COUNT):
                vote_sum = zero
                for vote in range(oob_count):
                    offset = workspace.leaf_offsets[vote] + code
                    vote_sum = vote_sum + load_vector(workspace.leaf_values, offset)
                squares = squares + vote_sum * vote_sum
            firm += 1
        if oob_count:
            squared_norm = 0.0
            for code in range(LANE_COUNT):
                squared_norm += extract_lane(squares, code)
            run_length = firm - run_start
            mean_norm = squared_norm / (oob_count * oob_count)
            total += mean_norm - 2 * true_class_sum / oob_count + run_length
            scored_count += run_length
    return max(0.0, total / scored_count)


@jit_kernel
def score_binned_candidates(
    layout: BootstrapLayout,
    workspace: ForestWorkspace,
    bins: UInt8Array,
    candidates: UInt32Array,
    max_features: int,
    scores: NDArray[Any],
) -> None:
    """Fill `scores`. Each row of `candidates` has the row indices of its terms in `bins`."""
    for candidate in range(len(candidates)):
        changed_terms = 0
        for term in range(candidates.shape[1]):
            if candidate == 0 or candidates[candidate, term] != candidates[candidate - 1, term]:
                _pack_term_bits(layout, workspace, term, bins[candidates[candidate, term]])
                changed_terms |= 1 << term
        for tree in range(TREE_COUNT):
            changed_nodes = np.intp(candidate == 0)  # One bit per node.
            for depth in range(MAX_DEPTH):
                for node in range((1 << depth) - 1, (2 << depth) - 1):
                    is_stale = changed_nodes >> node & 1
                    workspace.valid_terms[tree, node] &= 0 if is_stale else ~changed_terms
                    term = _select_split_term(layout, workspace, tree, node, max_features)
                    has_new_term = term != workspace.split_terms[tree, node]
                    if not (is_stale or changed_terms >> term & 1 or has_new_term):
                        continue
                    workspace.split_terms[tree, node] = term
                    changed_nodes |= 3 << 2 * node + 1
                    _partition_node(layout, workspace, tree, node, term)
                    threshold = workspace.thresholds[tree, node, term]
                    term_bins = bins[candidates[candidate, term]]
                    _route_firms(workspace, tree, depth, node, term_bins, threshold)
            for node in range(SPLIT_COUNT, SPLIT_COUNT + LEAF_COUNT):
                if changed_nodes >> node & 1:
                    _fill_leaf(workspace, tree, node)
        scores[candidate] = _compute_oob_brier(layout, workspace)
