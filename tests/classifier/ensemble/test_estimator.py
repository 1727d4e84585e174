import json
import pickle
import subprocess
import sys
from dataclasses import fields, replace

import numpy as np
import pytest
from fixtures.registers import build_code_tree, generate_coded_firms
from sklearn.exceptions import NotFittedError

from classifier import CodeTree, FirmBatch, RegisterCoder

TREE = build_code_tree()


def assert_predictions_equal(actual, expected):
    for field in fields(expected):
        left, right = getattr(actual, field.name), getattr(expected, field.name)
        if left.dtype.kind == "f":
            np.testing.assert_allclose(left, right, atol=1e-4, err_msg=field.name)
        else:
            np.testing.assert_array_equal(left, right, err_msg=field.name)


def repeat_firm(register, true_code, count):
    return register.firms.take_rows([np.flatnonzero(register.truth == true_code)[0]] * count)


def test_package_import_loads_no_heavy_library():
    code = "import classifier, sys; print({'numpy', 'numba', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_predict_returns_five_codes_in_descending_order(fitted_register):
    predictions = fitted_register.scores
    assert predictions.codes.shape == (500, 5)
    assert "9999" not in predictions.codes
    differences = np.diff(predictions.probabilities)
    assert (differences <= 0).all()
    np.testing.assert_allclose(predictions.confidence, -differences[:, 0], atol=1e-6)
    assert (predictions.codes[:, 0] == fitted_register.truth).mean() > 0.98


def test_level_probabilities_are_sums_over_classes(fitted_register):
    model, predictions = fitted_register.model, fitted_register.scores
    probabilities = model.predict_proba(fitted_register.firms)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-4)
    banking = probabilities[:, [code.startswith("64") for code in model.classes_]].sum(axis=1)
    assert predictions.level_codes[:, 0].tolist() == np.where(banking > 0.5, "64", "65").tolist()
    expected = np.maximum(banking, 1 - banking)
    np.testing.assert_allclose(predictions.level_probabilities[:, 0], expected, atol=1e-4)
    assert predictions.level_codes[:, -1].tolist() == predictions.codes[:, 0].tolist()


def test_predict_flags_only_wrong_codes(fitted_register):
    is_flagged, is_wrong = fitted_register.scores.is_flagged, fitted_register.wrong
    assert is_flagged[is_wrong].mean() >= 0.9
    assert is_flagged[~is_wrong].sum() <= 2
    error_rate = fitted_register.model.evaluation_["wrong_codes"]["rate"]
    assert error_rate == pytest.approx(0.04, abs=0.015)


def test_tree_distance_increases_with_differing_levels(fitted_register):
    predictions = fitted_register.model.predict_with_diagnostics(
        repeat_firm(fitted_register, "6511", 6), ["6512", "6530", "6419", "0000", None, "9999"]
    )
    np.testing.assert_allclose(predictions.tree_distance, [1 / 3, 2 / 3, 1, 1, 0, 0], atol=1e-6)
    assert predictions.is_flagged.tolist() == [True, True, True, True, False, False]
    assert np.isnan(predictions.suspicion).tolist() == [False] * 4 + [True] * 2


def test_predict_checks_higher_code_at_its_own_level(fitted_register):
    firms = repeat_firm(fitted_register, "6511", 3)
    predictions = fitted_register.model.predict_with_diagnostics(firms, ["65", "651", "64"])
    assert predictions.is_flagged.tolist() == [False, False, True]
    assert predictions.codes[0, 0] == "6511"


def test_from_parts_predicts_the_same_and_loads_lazily(fitted_register):
    fetched = []

    class RecordingParts(dict):
        def __getitem__(self, name):
            fetched.append(name)
            return super().__getitem__(name)

    model = RegisterCoder.from_parts(RecordingParts(fitted_register.model.to_parts()))
    model.predict_proba(FirmBatch.from_columns(["new"], descriptions=["mortgages"]))
    assert fetched == ["version", "about", "text-5"]
    model.warm()
    assert fetched[3:] == ["figures-5"]
    predictions = model.predict_with_diagnostics(fitted_register.firms, fitted_register.codes)
    assert_predictions_equal(predictions, fitted_register.scores)
    assert model.evaluation_ == json.loads(json.dumps(model.evaluation_, allow_nan=False))
    assert model.to_parts() == fitted_register.model.to_parts()


