"""Stacking: a softmax of the base estimators' weighted log scores, with weights for each mask."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from classifier.calibration import PlattCalibrator
from classifier.data import BoolArray, FloatArray, IndexArray
from classifier.ensemble.fold_models import (
    MODALITIES,
    TEXT,
    BaseModelOutputs,
    FoldModels,
    ModalityMask,
)
from classifier.ensemble.ranking import (
    RankedClasses,
    compute_level_logits,
    nested_softmax,
    rank_classes,
)
from classifier.label_space import is_in_range
from classifier.probabilities import select_top_k
from classifier.thresholds import ABSTAIN_THRESHOLD

_MIN_KNOWN_WORD_RATIO = 1 / 3
"""Below it, a text alone is insufficient for automatic coding."""
_TOP_CLASS_COUNT, _SAMPLED_CLASS_COUNT = 24, 16
_L2_PENALTY = 6.0
_LABEL_NOISE_RATE = 0.1
"""The proportion of wrong codes that the loss allows for.

It is high on purpose: wrong codes beyond it would shrink the weights and pass for uncertainty.
"""


@dataclass(frozen=True)
class Stacker:
    """The stacking weights, calibrator and threshold for one mask and one fold."""

    weights: FloatArray
    """Of the two prior features, then of each base estimator."""
    level_weights: FloatArray = field(default_factory=lambda: np.ones(1, np.float32))
    """Of a class's own log probability, then of its branches', going up."""
    calibrator: PlattCalibrator = field(default_factory=PlattCalibrator)
    threshold: float = ABSTAIN_THRESHOLD

    def predict_uncalibrated(self, outputs: BaseModelOutputs) -> FloatArray:
        """Return the probability of each class being the true one, shape (n_samples, n_classes)."""
        branches = outputs.models.space.branches
        return nested_softmax(outputs.compute_logits(self.weights), branches, self.level_weights)

    def rank_classes(
        self, outputs: BaseModelOutputs, uncalibrated: FloatArray | None = None
    ) -> RankedClasses:
        """Calibrate and rank. `uncalibrated`, if already computed, is reused and overwritten."""
        probabilities = self.predict_uncalibrated(outputs) if uncalibrated is None else uncalibrated
        ranked = rank_classes(probabilities, self.calibrator, outputs.models.class_priors)
        if outputs.depends_on_text:
            has_known_words = outputs.known_word_ratio >= _MIN_KNOWN_WORD_RATIO
            np.logical_and(ranked.is_informative, has_known_words, out=ranked.is_informative)
        return ranked

    def to_json(self) -> dict[str, Any]:
        return {
            "weights": self.weights.tolist(),
            "levels": self.level_weights.tolist(),
            "curve": list(self.calibrator),
            "cut": self.threshold,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Stacker:
        return cls(
            np.array(stored["weights"], np.float32),
            np.array(stored["levels"], np.float32),
            PlattCalibrator(*map(float, stored["curve"])),
            stored["cut"],
        )


class SampledClasses(NamedTuple):
    """A few classes per firm, so that a fit costs the same for any size of scheme."""

    features: FloatArray
    """Shape (n_samples, n_sampled_classes, n_weights)."""
    offsets: FloatArray
    """The log of the number of classes that each sampled class represents."""
    is_recorded: BoolArray
    error_prior: FloatArray
    """The probability of each firm's recorded code, given that it is wrong."""


def compute_initial_weights(models: FoldModels, mask: ModalityMask) -> FloatArray:
    """Return the `Stacker.weights` to use without held-out firms, and to shrink a fit towards."""
    present = [modality for modality, value in zip(MODALITIES, mask, strict=True) if value]
    # Each modality's scores include the class prior, which should count only once.
    prior_weight = 0.5 * (1 - len(present)) if present else 1.0
    unseen_weight = 0.0 if mask[TEXT] else -np.log1p((models.class_counts < 0.5).sum() / 4)
    # Models of few firms are unreliable, except the text model, which also learns from the scheme.
    shrinkage = models.class_counts.sum() / (models.class_counts.sum() + 20)
    estimator_weights = [
        weight * (1 if modality is MODALITIES[TEXT] else shrinkage)
        for modality in present
        for weight in modality.base_estimators.values()
    ]
    return np.array([prior_weight, unseen_weight, *estimator_weights], np.float32)


def fit_estimator_weights(samples: Sequence[SampledClasses], initial: FloatArray) -> FloatArray:
    """Fit `Stacker.weights` to results of `sample_estimator_features`."""
    estimator_count = len(initial) - 2
    bounds = [(-4.0, 2.0), (-15.0, 5.0), *[(0.0, 4.0)] * estimator_count]
    penalties = np.array([_L2_PENALTY, 0.3, *[_L2_PENALTY] * estimator_count])
    return _fit_weights(samples, initial, penalties, bounds)


