import pickle

import numpy as np
import polars as pl
import pytest
from fixtures.registers import generate_coded_firms
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from classifier import FigureCoder

TRAIN = generate_coded_firms(200, with_text=False)
TEST = generate_coded_firms(200, with_text=False, seed=1)


def to_frame(register):
    return pl.DataFrame(register.firms.latest, schema=list(register.firms.figure_names))


@pytest.fixture(scope="module")
def array_coder():
    return FigureCoder().fit(TRAIN.firms.latest, TRAIN.truth.astype(int))


@pytest.fixture(scope="module")
def frame_coder():
    return FigureCoder(level=3).fit(to_frame(TRAIN), TRAIN.codes)


@parametrize_with_checks([FigureCoder()])
def test_figure_coder_passes_estimator_check(estimator, check):
    check(estimator)


def test_figure_coder_classifies_unnamed_figures_by_their_ratios(array_coder):
    assert array_coder.classes_.tolist() == [6419, 6420, 6511, 6512]
    assert array_coder.score(TEST.firms.latest, TEST.truth.astype(int)) > 0.93


def test_predict_proba_accepts_extreme_and_missing_values(array_coder):
    extreme = [[0] * 7, [np.nan] * 7, [-1e30] * 7, [np.inf] * 7]
    np.testing.assert_allclose(array_coder.predict_proba(extreme).sum(axis=1), 1)


def test_figure_coder_uses_selected_figures_and_level():
    coder = FigureCoder(figures=["Deposits/Assets", "Shares / Assets"], level=2)
    coder.fit(to_frame(TRAIN), TRAIN.codes)
    assert coder.classes_.tolist() == ["64", "65"]
    assert coder.model_.figure_names_ == ["Assets", "Deposits", "Shares"]
    selected = to_frame(TEST).reverse().select("Shares", "Deposits", "Assets")
    assert coder.score(selected, [code[:2] for code in TEST.codes[::-1]]) > 0.92


def test_predict_matches_frame_by_position_after_fit_on_array(array_coder):
    assert (array_coder.predict(to_frame(TEST)) == TEST.truth.astype(int)).mean() > 0.93
    for X in (to_frame(TEST)[:, :3], [[1, 2, 3]]):
        with pytest.raises(ValueError, match="X has 3 features, but FigureCoder is expecting 7"):
            array_coder.predict(X)


def test_predict_matches_columns_by_name(frame_coder):
    columns = to_frame(TEST)[:, ::-1].to_dict() | {"town": ["Leeds"] * 200}
    expected = frame_coder.predict_proba(TEST.firms.latest)
    for X in (columns, pl.DataFrame(columns)):
        np.testing.assert_array_equal(frame_coder.predict_proba(X), expected)


@pytest.mark.parametrize(("renaming", "count"), [(str.upper, 7), ({"Claims": "claims"}, 1)])
def test_predict_rejects_renamed_columns(frame_coder, renaming, count):
    with pytest.raises(ValueError, match=f"X lacks {count} of the figures.*'Claims'"):
        frame_coder.predict(to_frame(TEST).rename(renaming))


def test_score_truncates_codes_to_level(frame_coder):
    assert frame_coder.classes_.tolist() == ["641", "642", "651"]
    assert frame_coder.score(to_frame(TEST), TEST.codes) > 0.93
    assert cross_val_score(frame_coder, TRAIN.firms.latest, TRAIN.truth, cv=2).min() > 0.85


def test_figure_coder_pickles_after_predict(frame_coder):
    expected = frame_coder.predict_proba(to_frame(TEST))
    restored = pickle.loads(pickle.dumps(frame_coder))
    np.testing.assert_array_equal(restored.predict_proba(to_frame(TEST)), expected)


@pytest.mark.parametrize(
    ("options", "X", "y", "message"),
    [
        ({}, [[1], [2]], ["6419", None], "y is None in row 1"),
        ({}, [[1], [2]], ["", "6419"], "y is '' in row 0"),
        (
            {"level": 0},
            [[1], [2]],
            ["64", "65"],
            "level must be a positive number of digits, got 0",
        ),
        ({}, {1: [1], "1": [2]}, ["64"], "several columns named '1'"),
    ],
)
def test_fit_names_invalid_input(options, X, y, message):
    with pytest.raises(ValueError, match=message):
        FigureCoder(**options).fit(X, y)
