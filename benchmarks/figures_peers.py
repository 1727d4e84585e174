"""The baselines: scikit-learn's forest, XGBoost, TF-IDF ridge, their stack, and cleanlab."""

import warnings
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer

from benchmarks.figures_data import FirmDataset

XGBOOST_PARAMS = {
    "objective": "multi:softprob",
    "max_bin": 32,
    "max_depth": 4,
    "eta": 0.15,
    "subsample": 0.8,
    "colsample_bytree": 0.3,
    "min_child_weight": 0.5,
    "seed": 0,
    "nthread": 1,
}


class FigureBaselines:
    """Out-of-fold probabilities of each baseline, cached in `cache_directory` if there is one."""

    def __init__(self, dataset: FirmDataset, tree_count: int, cache_directory: Path | None) -> None:
        self.dataset, self.tree_count, self.cache_directory = dataset, tree_count, cache_directory
        self.classes, self.y = np.unique(dataset.codes, return_inverse=True)
        self.folds = dataset.compute_folds()

    def predict_forest(self, use_ratios: bool) -> np.ndarray:
        if use_ratios:
            return self.stacked_probabilities[0]
        X = np.nan_to_num(self._build_features(use_ratios=False))

        def predict_fold(is_train: np.ndarray) -> np.ndarray:
            forest = RandomForestClassifier(self.tree_count, random_state=0)
            return forest.fit(X[is_train], self.y[is_train]).predict_proba(X[~is_train])

        return self._cross_predict("raw forest", predict_fold)

    def predict_xgboost(self, use_ratios: bool) -> np.ndarray:
        import xgboost

        X = self._build_features(use_ratios)

        def predict_fold(is_train: np.ndarray) -> np.ndarray:
            matrix = xgboost.DMatrix(X[is_train], self.y[is_train], nthread=1)
            booster = xgboost.train(XGBOOST_PARAMS | {"num_class": len(self.classes)}, matrix, 80)
            return booster.inplace_predict(X[~is_train])

        return self._cross_predict(f"xgboost {use_ratios}", predict_fold)

    @cached_property
    def stacked_probabilities(self) -> np.ndarray:
        """Of the forest on ratios, the text model, and their stack: (3, n_samples, n_classes)."""
        firms = self.dataset.firms
        vectorizer = TfidfVectorizer(
            sublinear_tf=True, ngram_range=(1, 2), min_df=2, stop_words="english"
        )
        texts = map(" ".join, zip(firms.names, firms.descriptions, strict=True))
        tfidf = vectorizer.fit_transform(texts)
        X = np.nan_to_num(self._build_features(use_ratios=True))

        def predict_fold(is_train: np.ndarray) -> np.ndarray:
            y, gram = self.y[is_train], (tfidf @ tfidf[is_train].T).toarray()
            forest = RandomForestClassifier(self.tree_count, oob_score=True, random_state=0)
            votes = forest.fit(X[is_train], y).predict_proba(X[~is_train])
            targets = np.eye(len(self.classes))[y]
            inverse = np.linalg.inv(gram[is_train] + np.eye(len(y)))
            leave_one_out = targets - inverse @ targets / np.diag(inverse)[:, None]
            train = np.stack([leave_one_out, np.log(forest.oob_decision_function_ + 0.01)], axis=2)
            test = np.stack([gram[~is_train] @ inverse @ targets, np.log(votes + 0.01)], axis=2)
            text, stacked = (_stack_scores(train[..., :n], y, test[..., :n]) for n in (1, 2))
            return np.stack([votes, text, stacked], axis=1)

        return self._cross_predict(f"fusion {self.tree_count}", predict_fold).swapaxes(0, 1)

    def detect_errors(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return each baseline's score for a wrong code, and cleanlab's flags on the stack."""
        from cleanlab.filter import find_label_issues

        is_recorded = np.eye(len(self.classes), dtype=bool)[self.y]
        forest, text, stacked = self.stacked_probabilities
        scores = {"text self": -text[is_recorded]}
        for name, y_prob in (("figures", forest), ("fused", stacked)):
            with warnings.catch_warnings(action="ignore"):
                flags = find_label_issues(self.y, y_prob, n_jobs=1)
            scores |= {
                f"{name} disagrees": (y_prob.argmax(axis=1) != self.y) * 1.0,
                f"{name} self": -y_prob[is_recorded],
                f"{name} margin": np.where(is_recorded, 0, y_prob).max(axis=1)
                - y_prob[is_recorded],
                f"{name} cleanlab": flags - y_prob[is_recorded],
            }
        return scores, flags

    def _build_features(self, use_ratios: bool) -> np.ndarray:
        values, names = self.dataset.firms.latest, self.dataset.firms.figure_names
        if not use_ratios:
            return values
        columns = dict(zip(names, values.T, strict=True))
        if "Assets" in columns:
            assets, fallback = columns["Assets"], columns["LiabilitiesAndStockholdersEquity"]
            pairs = [(values, np.where(np.isnan(assets), fallback, assets))]
        else:
            flows = values[:, [name[:3] in ("is_", "cf_") for name in names]]
            pairs = [(values, columns["bs_totalAssets"]), (flows, columns["is_totalRevenue"])]
        ratios = [part / np.where(total > 0, total, np.nan)[:, None] for part, total in pairs]
        return np.hstack([values, *ratios])

    def _cross_predict(
        self, name: str, predict_fold: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        path = self.cache_directory and self.cache_directory / f"{self.dataset.name} {name}.npy"
        if path and path.exists():
            return np.load(path)
        y_prob = np.concatenate([predict_fold(self.folds != fold) for fold in range(5)])
        y_prob = y_prob[np.argsort(np.argsort(self.folds, kind="stable"))].astype(np.float32)
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, y_prob)
        return y_prob


def _stack_scores(train: np.ndarray, y: np.ndarray, test: np.ndarray) -> np.ndarray:
    def compute_loss(weights: np.ndarray) -> float:
        return -log_softmax(train @ weights, axis=1)[np.arange(len(y)), y].mean()

    return softmax(test @ minimize(compute_loss, np.ones(train.shape[2])).x, axis=1)
