"""The text modality: a `TextCoder` on a firm's name and description."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from classifier._numba import jit_function
from classifier.data import FirmBatch, FloatArray, IndexArray
from classifier.ensemble.modalities.base import (
    ABSENT,
    COMPLETE,
    PARTIAL,
    AvailabilityArray,
    FeatureConfig,
    ModalityModel,
    ModalityOutput,
    TrainingData,
)
from classifier.exceptions import PretrainedModelError
from classifier.model_selection import FULL_MODEL_INDEX
from classifier.serialization import unpack_artifact

if TYPE_CHECKING:
    from classifier.text import TextCoder

_MAX_TUNING_ROWS = 30_000
_MIN_TUNING_ROWS = 2500
"""On fewer firms, tuning takes most of the training time and gains little."""
_SMOOTHING = np.float32(1e-7)


class TextModality(ModalityModel):
    name = "text"
    base_estimators: ClassVar = {"text": 1.0}

    def __init__(self, config: FeatureConfig, coder: TextCoder | None) -> None:
        super().__init__(config, [str(code) for code in coder.classes_] if coder else [], {})
        self.coder = coder

    @classmethod
    def get_availability(cls, firms: FirmBatch, config: FeatureConfig) -> AvailabilityArray:
        return np.array(
            [
                COMPLETE if description.strip() else PARTIAL if name.strip() else ABSENT
                for name, description in zip(firms.names, firms.descriptions, strict=True)
            ],
            np.int8,
        )

    @classmethod
    def drop_features(cls, firms: FirmBatch, config: FeatureConfig) -> FirmBatch:
        return replace(firms, descriptions=[""] * len(firms))

    @classmethod
    def list_tunable_estimators(cls, data: TrainingData, config: FeatureConfig) -> list[str]:
        row_count = np.count_nonzero(cls.get_availability(data.firms, config)[data.rows])
        return ["text"] if row_count >= _MIN_TUNING_ROWS else []

    @classmethod
    def tune_estimator(
        cls, estimator: str, data: TrainingData, rows: IndexArray, config: FeatureConfig
    ) -> Any:
        rows = rows[cls.get_availability(data.firms, config)[rows] > ABSENT][:_MAX_TUNING_ROWS]
        labels = set(data.labels[rows].tolist())
        phrases = [(code, text) for code, text in data.phrases if code in labels]
        coder = _fit_coder(data, rows, phrases, config, None)
        return coder and coder.settings_

    @classmethod
    def fit(
        cls, data: TrainingData, rows: IndexArray, config: FeatureConfig, params: Mapping[str, Any]
    ) -> Self:
        return cls(config, _fit_coder(data, rows, data.phrases, config, params.get("text") or {}))

    def _run_estimators(self, firms: FirmBatch) -> ModalityOutput:
        assert self.coder
        names = firms.names if any(firms.names) else None
        probabilities, known_word_ratio = self.coder.predict_proba_and_known_share(
            firms.descriptions, names=names
        )
        scores = np.empty((1, len(firms), len(self.labels) + 1), np.float32)
        _smooth_probabilities(probabilities, scores)
        return ModalityOutput(np.log(scores, out=scores), {"known_word_ratio": known_word_ratio})

    def to_artifacts(self, fold: int) -> dict[str, bytes]:
        shared: dict[str, bytes] = {}
        artifact = self.coder.to_bytes(shared) if self.coder else b""
        return {self.get_artifact_name(fold): artifact, **shared}

    @classmethod
    def from_artifacts(
        cls, artifacts: Mapping[str, bytes], fold: int, config: FeatureConfig
    ) -> Self:
        from classifier.text import TextCoder

        artifact = artifacts[cls.get_artifact_name(fold)]
        return cls(config, TextCoder.from_bytes(artifact, artifacts) if artifact else None)

    @classmethod
    def uses_word_vectors(cls, artifacts: Mapping[str, bytes]) -> bool:
        """Return whether the fold models in `artifacts` have word vectors. They must all agree."""
        models = (artifacts[cls.get_artifact_name(fold)] for fold in range(FULL_MODEL_INDEX + 1))
        usage = {bool(unpack_artifact(model)[0]["word_vectors"]) for model in models if model}
        if len(usage) > 1:
            raise PretrainedModelError(
                "Some folds were trained with the pretrained model and some without. "
                "Give FINBINS_PRETRAINED the same value on every worker, then train again."
            )
        return True in usage


@jit_function(fastmath=True)
def _smooth_probabilities(probabilities: FloatArray, scores: FloatArray) -> None:
    """Fill `scores[0]`. Its last column, for any other code, gets the row's minimum."""
    for row in range(len(probabilities)):
        minimum = np.float32(1)
        for label in range(probabilities.shape[1]):
            scores[0, row, label] = probabilities[row, label] + _SMOOTHING
            minimum = min(minimum, probabilities[row, label])
        scores[0, row, -1] = minimum + _SMOOTHING


def _fit_coder(
    data: TrainingData,
    rows: IndexArray,
    phrases: list[tuple[str, str]],
    config: FeatureConfig,
    settings: Mapping[str, Any] | None,
) -> TextCoder | None:
    from classifier.text import TextCoder

    codes = data.labels[rows].tolist()
    if len({*codes, *(code for code, _ in phrases)}) < 2:
        return None
    firms, indices = data.firms, rows.tolist()
    return TextCoder(language=config.language, random_state=config.seed, settings=settings).fit(
        [firms.descriptions[row] for row in indices],
        codes,
        names=[firms.names[row] for row in indices],
        phrases=phrases or None,
    )
