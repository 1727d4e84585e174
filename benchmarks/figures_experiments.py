"""The experiments of `benchmarks.figures`. Each fits our model and the baselines to one dataset."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import average_precision_score
from threadpoolctl import threadpool_limits

from benchmarks.figures_data import FirmDataset, inject_errors, read_register, read_tree
from benchmarks.figures_peers import FigureBaselines
from benchmarks.measuring import measure_cpu_time
from classifier import CodeTree, FirmBatch, RegisterCoder

DatasetKey = tuple[str, str, int]
"""The file, "all" or "finance", and the digit count."""


class ExperimentResult(NamedTuple):
    name: str
    metrics: dict[str, float]
    calibration_data: np.ndarray = np.zeros((2, 0))
    """Our model's probabilities and their outcomes, shape (2, n_samples)."""
    confusable_codes: np.ndarray | None = None
    """The baselines' most probable other code for each firm."""


def _compute_percentage(values: np.ndarray) -> float:
    return 100 * float(values.mean()) if len(values) else 0.0


def _drop_text(firms: FirmBatch) -> FirmBatch:
    return replace(firms, names=[""] * len(firms), descriptions=[""] * len(firms))


@dataclass(frozen=True)
class FigureExperiments:
    data_directory: Path
    cache_directory: Path | None

    def measure_accuracy(self, key: DatasetKey) -> ExperimentResult:
        dataset = read_register(self.data_directory, *key)
        firms, codes = dataset.align_references(), dataset.codes.tolist()
        baselines = FigureBaselines(dataset, 200, self.cache_directory)
        probabilities = {
            "RF raw": baselines.predict_forest(use_ratios=False),
            "XGB raw": baselines.predict_xgboost(use_ratios=False),
            "RF shares": baselines.predict_forest(use_ratios=True),
            "XGB shares": baselines.predict_xgboost(use_ratios=True),
            "Fused": baselines.stacked_probabilities[2],
        }
        metrics = {
            name: _compute_percentage(y_prob.argmax(axis=1) == baselines.y)
            for name, y_prob in probabilities.items()
        }
        metrics["best figures"] = max(list(metrics.values())[:4])
        model = self._fit_model(firms, codes)
        inputs = {"figures": _drop_text(firms), "text": replace(firms, figure_names=[])}
        for name, batch in (inputs | {"fused": firms}).items():
            predictions = model.predict_with_diagnostics(batch, codes)
            is_correct = predictions.codes[:, 0] == dataset.codes
            metrics[f"our {name}"] = _compute_percentage(is_correct)
        others = np.where(baselines.classes == dataset.codes[:, None], -1, probabilities["Fused"])
        return ExperimentResult(
            dataset.name,
            metrics | {"flagged": _compute_percentage(predictions.is_flagged)},
            np.array([predictions.probabilities[:, 0], is_correct]),
            baselines.classes[others.argmax(axis=1)],
        )

    def detect_injected_errors(
        self, key: DatasetKey, seed: int, confusable_codes: np.ndarray | None = None
    ) -> ExperimentResult:
        dataset = read_register(self.data_directory, *key)
        noisy = inject_errors(dataset, seed, confusable_codes)
        is_evaluated = np.ones(len(dataset.codes), bool)
        result = self._compare_detectors(noisy, noisy.codes != dataset.codes, is_evaluated)
        return result._replace(name=dataset.name)

    def detect_recodings(self, key: DatasetKey) -> ExperimentResult:
        dataset = read_register(self.data_directory, *key, use_earlier_codes=True)
        later_codes = dataset.other_codes
        return self._compare_detectors(dataset, dataset.codes != later_codes, later_codes != "")

    def measure_flag_rate(self, file: str, use_text: bool) -> ExperimentResult:
        """Measure on a file as a user has it, with its rarest codes."""
        dataset = read_register(self.data_directory, file, "all", 4, min_class_size=1)
        firms = dataset.firms if use_text else _drop_text(dataset.firms)
        codes = dataset.codes.tolist()
        predictions = self._fit_model(firms, codes).predict_with_diagnostics(firms, codes)
        name = f"the whole {file} file{'' if use_text else ', from figures alone'}"
        return ExperimentResult(name, {"flagged": _compute_percentage(predictions.is_flagged)})

    @threadpool_limits.wrap(1)
    def measure_throughput(self, key: DatasetKey, row_count: int) -> dict[str, tuple[float, float]]:
        """Return our and one forest's firms per second, from figures alone, with no database."""
        dataset = read_register(self.data_directory, *key)
        firms, codes = _drop_text(dataset.firms), dataset.codes.tolist()
        rows = np.arange(row_count) % len(firms)
        batch, batch_codes = firms.take_rows(rows), dataset.codes[rows].tolist()
        X = np.nan_to_num(batch.latest)
        forest = RandomForestClassifier(200, random_state=0).fit(X[: len(firms)], codes)
        baseline = row_count / measure_cpu_time(lambda: forest.predict_proba(X))

        def measure_ensemble(tree: CodeTree) -> float:
            predict = RegisterCoder(tree).fit(firms, codes).predict_with_diagnostics
            predict(firms, codes, include_levels=False)
            return row_count / measure_cpu_time(
                lambda: predict(batch, batch_codes, include_levels=False)
            )

        trees = {
            "among the forest's codes": CodeTree.from_prefixes(codes),
            "among all the scheme's codes": read_tree(self.data_directory),
        }
        return {name: (measure_ensemble(tree), baseline) for name, tree in trees.items()}

    def _fit_model(self, firms: FirmBatch, codes: list[str]) -> RegisterCoder:
        return RegisterCoder(read_tree(self.data_directory)).fit(firms, codes)

    def _compare_detectors(
        self, dataset: FirmDataset, is_wrong: np.ndarray, is_evaluated: np.ndarray
    ) -> ExperimentResult:
        """Measure each detector's average precision, and the precision and recall of the flags."""
        firms, codes = dataset.align_references(), dataset.codes.tolist()
        predictions = self._fit_model(firms, codes).predict_with_diagnostics(firms, codes)
        scores, cleanlab_flags = FigureBaselines(dataset, 100, self.cache_directory).detect_errors()
        y_true = is_wrong[is_evaluated]
        metrics = {
            name: 100 * average_precision_score(y_true, y_score[is_evaluated])
            for name, y_score in (scores | {"ours": predictions.suspicion}).items()
        }
        for name, flags in (("cleanlab", cleanlab_flags), ("our", predictions.is_flagged)):
            y_pred = flags[is_evaluated]
            hit_count = (y_pred & y_true).sum()
            metrics[f"{name} precision"] = _compute_percentage(y_true[y_pred])
            metrics[f"{name} recall"] = _compute_percentage(y_pred[y_true])
            metrics[f"{name} F1"] = float(200 * hit_count / (y_pred.sum() + y_true.sum()))
        calibration_data = np.array([predictions.suspicion, is_wrong])[:, predictions.is_flagged]
        return ExperimentResult(dataset.name, metrics, calibration_data)
