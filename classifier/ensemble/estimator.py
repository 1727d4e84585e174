"""`RegisterCoder`, the public interface of the ensemble."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np

from classifier.data import SIZE_FIGURE, FirmBatch, FloatArray
from classifier.ensemble.model import FittedEnsemble, Predictions
from classifier.ensemble.training import TrainingPlan
from classifier.exceptions import translate_load_errors
from classifier.explanation import Explanation, PeerSample, build_explanation
from classifier.hierarchy import CodeTree
from classifier.label_noise import AuditRecord
from classifier.serialization import unpack_artifact


class RegisterCoder:
    """Predict codes from whatever data a firm has, and the probability that its code is wrong.

    `target_error` bounds the error rate of automatic coding. `level` is the digit count of the
    predicted codes; by default the scheme's lowest level, or the level at which the whole register
    stops. `figures` limits the figure models to some names or ratios ("a/b"), and `totals` names
    the figures to divide by, which are otherwise detected.

    >>> tree = CodeTree({"64": None, "65": None}, {"64": "Banks", "65": "Insurance"})
    >>> model = RegisterCoder(tree=tree).fit(FirmBatch.from_columns([]), [])
    >>> firms = FirmBatch.from_columns(["a"], descriptions=["Car insurance"])
    >>> model.predict_with_diagnostics(firms, [None]).codes[0, 0]
    '65'
    """

    def __init__(
        self,
        tree: CodeTree,
        *,
        language: str = "english",
        target_error: float = 0.05,
        level: int | None = None,
        figures: Sequence[str] | None = None,
        totals: Sequence[str] | None = None,
        random_state: int = 0,
    ) -> None:
        if not 0 < target_error < 1:
            raise ValueError(f"target_error must be between 0 and 1, got {target_error}.")
        self.tree = tree
        self.language = language
        self.target_error = target_error
        self.level = level
        self.figures = None if figures is None else list(figures)
        self.totals = None if totals is None else list(totals)
        self.random_state = random_state
        self._fitted_ensemble: FittedEnsemble | None = None

    def fit(
        self, firms: FirmBatch, codes: Sequence[str], audits: Sequence[AuditRecord] = ()
    ) -> Self:
        """Fit to `codes` from people or sources, one per firm; with none, to the scheme alone.

        `audits` of these firms set the error rate of recorded codes and, once they are enough, the
        threshold for automatic coding. `docs/methods/figures-and-flags.md` describes `evaluation_`.
        """
        plan = self.create_training_plan(firms, codes)
        artifacts: dict[str, bytes] = {}
        for stage in plan.list_stages():
            for step in stage:
                artifacts |= plan.run_step(step, artifacts)
        artifacts |= plan.assemble_model(artifacts, audits)
        return self._set_ensemble(FittedEnsemble.from_artifacts(artifacts))

    def create_training_plan(self, firms: FirmBatch, codes: Sequence[str]) -> TrainingPlan:
        """Return the work of `fit` as steps, whose artifacts `from_parts` loads."""
        options = {
            "language": self.language,
            "target_error": self.target_error,
            "level": self.level,
            "figures": self.figures,
            "totals": self.totals,
            "random_state": self.random_state,
        }
        return TrainingPlan(firms, codes, self.tree, options)

    @property
    def classes_(self) -> np.ndarray:
        return self._ensemble.space.codes

    @property
    def figure_names_(self) -> list[str]:
        return list(self._ensemble.config.figure_names)

    @property
    def category_names_(self) -> list[str]:
        return list(self._ensemble.config.category_names)

    def predict_proba(self, firms: FirmBatch) -> FloatArray:
        """Return probabilities of shape (n_samples, n_classes), in the order of `classes_`.

        A training firm is predicted by the models that were trained without its fold.
        """
        self._check_feature_names(firms)
        probabilities = np.empty((len(firms), len(self.classes_)), np.float32)
        for rows, outputs, stacker in self._ensemble.iterate_batches(firms):
            probabilities[rows] = stacker.rank_classes(outputs).probabilities
        return probabilities

    def predict_with_diagnostics(
        self, firms: FirmBatch, recorded_codes: Sequence[str | None], include_levels: bool = True
    ) -> Predictions:
        """Return each firm's top codes, as in `predict_proba`, and a check of its recorded code.

        Without `include_levels`, which is faster, the two level fields have no columns.
        """
        if len(recorded_codes) != len(firms):
            raise ValueError(
                f"recorded_codes has {len(recorded_codes)} entries, expected {len(firms)}: "
                "one per firm, with None for no code."
            )
        self._check_feature_names(firms)
        ensemble, batches = self._ensemble, []
        for rows, outputs, stacker in ensemble.iterate_batches(firms):
            codes = [recorded_codes[row] for row in rows]
            batches.append((rows, ensemble.predict_batch(outputs, stacker, codes, include_levels)))
        return Predictions.from_batches(batches)

    def explain_prediction(
        self, firm: FirmBatch, recorded_code: str | None, suggested_code: str
    ) -> Explanation:
        """Return why one firm resembles `suggested_code`, rather than any `recorded_code`.

        For an anomaly, pass the recorded code as both.
        """
        self._check_feature_names(firm)
        return build_explanation(self._ensemble, self._peers, firm, recorded_code, suggested_code)

    def warm(self) -> None:
        """Load and compile now what the first prediction for a new firm needs."""
        firm = FirmBatch.from_columns(
            [""],
            descriptions=["firm"],
            categories=dict.fromkeys(self.category_names_, ("any",)),
            figures=dict.fromkeys(self.figure_names_, 1),
            permissions=[["any"]],
        )
        self.predict_with_diagnostics(firm, [self.classes_[0]])

    def to_parts(self) -> dict[str, bytes]:
        """Return the artifacts by name, in the format of `docs/methods/figures-and-flags.md`."""
        return dict(self._ensemble.artifacts)

    @classmethod
    def from_parts(cls, parts: Mapping[str, bytes]) -> Self:
        """Load two small artifacts now, and each of the others when a firm first needs it."""
        ensemble = FittedEnsemble.from_artifacts(parts)
        return cls(ensemble.space.tree)._set_ensemble(ensemble)

    @translate_load_errors()
    def _set_ensemble(self, ensemble: FittedEnsemble) -> Self:
        header, _ = unpack_artifact(ensemble.artifacts["about"])
        self._fitted_ensemble, self.evaluation_ = ensemble, header["evaluation"]
        self.settings_ = settings = header["settings"]
        self.language, self.target_error = settings["language"], settings["target_error"]
        self.figures, self.totals = settings["figures"], settings["totals"]
        self.level, self.random_state = settings["level"], settings["random_state"]
        vars(self).pop("_peers", None)
        return self

    @property
    def _ensemble(self) -> FittedEnsemble:
        if self._fitted_ensemble is None:
            from sklearn.exceptions import NotFittedError  # scikit-learn is slow to import.

            raise NotFittedError("This RegisterCoder is not fitted. Call fit or from_parts first.")
        return self._fitted_ensemble

    @cached_property
    @translate_load_errors()
    def _peers(self) -> PeerSample:
        ensemble = self._ensemble
        return PeerSample.from_bytes(ensemble.artifacts["peers"], ensemble.space, ensemble.config)

    def _check_feature_names(self, firms: FirmBatch) -> None:
        """Reject a batch whose figures, or whose categories, are all unknown to the model."""
        config = self._ensemble.config
        figures = [name for name in firms.figure_names if name != SIZE_FIGURE]
        # With `figures`, the names that were seen in training but not selected are not stored.
        known_figures = () if config.selected_terms else config.figure_names
        for kind, names, expected in (
            ("figures", figures, known_figures),
            ("categories", list(firms.categories), config.category_names),
        ):
            if names and expected and not any(name in expected for name in names):
                raise ValueError(
                    f"None of the {kind} {names[:5]} was seen in training. "
                    f"Name them as in fit: {list(expected[:5])}."
                )
