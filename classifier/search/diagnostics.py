"""What a search shows about the survey: its most useful figures, and the codes it confuses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from classifier.search._kernel import BIN_COUNT
from classifier.search.candidates import decode_terms
from classifier.search.forest import Float32Array, bin_values
from classifier.search.planner import SearchState

TOP_CANDIDATE_COUNT = 20  # Of each configuration, for the figures' usage.
MIN_SEPARATION_ACCURACY = 0.7  # Balanced accuracy, where chance is 0.5.
MIN_FIRMS_PER_CODE = 10
_MAX_COMPARED_CODES = 100
_FOLD_COUNT = 5


@dataclass(frozen=True)
class FigureUsage:
    figure_index: int
    usage_ratio: float  # The fraction of the top candidates that use it, alone or in a ratio.
    single_rank: int | None  # Its rank in the configuration `f`, if it is in that ranking.


@dataclass(frozen=True)
class PairSeparation:
    codes: tuple[str, str]
    firm_counts: tuple[int, int]
    term_index: int  # The row of `values` that best separates all firms of the two codes.
    accuracy: float


def rank_figures(states: Sequence[SearchState], figure_count: int) -> list[FigureUsage]:
    """Return the figures in the top candidates of one level's `states`, the most used first."""
    [single_ranking] = [state.ranking for state in states if state.configuration == "f"]
    single_ranks = {terms[0]: rank for rank, (_, terms) in enumerate(single_ranking, start=1)}
    top_candidates = [
        terms
        for state in states
        if state.is_requested
        for _, terms in state.ranking[:TOP_CANDIDATE_COUNT]
    ]
    usage_counts = np.zeros(figure_count)
    for terms in top_candidates:
        figure_indices = np.unique(decode_terms(terms, figure_count))
        usage_counts[figure_indices[figure_indices >= 0]] += 1
    usages = [
        FigureUsage(
            index, float(usage_counts[index] / len(top_candidates)), single_ranks.get(index)
        )
        for index in np.flatnonzero(usage_counts).tolist()
    ]
    return sorted(usages, key=lambda usage: (-usage.usage_ratio, usage.single_rank or figure_count))


def measure_separations(values: Float32Array, codes: NDArray[np.str_]) -> list[PairSeparation]:
    """Return the balanced accuracy of the best single split for each pair of codes, largest first.

    `values` has shape (n_terms, n_firms) and `codes` has shape (n_firms,). Among hundreds of terms
    one separates a few firms by chance, so the term and threshold are chosen by cross-validation.
    """
    unique_codes, code_sizes = np.unique(codes[codes != ""], return_counts=True)
    largest = np.sort(np.argsort(-code_sizes, kind="stable")[:_MAX_COMPARED_CODES])
    largest = largest[code_sizes[largest] >= MIN_FIRMS_PER_CODE]
    if len(largest) < 2:
        return []
    names, sizes = unique_codes[largest].tolist(), code_sizes[largest].tolist()
    bins = bin_values(values) + BIN_COUNT * np.arange(len(values), dtype=np.int32)[:, None]
    # Shape (n_codes, n_folds, n_splits), where a split is one threshold of one term.
    counts = np.array([_count_cumulatively(bins[:, codes == name]) for name in names], np.float32)
    totals = counts.sum(axis=1, keepdims=True)
    train_cdf = (totals - counts) / (totals - counts)[:, :, -1:]
    test_cdf, full_cdf = counts / totals[:, :, -1:], totals[:, 0] / totals[:, 0, -1:]
    folds, fold_weights = np.arange(_FOLD_COUNT), test_cdf[:, :, -1]
    pairs = []
    for a, b in zip(*np.triu_indices(len(names), 1), strict=True):
        differences = train_cdf[a] - train_cdf[b]
        splits = np.abs(differences).argmax(axis=1)
        left_a, left_b = test_cdf[a, folds, splits], test_cdf[b, folds, splits]
        recalls = np.where(
            differences[folds, splits] > 0,
            left_a + fold_weights[b] - left_b,
            fold_weights[a] - left_a + left_b,
        )
        term_index = int(np.abs(full_cdf[a] - full_cdf[b]).argmax() // BIN_COUNT)
        accuracy = float(recalls.sum() / 2)
        pairs.append(
            PairSeparation((names[a], names[b]), (sizes[a], sizes[b]), term_index, accuracy)
        )
    return sorted(pairs, key=lambda pair: (-min(pair.firm_counts), -max(pair.firm_counts)))


def _count_cumulatively(bins: NDArray[np.int32]) -> NDArray[np.intp]:
    """Return the firms at or below each threshold, shape (n_folds, n_terms * BIN_COUNT)."""
    counts = [
        np.bincount(bins[:, fold::_FOLD_COUNT].ravel(), minlength=len(bins) * BIN_COUNT)
        for fold in range(_FOLD_COUNT)
    ]
    return np.reshape(counts, (_FOLD_COUNT, -1, BIN_COUNT)).cumsum(axis=2).reshape(_FOLD_COUNT, -1)
