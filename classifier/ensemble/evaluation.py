"""The sections of `evaluation_`, from firms that took no part in fitting, tuning or calibration."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from classifier.calibration import compute_calibration_error
from classifier.data import BoolArray, FloatArray, IndexArray
from classifier.ensemble.cross_fitting import CrossFittedStacker, FoldData
from classifier.ensemble.fold_models import MODALITIES, ModalityMask
from classifier.ensemble.modalities.base import COMPLETE, PARTIAL
from classifier.ensemble.model import FittedEnsemble
from classifier.ensemble.ranking import select_top_branches
from classifier.hierarchy import count_digits
from classifier.label_space import LabelSpace, is_in_range
from classifier.thresholds import (
    ABSTAIN_THRESHOLD,
    ValidationPredictions,
    compute_min_sample_size,
    select_threshold,
)

Json = dict[str, Any]

_CONFIDENCE_BIN_COUNT = 20
_MAX_CONFUSED_PAIRS = 25
_REPORTED_TARGETS = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3)
_PARTIAL_NAMES = {"text": "name only", "figures": "few figures"}
_CAUSE_MESSAGES = {
    "too_few_firms": (
        "Too few coded firms show that the error stays within {target}. It takes at least "
        "{min_size} confident answers that are all right."
    ),
    "wrong_recorded_codes": (
        "Wrong recorded codes hold back automatic coding: where the model is right and the "
        "register wrong, it counts as the model's error. Decide the flags or audit a random "
        "sample of firms, then train again."
    ),
    "too_many_errors": (
        "Even the most confident suggestions cannot be shown to stay within {target} error. "
        "Add coded firms or descriptions, or choose a higher target."
    ),
}


class OutOfFoldPredictions(NamedTuple):
    """Predictions for held-out firms from all their modalities, with one row per firm."""

    recorded_codes: NDArray[Any]
    class_ranges: IndexArray
    top_classes: IndexArray
    top_branches: IndexArray
    likelihoods: FloatArray
    top_one: ValidationPredictions


def predict_out_of_fold(model: FittedEnsemble, folds: FoldData) -> OutOfFoldPredictions | None:
    """Return the predictions for the firms of `folds`, or None if there are none."""
    batches, top_ones = [], []
    for fold, data in folds.items():
        for mask in sorted(set(map(tuple, data.masks.tolist()))):
            rows = np.flatnonzero(data.has_mask(mask))
            outputs, ranges = data.get_outputs(mask, rows), data.class_ranges[rows]
            stacker = model.get_stacker(fold, mask)
            uncalibrated = stacker.predict_uncalibrated(outputs)
            likelihoods, _ = data.models.noise_model.compute_likelihoods(uncalibrated, ranges)
            ranked = stacker.rank_classes(outputs, uncalibrated)
            branches, _ = select_top_branches(ranked.probabilities, model.space.range_starts)
            batches.append((data.codes[rows], ranges, ranked.top_classes, branches, likelihoods))
            top_ones.append(ranked.compare_with_labels(ranges))
    if not batches:
        return None
    columns = map(np.concatenate, zip(*batches, strict=True))
    return OutOfFoldPredictions._make([*columns, ValidationPredictions.from_batches(top_ones)])


def evaluate_accuracy(predictions: OutOfFoldPredictions | None, space: LabelSpace) -> Json:
    """Return INSEE's four charts, the calibration, the confused pairs and the table by code."""
    if predictions is None:
        list_keys = ("by_level", "top_k", "by_hand", "calibration", "confused", "by_code")
        histogram: Json = {"edges": [], "right": [], "wrong": []}
        empty = {"firms": 0, "accuracy": None, "calibration_error": None, "confidence": histogram}
        return empty | {key: [] for key in list_keys}
    y_prob, is_correct = predictions.top_one.y_prob, predictions.top_one.is_correct
    hits = is_in_range(predictions.top_classes, predictions.class_ranges)
    top_k = (np.cumsum(hits, axis=1) > 0).mean(axis=0)
    edges = np.linspace(0, 1, _CONFIDENCE_BIN_COUNT + 1)
    confidence = predictions.top_one.confidence.clip(0, 1)
    return {
        "firms": len(is_correct),
        "accuracy": float(is_correct.mean()),
        "by_level": _evaluate_levels(predictions, space),
        "top_k": [{"k": k, "accuracy": float(value)} for k, value in enumerate(top_k, start=1)],
        "confidence": {
            "edges": edges.round(2).tolist(),
            "right": np.histogram(confidence[is_correct], edges)[0].tolist(),
            "wrong": np.histogram(confidence[~is_correct], edges)[0].tolist(),
        },
        "by_hand": _compute_rejection_curve(is_correct[np.argsort(confidence, kind="stable")]),
        "calibration": _compute_calibration_curve(y_prob, is_correct),
        "calibration_error": compute_calibration_error(y_prob, is_correct),
        **_evaluate_codes(predictions, space),
    }


