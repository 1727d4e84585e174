"""Each fast routine against a slow reference implementation."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.cluster import hierarchy
from scipy.linalg import subspace_angles
from scipy.spatial.distance import pdist, squareform
from sklearn import metrics
from sklearn.neighbors import LocalOutlierFactor

from classifier.banks import cophenetic_correlation, cut, diana, lof, robpca, vote, ward
from classifier.banks.clustering import (
    build_contingency_table,
    compute_adjusted_rand,
    consolidate_labels,
)
from classifier.banks.validity import pairwise

quick_settings = settings(max_examples=15, deadline=None, derandomize=True)


@st.composite
def draw_points(draw, min_count=2):
    rng = np.random.default_rng(draw(st.integers(0, 10_000)))
    return rng.standard_t(3, (draw(st.integers(min_count, 150)), draw(st.integers(1, 4))))


def make_blobs(k, cluster_size=60, seed=0):
    centers = np.array([[0, 0, 0], [9, 9, 0], [9, 0, 9], [0, 9, 9]])[:k]
    noise = np.random.default_rng(seed).normal(size=(k * cluster_size, 3))
    return np.repeat(centers, cluster_size, axis=0) + noise


def fill_reference_diana_heights(distances, rows, heights):
    """Fill in the height at which each pair of `rows` is separated."""
    if len(rows) < 2:
        return
    block = distances[np.ix_(rows, rows)]
    heights[np.ix_(rows, rows)] = block.max()
    rest = list(rows)
    splinter = [rest.pop(block.sum(axis=1).argmax())]
    while len(rest) > 1:
        rest_means = distances[np.ix_(rest, rest)].sum(axis=1) / (len(rest) - 1)
        gains = rest_means - distances[np.ix_(rest, splinter)].mean(axis=1)
        if gains.max() <= 1e-12:
            break
        splinter.append(rest.pop(gains.argmax()))
    for part in (rest, sorted(splinter)):
        fill_reference_diana_heights(distances, part, heights)


@quick_settings
@given(draw_points())
def test_diana_matches_reference_implementation(points):
    heights = np.zeros((len(points), len(points)))
    fill_reference_diana_heights(squareform(pdist(points)), list(range(len(points))), heights)
    tree = diana(points)
    assert hierarchy.is_valid_linkage(tree) and hierarchy.is_monotonic(tree)
    np.testing.assert_allclose(hierarchy.cophenet(tree), squareform(heights, checks=False))


@quick_settings
@given(draw_points(min_count=6))
def test_ward_cut_and_cophenetic_correlation_match_scipy(points):
    actual, expected = ward(points), hierarchy.ward(points)
    np.testing.assert_allclose(hierarchy.cophenet(actual), hierarchy.cophenet(expected))
    assert (cut(actual, 4) == hierarchy.cut_tree(expected, 4)[:, 0]).all()
    expected_correlation = hierarchy.cophenet(expected, pdist(points))[0]
    assert cophenetic_correlation(points, actual) == pytest.approx(expected_correlation)


@quick_settings
@given(draw_points(min_count=12))
def test_lof_matches_scikit_learn_without_ties(points):
    expected = -LocalOutlierFactor(10).fit(points).negative_outlier_factor_
    np.testing.assert_allclose(lof(points, 10), expected, rtol=1e-6)


def test_lof_is_one_for_duplicates_and_infinite_beside_them():
    assert lof([[0], [0], [0], [1]], 2).tolist() == [1, 1, 1, np.inf]


def test_lof_counts_all_points_tied_with_last_neighbour():
    np.testing.assert_allclose(lof(np.eye(9), 1), 1)


def test_linkage_functions_reject_invalid_linkage():
    with pytest.raises(ValueError, match="linkage matrix"):
        cut(np.full((9, 4), 1e6), 2)
    with pytest.raises(ValueError, match="has 60 leaves, but points has 120 rows"):
        cophenetic_correlation(make_blobs(2), diana(make_blobs(1)))


@pytest.mark.parametrize("build_tree", [diana, ward])
def test_tree_of_identical_points_has_zero_heights(build_tree):
    tree = build_tree(np.full((300, 3), 0.1))
    assert hierarchy.is_valid_linkage(tree) and not tree[:, 2].any()


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ([[1.0]], "at least 2 rows, got 1"),
        ([1.0, 2.0], r"shape .*, got \(2,\)"),
        ([[1.0], [np.nan]], "must not contain NaN"),
        ([[1.0], [np.inf]], "must not contain NaN, infinity"),
    ],
)
def test_diana_rejects_invalid_points(points, message):
    with pytest.raises(ValueError, match=message):
        diana(points)


def test_robpca_resists_outliers_in_a_fifth_of_rows():
    points = np.random.default_rng(0).normal(size=(500, 6)) * [3, 2, 0.2, 0.2, 0.2, 0.2]
    points[:100, 5] += 30
    pca = robpca(points, 2)
    assert np.degrees(subspace_angles(pca.loadings, np.eye(6)[:, :2]).max()) < 3
    np.testing.assert_allclose(pca.eigenvalues, [9, 4], rtol=0.25)
    assert pca.is_outlier[:100].all() and pca.is_outlier[100:].mean() < 0.1


def test_validity_indices_match_brute_force():
    points = make_blobs(2, cluster_size=20).round()  # Rounded, so that distances tie.
    labels, distances, values = cut(diana(points), 3), pdist(points), vote(points).values
    is_within = pdist(labels[:, None]) == 0
    within, between = distances[is_within], distances[~is_within]
    signs = np.sign(between[:, None] - within)
    assert values["Gamma"][1] == pytest.approx(signs.sum() / np.abs(signs).sum())
    assert values["Gplus"][1] == pytest.approx((signs < 0).sum() / len(distances))
    assert values["Dunn"][1] == pytest.approx(between.min() / within.max())
    assert values["Silhouette"][1] == pytest.approx(metrics.silhouette_score(points, labels))
    assert values["CH"][1] == pytest.approx(metrics.calinski_harabasz_score(points, labels))


def test_sampled_rank_indices_approximate_exact_ones(monkeypatch):
    exact = vote(make_blobs(3, cluster_size=150))
    monkeypatch.setattr(pairwise, "MAX_RANKED_PAIRS", 20_000)
    sampled = vote(make_blobs(3, cluster_size=150))
    for name in ("Gamma", "Tau"):
        np.testing.assert_allclose(sampled.values[name], exact.values[name], rtol=0.05)


@pytest.mark.parametrize("method", ["diana", "ward"])
@pytest.mark.parametrize("k", [2, 3, 4])
def test_vote_and_gap_find_planted_cluster_count(method, k):
    result = vote(make_blobs(k), method)
    assert (result.k, result.choices["Gap"]) == (k, k)
    assert len(result.choices) == 30
    assert result.choices["Hubert"] is None and result.choices["Dindex"] is None


def test_gap_is_near_zero_for_uniform_points():
    points = np.random.default_rng(1).random((600, 3)) * [4, 2, 1]
    assert np.abs(vote(points).values["Gap"]).max() < 0.15


def test_peak_memory_is_subquadratic(monkeypatch):
    monkeypatch.setattr(pairwise, "MAX_RANKED_PAIRS", 1000)
    peaks = []
    for cluster_size in (10, 100, 400):  # The first run loads the compiled code.
        points = make_blobs(4, cluster_size)
        tracemalloc.start()
        lof(points), ward(points), vote(points, tree=diana(points))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 8 * peaks[1]  # Four times the points have sixteen times the distances.


@quick_settings
@given(draw_points(min_count=20))
def test_consolidate_labels_does_not_increase_inertia(points):
    def compute_inertia(labels):
        clusters = [points[labels == label] for label in set(labels)]
        return sum(cluster.var(axis=0).sum() * len(cluster) for cluster in clusters)

    initial = cut(diana(points), 4)
    consolidated = consolidate_labels(points, initial)
    assert compute_inertia(consolidated) <= compute_inertia(initial) + 1e-9
    table = build_contingency_table(initial, consolidated, 4)
    expected = metrics.adjusted_rand_score(initial, consolidated)
    assert compute_adjusted_rand(table) == pytest.approx(expected)
