"""Evaluation metrics and confidence intervals. Importing it loads only the standard library."""

from math import sqrt
from statistics import NormalDist

_Z_95 = NormalDist().inv_cdf(0.975)


def compute_wilson_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval of a proportion, or (0, 1) if `trial_count` is 0.

    >>> [round(bound, 3) for bound in compute_wilson_interval(8, 10)]
    [0.49, 0.943]
    """
    if not 0 <= success_count <= trial_count:
        raise ValueError(
            f"success_count must be between 0 and trial_count={trial_count}, got {success_count}."
        )
    if not trial_count:
        return 0.0, 1.0
    denominator = trial_count + _Z_95**2
    center = (success_count + _Z_95**2 / 2) / denominator
    variance = success_count * (trial_count - success_count) / trial_count
    half_width = _Z_95 * sqrt(variance + _Z_95**2 / 4) / denominator
    return (
        float(center - half_width) if success_count else 0.0,
        float(center + half_width) if success_count < trial_count else 1.0,
    )
