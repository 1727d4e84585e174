"""Recalibration of flagged firms' suspicion (label error probability) from coders' decisions."""

import numpy as np
from numpy.typing import ArrayLike

from classifier.calibration import PlattCalibrator
from classifier.data import FloatArray


def learn_from_decisions(suspicion: ArrayLike, was_wrong: ArrayLike) -> PlattCalibrator:
    """Fit a calibrator to decided flags. Both arguments have shape (n_decisions,).

    `suspicion` must be the model's own, not a recalibrated one. The result is a tuple of three
    numbers, to store as JSON and pass to `recalibrate`. With no decision it is the identity.
    """
    return PlattCalibrator.fit(suspicion, was_wrong)


def recalibrate(suspicion: ArrayLike, flagged: ArrayLike, curve: ArrayLike) -> FloatArray:
    """Apply `curve` to `suspicion` where `flagged`. Decisions are no evidence on other firms."""
    calibrated = PlattCalibrator(*np.asarray(curve, float)).calibrate_probabilities(suspicion)
    return np.where(flagged, calibrated, suspicion).astype(np.float32)
