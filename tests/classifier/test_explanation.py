import re

import numpy as np
import pytest
from fixtures.registers import TITLES_AND_WORDS

from classifier import FirmBatch
from classifier.explanation import Explanation


def test_explanation_of_flag_has_figures_words_and_similar_firms(fitted_register):
    register = fitted_register
    row = int(np.flatnonzero(register.wrong & (register.truth == "6419"))[0])
    firm, recorded_code = register.firms.take_rows([row]), register.codes[row]
    explanation = register.model.explain_prediction(firm, recorded_code, "6419")

    deposits = next(figure for figure in explanation.figures if figure.name == "Deposits")
    assert deposits.total == "Assets"
    assert deposits.value == pytest.approx(firm.latest[0, 2] / firm.latest[0, 0])
    assert (deposits.recorded, deposits.suggested) == pytest.approx((0.06, 0.74), abs=0.05)
    assert re.match(
        rf"Money on deposit: \d+% of Assets; the median is .+% in {recorded_code} and \d+% in 6419",
        deposits.format_sentence(recorded_code, "6419", {"Deposits": "Money on deposit"}),
    )
    assert explanation.words[0][0] in TITLES_AND_WORDS["6419"][1]

    true_codes = dict(zip(register.firms.references, register.truth, strict=True))
    assert [true_codes[reference] for reference, _ in explanation.similar_firms] == ["6419"] * 5
    assert firm.references[0] not in dict(explanation.similar_firms)


def test_outlier_with_no_better_code_is_explained_as_anomaly(fitted_register):
    model = fitted_register.model
    figures = dict.fromkeys(["Deposits", "Shares", "Annuities", "Claims"], -9e9)
    firm = FirmBatch.from_columns(
        ["outlier"],
        descriptions=["deposits mortgages branches"],
        figures={"Assets": 1e9, "size": 5, "Profit": 9e9, **figures},
    )
    predictions = model.predict_with_diagnostics(firm, ["6419"])
    assert (predictions.is_anomaly[0], predictions.is_flagged[0]) == (True, False)
    assert fitted_register.scores.is_anomaly.mean() < 0.02
    assert not model.predict_with_diagnostics(firm, [None]).is_anomaly[0]
    contrast = model.explain_prediction(firm, "6419", "6419").figures[0]
    sentence = contrast.format_sentence("6419", "6419", {})
    assert re.fullmatch(r"\w+: -900% of Assets; the median is [\d.]+% in 6419\.", sentence)


def test_explanation_of_firm_without_data_is_empty(fitted_register):
    firm = FirmBatch.from_columns(["empty"])
    explanation = fitted_register.model.explain_prediction(firm, None, "6419")
    assert explanation == Explanation([], [], [], [])
