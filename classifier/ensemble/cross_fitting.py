"""Fits each fold's stackers to the out-of-fold outputs of the other folds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from classifier.calibration import PlattCalibrator
from classifier.data import BoolArray, FirmBatch, IndexArray
from classifier.ensemble.fold_models import (
    MODALITIES,
    BaseModelOutputs,
    FoldModels,
    ModalityMask,
    get_modality_masks,
)
from classifier.ensemble.modalities.base import ABSENT, COMPLETE, PARTIAL, ModalityOutput
from classifier.ensemble.stacking import (
    Stacker,
    compute_initial_weights,
    fit_estimator_weights,
    fit_level_weights,
    sample_estimator_features,
    sample_level_features,
)
from classifier.model_selection import FULL_MODEL_INDEX
from classifier.thresholds import ValidationPredictions, select_threshold, should_use_audits

_MAX_STACKING_ROWS_PER_FOLD = 1200


class OutOfFoldData:
    """One fold's firms, with the outputs of the models that were trained without them.

    Each firm is also scored with features dropped. So a new firm that has only a name, say, gets
    weights and a threshold that were fitted to such firms.
    """

    def __init__(
        self,
        models: FoldModels,
        firms: FirmBatch,
        codes: Sequence[str],
        modality_names: Sequence[str],
    ) -> None:
        self.models = models
        self.codes = np.array(codes, object)
        self.class_ranges = models.space.get_ranges(codes)
        self.masks = np.array(get_modality_masks(firms, models.config, modality_names))
        # By (modality, availability): which firms can have it, and the output for those firms.
        self._variants: dict[tuple[int, int], tuple[BoolArray, ModalityOutput]] = {}
        for index, modality in enumerate(MODALITIES):
            if not self.masks[:, index].any():
                continue
            reduced = modality.drop_features(firms, models.config)
            for availability, batch in ((COMPLETE, firms), (PARTIAL, reduced)):
                if not batch:
                    continue
                matches = modality.get_availability(batch, models.config) == availability
                if matches.any():
                    subset = batch.take_rows(np.flatnonzero(matches))
                    output = models.get_model(index).compute_output(subset)
                    self._variants[index, availability] = matches, output

    def list_masks(self) -> list[ModalityMask]:
        """Return the masks that at least one firm has, or can be reduced to."""
        choices = [
            [ABSENT, *(value for modality, value in self._variants if modality == index)]
            for index in range(len(MODALITIES))
        ]
        return [mask for mask in product(*choices) if len(self.get_rows(mask))]

    def get_rows(self, mask: ModalityMask) -> IndexArray:
        """Return the indices of the firms that have `mask`, or can be reduced to it."""
        matches = np.ones(len(self.codes), bool)
        for variant in enumerate(mask):
            if variant[1]:
                matches &= variant in self._variants and self._variants[variant][0]
        return np.flatnonzero(matches)

    def has_mask(self, mask: ModalityMask) -> BoolArray:
        """Return whether each firm has exactly `mask`."""
        return (self.masks == mask).all(axis=1)

    def get_outputs(self, mask: ModalityMask, rows: IndexArray) -> BaseModelOutputs:
        """Return the outputs under `mask` for `rows`, a subset of `get_rows(mask)`."""
        by_modality = {}
        for modality, availability in enumerate(mask):
            if availability:
                matches, output = self._variants[modality, availability]
                indices = (np.cumsum(matches) - 1)[rows]
                diagnostics = {name: array[indices] for name, array in output.diagnostics.items()}
                by_modality[modality] = ModalityOutput(output.scores[:, indices], diagnostics)
        return BaseModelOutputs(self.models, mask, len(rows), by_modality)


type FoldData = Mapping[int, OutOfFoldData]


class CrossFittedStacker:
    """For one mask: a stacker per fold, fitted on the other folds, and a last one fitted on all.

    `recorded` is labelled with the register's codes, and `audited` with the auditors'.
    """

    def __init__(
        self,
        mask: ModalityMask,
        recorded: FoldData,
        audited: FoldData,
        target_error: float,
        seed: int,
    ) -> None:
        self.mask = mask
        self.stackers = self._fit_weights(recorded, np.random.default_rng(seed))
        uncalibrated = self._predict_folds(recorded)
        for fold, stacker in enumerate(self.stackers):
            others = _merge_other_folds(uncalibrated, fold)
            calibrator = PlattCalibrator.fit(others.y_prob, others.is_correct)
            self.stackers[fold] = replace(stacker, calibrator=calibrator)
        self.recorded_predictions = self._predict_folds(recorded)
        self.audited_predictions = self._predict_folds(audited)
        for fold, stacker in enumerate(self.stackers):
            threshold = self.select_threshold(fold, target_error)
            self.stackers[fold] = replace(stacker, threshold=threshold)

    @property
    def full_stacker(self) -> Stacker:
        return self.stackers[FULL_MODEL_INDEX]

    def uses_audits(self, target_error: float, fold: int = FULL_MODEL_INDEX) -> bool:
        """Return whether audits, rather than recorded codes, set the threshold of `fold`."""
        return bool(self.audited_predictions) and should_use_audits(
            _merge_other_folds(self.recorded_predictions, fold),
            _merge_other_folds(self.audited_predictions, fold),
            target_error,
        )

    def select_threshold(self, fold: int, target_error: float) -> float:
        """Return the threshold for `fold`, selected on the other folds."""
        uses_audits = self.uses_audits(target_error, fold)
        predictions = self.audited_predictions if uses_audits else self.recorded_predictions
        return select_threshold(_merge_other_folds(predictions, fold), target_error)

    def iterate_folds(
        self, folds: FoldData, max_rows: int | None = None
    ) -> Iterator[tuple[int, BaseModelOutputs, IndexArray]]:
        """Yield the index, outputs and class ranges of each fold that has firms for the mask."""
        for fold, data in folds.items():
            if len(rows := data.get_rows(self.mask)[:max_rows]):
                yield fold, data.get_outputs(self.mask, rows), data.class_ranges[rows]

    def _fit_weights(self, folds: FoldData, rng: np.random.Generator) -> list[Stacker]:
        batches = list(self.iterate_folds(folds, _MAX_STACKING_ROWS_PER_FOLD))
        models, all_folds = batches[0][1].models, range(FULL_MODEL_INDEX + 1)
        initial = compute_initial_weights(models, self.mask)
        samples = {
            fold: sample_estimator_features(outputs, class_ranges, rng)
            for fold, outputs, class_ranges in batches
        }
        weights = [fit_estimator_weights(_omit_fold(samples, fold), initial) for fold in all_folds]
        samples = {
            fold: sample_level_features(outputs, weights[fold], class_ranges, rng)
            for fold, outputs, class_ranges in batches
        }
        depth_count = len(models.space.range_starts)
        return [
            Stacker(weights[fold], fit_level_weights(_omit_fold(samples, fold), depth_count))
            for fold in all_folds
        ]

    def _predict_folds(self, folds: FoldData) -> dict[int, ValidationPredictions]:
        return {
            fold: self.stackers[fold].rank_classes(outputs).compare_with_labels(class_ranges)
            for fold, outputs, class_ranges in self.iterate_folds(folds)
        }


def _omit_fold[T](by_fold: Mapping[int, T], fold: int) -> list[T]:
    return [value for other, value in by_fold.items() if other != fold]


def _merge_other_folds(
    by_fold: Mapping[int, ValidationPredictions], fold: int
) -> ValidationPredictions:
    return ValidationPredictions.from_batches(_omit_fold(by_fold, fold))
