import numpy as np
import pytest

from classifier.thresholds import ABSTAIN_THRESHOLD, ValidationPredictions, select_threshold


def create_predictions(y_prob, is_correct):
    y_prob, is_informative = np.asarray(y_prob, np.float32), np.ones(len(y_prob), bool)
    return ValidationPredictions(y_prob, y_prob, np.asarray(is_correct, bool), is_informative)


def test_select_threshold_needs_59_correct_predictions_for_five_percent():
    assert select_threshold(create_predictions([0.99] * 58, [1] * 58), 0.05) == ABSTAIN_THRESHOLD
    assert select_threshold(create_predictions([0.99] * 59, [1] * 59), 0.05) == pytest.approx(0.99)


def test_select_threshold_meets_target_in_95_percent_of_samples():
    rng = np.random.default_rng(0)
    population = np.sort(rng.beta(4, 0.6, 100_000))
    error_rates, coverages = [], []
    for _ in range(400):
        y_prob = rng.choice(population, 1500)
        threshold = select_threshold(create_predictions(y_prob, rng.random(1500) < y_prob), 0.05)
        coded = population[population >= threshold]
        error_rates.append(1 - coded.mean() if len(coded) else 0)
        coverages.append(len(coded) / len(population))
    assert np.mean(np.array(error_rates) > 0.05) <= 0.07
    assert np.mean(coverages) > 0.5
