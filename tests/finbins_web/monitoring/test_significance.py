import numpy as np
import pytest

from finbins_web.monitoring.significance import (
    Moments,
    compute_drift,
    exceeds_target_error,
    has_mean_shifted,
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_has_mean_shifted_separates_noise_from_shift(rng):
    def sample_week(size, reduction=0.0):
        return Moments.from_values(rng.beta(0.9, 0.3, size) * (1 - reduction))

    baseline = [sample_week(200) for _ in range(12)]
    assert not any(
        has_mean_shifted(sample_week(rng.integers(30, 300)), baseline, -0.08) for _ in range(1000)
    )
    assert all(
        has_mean_shifted(sample_week(100, reduction=0.35), baseline, -0.08) for _ in range(100)
    )
    assert not has_mean_shifted(sample_week(100, reduction=0.35), baseline, 0.08)


def test_has_mean_shifted_ignores_small_significant_shift(rng):
    baseline, recent = (Moments.from_values(rng.normal(mean, 0.1, 100_000)) for mean in (0.8, 0.77))
    assert not has_mean_shifted(recent, [baseline], -0.08)


def test_has_mean_shifted_allows_for_between_week_variance(rng):
    def sample_weeks(*means):
        return [Moments.from_values(rng.normal(mean, 0.1, 500)) for mean in means]

    [recent] = sample_weeks(0.55)
    assert has_mean_shifted(recent, sample_weeks(*[0.7] * 8), -0.08)
    assert not has_mean_shifted(recent, sample_weeks(*[0.55, 0.85] * 4), -0.08)


def test_compute_drift_is_near_zero_for_one_distribution(rng):
    for bin_count in (3, 40, 700):
        probabilities = rng.dirichlet(np.full(bin_count, 0.3))
        for size in (30, 300, 30_000):
            pairs = [[rng.multinomial(n, probabilities) for n in (size, 2000)] for _ in range(60)]
            assert max(compute_drift(*pair) for pair in pairs) < 0.1


def test_compute_drift_detects_change_among_rare_codes(rng):
    probabilities = np.full(700, 1 / 700)
    concentrated = np.where(np.arange(700) < 100, 1 / 100, 0)
    assert (
        compute_drift(rng.multinomial(60, concentrated), rng.multinomial(3000, probabilities)) > 1
    )
    assert compute_drift([], []) == compute_drift([0, 0], [5, 5]) == 0


def test_exceeds_target_error_controls_false_alarms_under_repeated_testing(rng):
    runs = rng.random((150, 1000)) < 0.05
    stopped = [
        any(exceeds_target_error(run[:count], 0.05) for count in range(20, 1001, 20))
        for run in runs
    ]
    assert np.mean(stopped) <= 0.05


@pytest.mark.parametrize("target", [0.01, 0.05, 0.3])
def test_exceeds_target_error_detects_late_change(rng, target):
    past = rng.random(2000) < target / 2
    assert not exceeds_target_error(past, target)
    assert exceeds_target_error([*past, *(rng.random(100) < target + 0.35)], target)