def fit_level_weights(samples: Sequence[SampledClasses], depth_count: int) -> FloatArray:
    """Fit `Stacker.level_weights` to results of `sample_level_features`."""
    bounds = [(0.2, 2.0), *[(0.0, 2.0)] * (depth_count - 1)]
    initial = np.eye(depth_count, dtype=np.float32)[0]
    weights = _fit_weights(samples, initial, np.full(depth_count, _L2_PENALTY), bounds)
    # Negligible branch weights are not worth their prediction time.
    return weights if np.abs(weights[1:]).sum() > 0.1 else np.ones(1, np.float32)


def sample_estimator_features(
    outputs: BaseModelOutputs, class_ranges: IndexArray, rng: np.random.Generator
) -> SampledClasses:
    """Sample the prior features and base scores. `class_ranges` are the recorded codes'."""
    logits = outputs.compute_logits(compute_initial_weights(outputs.models, outputs.mask))
    priors = [np.broadcast_to(feature, logits.shape) for feature in outputs.models.prior_features]
    features = [*priors, *outputs.expand_scores()]
    return _sample_classes(outputs.models, logits, features, class_ranges, rng)


def sample_level_features(
    outputs: BaseModelOutputs,
    weights: FloatArray,
    class_ranges: IndexArray,
    rng: np.random.Generator,
) -> SampledClasses:
    """Sample the logits at each level, under the estimator `weights`."""
    logits = outputs.compute_logits(weights)
    features = compute_level_logits(logits.copy(), outputs.models.space.branches)
    return _sample_classes(outputs.models, logits, features, class_ranges, rng)


def _sample_classes(
    models: FoldModels,
    logits: FloatArray,
    features: Iterable[FloatArray],
    class_ranges: IndexArray,
    rng: np.random.Generator,
) -> SampledClasses:
    """Keep each firm's top classes, its recorded class, and a systematic sample of the rest."""
    row_count, class_count = logits.shape
    classes = np.broadcast_to(np.arange(class_count), logits.shape)
    offsets = np.zeros(logits.shape, np.float32)
    if class_count > _TOP_CLASS_COUNT + _SAMPLED_CLASS_COUNT:
        recorded = np.where(is_in_range(classes, class_ranges), logits, -np.inf).argmax(axis=1)
        logits[np.arange(row_count), recorded] = np.inf
        top, _ = select_top_k(logits, _TOP_CLASS_COUNT)
        positions = rng.random((row_count, 1)) + np.arange(_SAMPLED_CLASS_COUNT)
        sampled = (positions * class_count / _SAMPLED_CLASS_COUNT).astype(np.intp)
        is_duplicate = (sampled[:, :, None] == top[:, None, :]).any(axis=2)
        classes = np.hstack([top, sampled])
        log_weights = np.where(is_duplicate, -np.inf, np.log(class_count / _SAMPLED_CLASS_COUNT))
        offsets = np.hstack([np.zeros(top.shape), log_weights]).astype(np.float32)
    return SampledClasses(
        np.stack([np.take_along_axis(feature, classes, axis=1) for feature in features], axis=2),
        offsets,
        is_in_range(classes, class_ranges),
        models.noise_model.compute_error_prior(class_ranges).astype(np.float32),
    )


def _fit_weights(
    samples: Sequence[SampledClasses],
    initial: FloatArray,
    penalties: NDArray[np.float64],
    bounds: Sequence[tuple[float, float]],
) -> FloatArray:
    """Maximize the likelihood of the recorded codes, with L2 `penalties` towards `initial`."""
    if not samples:
        return initial
    features, offsets, is_recorded, error_prior = map(np.concatenate, zip(*samples, strict=True))
    matrix, row_count = features.reshape(-1, len(initial)), len(features)

    def compute_loss(weights: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        logits = (matrix @ weights.astype(np.float32)).reshape(offsets.shape) + offsets
        # The offsets contain -inf, which the fastmath kernels of `softmax` do not support.
        y_prob = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), -40))
        y_prob /= y_prob.sum(axis=1, keepdims=True)
        recorded_prob = y_prob * is_recorded
        recorded_mass = recorded_prob.sum(axis=1)
        likelihood = (1 - _LABEL_NOISE_RATE) * recorded_mass + _LABEL_NOISE_RATE * error_prior
        row_scales = ((1 - _LABEL_NOISE_RATE) / likelihood)[:, None]
        logit_gradient = (y_prob * recorded_mass[:, None] - recorded_prob) * row_scales
        offset = weights - initial
        loss = penalties @ offset**2 / 2 - np.log(likelihood).sum(dtype=float)
        return loss / row_count, (logit_gradient.ravel() @ matrix + penalties * offset) / row_count

    result = minimize(
        compute_loss, initial.astype(float), jac=True, bounds=bounds, options={"ftol": 1e-5}
    )
    return result.x.astype(np.float32)
