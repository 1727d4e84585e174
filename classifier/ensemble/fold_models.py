"""The modality models of one fold, and their outputs for firms that have the same modalities."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from classifier.data import SIZE_FIGURE, FirmBatch, FloatArray
from classifier.ensemble.modalities.base import (
    ABSENT,
    COMPLETE,
    FeatureConfig,
    ModalityModel,
    ModalityOutput,
)
from classifier.ensemble.modalities.figures import FigureModality
from classifier.ensemble.modalities.multi_hot import CategoryModality, PermissionModality
from classifier.ensemble.modalities.text import TextModality
from classifier.exceptions import translate_load_errors
from classifier.label_noise import LabelNoiseModel
from classifier.label_space import LabelSpace, ScoreExpander

MODALITIES: tuple[type[ModalityModel], ...] = (
    TextModality,
    FigureModality,
    CategoryModality,
    PermissionModality,
)
"""The order is that of the stored masks and weights."""
TEXT, FIGURES, CATEGORIES, PERMISSIONS = range(4)

ModalityMask = tuple[int, ...]
"""A firm's availability of each of MODALITIES: ABSENT, PARTIAL or COMPLETE."""


def get_modality_masks(
    firms: FirmBatch, config: FeatureConfig, modality_names: Sequence[str]
) -> list[ModalityMask]:
    """Return each firm's mask. Modalities outside `modality_names` are ABSENT."""
    absent = [ABSENT] * len(firms)
    columns = [
        modality.get_availability(firms, config).tolist()
        if modality.name in modality_names
        else absent
        for modality in MODALITIES
    ]
    return list(zip(*columns, strict=True))


class FoldModels:
    """The models that were trained without one fold. Each is loaded on first use."""

    def __init__(
        self,
        fold: int,
        space: LabelSpace,
        config: FeatureConfig,
        class_counts: FloatArray,
        artifacts: Mapping[str, bytes],
    ) -> None:
        self.fold = fold
        self.space = space
        self.config = config
        self.class_counts = class_counts
        self._artifacts = artifacts
        self._models: dict[int, ModalityModel] = {}
        self._expanders: dict[int, ScoreExpander] = {}

    @cached_property
    def prior_features(self) -> FloatArray:
        """Each class's log count and whether it has no firm, shape (2, n_classes)."""
        counts = self.class_counts
        return np.stack([np.log(np.maximum(counts, 0.5)), counts < 0.5], dtype=np.float32)

    @cached_property
    def class_priors(self) -> FloatArray:
        return self.class_counts / max(self.class_counts.sum(), np.float32(1))

    @cached_property
    def noise_model(self) -> LabelNoiseModel:
        return LabelNoiseModel(self.space, self.class_counts)

    def get_model(self, modality: int) -> ModalityModel:
        """Return the model of MODALITIES[modality], or raise `ModelLoadError`."""
        if modality not in self._models:
            with translate_load_errors():
                model = MODALITIES[modality].from_artifacts(self._artifacts, self.fold, self.config)
            self._models[modality] = model
        return self._models[modality]

    def get_expander(self, modality: int) -> ScoreExpander:
        if modality not in self._expanders:
            self._expanders[modality] = ScoreExpander(self.space, self.get_model(modality).labels)
        return self._expanders[modality]

    def compute_outputs(self, firms: FirmBatch, mask: ModalityMask) -> BaseModelOutputs:
        """Run the models of the modalities in `mask` on `firms`."""
        by_modality = {
            modality: self.get_model(modality).compute_output(firms)
            for modality, availability in enumerate(mask)
            if availability
        }
        return BaseModelOutputs(self, mask, len(firms), by_modality)


@dataclass(frozen=True)
class BaseModelOutputs:
    """The outputs of one fold's models for firms that share a mask."""

    models: FoldModels
    mask: ModalityMask
    row_count: int
    by_modality: dict[int, ModalityOutput]

    def expand_scores(self) -> Iterator[FloatArray]:
        """Yield each base estimator's log scores, shape (n_samples, n_classes), in weight order."""
        for modality, output in self.by_modality.items():
            yield from self.models.get_expander(modality).expand_scores(output.scores)

    def compute_logits(self, weights: FloatArray) -> FloatArray:
        """Return the weighted sum of the two prior features and the base estimators' scores."""
        logits = np.empty((self.row_count, len(self.models.space)), np.float32)
        logits[:] = weights[:2].dot(self.models.prior_features)
        start = 2
        for modality, output in self.by_modality.items():
            end = start + len(output.scores)
            self.models.get_expander(modality).add_scores(logits, output.scores, weights[start:end])
            start = end
        return logits

    @property
    def known_word_ratio(self) -> FloatArray:
        """The proportion of each firm's informative words in the vocabulary; NaN if it has none."""
        output = self.by_modality.get(TEXT)
        ratio = output.diagnostics.get("known_word_ratio") if output else None
        return np.full(self.row_count, np.nan, np.float32) if ratio is None else ratio

    @property
    def depends_on_text(self) -> bool:
        """Whether there is only text, apart from a size, a few figures or categories."""
        has_figures = self.mask[FIGURES] == COMPLETE and (
            list(self.models.config.figure_names) != [SIZE_FIGURE]
        )
        return not (has_figures or self.mask[PERMISSIONS])
