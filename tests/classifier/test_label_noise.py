import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from classifier import CodeTree
from classifier.label_noise import LabelNoiseModel, compute_error_probability, estimate_error_rate
from classifier.label_space import LabelSpace


def create_space(codes):
    tree = CodeTree.from_prefixes(map(str, codes))
    return LabelSpace(tree, tree.leaves)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sets(st.integers(100, 140), min_size=2), st.integers(0, 99))
def test_likelihoods_of_each_error_type_sum_to_one(codes, seed):
    space, rng = create_space(codes), np.random.default_rng(seed)
    model = LabelNoiseModel(space, rng.integers(0, 9, len(space)).astype(np.float32))
    y_prob = np.tile(rng.dirichlet(np.ones(len(space))).astype(np.float32), (len(space), 1))
    likelihoods, other_classes = model.compute_likelihoods(y_prob, space.get_ranges(space.classes))
    np.testing.assert_allclose(likelihoods.sum(axis=0), 1, atol=1e-3)
    assert other_classes.tolist() == (y_prob * (1 - np.eye(len(space)))).argmax(axis=1).tolist()


def test_error_probability_of_unseen_code_is_near_prior_without_evidence():
    space = create_space(range(1000, 1700))
    counts = np.append(np.full(30, 100), np.zeros(670)).astype(np.float32)
    y_prob = np.float32([np.where(counts > 0, counts, 0.5 / 670) / counts.sum()])
    model = LabelNoiseModel(space, counts)
    likelihoods, _ = model.compute_likelihoods(y_prob, space.get_ranges(["1699"]))
    assert compute_error_probability(likelihoods, 0.03) < 0.04


def test_estimate_error_rate_discounts_uncertain_predictions():
    agreeing, contradicted = [0.9, 0.001, 0.001, 0], [1e-5, 0.01, 0.01, 0]
    likelihoods = np.float32([agreeing] * 1960 + [contradicted] * 240)
    y_prob = np.float32([0.9] * 2000 + [0.1] * 200)
    assert estimate_error_rate(likelihoods, y_prob) == pytest.approx(0.02, abs=0.003)
