import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from classifier.metrics import compute_wilson_interval


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 5000), st.floats(0, 1))
def test_wilson_interval_matches_scipy(trial_count, proportion):
    success_count = round(trial_count * proportion)
    expected = binomtest(success_count, trial_count).proportion_ci(method="wilson")
    assert compute_wilson_interval(success_count, trial_count) == pytest.approx(expected, abs=1e-12)


def test_wilson_interval_without_trials_is_unit_interval():
    assert compute_wilson_interval(0, 0) == (0, 1)


def test_wilson_interval_rejects_more_successes_than_trials():
    with pytest.raises(ValueError, match="trial_count=2, got 3"):
        compute_wilson_interval(3, 2)
