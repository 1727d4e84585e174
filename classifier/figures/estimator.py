"""A scikit-learn classifier made of the figure models alone."""

from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from classifier.data import FirmBatch, FloatArray
from classifier.ensemble.estimator import RegisterCoder
from classifier.hierarchy import CodeTree, count_digits


class FigureCoder(ClassifierMixin, BaseEstimator):
    """Classify firms by their figures, with a stack of a forest, XGBoost and kernel ridge.

    `X` has shape (n_samples, n_features), with NaN for a missing value. It is an array, a data
    frame or a mapping of names to columns; an array's columns are named "0", "1" and so on.
    `figures` selects some names or ratios ("a/b"), `totals` names the figures to divide by, and
    `level` truncates codes to that many digits.

    >>> deposits = [[90, 100], [70, 80], [85, 95], [0, 100], [1, 70], [2, 90]] * 5
    >>> coder = FigureCoder().fit(deposits, (["6419"] * 3 + ["6420"] * 3) * 5)
    >>> coder.predict([[60, 75]]).tolist()
    ['6419']
    """

    def __init__(
        self,
        *,
        figures: Sequence[str] | None = None,
        totals: Sequence[str] | None = None,
        level: int | None = None,
        random_state: int = 0,
    ) -> None:
        self.figures = figures
        self.totals = totals
        self.level = level
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: ArrayLike) -> Self:
        """Fit to figures `X` and codes `y`, shape (n_samples,)."""
        names = _get_column_names(X)
        values, codes = _to_matrix(X, names), self._validate_codes(y)
        check_consistent_length(values, codes)
        classes, class_indices = np.unique(codes, return_inverse=True)
        # The suffix makes every code a leaf, even one that is a prefix of another.
        leaves = [f"{code}." for code in classes.tolist()]
        references = [f"trained {row}" for row in range(len(values))]
        columns = dict(zip(names or _get_default_names(values.shape[1]), values.T, strict=True))
        self.model_ = RegisterCoder(
            CodeTree.from_prefixes(leaves),
            figures=self.figures,
            totals=self.totals,
            random_state=self.random_state,
        ).fit(
            FirmBatch.from_columns(references, figures=columns),
            [leaves[index] for index in class_indices],
        )
        leaf_columns = {leaf: column for column, leaf in enumerate(self.model_.classes_)}
        self._class_columns = [leaf_columns[leaf] for leaf in leaves]
        self._figure_names = list(columns)
        self.classes_, self.n_features_in_ = classes, len(columns)
        self.evaluation_ = self.model_.evaluation_
        if names:
            self.feature_names_in_ = np.array(names, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Return probabilities of shape (n_samples, n_classes), in the order of `classes_`.

        Columns are matched by name if both `X` and the training data have names: their order is
        free, others are ignored, and a missing one is an error. Otherwise they match by position.
        """
        check_is_fitted(self)
        columns = self._match_columns(X)
        # No training row has the empty reference, so the model fitted on all rows predicts.
        references = [""] * len(next(iter(columns.values())))
        probabilities = self.model_.predict_proba(
            FirmBatch.from_columns(references, figures=columns)
        )
        ordered = probabilities[:, self._class_columns].astype(float)
        return ordered / ordered.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the most probable code of each row, shape (n_samples,)."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy of `predict(X)` against `y` truncated to `level`."""
        return float(super().score(X, self._validate_codes(y), sample_weight))

    def _validate_codes(self, y: ArrayLike) -> NDArray[Any]:
        codes = column_or_1d(y, warn=True)
        for row, code in enumerate(codes.tolist()):
            if not isinstance(code, str | int | float | np.generic) or code != code or code == "":
                raise ValueError(f"y is {code!r} in row {row}. Keep only rows that have a code.")
        if codes.dtype.kind == "f":
            check_classification_targets(codes)
        if self.level is None:
            return codes
        if not isinstance(self.level, Integral) or self.level < 1:
            raise ValueError(f"level must be a positive number of digits, got {self.level!r}.")
        return np.array([_truncate_code(str(code), int(self.level)) for code in codes.tolist()])

    def _match_columns(self, X: Any) -> dict[str, FloatArray]:
        names, required = _get_column_names(X), self.model_.figure_names_
        missing = sorted(set(required).difference(names or ()))
        if names and not missing:
            return dict(zip(required, _to_matrix(X, required).T, strict=True))
        if names and hasattr(self, "feature_names_in_"):
            raise ValueError(
                f"X lacks {len(missing)} of the figures seen in fit, such as {missing[:5]}. "
                "Name the columns as in fit, with NaN for a figure that has no values."
            )
        values = _to_matrix(X, names)
        if values.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {values.shape[1]} features, but FigureCoder is expecting "
                f"{self.n_features_in_} features as input."
            )
        return dict(zip(self._figure_names, values.T, strict=True))


def _truncate_code(code: str, level: int) -> str:
    return next((code[:end] for end in range(len(code)) if count_digits(code[:end]) == level), code)


def _get_default_names(column_count: int) -> list[str]:
    return [str(column) for column in range(column_count)]


def _get_column_names(X: Any) -> list[str] | None:
    """Return the column names of a data frame or mapping as strings, or None for an array."""
    if not (hasattr(X, "columns") or (isinstance(X, Mapping) and not hasattr(X, "shape"))):
        return None
    names = [str(label) for label in getattr(X, "columns", X)]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"X has several columns named {duplicates[0]!r}. Rename or drop them.")
    return names


def _to_matrix(X: Any, names: Sequence[str] | None) -> FloatArray:
    """Return the columns `names` of `X`, or all of an array, shape (n_samples, n_features)."""
    if names:
        labels = {str(label): label for label in getattr(X, "columns", X)}
        X = np.column_stack([np.asarray(X[labels[name]], np.float32) for name in names])
    return check_array(X, dtype=np.float32, ensure_all_finite=False, input_name="X")
