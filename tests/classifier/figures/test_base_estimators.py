import numpy as np
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from classifier.figures import boosting
from classifier.figures._tree import TreeArrays, TreeParams, build_tree
from classifier.figures.kernel_ridge import compute_manhattan_distances
from classifier.figures.preprocessing import MAX_RANK_OFFSET, ZERO_RANK


def generate_data(seed, row_count, zero_rate=0.5):
    """Return random ranks, labels and a bootstrap sample."""
    rng = np.random.default_rng(seed)
    bounds = ZERO_RANK - MAX_RANK_OFFSET, ZERO_RANK + MAX_RANK_OFFSET + 1
    ranks = rng.integers(*bounds, (row_count, 4), np.uint8)
    ranks[rng.random(ranks.shape) < zero_rate] = ZERO_RANK
    return ranks, rng.integers(0, 4, row_count), rng.integers(0, row_count, row_count)


def compute_purity(y, goes_right, min_leaf):
    sides = y[goes_right], y[~goes_right]
    if min(map(len, sides)) < min_leaf:
        return 0
    return sum((np.bincount(side) ** 2).sum() / len(side) for side in sides)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(1, 60), st.floats(0, 1), st.integers(1, 3), st.booleans())
def test_build_tree_takes_purest_split_and_stores_label_frequencies(
    seed, row_count, zero_rate, min_leaf, use_random_splits
):
    ranks, y, sample = generate_data(seed, row_count, zero_rate)
    params = TreeParams(4, min_leaf, use_random_splits)
    tree = build_tree(np.ascontiguousarray(ranks.T), y, sample, params, seed)
    leaf_values, queue = tree.sum_leaf_values(ranks, 4), [(0, sample)]
    for node, rows in queue:
        labels, expected, actual = y[rows], 0, 0
        if len(set(labels)) > 1:
            splits = [column > threshold for column in ranks[rows].T for threshold in set(column)]
            expected = max(compute_purity(labels, split, min_leaf) for split in splits)
        if left_child := tree.left_child[node]:
            goes_right = ranks[rows, tree.feature[node]] > tree.threshold[node]
            actual = compute_purity(labels, goes_right, min_leaf)
            assert actual > 0
            queue += [(left_child, rows[~goes_right]), (left_child + 1, rows[goes_right])]
        else:
            frequencies = np.bincount(labels, minlength=4) / len(labels)
            assert leaf_values[rows[0]] == pytest.approx(frequencies)
        assert use_random_splits or actual == pytest.approx(expected)


def test_concatenated_trees_sum_their_leaf_values():
    ranks, y, sample = generate_data(0, 50)
    columns, params = np.ascontiguousarray(ranks.T), TreeParams(2, 1, False)
    trees = [build_tree(columns, y, sample[:size], params, size) for size in (20, 1, 50)]
    expected = sum(tree.sum_leaf_values(ranks, 4) for tree in trees)
    actual = TreeArrays.from_trees(trees).sum_leaf_values(ranks, 4)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("params", boosting.PARAMETER_GRID)
def test_stored_boosted_trees_match_xgboost(monkeypatch, params):
    predictions, train = [], xgboost.train

    def train_and_predict(parameters, matrix, round_count):
        booster = train(parameters, matrix, round_count)
        predictions.append(booster.predict(matrix))
        return booster

    monkeypatch.setattr(xgboost, "train", train_and_predict)
    ranks, y, _ = generate_data(0, 200)
    arrays = boosting.fit_model(ranks, y, params, 0)
    smoothed = np.exp(boosting.load_scorer(arrays)(ranks))
    expected = predictions[-1][:, arrays["group"][:-1]]
    np.testing.assert_allclose(smoothed[:, :-1] - smoothed[:, -1:], expected, atol=1e-5)


def test_manhattan_distances_match_scipy():
    ranks = np.random.default_rng(0).integers(0, 256, (20, 77), np.uint8)
    expected = cdist(ranks, ranks[:5], "cityblock")
    np.testing.assert_array_equal(compute_manhattan_distances(ranks, ranks[:5]), expected)
