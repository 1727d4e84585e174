import numpy as np
import pytest

from classifier import RegisterCoder
from classifier.model_selection import assign_folds, hash_references


def reassemble_with_shuffled_fold(register, codes):
    """Return the mask of fold 2, and the model reassembled with that fold's `codes` shuffled."""
    in_fold = assign_folds(hash_references(register.firms.references)) == 2
    codes, artifacts = np.array(codes), register.model.to_parts()
    codes[in_fold] = np.random.default_rng(0).permutation(codes[in_fold])
    plan = register.model.create_training_plan(register.firms, codes.tolist())
    return in_fold, RegisterCoder.from_parts(artifacts | plan.assemble_model(artifacts))


def test_evaluation_matches_out_of_fold_predictions(fitted_register):
    evaluation, predictions = fitted_register.model.evaluation_, fitted_register.scores
    hits = predictions.codes == np.array(fitted_register.codes)[:, None]
    assert evaluation["firms"] == 500
    assert evaluation["accuracy"] == pytest.approx(hits[:, 0].mean())
    top_k = [entry["accuracy"] for entry in evaluation["top_k"]]
    assert top_k == pytest.approx(hits.cumsum(axis=1).mean(axis=0))
    division_hits = predictions.level_codes[:, 0] == [code[:2] for code in fitted_register.codes]
    assert evaluation["by_level"][0] == pytest.approx(
        {"depth": 1, "digits": 2, "firms": 500, "accuracy": division_hits.mean()}
    )
    assert sum(evaluation["confidence"]["wrong"]) == (~hits[:, 0]).sum()
    assert sum(evaluation["confidence"]["right"]) == hits[:, 0].sum()
    assert sum(pair["firms"] for pair in evaluation["confused"]) == (~hits[:, 0]).sum()


def test_rejection_curve_rises_from_model_accuracy_to_one(fitted_register):
    evaluation = fitted_register.model.evaluation_
    accuracies = [point["accuracy"] for point in evaluation["by_hand"]]
    assert (accuracies[0], accuracies[-1]) == (pytest.approx(evaluation["accuracy"]), 1)
    assert accuracies == sorted(accuracies)


def test_table_by_code_has_support_recall_and_precision(fitted_register):
    table = {row["code"]: row for row in fitted_register.model.evaluation_["by_code"]}
    is_recorded = np.array(fitted_register.codes) == "6512"
    is_predicted = fitted_register.scores.codes[:, 0] == "6512"
    assert table["6512"]["firms"] == is_recorded.sum()
    assert table["6512"]["recall"] == pytest.approx(is_predicted[is_recorded].mean())
    assert table["6512"]["precision"] == pytest.approx(is_recorded[is_predicted].mean())


def test_stack_is_no_worse_than_best_modality(fitted_register):
    evaluation = fitted_register.model.evaluation_
    modalities = {entry["source"]: entry for entry in evaluation["sources"]}
    assert set(modalities) == {"text", "name only", "figures", "few figures"}
    assert evaluation["accuracy"] >= max(entry["accuracy"] for entry in modalities.values()) - 0.01
    estimators = [entry["member"] for entry in modalities["figures"]["members"]]
    assert estimators == ["forest", "boosting", "kernel"]


def test_probabilities_allow_for_label_noise(fitted_register):
    mean_probability = fitted_register.scores.probabilities[:, 0].mean()
    accuracy = fitted_register.model.evaluation_["accuracy"]
    assert mean_probability == pytest.approx(accuracy, abs=0.02)


def test_calibration_of_fold_ignores_its_own_codes(fitted_register):
    in_fold, model = reassemble_with_shuffled_fold(fitted_register, fitted_register.codes)
    before = fitted_register.scores.probabilities[:, 0]
    after = model.predict_proba(fitted_register.firms).max(axis=1)
    # Not exactly equal: the other folds' predictions, on which it is calibrated, change slightly.
    assert after[in_fold].mean() == pytest.approx(before[in_fold].mean(), abs=0.02)
    assert after[~in_fold].mean() < before[~in_fold].mean() - 0.1


def test_coverage_is_measured_at_threshold_of_each_fold(fitted_register):
    in_fold, model = reassemble_with_shuffled_fold(fitted_register, fitted_register.truth)
    automatic = model.evaluation_["automatic"]
    assert automatic["share"] == pytest.approx(in_fold.mean(), abs=0.03)
    assert automatic["error"] > 0.5
