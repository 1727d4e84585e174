import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from classifier import CodeTree
from classifier.calibration import PlattCalibrator
from classifier.ensemble.ranking import nested_softmax, rank_classes, select_top_branches
from classifier.label_space import LabelSpace

SPACES = st.lists(st.text("012", min_size=2, max_size=4), min_size=2, max_size=30).map(
    lambda codes: LabelSpace.from_register(CodeTree.from_prefixes(codes), {}, None)
)
CALIBRATORS = st.builds(PlattCalibrator, st.floats(0.1, 4), st.floats(-6, 6), st.floats(0.5, 1))
SETTINGS = settings(max_examples=40, deadline=None, derandomize=True)


@SETTINGS
@given(SPACES, st.integers(0, 99), CALIBRATORS)
def test_ranking_matches_sorting_and_summing(space, seed, calibrator):
    y_prob = np.random.default_rng(seed).dirichlet(np.ones(len(space)), 5).astype(np.float32)
    order = np.argsort(-y_prob, kind="stable")
    expected = calibrator.calibrate_probabilities(y_prob.max(axis=1))
    top_classes = rank_classes(y_prob, calibrator, y_prob[0].copy()).top_classes
    assert top_classes.tolist() == order[:, :5].tolist()
    if len(space) > 1:
        first = y_prob.max(axis=1) - (1 - calibrator.upper_bound) / len(space)
        np.testing.assert_allclose(first[expected > 0.5], expected[expected > 0.5], atol=1e-4)
    np.testing.assert_allclose(y_prob.sum(axis=1), 1, atol=1e-4)
    assert (np.diff(np.take_along_axis(y_prob, top_classes, axis=1)) <= 0).all()

    starts, masses = select_top_branches(y_prob, space.range_starts)
    for depth, codes in enumerate(space.paths.T):
        sums = y_prob @ (codes[:, None] == codes)
        np.testing.assert_allclose(masses[:, depth], sums.max(axis=1), atol=1e-5)
        np.testing.assert_allclose(sums[np.arange(5), starts[:, depth]], masses[:, depth], 1e-5)


@SETTINGS
@given(SPACES, st.integers(0, 99))
def test_nested_softmax_weights_each_class_by_its_branches(space, seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2, (4, len(space))).astype(np.float32)
    weights = rng.random(len(space.range_starts), np.float32)
    if len(weights) == 1:
        weights[0] = 1
    sums = [np.exp(logits) @ (codes[:, None] == codes) for codes in space.paths.T[::-1]]
    expected = softmax(np.tensordot(weights, np.log(sums), 1), axis=1)
    np.testing.assert_allclose(nested_softmax(logits, space.branches, weights), expected, atol=1e-5)