def _evaluate_levels(predictions: OutOfFoldPredictions, space: LabelSpace) -> list[Json]:
    """Return the accuracy by depth. A firm counts at the depths that its recorded code reaches."""
    levels, ranges = [], predictions.class_ranges
    for depth, starts in enumerate(space.range_starts):
        first, last = starts[ranges[:, 0]], starts[ranges[:, 1] - 1]
        if (is_correct := (predictions.top_branches[:, depth] == first)[first == last]).size:
            paths = map(space.tree.get_path, space.classes)
            digit_count = min(count_digits(path[depth]) for path in paths if len(path) > depth)
            level = {"depth": depth + 1, "digits": digit_count, "firms": len(is_correct)}
            levels.append(level | {"accuracy": float(is_correct.mean())})
    return levels


def _compute_rejection_curve(is_correct: BoolArray) -> list[Json]:
    """Return the accuracy when coders, assumed correct, take a growing prefix of the firms."""
    points = []
    for manual_count in np.unique(np.linspace(0, len(is_correct), 51).astype(int)).tolist():
        automatic = is_correct[manual_count:]
        points.append(
            {
                "share": manual_count / len(is_correct),
                "accuracy": float((manual_count + automatic.sum()) / len(is_correct)),
                "automatic_accuracy": float(automatic.mean()) if len(automatic) else None,
            }
        )
    return points


def _compute_calibration_curve(y_prob: FloatArray, is_correct: BoolArray) -> list[Json]:
    bins = np.minimum((y_prob * 10).astype(int), 9)
    return [
        {
            "claimed": float(y_prob[bins == index].mean()),
            "right": float(is_correct[bins == index].mean()),
            "firms": int((bins == index).sum()),
        }
        for index in np.unique(bins)
    ]


def _evaluate_codes(predictions: OutOfFoldPredictions, space: LabelSpace) -> Json:
    y_true, y_pred = predictions.recorded_codes, space.codes[predictions.top_classes[:, 0]]
    is_correct = predictions.top_one.is_correct
    support, recall_hits = Counter(y_true), Counter(y_true[is_correct])
    predicted, precision_hits = Counter(y_pred), Counter(y_pred[is_correct])
    confusions = Counter(zip(y_true[~is_correct], y_pred[~is_correct], strict=True))
    return {
        "confused": [
            {"recorded": code, "suggested": other, "firms": count, "share": count / support[code]}
            for (code, other), count in confusions.most_common(_MAX_CONFUSED_PAIRS)
        ],
        "by_code": [
            {
                "code": code,
                "firms": support[code],
                "suggested": predicted[code],
                "recall": recall_hits[code] / support[code] if support[code] else None,
                "precision": precision_hits[code] / predicted[code] if predicted[code] else None,
            }
            for code in sorted(support | predicted)
        ],
    }


def evaluate_modalities(fits: Sequence[CrossFittedStacker], folds: FoldData) -> list[Json]:
    """Return the accuracy of each modality alone, and of its base estimators."""
    entries = []
    for fit in fits:
        if np.count_nonzero(fit.mask) == 1:
            batches = list(fit.recorded_predictions.values())
            is_correct = ValidationPredictions.from_batches(batches).is_correct
            entries.append(
                {
                    "source": _format_mask(fit.mask),
                    "firms": len(is_correct),
                    "accuracy": float(is_correct.mean()),
                    "members": _evaluate_base_estimators(fit, folds),
                }
            )
    return entries


def _evaluate_base_estimators(fit: CrossFittedStacker, folds: FoldData) -> list[Json]:
    names = MODALITIES[int(np.argmax(fit.mask))].base_estimators
    if len(names) < 2 or COMPLETE not in fit.mask:
        return []
    hits = [
        [is_in_range(scores.argmax(axis=1), class_ranges) for scores in outputs.expand_scores()]
        for _, outputs, class_ranges in fit.iterate_folds(folds)
    ]
    accuracies, weights = np.hstack(hits).mean(axis=1), fit.full_stacker.weights[2:]
    return [
        {"member": name, "accuracy": float(accuracy), "weight": float(weight)}
        for name, accuracy, weight in zip(names, accuracies, weights, strict=True)
    ]


