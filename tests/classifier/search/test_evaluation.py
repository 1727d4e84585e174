"""The held-out firms, the finalists' accuracy, and inseparable codes."""

from dataclasses import replace

import numpy as np
import pytest

from classifier import CodeTree, FirmBatch
from classifier.search.diagnostics import MIN_SEPARATION_ACCURACY, measure_separations
from classifier.search.evaluation import LevelEvaluator
from classifier.search.planner import get_levels
from classifier.search.sampling import SearchSample


def create_sample(codes, tree=None, **figures):
    firms = FirmBatch.from_columns(
        [f"firm {index}" for index in range(len(codes))], figures=figures
    )
    return SearchSample.from_firms(firms, codes, tree or CodeTree.from_prefixes(codes))


def test_sample_does_not_depend_on_the_order_of_firms_and_figures():
    rng = np.random.default_rng(0)
    codes, tree = (
        np.repeat(["641", "642", "651"], 20),
        CodeTree.from_prefixes(["641", "642", "651"]),
    )
    figures = {"assets": 1 + rng.random(60), "profit": rng.normal(size=60), "same": np.ones(60)}
    firms = FirmBatch.from_columns(list(map(str, range(60))), figures=figures)
    order = rng.permutation(60)
    permuted = FirmBatch.from_columns(
        firms.references, figures=dict(reversed(figures.items()))
    ).take_rows(order)
    sample = SearchSample.from_firms(firms, codes.tolist(), tree)
    assert (
        SearchSample.from_firms(permuted, codes[order].tolist(), tree).to_bytes()
        == sample.to_bytes()
    )
    assert SearchSample.from_bytes(sample.to_bytes()).to_bytes() == sample.to_bytes()
    assert sample.figure_names == ["profit", "assets"]  # So the ratio is profit/assets.
    assert (
        sample.codes[3][sample.get_test_rows(3)].tolist() == ["641"] * 5 + ["642"] * 5 + ["651"] * 5
    )


def test_sample_omits_a_parent_code_from_lower_levels():
    parents = {"K": None, "64": "K", "64.1": "64", "64.11": "64.1", "64.19": "64.1"}
    tree = CodeTree(parents | {"64191": "64.19", "64192": "64.19"}, {})
    sample = create_sample(["64.11", "64.19", "64191", "64192"], tree, q=[1, 2, 3, np.nan])
    assert get_levels(tree) == [2, 3, 4, 5]
    assert sample.codes[4].tolist() == ["64.11", "64.19", "64.19"]
    assert sample.codes[5].tolist() == ["64.11", "", "64191"]


def test_evaluate_finalists_makes_no_choice_on_held_out_firms():
    rng = np.random.default_rng(0)
    codes = np.repeat(["10", "20", "30"], [120, 60, 60])
    sample = create_sample(
        codes.tolist(), a=codes.astype(int) + rng.normal(0, 2, 240), b=rng.random(240)
    )
    signal = sample.figure_names.index("a")
    result = LevelEvaluator(sample, 2).evaluate_finalists([[signal], [1 - signal]])
    masked_sample = replace(sample, figures=np.where(sample.is_held_out, 0, sample.figures))
    masked_result = LevelEvaluator(masked_sample, 2).evaluate_finalists([[signal], [1 - signal]])
    assert result["test"]["accuracy"] > 0.9 and masked_result["test"]["accuracy"] == 0.5
    assert masked_result["test"]["interval"] == pytest.approx([0.3774, 0.6226], abs=1e-4)
    assert result | {"test": None} == masked_result | {"test": None}
    for model in ("forest", "xgboost"):
        assert result["finalists"][0][model]["brier"] < result["finalists"][1][model]["brier"] / 2
    baselines = LevelEvaluator(sample, 2).evaluate_baselines()
    assert (baselines["majority"]["code"], baselines["majority"]["accuracy"]) == ("10", 0.5)
    assert baselines["all_figures"]["accuracy"] > 0.9


@pytest.mark.filterwarnings("error")
def test_evaluator_handles_tiny_codes_and_counts_a_singleton_as_a_miss():
    codes = [str(100 + index // 4) for index in range(160)] + [str(n) for n in range(500, 540)]
    sample = create_sample(codes, q=np.array(codes, float))
    assert sample.get_level_size(3) == (120, 40) and len(sample.get_test_rows(3)) == 50
    assert LevelEvaluator(sample, 3).evaluate_baselines()["all_figures"]["accuracy"] == 40 / 50
    assert LevelEvaluator(sample, 3).evaluate_finalists([[0]])["test"]["accuracy"] <= 40 / 50


def test_measure_separations_is_not_misled_by_many_noise_figures():
    rng = np.random.default_rng(0)
    codes = np.repeat(["a", "b", "c", "rare"], [60, 25, 25, 9])
    figures = rng.lognormal(size=(250, len(codes))).astype(np.float32)
    figures[17, codes == "c"] *= 1000
    pairs = {pair.codes: pair for pair in measure_separations(figures, codes)}
    assert set(pairs) == {("a", "b"), ("a", "c"), ("b", "c")}
    assert pairs["a", "b"].accuracy < MIN_SEPARATION_ACCURACY
    assert all(
        pairs[code, "c"].accuracy > 0.9 and pairs[code, "c"].term_index == 17 for code in "ab"
    )
