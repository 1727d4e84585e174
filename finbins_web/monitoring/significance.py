"""Statistical tests for monitoring, on counts and moments."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

FALSE_ALARM_RATE = 1e-4
"""The significance level of one test of one metric of one client."""
_MIN_EXPECTED_COUNT = 10
_CHANGE_POINT_SPACING = 50
_ALTERNATIVE_ODDS_RATIOS = (1.5, 3, 6, 18)
_MIN_LIKELIHOOD_RATIO = 20  # The inverse of the 5% level.


class Moments(NamedTuple):
    """Sufficient statistics for a mean and a variance. They are stored as a list in this order."""

    size: float = 0
    total: float = 0
    sum_of_squares: float = 0

    @classmethod
    def from_values(cls, values: ArrayLike) -> Moments:
        """Summarize `values`, shape (n,), ignoring NaN."""
        sample = np.asarray(values, float)
        sample = sample[~np.isnan(sample)]
        return cls(len(sample), float(sample.sum()), float(sample @ sample))

    @classmethod
    def from_groups(cls, groups: Sequence[Sequence[float]]) -> Moments:
        """Pool the moments of several samples. An empty sequence represents an empty sample."""
        return cls(*map(sum, zip(*(cls(*group) for group in groups), strict=True)))

    @property
    def mean(self) -> float:
        return self.total / self.size if self.size else float("nan")

    @property
    def variance(self) -> float:
        return max(self.sum_of_squares - self.total * self.mean, 0) / max(self.size - 1, 1)


def has_mean_shifted(recent: Moments, baseline: Sequence[Moments], min_shift: float) -> bool:
    """Return whether the mean moved significantly, and by `min_shift` or more in its direction.

    `baseline` has one entry per earlier week. Firms arrive in correlated batches, so the one-sided
    t-test adds the between-week variance to the sampling variance.
    """
    from scipy.special import stdtrit

    weeks, pooled = [week for week in baseline if week.size], Moments.from_groups(baseline)
    min_size = min(recent.size, pooled.size)
    if min_size < 2:
        return False
    variance = max(recent.variance, pooled.variance) * (1 / recent.size + 1 / pooled.size)
    if len(weeks) > 2:
        sampling_variance = np.mean([pooled.variance / week.size for week in weeks])
        variance += max(float(np.var([week.mean for week in weeks], ddof=1) - sampling_variance), 0)
    margin = stdtrit(min_size - 1, 1 - FALSE_ALARM_RATE) * np.sqrt(variance)
    return bool((recent.mean - pooled.mean) * np.sign(min_shift) > max(margin, abs(min_shift)))


def compute_drift(recent: ArrayLike, baseline: ArrayLike, test_count: int = 1) -> float:
    """Return Cohen's w between two histograms of shape (n_bins,), net of sampling noise.

    The critical value of Pearson's test, Bonferroni-corrected for `test_count`, is subtracted from
    w squared. Adjacent bins are merged until each expects `_MIN_EXPECTED_COUNT` firms.

    >>> compute_drift([52, 48], [500, 500]), round(compute_drift([95, 5], [500, 500]), 1)
    (0.0, 0.8)
    """
    from scipy.special import chdtri

    counts = np.array([recent, baseline], float)
    sizes = counts.sum(axis=1)
    if not sizes.all():
        return 0.0
    expected_counts = counts.sum(axis=0) * sizes.min() / sizes.sum()
    edges, accumulated = [0], 0.0
    for end, expected_count in enumerate(expected_counts, start=1):
        if (accumulated := accumulated + expected_count) >= _MIN_EXPECTED_COUNT:
            edges.append(end)
            accumulated = 0
    if len(edges) < 3:
        return 0.0
    merged = np.add.reduceat(counts, edges[:-1], axis=1)
    differences = np.diff(merged / sizes[:, None], axis=0)[0]
    w_squared = (differences**2 / (merged.sum(axis=0) / sizes.sum())).sum()
    critical = chdtri(len(differences) - 1, FALSE_ALARM_RATE / test_count) * (1 / sizes).sum()
    return float(np.sqrt(max(w_squared - critical, 0)))


def exceeds_target_error(is_wrong: ArrayLike, target_error: float) -> bool:
    """Return whether `is_wrong`, shape (n_audits,) and oldest first, rejects `target_error`.

    The statistic is a mixture of likelihood ratios over higher error rates and over change points.
    By Ville's inequality, a rate within the target is rejected with probability under 5%, however
    often the test is repeated.

    >>> exceeds_target_error([True] * 3 + [False] * 37, 0.05)
    False
    >>> exceeds_target_error([True, False] * 5, 0.05)
    True
    """
    from scipy.special import expit, logit, logsumexp

    outcomes = np.asarray(is_wrong, bool)
    if not outcomes.any():
        return False
    change_points = np.arange(0, len(outcomes), _CHANGE_POINT_SPACING)
    error_counts = np.cumsum(outcomes[::-1])[::-1][change_points, None]
    correct_counts = len(outcomes) - change_points[:, None] - error_counts
    rates = expit(logit(target_error) + np.log(_ALTERNATIVE_ODDS_RATIOS))
    log_ratios = error_counts * np.log(rates / target_error)
    log_ratios += correct_counts * np.log((1 - rates) / (1 - target_error))
    ranks = np.arange(1, len(change_points) + 1)[:, None]
    log_weights = -np.log(ranks * (ranks + 1) * len(rates))
    return bool(logsumexp(log_ratios + log_weights) >= np.log(_MIN_LIKELIHOOD_RATIO))
