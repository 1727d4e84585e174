"""Bin terms, and score candidates with ONS's random forest: 7 trees of depth 4 on 32 bins."""

from math import ceil, comb, prod, sqrt
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from classifier._numba import jit_kernel
from classifier.search._kernel import (
    BIN_COUNT,
    LEAF_COUNT,
    MAX_DEPTH,
    SPLIT_COUNT,
    TREE_COUNT,
    BootstrapLayout,
    ForestWorkspace,
    score_binned_candidates,
)
from classifier.search._simd import LANE_COUNT
from classifier.search.candidates import decode_terms

type Float32Array = NDArray[np.float32]

MAX_FOREST_FIRMS = 46_000  # The square of a firm count must fit in 31 bits.
DEFAULT_BIN_CACHE_BYTES = 2**27
_VALUES_PER_BINNING_CALL = 2**17  # They stay in the processor's cache.
_QUANTILE_COUNT = 29  # With an edge on each side of zero, they give 32 bins.
_MAX_VALUE = np.float32(1e30)  # Sums of such values still fit in float32.
_EDGE_BELOW_ZERO = -np.finfo(np.float32).tiny


def compute_term_values(terms: ArrayLike, figures: Float32Array) -> Float32Array:
    """Return the values of `terms`, shape (n_terms, n_firms). A ratio to zero is zero.

    `figures` has shape (n_figures, n_firms) and no missing values.
    """
    numerators, denominators = decode_terms(terms, len(figures))
    values = np.empty((len(numerators), figures.shape[1]), np.float32)
    _divide_figures(figures, numerators, denominators, values)
    return values


