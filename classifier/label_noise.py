"""The probability that a recorded code is wrong, by Bayes' rule and a model of label noise."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar

from classifier._numba import jit_function
from classifier.data import FloatArray, IndexArray
from classifier.label_space import LabelSpace

FLAG_THRESHOLD = 1 / 3
"""The error probability from which a review is worth a coder's time."""
PRIOR_ERROR_RATE = 0.03
"""The minimum assumed until audits show less, since a fit detects only obvious errors."""
_PRIOR_SAMPLE_SIZE = 30
"""The weight of PRIOR_ERROR_RATE in the estimated rate, in firms."""
_ESTIMATE_SAMPLE_SIZE = 50
"""The weight of the estimated rate against audits, in audits."""
_ERROR_TYPE_PRIORS = np.full(3, 1 / 3, np.float32)
"""The proportions of errors that go to any code, to a sibling, and to a plausible code.

They are fixed, because a fit cannot distinguish the last two types from the model's own errors.
"""
_DETECTABLE_TYPE_PRIORS = np.array([0.7, 0.3, 0], np.float32)
"""The same proportions among the errors that a fit can detect."""


class AuditRecord(NamedTuple):
    """A randomly drawn firm, coded by a person who saw no suggestion."""

    reference: str
    """The firm, which must be among those passed to `fit`."""
    code: str
    """The auditor's code."""
    recorded_code: str | None = None
    """The code that a source or person had given before, if any."""


class LabelNoiseModel:
    """The distribution of a wrong code, given the true class.

    A code attracts errors in proportion to the square root of its entry in `class_counts`.
    """

    def __init__(self, space: LabelSpace, class_counts: FloatArray) -> None:
        root_counts = np.sqrt(class_counts + 1 / len(class_counts), dtype=float)
        weights = root_counts.copy()
        if (is_unseen := class_counts < 0.5).any():
            # An unseen code is an error no more often than it is correct (Good-Turing estimate).
            # Otherwise its rarity alone would flag it.
            unseen_mass = (np.sum(np.round(class_counts) == 1) + 0.5) / (class_counts.sum() + 1)
            max_weight = unseen_mass * weights.sum() / is_unseen.sum()
            weights[is_unseen] = np.minimum(weights[is_unseen], max_weight)
        self._cumulative_weights = cumulative = np.append(0, np.cumsum(weights))
        # A class's siblings are the classes of its lowest branch that contains other firms.
        sibling_ranges = np.tile([0, len(space)], (len(space), 1))
        for starts in space.range_starts:
            ends = np.searchsorted(starts, starts, side="right")
            has_siblings = cumulative[ends] - cumulative[starts] - weights >= 1
            sibling_ranges[has_siblings] = np.column_stack([starts, ends])[has_siblings]
        sibling_weights = np.diff(cumulative[sibling_ranges])[:, 0] - weights
        normalizers = np.maximum([weights.sum() - weights, sibling_weights], 1e-9)
        self._sibling_ranges = np.ascontiguousarray(sibling_ranges.T)
        self._scales = np.array([*1 / normalizers, weights / root_counts], np.float32)

    def compute_error_prior(self, class_ranges: IndexArray) -> NDArray[np.float64]:
        """Return the probability that an error to any code falls in each of `class_ranges`."""
        return np.diff(self._cumulative_weights[class_ranges])[:, 0] / self._cumulative_weights[-1]

    def compute_likelihoods(
        self, probabilities: FloatArray, class_ranges: IndexArray
    ) -> tuple[FloatArray, IndexArray]:
        """Return the likelihoods of each recorded code, and the most probable class outside it.

        `probabilities` has shape (n_samples, n_classes). The likelihoods have shape (n_samples, 4):
        if the code is correct, then under each of the three error types.
        """
        remaining = probabilities.copy()
        plausibility = np.sqrt(remaining) * self._scales[2]
        likelihoods = np.zeros((len(class_ranges), 4), np.float32)
        _fill_likelihoods(
            remaining, plausibility, class_ranges, self._sibling_ranges, self._scales, likelihoods
        )
        code_weights = np.diff(self._cumulative_weights[class_ranges])
        likelihoods[:, 1:3] *= np.where(code_weights > 0, code_weights, 1)
        return likelihoods, remaining.argmax(axis=1)


