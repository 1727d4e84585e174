"""The forest's kernel, compared with a plain reference implementation."""

from itertools import combinations
from math import ceil, sqrt

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import spearmanr
from sklearn.ensemble import RandomForestClassifier

from classifier.search.candidates import get_term_names
from classifier.search.forest import MAX_FOREST_FIRMS, ForestScorer, bin_values, compute_term_values


def compute_purity(codes):
    """Use float32 as the kernel does, so that ties break the same way."""
    return np.float32((np.bincount(codes) ** 2).sum()) / np.float32(max(len(codes), 1))


def find_best_split(bins, codes):
    purities = [
        compute_purity(codes[bins <= threshold]) + compute_purity(codes[bins > threshold])
        for threshold in range(32)
    ]
    has_gain = max(purities) > compute_purity(codes)
    return (max(purities), np.argmax(purities)) if has_gain else (0, 31)


def compute_reference_brier(scorer, figures, codes, terms):
    bins = bin_values(compute_term_values(sorted(terms), figures))
    orders = scorer.get_term_orders(len(terms))
    sums, votes = np.zeros((len(codes), codes.max() + 1)), np.zeros(len(codes))

    def grow_node(tree, node, in_bag, out_of_bag):
        if not len(out_of_bag):
            return
        if node >= 15:
            sums[out_of_bag] += np.bincount(codes[in_bag], minlength=sums.shape[1]) / len(in_bag)
            votes[out_of_bag] += 1
            return
        best = (-1,)
        for attempt, term in enumerate(orders[tree, node]):
            if attempt < ceil(sqrt(len(terms))) or best[0] == 0:
                split = (*find_best_split(bins[term, in_bag], codes[in_bag]), term)
                best = split if split[0] > best[0] else best
        left = bins[best[2]] <= best[1]
        grow_node(tree, 2 * node + 1, in_bag[left[in_bag]], out_of_bag[left[out_of_bag]])
        grow_node(tree, 2 * node + 2, in_bag[~left[in_bag]], out_of_bag[~left[out_of_bag]])

    for tree, in_bag in enumerate(scorer.bootstraps):
        grow_node(tree, 0, in_bag, np.setdiff1d(np.arange(len(codes)), in_bag))
    has_votes = votes > 0
    errors = sums[has_votes] / votes[has_votes, None] - np.eye(sums.shape[1])[codes[has_votes]]
    return (errors**2).sum(axis=1).mean()


def generate_data(seed, firm_count, code_count, figure_count=5, zero_ratio=0.3):
    rng = np.random.default_rng(seed)
    probability = min(1, 2 / code_count + 0.01) * 0.7
    labels = np.minimum(rng.geometric(probability, firm_count), code_count) - 1
    strength = np.linspace(0, 1.5, figure_count)[:, None]
    values = rng.normal(size=(figure_count, code_count))[:, labels] * strength
    values = np.sinh(values + rng.normal(size=values.shape)).round(1)
    return np.where(rng.random(values.shape) < zero_ratio, 0, values).astype(np.float32), labels


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 999),
    firm_count=st.sampled_from([4, 31, 32, 33, 200, 900]),
    code_count=st.sampled_from([2, 5, 33, 90]),
    size=st.integers(1, 4),
    zero_ratio=st.sampled_from([0, 0.5, 0.97]),
)
def test_score_candidates_matches_the_reference_forest(
    seed, firm_count, code_count, size, zero_ratio
):
    figures, labels = generate_data(seed, firm_count, code_count, zero_ratio=zero_ratio)
    scorer = ForestScorer(figures, labels, seed)
    candidates = list(combinations(range(15), size))
    scores = scorer.score_candidates(candidates)
    index = seed % len(candidates)
    assert scores[index] == pytest.approx(
        compute_reference_brier(scorer, figures, labels, candidates[index]), abs=1e-5
    )


def test_score_candidates_matches_the_reference_at_the_firm_limit():
    figures, labels = generate_data(0, MAX_FOREST_FIRMS, 2, figure_count=2)
    labels[300:] = 0
    scorer = ForestScorer(figures, labels)
    assert scorer.score_candidates([[1]])[0] == pytest.approx(
        compute_reference_brier(scorer, figures, labels, [1]), abs=1e-5
    )
    with pytest.raises(ValueError, match="at most 46,000 firms, got 92,000"):
        ForestScorer(np.hstack([figures, figures]), np.tile(labels, 2))


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_score_candidates_does_not_depend_on_order_or_cache_size(size):
    figures, labels = generate_data(size, 300, 40, figure_count=6)
    candidates = np.array(list(combinations(range(21), size)))[:600]
    expected = ForestScorer(figures, labels).score_candidates(candidates)
    scorer = ForestScorer(figures, labels, cache_bytes=320 * 9)  # The bins of nine terms.
    order = np.random.default_rng(0).permutation(len(candidates))
    assert scorer.score_candidates(candidates[order, ::-1]).tolist() == expected[order].tolist()
    assert [scorer.score_candidates([terms])[0] for terms in candidates] == expected.tolist()


def test_score_candidates_ranks_as_scikit_learn_does():
    figures, labels = generate_data(0, 600, 6, figure_count=9)
    candidates = list(combinations(range(9), 3))[::3]
    sklearn_scores = []
    for terms in candidates:
        values = figures[list(terms)].T
        model = RandomForestClassifier(20, max_depth=4, max_features=2, oob_score=True)
        y_prob = model.set_params(random_state=0).fit(values, labels).oob_decision_function_
        sklearn_scores.append(((y_prob - np.eye(6)[labels]) ** 2).sum(axis=1).mean())
    scores = ForestScorer(figures, labels).score_candidates(candidates)
    assert spearmanr(scores, sklearn_scores).statistic > 0.9


def test_compute_term_values_gives_zero_for_a_zero_denominator_and_stays_finite():
    figures = np.array([[6, 6, 0, -3e38], [3, 0, 0, 1e-30]], np.float32)
    assert get_term_names([2], ["fees", "assets"]) == ["fees/assets"]
    assert compute_term_values([2], figures)[0] == pytest.approx([2, 0, 0, -1e30])


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.integers(-(10**12), 10**12) | st.just(0), min_size=1, max_size=200))
def test_bin_values_is_monotonic_and_isolates_zero(amounts):
    values = np.sort(np.array([amounts], np.float32))
    bins = bin_values(values)[0].astype(int)
    assert (np.diff(bins) >= 0).all() and bins.max() < 32
    assert not set(bins[values[0] == 0]) & set(bins[values[0] != 0])


def test_bin_values_uses_thirty_bins_for_a_mostly_zero_figure():
    values = np.r_[np.zeros(900), 1 + np.arange(100)].astype(np.float32)
    assert len(set(bin_values(values[None])[0])) == 31
