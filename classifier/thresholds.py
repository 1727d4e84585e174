"""The confidence threshold above which automatic coding stays within a target error rate."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from classifier.data import BoolArray, FloatArray

ABSTAIN_THRESHOLD = 2.0
"""A threshold that no confidence reaches."""
_SIGNIFICANCE_LEVEL = 0.05


class ValidationPredictions(NamedTuple):
    """A model's top-1 predictions for held-out firms. Each field has shape (n_samples,)."""

    confidence: FloatArray
    y_prob: FloatArray
    """The probability of the predicted code."""
    is_correct: BoolArray
    is_informative: BoolArray
    """False where the firm has too little data to be coded, whatever the confidence."""

    @classmethod
    def from_batches(cls, batches: Sequence[ValidationPredictions]) -> ValidationPredictions:
        """Concatenate `batches`, of which there may be none."""
        empty = [np.zeros(0, dtype) for dtype in (np.float32, np.float32, bool, bool)]
        return cls(*map(np.concatenate, zip(empty, *batches, strict=True)))

    def take_rows(self, mask: BoolArray) -> ValidationPredictions:
        return ValidationPredictions._make(column[mask] for column in self)

    def is_auto_codable(self, threshold: float) -> BoolArray:
        return self.is_informative & (self.confidence >= threshold)


def compute_min_sample_size(target_error: float) -> int:
    """Return the number of predictions, all correct, needed to demonstrate `target_error`."""
    return int(np.ceil(np.log(_SIGNIFICANCE_LEVEL) / np.log1p(-target_error)))


def select_threshold(predictions: ValidationPredictions, target_error: float) -> float:
    """Return the lowest threshold whose error rate is within `target_error` with 95% confidence.

    Thresholds get an exact binomial test in a fixed sequence until one fails, which needs no
    correction for multiple testing. The sequence starts at the one that `y_prob` makes most likely
    to pass, so it does not depend on `is_correct`. Returns ABSTAIN_THRESHOLD if none passes.
    """
    predictions = predictions.take_rows(predictions.is_informative)
    order = np.argsort(-predictions.confidence, kind="stable")
    confidence = predictions.confidence[order]
    counts = np.flatnonzero(np.diff(confidence, append=-1)) + 1
    counts = counts[counts >= compute_min_sample_size(target_error)]
    if not len(counts):
        return ABSTAIN_THRESHOLD
    expected_errors = np.cumsum(1 - predictions.y_prob[order], dtype=float)[counts - 1]
    counts = counts[np.argmax((target_error * counts - expected_errors) / np.sqrt(counts)) :]
    errors = np.cumsum(~predictions.is_correct[order])[counts - 1]
    pass_count = int(np.cumprod(bdtr(errors, counts, target_error) <= _SIGNIFICANCE_LEVEL).sum())
    return float(confidence[counts[pass_count - 1] - 1]) if pass_count else ABSTAIN_THRESHOLD


def should_use_audits(
    recorded: ValidationPredictions, audited: ValidationPredictions, target_error: float
) -> bool:
    """Return whether audits set the threshold: if they are many, or alone meet the target."""
    if len(audited.is_correct) >= 4 * compute_min_sample_size(target_error):
        return True
    return (
        select_threshold(audited, target_error)
        < ABSTAIN_THRESHOLD
        <= select_threshold(recorded, target_error)
    )