def test_prediction_is_independent_of_batch_and_figure_order(fitted_register):
    firms, batch = fitted_register.firms.take_rows([7]), fitted_register.scores
    columns = dict(zip(firms.figure_names[::-1], firms.latest.T[::-1], strict=True))
    reordered = FirmBatch.from_columns(
        firms.references,
        names=firms.names,
        descriptions=firms.descriptions,
        figures={"Unknown": [5], **columns},
    )
    expected = type(batch)(*(getattr(batch, field.name)[[7]] for field in fields(batch)))
    actual = fitted_register.model.predict_with_diagnostics(reordered, [fitted_register.codes[7]])
    assert_predictions_equal(actual, expected)


def test_register_coder_rejects_batch_with_only_unknown_figures(fitted_register):
    firms = fitted_register.firms.take_rows([0])
    names = [name if name == "size" else name.upper() for name in firms.figure_names]
    renamed, model = replace(firms, figure_names=names), fitted_register.model
    for call in (
        lambda: model.predict_proba(renamed),
        lambda: model.predict_with_diagnostics(renamed, [None]),
        lambda: model.explain_prediction(renamed, None, "6419"),
    ):
        with pytest.raises(ValueError, match=r"None of the figures \['ASSETS'.* seen in training"):
            call()


def test_register_coder_pickles_after_predict_and_explain(fitted_register):
    firms = fitted_register.firms
    fitted_register.model.explain_prediction(firms.take_rows([0]), None, "6419")
    model = pickle.loads(pickle.dumps(fitted_register.model))
    predictions = model.predict_with_diagnostics(firms, fitted_register.codes)
    assert_predictions_equal(predictions, fitted_register.scores)


def test_unfitted_register_coder_raises_not_fitted_error():
    with pytest.raises(NotFittedError, match="Call fit"):
        RegisterCoder(TREE).predict_proba(FirmBatch.from_columns(["a"]))


def test_predict_accepts_empty_batch(fitted_register):
    predictions = fitted_register.model.predict_with_diagnostics(FirmBatch.from_columns([]), [])
    assert predictions.codes.shape == (0, 5)


@pytest.mark.parametrize("missing", [{"with_text": False}, {"with_figures": False}])
def test_predict_uses_remaining_modalities(fitted_register, missing):
    new = generate_coded_firms(300, seed=1, prefix="new", **missing)
    predictions = fitted_register.model.predict_with_diagnostics(new.firms, [None] * 300)
    assert (predictions.codes[:, 0] == new.truth).mean() > 0.93


def test_predict_is_calibrated_for_only_name_or_size(fitted_register):
    new = generate_coded_firms(300, seed=1, prefix="new")
    sizes = {"size": new.firms.latest[:, 1]}
    for columns in ({"names": new.firms.names}, {"figures": sizes}, {}):
        firms = FirmBatch.from_columns(new.firms.references, **columns)
        predictions = fitted_register.model.predict_with_diagnostics(firms, new.codes)
        accuracy = (predictions.codes[:, 0] == new.truth).mean()
        assert -0.15 < predictions.probabilities[:, 0].mean() - accuracy < 0.08
        assert not predictions.is_auto_codable.any()
        assert not predictions.is_flagged.any()


def test_predict_uses_categories_and_permissions():
    truth = generate_coded_firms(300).truth
    firms = FirmBatch.from_columns(
        [str(row) for row in range(300)],
        categories={"status": ["mutual" if code[1] == "5" else "company" for code in truth]},
        permissions=[["Accepting deposits"] if code == "6419" else ["Advising"] for code in truth],
    )
    model = RegisterCoder(CodeTree(TREE.parents, {})).fit(firms, truth.tolist())
    new = FirmBatch.from_columns(
        ["a", "b", "c", "d"],
        categories={"status": ["company", "company", "mutual", "unknown"]},
        permissions=[["Accepting deposits"], ["Advising"], [], ["Accepting deposits", "New"]],
    )
    codes = model.predict_with_diagnostics(new, [None] * 4).codes
    assert codes[:, 0].tolist() == ["6419", "6420", "6511", "6419"]
    explanation = model.explain_prediction(new.take_rows([0]), "6420", "6419")
    assert explanation.permissions == [("Accepting deposits", 0, 1)]
    with pytest.raises(ValueError, match=r"None of the categories \['Status'\]"):
        model.predict_proba(FirmBatch.from_columns(["a"], categories={"Status": ["mutual"]}))