def _format_mask(mask: ModalityMask) -> str:
    """Return a description such as "name only + figures"."""
    names = [
        _PARTIAL_NAMES[modality.name] if availability == PARTIAL else modality.name
        for modality, availability in zip(MODALITIES, mask, strict=True)
        if availability
    ]
    return " + ".join(names) or "nothing"


def evaluate_automatic_coding(
    fits: Sequence[CrossFittedStacker],
    recorded: FoldData,
    audited: FoldData,
    predictions: OutOfFoldPredictions | None,
    is_flagged: BoolArray,
    target_error: float,
) -> Json:
    """Return the coverage and error rate of automatic coding, and the cause of a low coverage.

    Each fold is measured at the threshold that the other folds selected.
    """

    def count_firms(fit: CrossFittedStacker) -> int:
        return sum(int(data.has_mask(fit.mask).sum()) for data in recorded.values())

    main_fit = max(fits, key=count_firms, default=None)
    uses_audits = bool(main_fit and main_fit.uses_audits(target_error))
    coverage = {
        target: _measure_coverage(fits, audited if uses_audits else recorded, uses_audits, target)
        for target in sorted({*_REPORTED_TARGETS, target_error})
    }
    threshold = main_fit.full_stacker.threshold if main_fit else ABSTAIN_THRESHOLD
    has_threshold = threshold < ABSTAIN_THRESHOLD
    cause = _diagnose_coverage(predictions, is_flagged, has_threshold, uses_audits, target_error)
    message = _CAUSE_MESSAGES[cause] if cause else ""
    return coverage[target_error] | {
        "cut": threshold if has_threshold else None,
        "basis": "audits" if uses_audits else "recorded codes",
        "cause": cause,
        "message": message.format(
            target=f"{target_error * 100:g}%", min_size=compute_min_sample_size(target_error)
        ),
        "other_targets": list(coverage.values()),
        "cuts": [
            {"sources": _format_mask(fit.mask), "cut": fit.full_stacker.threshold}
            for fit in fits
            if fit.full_stacker.threshold < ABSTAIN_THRESHOLD
        ],
    }


def _measure_coverage(
    fits: Sequence[CrossFittedStacker], folds: FoldData, uses_audits: bool, target_error: float
) -> Json:
    firm_count = coded_count = error_count = 0
    for fit in fits:
        by_fold = fit.audited_predictions if uses_audits else fit.recorded_predictions
        for fold, predictions in by_fold.items():
            has_mask = folds[fold].has_mask(fit.mask)[folds[fold].get_rows(fit.mask)]
            if has_mask.any():
                threshold = fit.select_threshold(fold, target_error)
                is_coded = has_mask & predictions.is_auto_codable(threshold)
                firm_count += int(has_mask.sum())
                coded_count += int(is_coded.sum())
                error_count += int((is_coded & ~predictions.is_correct).sum())
    return {
        "target_error": target_error,
        "firms": firm_count,
        "share": coded_count / max(firm_count, 1),
        "error": error_count / coded_count if coded_count else None,
    }


def _diagnose_coverage(
    predictions: OutOfFoldPredictions | None,
    is_flagged: BoolArray,
    has_threshold: bool,
    uses_audits: bool,
    target_error: float,
) -> str | None:
    """Return the key in _CAUSE_MESSAGES of what limits automatic coding, or None."""
    if predictions is None:
        return "too_few_firms"
    top_one = predictions.top_one

    def compute_coverage(selection_set: ValidationPredictions) -> float:
        return top_one.is_auto_codable(select_threshold(selection_set, target_error)).mean()

    if not uses_audits and is_flagged.any():
        unflagged = top_one.take_rows(~is_flagged)
        unflagged = unflagged._replace(y_prob=unflagged.y_prob / unflagged.y_prob.max())
        if compute_coverage(unflagged) > 2 * compute_coverage(top_one) * has_threshold + 0.1:
            return "wrong_recorded_codes"
    if has_threshold:
        return None
    is_small = len(top_one.is_correct) < 3 * compute_min_sample_size(target_error)
    return "too_few_firms" if is_small else "too_many_errors"
