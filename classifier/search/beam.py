"""Beam search with swaps. Each round selects bases: sets of terms to extend with every other term.

The first round extends the best candidates of the configurations that are one term shorter. Each
later round removes a term from the best candidates so far, and tries every replacement.
"""

from collections.abc import Iterable, Iterator, Mapping

from classifier.search.candidates import MAX_RANKING_LENGTH, Ranking, count_candidates

MAX_ROUNDS = 6  # The search ends sooner if no swap is left to try.
BEAM_WIDTHS = {"f": 30, "r": 15}  # The number of best candidates whose figures or ratios swap.
_CANDIDATES_PER_ROUND = 60_000  # For each term type.
_MIN_BASES_PER_ROUND = 3

type Bases = dict[str, list[list[int]]]
"""Bases by the term type, `f` or `r`, that extends them."""


def get_seed_configurations(configuration: str) -> dict[str, str]:
    """Return, for each term type in `configuration`, the configuration with one fewer of it.

    >>> get_seed_configurations("rff")
    {'f': 'rf', 'r': 'ff'}
    """
    term_types = sorted(set(configuration))
    return {term_type: configuration.replace(term_type, "", 1) for term_type in term_types}


def select_initial_bases(seed_rankings: Mapping[str, Ranking], figure_count: int) -> Bases:
    """Return the best candidates of the seed configurations, given by the term type they lack."""
    proposals = (
        (term_type, list(terms))
        for term_type, ranking in seed_rankings.items()
        for _, terms in ranking
    )
    return _select_new_bases(proposals, [], figure_count)


def select_swap_bases(ranking: Ranking, visited_bases: list[list[int]], figure_count: int) -> Bases:
    """Return the best candidates of `ranking` less one term each, except `visited_bases`."""

    def propose_bases() -> Iterator[tuple[str, list[int]]]:
        for rank, (_, terms) in enumerate(ranking):
            for removed in terms:
                if rank < BEAM_WIDTHS[term_type := "f" if removed < figure_count else "r"]:
                    yield term_type, [term for term in terms if term != removed]

    return _select_new_bases(propose_bases(), visited_bases, figure_count)


def estimate_scored_count(configuration: str, figure_count: int, *, with_swaps: bool) -> int:
    """Estimate the candidates that a beam scores. The best candidates share half their bases."""
    total = 0
    for term_type, seed in get_seed_configurations(configuration).items():
        per_round = _get_bases_per_round(term_type, figure_count)
        swap_count = BEAM_WIDTHS[term_type] * configuration.count(term_type) // 2
        base_count = per_round + min(swap_count, per_round * (MAX_ROUNDS - 1)) * with_swaps
        base_count = min(base_count, count_candidates(seed, figure_count))
        total += base_count * count_candidates(term_type, figure_count)
    return total


def _get_bases_per_round(term_type: str, figure_count: int) -> int:
    affordable_count = _CANDIDATES_PER_ROUND // count_candidates(term_type, figure_count)
    return min(MAX_RANKING_LENGTH, max(_MIN_BASES_PER_ROUND, affordable_count))


def _select_new_bases(
    proposals: Iterable[tuple[str, list[int]]], visited_bases: list[list[int]], figure_count: int
) -> Bases:
    bases: Bases = {}
    visited = set(map(tuple, visited_bases))
    for term_type, base in proposals:
        max_count = _get_bases_per_round(term_type, figure_count)
        if tuple(base) not in visited and len(bases.get(term_type, ())) < max_count:
            visited.add(tuple(base))
            bases.setdefault(term_type, []).append(base)
    return bases