def test_fit_on_scheme_alone_suggests_but_abstains():
    model = RegisterCoder(TREE).fit(FirmBatch.from_columns([]), [])
    firms = FirmBatch.from_columns(["a", "b"], descriptions=["A pension fund", ""])
    predictions = model.predict_with_diagnostics(firms, [None, "6419"])
    assert predictions.codes[0, 0] == "6530"
    assert not predictions.is_auto_codable.any()
    assert not predictions.is_flagged.any()
    assert model.evaluation_["accuracy"] is None
    assert model.evaluation_["automatic"]["cause"] == "too_few_firms"


@pytest.mark.parametrize(
    "codes", [["6419"], ["6419"] * 6, ["6419", "6420", "6511"], ["9999", "64", "own", "6419", ""]]
)
@pytest.mark.parametrize("tree", [TREE, CodeTree({}, {})], ids=["scheme", "no scheme"])
def test_fit_on_few_firms_abstains_and_flags_nothing(codes, tree):
    firms = generate_coded_firms(len(codes), with_text=tree is not TREE).firms
    model = RegisterCoder(tree).fit(firms, codes)
    predictions = model.predict_with_diagnostics(firms, codes)
    np.testing.assert_allclose(model.predict_proba(firms).sum(axis=1), 1, atol=1e-4)
    assert not predictions.is_auto_codable.any()
    assert not predictions.is_flagged.any()
    json.dumps(model.evaluation_, allow_nan=False)
    explanation = model.explain_prediction(firms.take_rows([0]), codes[0], predictions.codes[0, 0])
    assert dict(explanation.similar_firms).keys() <= set(firms.references[1:])
    if len(codes) < 6:  # No code has the two other firms that a median needs.
        assert explanation.figures == []


@pytest.mark.parametrize(("code_length", "level"), [(2, None), (4, 2)])
def test_fit_uses_inferred_or_requested_level(code_length, level):
    register = generate_coded_firms(120, with_text=False)
    codes = [code[:code_length] for code in register.codes]
    model = RegisterCoder(CodeTree(TREE.parents, {}, (), TREE.non_trading), level=level)
    model.fit(register.firms, codes)
    predictions = model.predict_with_diagnostics(register.firms, register.codes)
    assert model.classes_.tolist() == ["64", "65"]
    assert (predictions.codes[:, 0] == [code[:2] for code in codes]).mean() > 0.93
    assert predictions.is_flagged.sum() <= 2


def test_fit_keeps_zero_padded_class_at_four_digits():
    parents = {"64": None, "6419": "64", "64191": "6419", "64192": "6419", "651": None}
    tree = CodeTree(parents | {"65110": "651", "65120": "651"}, {})
    firms = FirmBatch.from_columns(list("abcdefgh"))
    for level, bank_code in ((4, "64191"), (None, "6419")):
        model = RegisterCoder(tree, level=level).fit(firms, [bank_code, "65110"] * 4)
        assert model.classes_.tolist() == ["6419", "65110", "65120"]
        assert [entry["digits"] for entry in model.evaluation_["by_level"]] == [2, 4]


def test_fit_uses_higher_codes_as_branch_labels():
    register = generate_coded_firms(200, with_text=False)
    codes = [code[:3] if row % 2 else code for row, code in enumerate(register.codes)]
    model = RegisterCoder(CodeTree(TREE.parents, {})).fit(register.firms, codes)
    predictions = model.predict_with_diagnostics(register.firms, codes)
    assert (predictions.codes[:, 0] == register.truth).mean() > 0.9
    assert not predictions.is_flagged[1::2].any()
    assert predictions.is_flagged.mean() < 0.03


def test_predict_does_not_flag_code_for_rarity():
    register = generate_coded_firms(300, error_rate=0.04)
    rare_rows = np.flatnonzero(~register.wrong)[:3]
    for row, code in zip(rare_rows, ["6411", "6530", "6530"], strict=True):
        register.codes[row] = code
        register.firms.descriptions[row] = "central mint" if code == "6411" else "pension trustees"
        register.firms.latest[row, 2:6] = np.nan
    model = RegisterCoder(TREE).fit(register.firms, register.codes)
    predictions = model.predict_with_diagnostics(register.firms, register.codes)
    assert not predictions.is_flagged[rare_rows].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"figures": ["Deposits/Nothing"]}, "neither a figure nor a ratio"),
        ({"totals": ["Nothing"]}, "not one of the figures"),
        ({"target_error": 5}, "target_error must be between 0 and 1, got 5"),
    ],
)
def test_fit_names_invalid_option(options, message):
    register = generate_coded_firms(10)
    with pytest.raises(ValueError, match=message):
        RegisterCoder(TREE, **options).fit(register.firms, register.codes)
