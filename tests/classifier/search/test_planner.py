"""Candidate indices, plans and beam search."""

import math
from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from classifier.search.candidates import (
    CONFIGURATIONS,
    CandidateBatch,
    count_candidates,
    decode_candidates,
    decode_terms,
    get_term_names,
    merge_rankings,
)
from classifier.search.forest import ForestScorer
from classifier.search.planner import create_plan, execute_plan


def run_search(figures, codes, configurations, budget):
    """Return the finished state of each of `configurations`."""
    states = create_plan({0: (len(codes), len(set(codes)))}, len(figures), configurations, budget)
    execute_plan(states, ForestScorer(figures, codes).score_candidates, len(figures))
    return {state.configuration: state for state in states if state.is_requested}


def generate_planted_data(seed, figure_count, firm_count=600):
    """Return figures, and noisy codes that follow figures 1 and 5 and the ratio of 3 to 7."""
    rng = np.random.default_rng(seed)
    values = rng.lognormal(size=(figure_count, firm_count)).astype(np.float32)
    values[[3, 7]] *= rng.lognormal(0, 3, firm_count).astype(np.float32)
    codes = 4 * (values[3] > values[7]) + 2 * (values[1] > 1) + (values[5] > 1)
    return values, np.where(rng.random(firm_count) < 0.2, rng.integers(8, size=firm_count), codes)


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_decode_candidates_yields_every_candidate_once(name):
    figure_terms = combinations(range(5), name.count("f"))
    ratio_terms = combinations(range(5, 15), name.count("r"))
    decoded = np.sort(decode_candidates(name, 5, np.arange(count_candidates(name, 5)))).tolist()
    assert sorted(map(tuple, decoded)) == [a + b for a, b in product(figure_terms, ratio_terms)]


def test_decode_candidates_is_exact_at_the_figure_limit():
    [last] = decode_candidates("rrff", 1000, np.array([count_candidates("rrff", 1000) - 1]))
    names = get_term_names(last, [str(index) for index in range(1000)])
    assert sorted(names) == ["997/999", "998", "998/999", "999"]
    ratio_terms = np.column_stack(decode_terms(1000 + np.arange(count_candidates("r", 1000)), 1000))
    assert (ratio_terms == np.column_stack(np.tril_indices(1000, -1)[::-1])).all()


@settings(max_examples=12, deadline=None, derandomize=True)
@given(size=st.integers(20, 3000), has_bases=st.booleans())
def test_batch_ranking_does_not_depend_on_how_it_is_split(size, has_bases):
    values, codes = generate_planted_data(0, 10, firm_count=80)
    values[8:] = 0  # Many candidates tie.
    scorer = ForestScorer(values, codes)
    batch = CandidateBatch(0, "rff", "rff", 0, count_candidates("rff", 10))
    if has_bases:
        bases = [[a, b] for a in range(10) for b in range(10, 40)]
        batch = CandidateBatch(0, "rff", "f", 0, 3000, bases)
    parts = [
        part.rank_candidates(scorer.score_candidates, 10) for part in batch.split_evenly(size, 10)
    ]
    merged = merge_rankings(best for best, _ in reversed(parts)), sum(scored for _, scored in parts)
    assert merged == batch.rank_candidates(scorer.score_candidates, 10)


def test_create_plan_enumerates_the_cheapest_within_the_budget():
    sizes = {3: (1500, 20), 4: (1500, 60)}

    def get_enumerated_keys(budget):
        states = create_plan(sizes, 250, CONFIGURATIONS, budget)
        return {(state.level, state.configuration) for state in states if state.is_exhaustive}

    singles = set(product(sizes, ["f", "r"]))
    assert get_enumerated_keys(0) == singles
    assert get_enumerated_keys(120) == singles | {(3, "ff"), (4, "ff"), (3, "fff")}
    assert get_enumerated_keys(math.inf) == set(product(sizes, CONFIGURATIONS))


@pytest.mark.parametrize("figures", [1, 2, 3, 4])
def test_beam_equals_enumeration_with_few_figures(figures):
    values, codes = generate_planted_data(0, 8, firm_count=60)
    beams, enumerations = (
        run_search(values[:figures], codes, CONFIGURATIONS, b) for b in (0, math.inf)
    )
    assert set(beams) == {name for name in CONFIGURATIONS if count_candidates(name, figures)}
    assert all(beams[name].ranking == enumerations[name].ranking for name in beams)


def test_beam_finds_nine_of_the_ten_best_candidates():
    values, codes = generate_planted_data(1, 16, firm_count=150)
    beams, enumerations = (run_search(values, codes, ["rff", "rr"], b) for b in (0, math.inf))
    for name, enumeration in enumerations.items():
        assert enumeration.scored_count == enumeration.candidate_count
        assert not beams[name].is_exhaustive
        assert len(set(beams[name].ranking[:10]) & set(enumeration.ranking[:10])) >= 9


def test_beam_recovers_a_planted_ratio_and_two_figures():
    state = run_search(*generate_planted_data(2, 40), ["rff"], budget=0)["rff"]
    names = get_term_names(state.ranking[0][1], [f"q{index}" for index in range(40)])
    assert names == ["q3/q7", "q1", "q5"]
    assert state.scored_count < state.candidate_count / 5
