"""Terms, configurations and candidates, numbered so that an index range is a unit of work.

Of F figures, term i < F is figure i, and the terms from F on are the ratios of an earlier figure to
a later one. A candidate is a set of terms. Its configuration has an `f` for each figure and an `r`
for each ratio.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from heapq import nsmallest
from math import comb, factorial

import numpy as np
from numpy.typing import ArrayLike, NDArray

CONFIGURATIONS = {
    "f": "One figure",
    "ff": "Two figures",
    "fff": "Three figures",
    "r": "One ratio",
    "rf": "A ratio and a figure",
    "rff": "A ratio and two figures",
    "rr": "Two ratios",
    "rrff": "Two ratios and two figures",
}
MAX_RANKING_LENGTH = 200
_CANDIDATES_PER_CALL = 50_000

type Ranking = list[tuple[float, tuple[int, ...]]]
"""Candidates as (score, sorted terms), in ascending order of score."""
type Scorer = Callable[[NDArray[np.int64]], NDArray[np.float64]]
"""Maps terms of shape (n_candidates, n_terms) to scores of shape (n_candidates,)."""


def decode_terms(terms: ArrayLike, figure_count: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the figure index of each term's numerator and denominator; -1 if it is no ratio."""
    terms = np.asarray(terms, np.intp)
    ratio_indices = np.maximum(terms - figure_count, 0)
    denominators = ((1 + np.sqrt(1 + 8 * ratio_indices)) // 2).astype(np.intp)
    numerators = ratio_indices - denominators * (denominators - 1) // 2
    is_figure = terms < figure_count
    return np.where(is_figure, terms, numerators), np.where(is_figure, -1, denominators)


def get_term_names(terms: Sequence[int], figure_names: Sequence[str]) -> list[str]:
    """Return the names of `terms`, ratios first as in a configuration's name.

    >>> get_term_names([1, 4], ["loans", "fees", "assets"])
    ['loans/assets', 'fees']
    """
    sorted_terms = sorted(terms, key=lambda term: (term < len(figure_names), term))
    return [
        figure_names[numerator] + (f"/{figure_names[denominator]}" if denominator >= 0 else "")
        for numerator, denominator in zip(
            *decode_terms(sorted_terms, len(figure_names)), strict=True
        )
    ]


def count_candidates(configuration: str, figure_count: int) -> int:
    """Return the size of `configuration`. A candidate may use a figure in several terms.

    >>> count_candidates("fff", 250), count_candidates("rrff", 11)
    (2573000, 81675)
    """
    ratio_choices = comb(comb(figure_count, 2), configuration.count("r"))
    return ratio_choices * comb(figure_count, configuration.count("f"))


def decode_candidates(
    configuration: str, figure_count: int, indices: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Return the terms of the candidates at `indices`, shape (n_candidates, n_terms).

    Consecutive candidates mostly differ in one term, which the forest's kernel exploits.
    """
    figure_terms, ratio_terms = configuration.count("f"), configuration.count("r")
    ratio_ranks, figure_ranks = np.divmod(indices, comb(figure_count, figure_terms))
    figures = _unrank_combinations(figure_ranks, figure_count, figure_terms)
    ratios = _unrank_combinations(ratio_ranks, comb(figure_count, 2), ratio_terms)
    return np.column_stack(figures + [figure_count + ratio for ratio in ratios])


def _unrank_combinations(
    ranks: NDArray[np.int64], item_count: int, size: int
) -> list[NDArray[np.int64]]:
    """Invert the combinatorial number system: a rank is the sum of comb(item_k, k)."""
    items = []
    for k in range(size, 0, -1):
        binomials = np.prod(np.arange(item_count)[:, None] - np.arange(k), axis=1) // factorial(k)
        items.append(np.searchsorted(binomials, ranks, "right") - 1)
        ranks = ranks - binomials[items[-1]]
    return items


def merge_rankings(rankings: Iterable[Ranking]) -> Ranking:
    """Return the best distinct candidates. Terms break ties, so the order of merging is free."""
    merged: Ranking = []
    for ranking in rankings:
        entries = {*merged, *((score, tuple(terms)) for score, terms in ranking)}
        merged = nsmallest(MAX_RANKING_LENGTH, entries)
    return merged


@dataclass(frozen=True)
class CandidateBatch:
    """The index range [`start`, `stop`) of each of `bases` combined with each `extension`.

    `extension` is the configuration of the terms that are added to a base. An enumeration has one
    empty base, and its extension is the whole configuration.
    """

    level: int
    configuration: str
    extension: str
    start: int
    stop: int
    bases: list[list[int]] = field(default_factory=lambda: [[]])

    @property
    def state_key(self) -> tuple[int, str]:
        return self.level, self.configuration

    def split_evenly(self, max_size: int, figure_count: int) -> Iterator[CandidateBatch]:
        """Yield batches of at most `max_size` candidates, each with only the bases that it uses."""
        per_base, size = count_candidates(self.extension, figure_count), self.stop - self.start
        part_count = -(-size // max_size)
        for part in range(part_count):
            start, stop = (self.start + size * bound // part_count for bound in (part, part + 1))
            first_base = start // per_base
            bases, offset = self.bases[first_base : -(-stop // per_base)], first_base * per_base
            yield replace(self, start=start - offset, stop=stop - offset, bases=bases)

    def rank_candidates(self, scorer: Scorer, figure_count: int) -> tuple[Ranking, int]:
        """Return the best candidates and the number scored, skipping those that repeat a term."""
        ranking: Ranking = []
        scored_count, bases = 0, np.array(self.bases, np.int64)
        per_base = count_candidates(self.extension, figure_count)
        for start in range(self.start, self.stop, _CANDIDATES_PER_CALL):
            indices = np.arange(start, min(start + _CANDIDATES_PER_CALL, self.stop))
            base_indices, extension_indices = np.divmod(indices, per_base)
            extensions = decode_candidates(self.extension, figure_count, extension_indices)
            terms = np.sort(np.hstack([bases[base_indices], extensions]))
            terms = terms[(np.diff(terms) > 0).all(axis=1)]
            ranking = merge_rankings([ranking, _select_best(scorer(terms), terms)])
            scored_count += len(terms)
        return ranking, scored_count


def _select_best(scores: NDArray[np.float64], terms: NDArray[np.int64]) -> Ranking:
    # A candidate can be reached from as many bases as it has terms, so keep room for duplicates.
    max_count = MAX_RANKING_LENGTH * terms.shape[1]
    if len(scores) > max_count:
        best = np.flatnonzero(scores <= np.partition(scores, max_count)[max_count])
        best = best[np.lexsort([*terms[best].T[::-1], scores[best]])[:max_count]]
        scores, terms = scores[best], terms[best]
    return list(zip(scores.tolist(), map(tuple, terms.tolist()), strict=True))
