"""Cluster names: a published business model's if its profile is near, or else a description."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from classifier.banks.config import LABELS
from classifier.banks.preprocessing import FloatArray, IntArray

_RETAIL_INCOME = {"net_interest_income": 0.68, "fee_income": 0.24}
# The mean ratios that Humblot gives for European banks.
PUBLISHED_PROFILES = {
    "Pure retail": {"net_loans": 0.83, "customer_deposits": 0.74, "net_interest_income": 0.83},
    "Retail-oriented commercial": {"net_loans": 0.60, "securities": 0.22, **_RETAIL_INCOME},
    "Commercial (wholesale funded)": {
        "net_loans": 0.72,
        "wholesale_debt": 0.26,
        "assets_under_management": 0.11,
        **_RETAIL_INCOME,
    },
    "Investment": {"net_loans": 0.31, "customer_deposits": 0.67, "fee_income": 0.64},
    "Universal": {
        "net_loans": 0.39,
        "customer_deposits": 0.41,
        "assets_under_management": 0.29,
        "net_interest_income": 0.38,
        "fee_income": 0.31,
    },
}
_MAX_RMS_ERROR, _MAX_ABSOLUTE_ERROR = 0.10, 0.15  # Between a cluster's means and a profile.
_MIN_IQR = 0.1  # Otherwise any deviation in a ratio that is 0 for most banks would dominate.


@dataclass(frozen=True)
class ClusterName:
    name: str
    is_published: bool
    description: str
    nearest_profile: str | None
    rms_error: float | None  # Against `nearest_profile`.


def name_clusters(
    ratios: FloatArray, variables: Sequence[str], labels: IntArray
) -> list[ClusterName]:
    """Return a distinct name for each cluster of `labels`.

    `ratios` has shape (n_banks, len(variables)), and is not standardized.
    """
    groups = [ratios[labels == cluster] for cluster in range(labels.max() + 1)]
    means = [dict(zip(variables, group.mean(axis=0), strict=True)) for group in groups]
    profile_names, profiles = list(PUBLISHED_PROFILES), PUBLISHED_PROFILES.values()
    errors = np.array([[_compute_errors(mean, profile) for profile in profiles] for mean in means])
    rms_errors, max_errors = errors[..., 0], errors[..., 1]
    is_near = (rms_errors <= _MAX_RMS_ERROR) & (max_errors <= _MAX_ABSOLUTE_ERROR)
    # The cost falls with the error, so one close match beats two distant ones.
    assignment = linear_sum_assignment(np.where(is_near, rms_errors - _MAX_RMS_ERROR - 1e-9, 0))
    published_names = {
        cluster: profile_names[profile]
        for cluster, profile in zip(*assignment, strict=True)
        if is_near[cluster, profile]
    }
    lower, median, upper = np.quantile(ratios, [0.25, 0.5, 0.75], axis=0)
    names: list[ClusterName] = []
    for cluster, group in enumerate(groups):
        deviations = (np.median(group, axis=0) - median) / np.maximum(upper - lower, _MIN_IQR)
        short, description = (_describe_cluster(deviations, variables, count) for count in (2, 3))
        candidates = (published_names.get(cluster, short), description, f"{short} ({cluster + 1})")
        used_names = {previous.name for previous in names}
        name = next(candidate for candidate in candidates if candidate not in used_names)
        error, nearest = float(rms_errors[cluster].min()), rms_errors[cluster].argmin()
        match = (profile_names[nearest], error) if error < np.inf else (None, None)
        names.append(ClusterName(name, cluster in published_names, description, *match))
    return names


def _compute_errors(means: dict[str, float], profile: dict[str, float]) -> tuple[float, float]:
    """Return the RMS and maximum absolute error, or infinities if too few variables are shared."""
    errors = np.abs([means[name] - ratio for name, ratio in profile.items() if name in means])
    if len(errors) < max(3, len(profile) - 1):
        return np.inf, np.inf
    return np.sqrt((errors**2).mean()), errors.max()


def _describe_cluster(deviations: FloatArray, variables: Sequence[str], max_count: int) -> str:
    """Name the largest `deviations`: cluster medians minus overall medians, in IQRs."""
    magnitudes = np.abs(deviations)
    phrases = [
        f"{'high' if deviations[index] > 0 else 'low'} {LABELS[variables[index]]}"
        for index in np.argsort(-magnitudes, kind="stable")[:max_count]
        if magnitudes[index] >= np.clip(magnitudes.max() / 2, 0.2, 2)
    ]
    return ", ".join(phrases).capitalize() or "Close to the median bank"
