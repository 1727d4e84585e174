"""The interface of a modality's model, and the configuration and data that it is trained on."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from classifier.data import FirmBatch, FloatArray, IndexArray
from classifier.hierarchy import CodeTree
from classifier.label_space import LabelSpace
from classifier.model_selection import TUNING_SPLITS, assign_folds, hash_references
from classifier.serialization import NamedArrays, StoredKeys, pack_artifact, unpack_artifact

ABSENT, PARTIAL, COMPLETE = range(3)
"""The availability of a modality for a firm. A name alone, or a few figures, is PARTIAL."""

AvailabilityArray = NDArray[np.int8]


@dataclass(frozen=True)
class FeatureConfig:
    """The features and options that all fold models of one ensemble share."""

    language: str
    seed: int
    figure_names: Sequence[str]
    selected_terms: Sequence[str] | None
    totals: Sequence[str] | None
    min_complete_figures: int
    """With fewer figures than this, a firm's availability is PARTIAL."""
    category_names: Sequence[str]


CONFIG_KEYS = StoredKeys(
    FeatureConfig,
    language="language",
    seed="seed",
    figure_names="figure_names",
    selected_terms="chosen",
    totals="totals",
    min_complete_figures="many_figures",
    category_names="category_names",
)


class TrainingData:
    """Coded firms, with their labels and folds.

    `rows` indexes the firms that have a label, in hash order, so any prefix is a random sample.
    """

    def __init__(
        self, firms: FirmBatch, codes: Sequence[str], tree: CodeTree, level: int | None
    ) -> None:
        if len(codes) != len(firms):
            raise ValueError(
                f"codes has {len(codes)} entries, expected {len(firms)}: one per firm."
            )
        self.firms = firms
        code_counts = Counter(code for code in codes if code and code not in tree.non_trading)
        self.space = LabelSpace.from_register(tree, code_counts, level)
        labels = {code: self.space.get_label(code) for code in code_counts}
        self.labels = np.array([labels.get(code) for code in codes], object)
        self.id_hashes = hash_references(firms.references)
        self.folds = assign_folds(self.id_hashes)
        order = np.argsort(self.id_hashes, kind="stable")
        self.rows = order[self.labels[order].astype(bool)]

    def get_training_rows(self, fold: int) -> IndexArray:
        """Return the labelled rows outside `fold`."""
        return self.rows[self.folds[self.rows] != fold]

    def get_tuning_rows(self, split: int) -> IndexArray:
        """Return the labelled rows of TUNING_SPLITS[split]."""
        return self.rows[np.isin(self.folds[self.rows], TUNING_SPLITS[split])]

    def encode_labels(self, rows: IndexArray) -> tuple[list[str], IndexArray]:
        """Return the sorted distinct labels of `rows`, and each row's index among them."""
        labels = self.labels[rows].tolist()
        indices = {label: index for index, label in enumerate(sorted(set(labels)))}
        return list(indices), np.array([indices[label] for label in labels], np.intp)

    def count_classes(self, rows: IndexArray) -> FloatArray:
        """Return the number of `rows` in each class, shape (n_classes,)."""
        return self.space.distribute_counts(Counter(self.labels[rows].tolist()))

    @cached_property
    def phrases(self) -> list[tuple[str, str]]:
        """The distinct (class, text) pairs of the scheme's titles, notes and index."""
        tree = self.space.tree
        titles = [(code, title) for code, title in sorted(tree.titles.items()) if title != code]
        pairs: dict[tuple[str, str], None] = {}
        for code, text in [*titles, *tree.phrases]:
            start, end = self.space.get_range(code)
            if end - start == 1 and text.strip():
                pairs[self.space.classes[start], text] = None
        return list(pairs)


@dataclass(frozen=True)
class ModalityOutput:
    scores: FloatArray
    """Log scores, shape (n_estimators, n_samples, n_labels + 1). The last is for any other code."""
    diagnostics: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """Further results, each with one row per firm."""


class ModalityModel(ABC):
    """One fold's model of one modality. With fewer than two labels, all its scores are zero."""

    name: ClassVar[str]
    """Part of the stored artifact names."""
    base_estimators: ClassVar[Mapping[str, float]]
    """The initial stacking weight of each base estimator, by its stored name."""

    def __init__(self, config: FeatureConfig, labels: Sequence[str], arrays: NamedArrays) -> None:
        self.config = config
        self.labels = labels
        self.arrays = arrays

    @classmethod
    @abstractmethod
    def get_availability(cls, firms: FirmBatch, config: FeatureConfig) -> AvailabilityArray:
        """Return ABSENT, PARTIAL or COMPLETE for each firm."""

    @classmethod
    def drop_features(cls, firms: FirmBatch, config: FeatureConfig) -> FirmBatch | None:
        """Return `firms` reduced to PARTIAL availability, or None if the modality has none."""
        return None

    @classmethod
    def list_tunable_estimators(cls, data: TrainingData, config: FeatureConfig) -> list[str]:
        """Return the base estimators for which `data` is large enough to tune."""
        return []

    @classmethod
    def tune_estimator(
        cls, estimator: str, data: TrainingData, rows: IndexArray, config: FeatureConfig
    ) -> Any:
        """Return the best hyperparameters on `rows` as JSON, or None for the defaults."""
        return None

    @classmethod
    @abstractmethod
    def fit(
        cls, data: TrainingData, rows: IndexArray, config: FeatureConfig, params: Mapping[str, Any]
    ) -> Self:
        """Fit to `rows`. `params` holds the result of `tune_estimator` for each tuned estimator."""

    def compute_output(self, firms: FirmBatch) -> ModalityOutput:
        """Return the base estimators' scores for `firms`."""
        if len(self.labels) < 2:
            shape = (len(self.base_estimators), len(firms), len(self.labels) + 1)
            return ModalityOutput(np.zeros(shape, np.float32))
        return self._run_estimators(firms)

    @abstractmethod
    def _run_estimators(self, firms: FirmBatch) -> ModalityOutput: ...

    @classmethod
    def get_artifact_name(cls, fold: int) -> str:
        return f"{cls.name}-{fold}"

    def to_artifacts(self, fold: int) -> dict[str, bytes]:
        """Return this model's artifact, and any that it shares with other folds."""
        artifact = pack_artifact({"labels": list(self.labels)}, self.arrays)
        return {self.get_artifact_name(fold): artifact}

    @classmethod
    def from_artifacts(
        cls, artifacts: Mapping[str, bytes], fold: int, config: FeatureConfig
    ) -> Self:
        header, arrays = unpack_artifact(artifacts[cls.get_artifact_name(fold)])
        return cls(config, header["labels"], arrays)
