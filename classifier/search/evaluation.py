"""Rescore the best candidates with stronger models, and test the winner on the held-out firms.

Every choice is made on the searched firms: two thirds fit a model and one third validates it. The
keys of the returned dictionaries are stored with a search and appear in summary.json.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xgboost
from numpy.typing import NDArray
from sklearn.ensemble import RandomForestClassifier

from classifier.metrics import compute_wilson_interval
from classifier.search.forest import Float32Array, compute_term_values
from classifier.search.sampling import Rows, SearchSample, subsample_evenly

_MAX_TRAINING_FIRMS = 10_000
_MAX_BOOSTED_CODES = 30  # XGBoost grows a tree per round and class, so it fits only the largest.

type Labels = NDArray[np.intp]


@dataclass(frozen=True)
class _ForestSetting:
    min_leaf_size: int
    tree_count: int = 40

    def __str__(self) -> str:
        leaves = f", leaves of {self.min_leaf_size} firms or more" if self.min_leaf_size > 1 else ""
        return f"Random forest, {self.tree_count} trees{leaves}"

    def fit_predict(
        self, x_train: Float32Array, y_train: Labels, x_test: Float32Array, seed: int
    ) -> tuple[Labels, Any]:
        """Return the classes, and probabilities of shape (n_test_samples, n_classes)."""
        forest = RandomForestClassifier(
            self.tree_count,
            min_samples_leaf=self.min_leaf_size,
            max_leaf_nodes=512,
            random_state=seed,
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")
            forest.fit(x_train, y_train)
        return forest.classes_, forest.predict_proba(x_test)


@dataclass(frozen=True)
class _BoostingSetting:
    max_depth: int
    round_count: int

    def __str__(self) -> str:
        return f"XGBoost, {self.round_count} rounds, depth {self.max_depth}"

    def fit_predict(
        self, x_train: Float32Array, y_train: Labels, x_test: Float32Array, seed: int
    ) -> tuple[Labels, Any]:
        """Return the classes, and probabilities of shape (n_test_samples, n_classes)."""
        class_sizes = np.bincount(y_train)
        largest = np.argsort(-class_sizes, kind="stable")[:_MAX_BOOSTED_CODES]
        largest = np.sort(largest[class_sizes[largest] > 0])
        # The other classes are merged into one, whose probability they share by size.
        groups = np.where(
            np.isin(y_train, largest), np.searchsorted(largest, y_train), len(largest)
        )
        parameters = {"objective": "multi:softprob", "num_class": max(2, groups.max() + 1)}
        parameters |= {"max_depth": self.max_depth, "max_bin": 32, "nthread": 1, "seed": seed}
        matrix = xgboost.DMatrix(x_train, groups, nthread=1)
        booster = xgboost.train(parameters, matrix, self.round_count)
        classes, first_rows = np.unique(y_train, return_index=True)
        class_groups = groups[first_rows]
        weights = class_sizes[classes] / np.bincount(groups)[class_groups]
        return classes, booster.inplace_predict(x_test)[:, class_groups] * weights


type _Setting = _ForestSetting | _BoostingSetting
_DEFAULT_FOREST, _DEFAULT_BOOSTING = _ForestSetting(10), _BoostingSetting(3, 10)
_SETTINGS_GRID: list[_Setting] = [
    _ForestSetting(3),
    _DEFAULT_FOREST,
    _ForestSetting(30),
    _BoostingSetting(2, 25),
    _DEFAULT_BOOSTING,
    _BoostingSetting(5, 10),
]
_ALL_FIGURES_FOREST = _ForestSetting(1, tree_count=100)


class LevelEvaluator:
    """Evaluates candidates and baselines at one `level` of `sample`. Results are JSON values."""

    def __init__(self, sample: SearchSample, level: int, random_state: int = 0) -> None:
        self._figures, self._seed = sample.figures, random_state
        self._codes, self._labels = np.unique(sample.codes[level], return_inverse=True)
        self._search_rows = subsample_evenly(sample.get_search_rows(level), _MAX_TRAINING_FIRMS)
        self._test_rows = sample.get_test_rows(level)

    def evaluate_finalists(self, finalists: Sequence[Sequence[int]]) -> dict[str, Any]:
        """Rescore the terms of each of `finalists`. Tune and test the first, the winner."""
        matrices = [compute_term_values(terms, self._figures).T for terms in finalists]
        grid = {setting: self._validate_model(setting, matrices[0]) for setting in _SETTINGS_GRID}
        best_setting = min(_SETTINGS_GRID, key=lambda setting: grid[setting]["brier"])
        finalist_scores = [
            {
                name: self._validate_model(setting, matrix) if rank else grid[setting]
                for name, setting in (("forest", _DEFAULT_FOREST), ("xgboost", _DEFAULT_BOOSTING))
            }
            for rank, matrix in enumerate(matrices)
        ]
        return {
            "finalists": finalist_scores,
            "grid": [{"model": str(setting), **scores} for setting, scores in grid.items()],
            "validation_brier": grid[best_setting]["brier"],
            "test": self._test_model(best_setting, matrices[0]),
        }

    def evaluate_baselines(self) -> dict[str, Any]:
        """Return the test accuracy of the largest code, and of a model of all figures."""
        majority_label = np.bincount(self._labels[self._search_rows]).argmax()
        majority = _compute_accuracy(self._labels[self._test_rows] == majority_label)
        return {
            "majority": majority | {"code": self._codes[majority_label]},
            "all_figures": self._test_model(_ALL_FIGURES_FOREST, self._figures.T),
        }

    def _validate_model(self, setting: _Setting, matrix: Float32Array) -> dict[str, float]:
        train_rows = np.delete(self._search_rows, np.s_[2::3])
        is_correct, brier = self._score_model(setting, matrix, train_rows, self._search_rows[2::3])
        return {"accuracy": float(is_correct.mean()), "brier": brier}

    def _test_model(self, setting: _Setting, matrix: Float32Array) -> dict[str, Any]:
        is_correct, _ = self._score_model(setting, matrix, self._search_rows, self._test_rows)
        return _compute_accuracy(is_correct) | {"model": str(setting)}

    def _score_model(
        self, setting: _Setting, matrix: Float32Array, train_rows: Rows, test_rows: Rows
    ) -> tuple[NDArray[np.bool_], float]:
        """Return whether each of `test_rows` is predicted correctly, and the Brier score."""
        classes, y_prob = setting.fit_predict(
            matrix[train_rows], self._labels[train_rows], matrix[test_rows], self._seed
        )
        y_true = self._labels[test_rows]
        brier = (y_prob * (y_prob - 2 * (classes == y_true[:, None]))).sum(axis=1).mean() + 1
        return classes[y_prob.argmax(axis=1)] == y_true, float(brier)


def _compute_accuracy(is_correct: NDArray[np.bool_]) -> dict[str, Any]:
    interval = compute_wilson_interval(int(is_correct.sum()), len(is_correct))
    return {"accuracy": float(is_correct.mean()), "interval": list(interval)}
