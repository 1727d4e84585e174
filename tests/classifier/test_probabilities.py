import numpy as np
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from classifier.probabilities import select_top_k, softmax, softmax_row

SHAPES = array_shapes(min_dims=2, max_dims=2, max_side=40)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(arrays(np.float32, SHAPES, elements=st.floats(-100, 100, width=32)))
def test_softmax_matches_scipy(logits):
    expected = scipy.special.softmax(logits.astype(float), axis=1)
    np.testing.assert_allclose(softmax(logits.copy()), expected, atol=1e-6)
    for row in logits:
        softmax_row(row)
    np.testing.assert_allclose(logits, expected, atol=1e-5)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(arrays(np.float32, SHAPES, elements=st.floats(allow_nan=False, width=32)), st.integers(1, 9))
def test_select_top_k_matches_stable_sort(scores, k):
    scores, k = scores + np.float32(0), min(k, scores.shape[1])  # Adding zero removes -0.0.
    columns, values = select_top_k(scores, k)
    np.testing.assert_array_equal(columns, np.argsort(-scores, kind="stable")[:, :k])
    np.testing.assert_array_equal(values, -np.sort(-scores)[:, :k])
