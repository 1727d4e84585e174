import numpy as np
import pytest

from classifier.calibration import PlattCalibrator, compute_calibration_error
from classifier.suspicion import learn_from_decisions, recalibrate


def test_calibrator_corrects_overconfident_model():
    rng = np.random.default_rng(0)
    truth = rng.uniform(0.2, 1, 8000)
    y_prob, is_correct = truth**3 / (truth**3 + (1 - truth) ** 3), rng.random(8000) < 0.95 * truth
    calibrator = PlattCalibrator.fit(y_prob[:4000], is_correct[:4000])
    calibrated = calibrator.calibrate_probabilities(y_prob[4000:])
    assert compute_calibration_error(y_prob[4000:], is_correct[4000:]) > 0.1
    assert compute_calibration_error(calibrated, is_correct[4000:]) < 0.03


def test_recalibrate_changes_only_flagged_firms():
    calibrator = learn_from_decisions([0.9] * 200, [True] * 100 + [False] * 100)
    suspicion = recalibrate([0.9, 0.3, np.nan], [True, False, False], list(calibrator))
    assert suspicion == pytest.approx([0.5, 0.3, np.nan], abs=0.04, nan_ok=True)
    assert recalibrate([0.9], [True], learn_from_decisions([], [])) == pytest.approx(0.9, abs=1e-3)
