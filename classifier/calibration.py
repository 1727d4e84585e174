"""Platt scaling with an upper bound, and expected calibration error."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize
from scipy.special import expit, logit

EPSILON = 1e-6
"""Probabilities are clipped to [EPSILON, 1 - EPSILON] before their log odds are taken."""
_L2_PENALTY = np.array([6.0, 3.0, 20.0])
"""Shrinks the slope, intercept and upper bound towards the identity when outcomes are few."""


class PlattCalibrator(NamedTuple):
    """Platt scaling with an upper bound, which label noise imposes on any model's accuracy.

    It is stored as a JSON array, so the order of the fields is fixed.
    """

    slope: float = 1.0
    intercept: float = 0.0
    upper_bound: float = 1.0

    @classmethod
    def fit(cls, y_prob: ArrayLike, is_correct: ArrayLike) -> PlattCalibrator:
        """Fit by penalized maximum likelihood. Both arguments have shape (n_samples,)."""
        log_odds, outcomes = _compute_log_odds(y_prob), np.asarray(is_correct, bool)
        identity = np.array(cls())

        def compute_loss(parameters: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
            slope, intercept, upper_bound = parameters
            sigmoid = expit(slope * log_odds + intercept)
            calibrated = np.clip(upper_bound * sigmoid, 1e-9, 1 - 1e-4)
            likelihood = np.where(outcomes, calibrated, 1 - calibrated)
            output_gradient = np.where(outcomes, -1, 1) / likelihood
            logit_gradient = output_gradient * upper_bound * sigmoid * (1 - sigmoid)
            gradient = [logit_gradient @ log_odds, logit_gradient.sum(), output_gradient @ sigmoid]
            offset = parameters - identity
            loss = _L2_PENALTY @ offset**2 / 2 - np.log(likelihood).sum()
            return loss, np.array(gradient) + _L2_PENALTY * offset

        bounds = [(0.1, 4), (-6, 6), (0.5, 1)]
        return cls(*map(float, minimize(compute_loss, [1, 0, 0.98], jac=True, bounds=bounds).x))

    def calibrate_probabilities(self, y_prob: ArrayLike) -> NDArray[np.float64]:
        """Return the calibrated value of each of `y_prob`."""
        return self.upper_bound * expit(self.slope * _compute_log_odds(y_prob) + self.intercept)


def _compute_log_odds(y_prob: ArrayLike) -> NDArray[np.float64]:
    return logit(np.minimum(np.maximum(np.asarray(y_prob, float), EPSILON), 1 - EPSILON))


def compute_calibration_error(y_prob: ArrayLike, is_correct: ArrayLike, bins: int = 10) -> float:
    """Return the expected calibration error over `bins` equal-width bins of `y_prob`."""
    probabilities = np.asarray(y_prob, float)
    bin_indices = np.minimum((probabilities * bins).astype(int), bins - 1)
    residuals = np.bincount(bin_indices, probabilities - np.asarray(is_correct, float))
    return float(np.abs(residuals).sum() / max(len(probabilities), 1))
