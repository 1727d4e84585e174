"""Choose enumeration or beam search for each configuration, and plan the rounds of batches.

Costs come from a formula and never from a clock, so the same firms and budget give the same plan on
any machine. The batches of a round may be scored anywhere and in any order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from classifier.hierarchy import CodeTree, count_digits
from classifier.search import beam
from classifier.search.candidates import (
    CandidateBatch,
    Ranking,
    Scorer,
    count_candidates,
    merge_rankings,
)

DEFAULT_BUDGET_SECONDS = 120.0
"""CPU time that all of a search's enumerations may take together."""


@dataclass
class SearchState:
    """The plan and progress of the search for one configuration at one level.

    All times are CPU seconds of one core.
    """

    level: int
    configuration: str
    is_requested: bool  # Otherwise it only seeds the beam of a larger configuration.
    candidate_count: int
    is_exhaustive: bool
    seconds_per_candidate: float
    estimated_seconds: float
    round_count: int = 0
    is_done: bool = False
    visited_bases: list[list[int]] = field(default_factory=list)
    scored_count: int = 0
    elapsed_seconds: float = 0.0
    ranking: Ranking = field(default_factory=list)

    @property
    def key(self) -> tuple[int, str]:
        return self.level, self.configuration

    @property
    def enumeration_seconds(self) -> float:
        return self.candidate_count * self.seconds_per_candidate

    def record_batch(self, ranking: Ranking, scored_count: int, seconds: float = 0) -> None:
        """Add the result of one batch."""
        self.ranking = merge_rankings([self.ranking, ranking])
        self.scored_count += scored_count
        self.elapsed_seconds += seconds


def get_levels(tree: CodeTree) -> list[int]:
    """Return the levels of `tree` as digit counts, or [0] if its codes have no digits."""
    return sorted(set(map(count_digits, tree.parents.keys() - tree.non_trading)) - {0}) or [0]


def estimate_candidate_seconds(firm_count: int, code_count: int) -> float:
    """Return the time to score one candidate on a core of a 2025 server processor."""
    return 1e-6 * (5 + 0.012 * firm_count + 0.2 * code_count + 0.00006 * firm_count * code_count)


def create_plan(
    level_sizes: Mapping[int, tuple[int, int]],
    figure_count: int,
    configurations: Sequence[str],
    budget_seconds: float = DEFAULT_BUDGET_SECONDS,
) -> list[SearchState]:
    """Return the initial states, enumerating the cheapest while they fit `budget_seconds` together.

    `level_sizes` maps each level to its (firm count, code count). A configuration with no candidate
    among `figure_count` figures is omitted. Each state comes after those that seed it.
    """

    def create_state(level: int, configuration: str, is_requested: bool) -> SearchState:
        seconds = estimate_candidate_seconds(*level_sizes[level])
        candidate_count = count_candidates(configuration, figure_count)
        is_single_term = len(configuration) == 1
        scored_count = (
            candidate_count
            if is_single_term
            else beam.estimate_scored_count(configuration, figure_count, with_swaps=is_requested)
        )
        return SearchState(
            level=level,
            configuration=configuration,
            is_requested=is_requested,
            candidate_count=candidate_count,
            is_exhaustive=is_single_term,
            seconds_per_candidate=seconds,
            estimated_seconds=scored_count * seconds,
        )

    states = {
        (level, configuration): create_state(level, configuration, configuration in configurations)
        for level in level_sizes
        for configuration in {"f", *configurations}  # Every report ranks the single figures.
        if count_candidates(configuration, figure_count)
    }
    for state in sorted(states.values(), key=lambda s: (s.enumeration_seconds, _get_sort_key(s))):
        budget_seconds -= state.enumeration_seconds
        if budget_seconds >= 0:
            state.is_exhaustive, state.estimated_seconds = True, state.enumeration_seconds
    unseeded = [state for state in states.values() if not state.is_exhaustive]
    while unseeded:
        level, configuration = unseeded.pop().key
        for seed in beam.get_seed_configurations(configuration).values():
            if (level, seed) not in states:
                states[level, seed] = state = create_state(level, seed, False)
                if not state.is_exhaustive:
                    unseeded.append(state)
    return sorted(states.values(), key=_get_sort_key)


def _get_sort_key(state: SearchState) -> tuple[int, int, str]:
    return state.level, len(state.configuration), state.configuration


def plan_next_round(states: Sequence[SearchState], figure_count: int) -> list[CandidateBatch]:
    """Advance `states`, whose last round must be recorded. Return no batch when all are done."""
    states_by_key = {state.key: state for state in states}
    round_batches = []
    for state in states:
        level, configuration = state.key
        if state.is_done:
            continue
        if state.is_exhaustive:
            batch = CandidateBatch(level, configuration, configuration, 0, state.candidate_count)
            batches = [] if state.round_count else [batch]
        else:
            seeds = {
                term_type: states_by_key[level, seed]
                for term_type, seed in beam.get_seed_configurations(configuration).items()
            }
            if not all(seed.is_done for seed in seeds.values()):
                continue
            batches = []
            for term_type, bases in _select_bases(state, seeds, figure_count).items():
                size = len(bases) * count_candidates(term_type, figure_count)
                batches.append(CandidateBatch(level, configuration, term_type, 0, size, bases))
                state.visited_bases += bases
        state.round_count, state.is_done = state.round_count + bool(batches), not batches
        round_batches += batches
    return round_batches


def execute_plan(states: Sequence[SearchState], scorer: Scorer, figure_count: int) -> None:
    """Run all rounds of `states` in this process, with no database or workers."""
    states_by_key = {state.key: state for state in states}
    while batches := plan_next_round(states, figure_count):
        for batch in batches:
            ranking, scored_count = batch.rank_candidates(scorer, figure_count)
            states_by_key[batch.state_key].record_batch(ranking, scored_count)


def _select_bases(
    state: SearchState, seeds: Mapping[str, SearchState], figure_count: int
) -> beam.Bases:
    if not state.round_count:
        rankings = {term_type: seed.ranking for term_type, seed in seeds.items()}
        return beam.select_initial_bases(rankings, figure_count)
    if state.is_requested and state.round_count < beam.MAX_ROUNDS:
        return beam.select_swap_bases(state.ranking, state.visited_bases, figure_count)
    return {}
