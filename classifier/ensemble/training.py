"""Training as a plan of steps that separate workers can run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from classifier.data import FirmBatch
from classifier.ensemble.cross_fitting import CrossFittedStacker, FoldData, OutOfFoldData
from classifier.ensemble.evaluation import (
    Json,
    evaluate_accuracy,
    evaluate_automatic_coding,
    evaluate_modalities,
    predict_out_of_fold,
)
from classifier.ensemble.fold_models import MODALITIES
from classifier.ensemble.modalities.base import FeatureConfig, TrainingData
from classifier.ensemble.modalities.figures import compute_min_complete_figures, count_figures
from classifier.ensemble.modalities.text import TextModality
from classifier.ensemble.model import FittedEnsemble
from classifier.explanation import PeerSample
from classifier.figures.preprocessing import split_term
from classifier.hierarchy import CodeTree
from classifier.label_noise import (
    FLAG_THRESHOLD,
    PRIOR_ERROR_RATE,
    AuditRecord,
    compute_error_probability,
    estimate_error_rate,
    find_audit_errors,
    update_error_rate,
)
from classifier.model_selection import FOLD_COUNT, FULL_MODEL_INDEX, TUNING_SPLITS, get_tuning_split
from classifier.serialization import pack_artifact, unpack_artifact

_MAX_HELD_OUT_PER_FOLD = 4000
"""The firms of a fold on which its models are calibrated and evaluated."""


class TrainingPlan:
    """Each step returns artifacts, the same on any worker, and `assemble_model` the last two.

    `options` are the keyword parameters of `RegisterCoder`, by stored key. The methods' `artifacts`
    hold the results of the earlier stages.
    """

    def __init__(
        self, firms: FirmBatch, codes: Sequence[str], tree: CodeTree, options: Mapping[str, Any]
    ) -> None:
        self._options = options
        self._data = data = TrainingData(firms, codes, tree, options["level"])
        names = _select_figures(firms.figure_names, options["figures"], options["totals"] or ())
        figure_counts = count_figures(firms, names)[data.rows]
        self._config = config = FeatureConfig(
            language=options["language"],
            seed=options["random_state"],
            figure_names=names,
            selected_terms=options["figures"],
            totals=options["totals"],
            min_complete_figures=compute_min_complete_figures(figure_counts),
            category_names=sorted(firms.categories),
        )
        self._modalities = {
            modality.name: modality
            for modality in MODALITIES
            if (modality is TextModality and data.phrases)
            or modality.get_availability(firms, config)[data.rows].any()
        }
        self._tunable_estimators = {
            name: modality.list_tunable_estimators(data, config)
            for name, modality in self._modalities.items()
        }

    def list_stages(self) -> list[list[str]]:
        """Return the step names of each stage. The steps of one stage are independent."""
        tuning = [
            _format_tuning_step(name, estimator, split)
            for name, estimators in self._tunable_estimators.items()
            for estimator in estimators
            for split in range(len(TUNING_SPLITS))
        ]
        # Modalities are interleaved, so that on first use two workers compile different kernels.
        fitting = [
            modality.get_artifact_name(fold)
            for fold in range(FULL_MODEL_INDEX + 1)
            for modality in self._modalities.values()
        ]
        return [tuning, [*fitting, "peers"]]

    def run_step(self, step: str, artifacts: Mapping[str, bytes]) -> dict[str, bytes]:
        """Run one step of `list_stages` and return its artifacts."""
        data, config = self._data, self._config
        with threadpool_limits(1):
            match step.split("-"):
                case ["tune", name, estimator, split]:
                    rows = data.get_tuning_rows(int(split))
                    params = self._modalities[name].tune_estimator(estimator, data, rows, config)
                    return {step: pack_artifact({"settings": params})}
                case [name, fold]:
                    modality, rows = self._modalities[name], data.get_training_rows(int(fold))
                    rows = rows[modality.get_availability(data.firms, config)[rows] > 0]
                    params = self._load_params(name, int(fold), artifacts)
                    return modality.fit(data, rows, config, params).to_artifacts(int(fold))
                case _:
                    return {step: PeerSample.fit(data, config).to_bytes()}

    def assemble_model(
        self, artifacts: Mapping[str, bytes], audits: Sequence[AuditRecord] = ()
    ) -> dict[str, bytes]:
        """Stack, calibrate and evaluate the fold models. Return "about" and "version"."""
        data, names = self._data, list(self._modalities)
        training_rows = map(data.get_training_rows, range(FULL_MODEL_INDEX + 1))
        class_counts = np.stack([data.count_classes(rows) for rows in training_rows])
        id_hashes = data.id_hashes[data.rows]
        model = FittedEnsemble(data.space, self._config, names, class_counts, id_hashes, artifacts)
        with threadpool_limits(1):
            evaluation = _fit_and_evaluate(model, data, audits, self._options["target_error"])
        tuned = {name: self._load_params(name, FULL_MODEL_INDEX, artifacts) for name in names}
        settings = {**self._options, "sources": names, "tuned": tuned}
        if TextModality.name in names:
            settings["word_vectors"] = TextModality.uses_word_vectors(artifacts)
        about = pack_artifact({"settings": settings, "evaluation": evaluation})
        return {"about": about, "version": model.to_bytes()}

    def _load_params(self, name: str, fold: int, artifacts: Mapping[str, bytes]) -> dict[str, Any]:
        """Return the tuned hyperparameters of modality `name` for `fold`, by base estimator."""
        params = {}
        for estimator in self._tunable_estimators[name]:
            step = _format_tuning_step(name, estimator, get_tuning_split(fold))
            params[estimator] = unpack_artifact(artifacts[step])[0]["settings"]
        return params


def _format_tuning_step(modality: str, estimator: str, split: int) -> str:
    return f"tune-{modality}-{estimator}-{split}"


def _select_figures(
    names: Sequence[str], terms: Sequence[str] | None, totals: Sequence[str]
) -> list[str]:
    """Return the sorted `names` that `terms` and `totals` use, or all if `terms` is None."""
    for total in totals:
        if total not in names:
            raise ValueError(f'The total "{total}" is not one of the figures.')
    if terms is None:
        return sorted(names)
    return sorted({name for term in terms for name in split_term(term, names) if name} | {*totals})


def _fit_and_evaluate(
    model: FittedEnsemble, data: TrainingData, audits: Sequence[AuditRecord], target_error: float
) -> Json:
    """Set `model.stackers` and `model.error_rate`, and return the evaluation."""
    audit_labels = {audit.reference: data.space.get_label(audit.code) for audit in audits}
    recorded = _hold_out_folds(model, data, data.labels)
    audited = _hold_out_folds(
        model, data, np.array(list(map(audit_labels.get, data.firms.references)), object)
    )
    masks = sorted({mask for fold_data in recorded.values() for mask in fold_data.list_masks()})
    seed = model.config.seed
    fits = [CrossFittedStacker(mask, recorded, audited, target_error, seed) for mask in masks]
    model.stackers = {fit.mask: fit.stackers for fit in fits}

    predictions = predict_out_of_fold(model, recorded)
    audit_errors = find_audit_errors(audits, data.space)
    error_rate, is_flagged = PRIOR_ERROR_RATE, np.zeros(0, bool)
    if predictions:
        estimate = estimate_error_rate(predictions.likelihoods, predictions.top_one.y_prob)
        error_rate = update_error_rate(estimate, audit_errors)
        model.error_rate = update_error_rate(max(estimate, PRIOR_ERROR_RATE), audit_errors)
        suspicion = compute_error_probability(predictions.likelihoods, model.error_rate)
        is_flagged = (suspicion >= FLAG_THRESHOLD) & ~predictions.top_one.is_correct
    return {
        **evaluate_accuracy(predictions, data.space),
        "trained_on": len(data.rows),
        "sources": evaluate_modalities(fits, recorded),
        "automatic": evaluate_automatic_coding(
            fits, recorded, audited, predictions, is_flagged, target_error
        ),
        "wrong_codes": {
            "rate": error_rate,
            "assumed_rate": model.error_rate,
            "audits": len(audit_errors),
            "audits_wrong": sum(audit_errors),
            "flagged_share": float(is_flagged.sum() / max(len(is_flagged), 1)),
        },
    }


def _hold_out_folds(model: FittedEnsemble, data: TrainingData, labels: np.ndarray) -> FoldData:
    """Score the training firms that have one of `labels`, shape (n_samples,), out of fold."""
    labelled_rows, folds = data.rows[labels[data.rows].astype(bool)], {}
    for fold in range(FOLD_COUNT):
        if len(rows := labelled_rows[data.folds[labelled_rows] == fold][:_MAX_HELD_OUT_PER_FOLD]):
            firms, codes = data.firms.take_rows(rows), labels[rows].tolist()
            folds[fold] = OutOfFoldData(model.fold_models[fold], firms, codes, model.modality_names)
    return folds
