"""`TextCoder` with data frames, and under scikit-learn's estimator checks."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.utils import estimator_checks

from classifier import TextCoder

# The code depends on all three columns, so dropping one halves the accuracy.
COLUMNS = {
    "description": ["lending"] * 4 + ["farming"] * 4,
    "name": ["North Ltd", "North Ltd", "South Ltd", "South Ltd"] * 2,
    "form": ["LLP", "PLC"] * 4,
}
COLUMNS = {name: values * 15 for name, values in COLUMNS.items()}
CODES = list("abcdefgh") * 15


@pytest.fixture(params=[pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])
def to_frame(request):
    return request.param


@pytest.fixture
def coder():
    return TextCoder(pretrained="off")


def test_cross_val_score_uses_names_and_categories_of_frame(coder, to_frame):
    assert cross_val_score(coder, to_frame(COLUMNS), CODES, cv=3).tolist() == [1, 1, 1]


@pytest.mark.parametrize("text_column", ["description", "text"])
def test_frame_is_equivalent_to_keyword_arguments(coder, to_frame, text_column):
    texts, names, forms = COLUMNS.values()
    coder.fit(texts=texts, codes=CODES, categories={"form": forms}, names=names)
    stored, expected = coder.to_bytes(), coder.predict_proba(texts, {"form": forms}, names=names)
    coder.fit(to_frame({text_column: texts, "name": names, "form": forms}), CODES)
    reordered = to_frame({"form": forms, "name": names, text_column: texts})
    assert coder.to_bytes() == stored
    assert np.array_equal(coder.predict_proba(reordered), expected)
    assert np.array_equal(TextCoder.from_bytes(stored).predict_proba(reordered), expected)


@pytest.mark.parametrize("column", ["activity", "name"])
def test_fit_accepts_one_column_frames(coder, to_frame, column):
    coder.fit(to_frame({column: ["bank", "farm", None]}), to_frame({"code": ["1", "2", "1"]}))
    frame = to_frame({column: ["farm", "bank", None]})
    assert coder.predict(frame).tolist() == ["2", "1", "1"]
    np.testing.assert_array_equal(coder.known_share(frame), [1, 1, np.nan])


def test_fit_accepts_one_column_array(coder):
    coder.fit(np.array([["bank"], ["farm"]]), ["1", "2"])
    assert coder.predict(np.array([["farm"]])).tolist() == ["2"]


def test_one_column_frame_can_be_combined_with_keyword_arguments(coder, to_frame):
    frame = to_frame(COLUMNS)
    arguments = {"texts": frame[["description"]], "categories": frame[["form"]]}
    coder.fit(codes=CODES, names=frame["name"], **arguments)
    assert coder.predict(names=frame["name"], **arguments).tolist() == CODES


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["description", "name", "type"], r"missing \['form'\], unexpected \['type'\]"),
        (["description", "title", "form"], r"missing \['name'\], unexpected \['title'\]"),
        (["description"], r"missing \['name', 'form'\]"),
        (["activity", "name", "form"], "exactly one named 'description' or 'text'"),
        (["description", "text"], "exactly one named 'description' or 'text'"),
    ],
)
def test_predict_rejects_frame_with_other_columns(coder, to_frame, columns, message):
    coder.fit(to_frame(COLUMNS), CODES)
    with pytest.raises(ValueError, match=message):
        coder.predict(to_frame({name: ["lending"] for name in columns}))


def test_predict_rejects_categories_with_no_fitted_column(coder, to_frame):
    coder.fit(COLUMNS["description"], CODES, np.array(COLUMNS["form"]))
    with pytest.raises(ValueError, match=r"columns \['form'\], but .* fitted on \['0'\]"):
        coder.predict(["lending"], to_frame({"form": ["LLP"]}))


@pytest.mark.parametrize("arguments", [{"names": CODES}, {"categories": {"size": CODES}}])
def test_fit_rejects_input_given_both_in_frame_and_by_keyword(coder, to_frame, arguments):
    with pytest.raises(ValueError, match="not both"):
        coder.fit(to_frame(COLUMNS), CODES, **arguments)


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_estimator_cloneable,
        estimator_checks.check_estimator_tags_renamed,
        estimator_checks.check_valid_tag_types,
        estimator_checks.check_estimator_repr,
        estimator_checks.check_no_attributes_set_in_init,
        estimator_checks.check_do_not_raise_errors_in_init_or_set_params,
        estimator_checks.check_mixin_order,
        estimator_checks.check_parameters_default_constructible,
        estimator_checks.check_get_params_invariance,
        estimator_checks.check_set_params,
        estimator_checks.check_estimators_unfitted,
    ],
)
def test_text_coder_passes_estimator_check_without_data(coder, check):
    check("TextCoder", coder)


class NumericTextCoder(TextCoder):
    """Converts each row of a matrix to words, since the other checks generate only numbers."""

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.one_d_array = True, False
        tags.input_tags.string = False
        tags.no_validation = True  # Skips the checks of numeric validation: dtypes, shapes, NaN.
        return tags

    def fit(self, X, y):
        return super().fit(convert_rows_to_texts(X), np.asarray(y))

    def predict(self, X):
        return super().predict(convert_rows_to_texts(X))

    def predict_proba(self, X):
        return super().predict_proba(convert_rows_to_texts(X))


def convert_rows_to_texts(X):
    bins = np.floor(2 * np.asarray(X, float))
    return [" ".join(f"f{i}v{value + 50:.0f}" for i, value in enumerate(row)) for row in bins]


@pytest.mark.parametrize(
    ("estimator", "check"),
    [
        pytest.param(estimator, check, id=check.func.__name__)
        for estimator, check in estimator_checks.estimator_checks_generator(
            NumericTextCoder(pretrained="off")
        )
        if "sparse" not in check.func.__name__  # Texts cannot be a sparse matrix.
    ],
)
def test_text_coder_passes_estimator_check_on_converted_data(estimator, check):
    check(estimator)