def bin_values(values: Float32Array) -> NDArray[np.uint8]:
    """Return the bin of each of `values`, shape (n_terms, n_firms).

    Zero has its own bin, and a row's other values share the rest by quantile.
    """
    is_nonzero = values != 0
    sorted_values = np.where(is_nonzero, values, _MAX_VALUE)
    sorted_values.sort(axis=1)
    ranks = np.arange(1, _QUANTILE_COUNT + 1) * np.count_nonzero(is_nonzero, axis=1)[:, None]
    edges = np.zeros((len(values), _QUANTILE_COUNT + 2), np.float32)
    edges[:, 1] = _EDGE_BELOW_ZERO
    edges[:, 2:] = np.take_along_axis(sorted_values, ranks // (_QUANTILE_COUNT + 1), axis=1)
    bins = np.empty(values.shape, np.uint8)
    _count_edges_below(values, edges, bins)
    return bins


@jit_kernel
def _divide_figures(
    figures: Float32Array,
    numerators: NDArray[np.intp],
    denominators: NDArray[np.intp],
    values: Float32Array,
) -> None:
    for term in range(len(numerators)):
        numerator, denominator = figures[numerators[term]], figures[denominators[term]]
        is_figure = denominators[term] < 0
        for firm in range(len(numerator)):
            divisor = np.float32(1) if is_figure else denominator[firm]
            value = min(max(numerator[firm] / divisor, -_MAX_VALUE), _MAX_VALUE)
            values[term, firm] = value if divisor != 0 else np.float32(0)


@jit_kernel
def _count_edges_below(values: Float32Array, edges: Float32Array, bins: NDArray[np.uint8]) -> None:
    for term in range(len(values)):
        for firm in range(values.shape[1]):
            edge_count = 0
            for edge in range(_QUANTILE_COUNT + 2):
                edge_count += values[term, firm] > edges[term, edge]
            bins[term, firm] = edge_count


class ForestScorer:
    """Computes the out-of-bag Brier score of candidates, always on the same bootstrap samples.

    `figures` has shape (n_figures, n_firms) and no missing values; `codes` has shape (n_firms,).
    A score depends only on `random_state` and the set of terms. Terms' bins are cached between
    calls, up to `cache_bytes`.

    >>> figures = np.array([[1, 2] * 20, [5] * 40], np.float32)
    >>> ForestScorer(figures, [0, 1] * 20).score_candidates([[0], [1]]).round(1).tolist()[0]
    0.0
    """

    def __init__(
        self,
        figures: Float32Array,
        codes: ArrayLike,
        random_state: int = 0,
        cache_bytes: int = DEFAULT_BIN_CACHE_BYTES,
    ) -> None:
        _, labels, code_sizes = np.unique(codes, return_inverse=True, return_counts=True)
        firm_count = len(labels)
        if firm_count > MAX_FOREST_FIRMS:
            raise ValueError(
                f"codes must have at most {MAX_FOREST_FIRMS:,} firms, got {firm_count:,}."
            )
        rng = np.random.default_rng(random_state)
        self.bootstraps = rng.integers(firm_count, size=(TREE_COUNT, firm_count))
        self._term_priorities = rng.random((TREE_COUNT, SPLIT_COUNT, 4))
        is_out_of_bag = np.ones((TREE_COUNT, firm_count), bool)
        np.put_along_axis(is_out_of_bag, self.bootstraps, False, axis=1)
        # Sorting firms by out-of-bag count and codes by size makes the kernel's branches regular.
        order = np.argsort(is_out_of_bag.sum(axis=0), kind="stable")
        self._figures = np.ascontiguousarray(figures[:, order], np.float32)
        labels = np.argsort(np.argsort(code_sizes, kind="stable"))[labels[order]]
        self._layout = _build_layout(
            labels, np.argsort(order)[self.bootstraps], is_out_of_bag[:, order]
        )
        self._workspace = _allocate_workspace(self._layout)
        term_count = len(figures) + comb(len(figures), 2)
        width = self._workspace.firm_nodes.shape[2]
        self._bin_cache = _allocate_zeros((min(term_count, cache_bytes // width), width), np.uint8)
        self._cache_rows, self._used_row_count = np.full(term_count, -1, np.int32), 0

    def get_term_orders(self, term_count: int) -> NDArray[np.uint8]:
        """Return the order in which each node tries the sorted terms, (trees, splits, terms)."""
        return np.argsort(self._term_priorities[:, :, :term_count]).astype(np.uint8)

    def score_candidates(self, candidates: ArrayLike) -> NDArray[np.float64]:
        """Return the score of each row of `candidates`, of up to four terms. Lower is better.

        It is fastest if consecutive rows differ in one term.
        """
        candidates = np.sort(candidates, axis=1)
        term_count, scores = candidates.shape[1], np.empty(len(candidates))
        layout = self._layout._replace(term_orders=self.get_term_orders(term_count))
        max_features, capacity = ceil(sqrt(term_count)), len(self._bin_cache)
        caches_all_terms = capacity == len(self._cache_rows)
        step = max(1, len(candidates) if caches_all_terms else capacity // (2 * term_count))
        for start in range(0, len(candidates), step):
            rows = self._cache_bins(candidates[start : start + step])
            score_binned_candidates(
                layout, self._workspace, self._bin_cache, rows, max_features, scores[start:]
            )
        return scores

    def _cache_bins(self, terms: NDArray[Any]) -> NDArray[np.uint32]:
        """Return the rows of `terms` in the bin cache, which is cleared when it is full."""
        missing_terms = np.unique(terms[self._cache_rows[terms] < 0])
        if self._used_row_count + len(missing_terms) > len(self._bin_cache):
            self._cache_rows[:], self._used_row_count, missing_terms = -1, 0, np.unique(terms)
        firm_count = self._figures.shape[1]
        step = max(1, _VALUES_PER_BINNING_CALL // firm_count)
        for start in range(0, len(missing_terms), step):
            batch = missing_terms[start : start + step]
            rows = self._cache_rows[batch] = self._used_row_count + np.arange(len(batch))
            values = compute_term_values(batch, self._figures)
            self._bin_cache[rows, :firm_count] = bin_values(values)
            self._used_row_count += len(batch)
        return self._cache_rows[terms].astype(np.uint32, order="C")


def _allocate_zeros(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Return zeros aligned to a cache line, so that no vector load straddles two."""
    size = prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _pad_to_lanes(count: int) -> int:
    return -(-count // LANE_COUNT) * LANE_COUNT


def _build_layout(
    labels: NDArray[Any], bootstraps: NDArray[Any], is_out_of_bag: NDArray[np.bool_]
) -> BootstrapLayout:
    by_label = np.argsort(labels[bootstraps], axis=1, kind="stable")
    bootstraps = np.take_along_axis(bootstraps, by_label, axis=1)
    counts = np.array(
        [np.bincount(labels[rows], minlength=labels.max() + 1) for rows in bootstraps]
    )
    code_starts = np.pad(np.cumsum(-(-counts // 32), axis=1), ((0, 0), (1, 0)))
    word_starts = np.full((TREE_COUNT, code_starts.max() + 1), len(labels))
    for tree, sizes in enumerate(counts):
        index_in_code = np.arange(len(labels)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        word_starts[tree, : code_starts[tree, -1]] = np.flatnonzero(index_in_code % 32 == 0)
    threshold_masks = _allocate_zeros((BIN_COUNT, BIN_COUNT), np.uint32)
    threshold_masks[np.triu_indices(BIN_COUNT)] = 1
    return BootstrapLayout(
        labels=np.ascontiguousarray(labels, np.uint32),
        bootstraps=np.ascontiguousarray(bootstraps, np.uint32),
        word_starts=np.ascontiguousarray(word_starts, np.uint32),
        code_starts=np.ascontiguousarray(code_starts, np.uint32),
        oob_trees=np.argsort(~is_out_of_bag.T, axis=1, kind="stable").astype(np.uint8, order="C"),
        oob_counts=is_out_of_bag.sum(axis=0).astype(np.uint8),
        term_orders=np.empty((TREE_COUNT, SPLIT_COUNT, 0), np.uint8),
        threshold_masks=threshold_masks,
    )


def _allocate_workspace(layout: BootstrapLayout) -> ForestWorkspace:
    """Return the buffers of a forest, with each tree's bootstrap sample at its root."""
    firm_count, code_count = len(layout.labels), layout.code_starts.shape[1] - 1
    word_count, node_count = layout.word_starts.shape[1] - 1, SPLIT_COUNT + LEAF_COUNT
    padded_firms, padded_codes = _pad_to_lanes(firm_count), _pad_to_lanes(code_count)
    workspace = ForestWorkspace(
        left_bits=_allocate_zeros((4, TREE_COUNT, word_count, BIN_COUNT), np.uint32),
        node_bits=_allocate_zeros((TREE_COUNT, node_count, word_count), np.uint32),
        node_codes=_allocate_zeros((TREE_COUNT, node_count, code_count + 1), np.uint32),
        code_counts=_allocate_zeros((TREE_COUNT, node_count, code_count + 1), np.uint32),
        node_sizes=_allocate_zeros((TREE_COUNT, node_count, 2), np.uint32),
        purities=_allocate_zeros((TREE_COUNT, SPLIT_COUNT, 4), np.float32),
        thresholds=_allocate_zeros((TREE_COUNT, SPLIT_COUNT, 4), np.uint8),
        valid_terms=_allocate_zeros((TREE_COUNT, SPLIT_COUNT), np.uint8),
        split_terms=_allocate_zeros((TREE_COUNT, SPLIT_COUNT), np.uint8),
        firm_nodes=_allocate_zeros((TREE_COUNT, MAX_DEPTH + 1, padded_firms), np.uint8),
        leaf_values=_allocate_zeros((TREE_COUNT, LEAF_COUNT, padded_codes), np.float32),
        leaf_offsets=_allocate_zeros((TREE_COUNT,), np.uint32),
    )
    workspace.node_bits[:, 0] = (1 << np.diff(layout.word_starts).astype(np.int64)) - 1
    for tree in range(TREE_COUNT):
        codes, counts = np.unique(layout.labels[layout.bootstraps[tree]], return_counts=True)
        workspace.node_codes[tree, 0, : len(codes)] = codes
        workspace.code_counts[tree, 0, : len(codes)] = counts
        workspace.node_sizes[tree, 0] = len(codes), firm_count
    return workspace