@jit_function(fastmath={"reassoc"})
def _fill_likelihoods(
    probabilities: FloatArray,
    plausibility: FloatArray,
    class_ranges: IndexArray,
    sibling_ranges: IndexArray,
    scales: FloatArray,
    likelihoods: FloatArray,
) -> None:
    """Fill `likelihoods`, and zero the `probabilities` within each row's class range."""
    for row in range(len(class_ranges)):
        start, code_plausibility = class_ranges[row, 0], 0.0
        for column in range(start, class_ranges[row, 1]):
            likelihoods[row, 0] += probabilities[row, column]
            code_plausibility += plausibility[row, column]
            probabilities[row, column] = 0
        total_plausibility = 1e-12
        for column in range(probabilities.shape[1]):
            total_plausibility += plausibility[row, column]
        to_any = to_sibling = to_plausible = 0.0
        for true_class in range(probabilities.shape[1]):
            probability = probabilities[row, true_class]
            first, end = sibling_ranges[0, true_class], sibling_ranges[1, true_class]
            to_any += probability * scales[0, true_class]
            to_sibling += probability * scales[1, true_class] * ((first <= start) & (start < end))
            to_plausible += probability / (total_plausibility - plausibility[row, true_class])
        likelihoods[row, 1], likelihoods[row, 2] = to_any, to_sibling
        likelihoods[row, 3] = code_plausibility * to_plausible


def compute_error_probability(likelihoods: FloatArray, error_rate: float) -> FloatArray:
    """Return the posterior probability that each recorded code is wrong, shape (n_samples,)."""
    wrong = likelihoods[:, 1:] @ _ERROR_TYPE_PRIORS * np.float32(error_rate)
    return wrong / (likelihoods[:, 0] * np.float32(1 - error_rate) + wrong + np.float32(1e-30))


def estimate_error_rate(likelihoods: FloatArray, y_prob: FloatArray) -> float:
    """Return the maximum a posteriori estimate of the proportion of wrong recorded codes.

    An uncertain model's own errors resemble wrong codes, so each firm is weighted by the square of
    `y_prob`, the probability of its top-1 prediction.
    """
    if_correct, if_wrong = likelihoods[:, 0], likelihoods[:, 1:] @ _DETECTABLE_TYPE_PRIORS
    weights = y_prob**2

    def compute_loss(rate: float) -> float:
        log_prior = PRIOR_ERROR_RATE * np.log(rate) + (1 - PRIOR_ERROR_RATE) * np.log1p(-rate)
        log_likelihoods = np.log((1 - rate) * if_correct + rate * if_wrong + 1e-30)
        return -weights @ log_likelihoods - _PRIOR_SAMPLE_SIZE * log_prior

    return float(minimize_scalar(compute_loss, bounds=(1e-4, 0.4)).x)


def find_audit_errors(audits: Sequence[AuditRecord], space: LabelSpace) -> list[bool]:
    """Return whether each audited recorded code was wrong, at the coarser of the two levels."""
    range_pairs = [
        (space.get_range(audit.code), space.get_range(audit.recorded_code))
        for audit in audits
        if audit.recorded_code and audit.recorded_code not in space.tree.non_trading
    ]
    return [
        max(audited[0], recorded[0]) >= min(audited[1], recorded[1])
        for audited, recorded in range_pairs
        if audited[1]
    ]


def update_error_rate(error_rate: float, audit_errors: Sequence[bool]) -> float:
    """Return `error_rate` moved towards the mean of `audit_errors`."""
    error_count = sum(audit_errors) + _ESTIMATE_SAMPLE_SIZE * error_rate
    return error_count / (len(audit_errors) + _ESTIMATE_SAMPLE_SIZE)
