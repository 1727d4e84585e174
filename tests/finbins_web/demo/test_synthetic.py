import subprocess
import sys
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from sklearn.ensemble import RandomForestClassifier

from finbins_web.demo.synthetic import INDUSTRIES, generate_register
from finbins_web.register.schemes.builder import read_published_titles


@pytest.fixture(scope="module")
def generated():
    return generate_register(firm_count=4000, question_count=40)


@pytest.fixture(scope="module")
def firms(generated):
    return generated.register.join(generated.truth, on="ruref")


def test_generator_does_not_import_django():
    program = "import sys, finbins_web.demo.synthetic; sys.exit('django' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_tables_depend_on_seed_but_not_on_access_order():
    first, same_seed, other_seed = (generate_register(200, seed, 20) for seed in (1, 1, 2))
    names = ["register", "returns", "permissions", "truth"]
    expected = {name: getattr(same_seed, name) for name in reversed(names)}
    for name in names:
        assert_frame_equal(getattr(first, name), expected[name])
        assert not getattr(first, name).equals(getattr(other_seed, name))


def test_industries_cover_every_financial_code():
    codes = [c for c in read_published_titles("uk-sic-2007") if len(c) == 5 and "64" < c < "67"]
    assert [industry.code for industry in INDUSTRIES] == codes


@pytest.mark.parametrize(
    ("condition", "kinds", "min_rate", "max_rate"),
    [
        (
            ~pl.col("true_code").str.starts_with(pl.col("frosic2007")),
            ["sibling", "confusable", "stale"],
            0.02,
            0.04,
        ),
        (pl.col("frosic2007").is_null(), ["missing"], 0.08, 0.12),
        (pl.col("frosic2007").str.len_chars() == 4, ["coarse"], 0.002, 0.01),
        (pl.col("frosic2007").is_in(["99999", "74990"]), ["non_trading"], 0.003, 0.015),
    ],
)
def test_recorded_codes_match_ground_truth_at_expected_rates(
    firms, condition, kinds, min_rate, max_rate
):
    assert_frame_equal(firms.filter(condition), firms.filter(pl.col("recorded_as").is_in(kinds)))
    assert min_rate < firms.filter(condition).height / firms.height < max_rate


def test_register_has_few_ceased_firms(firms):
    assert 0 < firms["ceased"].mean() < 0.03


def test_sister_companies_share_address_but_not_name(firms):
    addresses = firms.group_by("address", "postcode").agg(pl.len(), pl.col("name").n_unique())
    assert (addresses["len"] > 1).sum() > 100
    assert (addresses["len"] == addresses["name"]).all()


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 60), st.integers(0, 99), st.integers(10, 309), st.integers(1, 3))
def test_figures_sum_to_totals(firm_count, seed, question_count, period_count):
    generated = generate_register(firm_count, seed, question_count, period_count)
    assert (generated.register.height, generated.questions.height) == (firm_count, question_count)
    figures = generated.returns.fill_null(0)
    numbers = [int(question[1:]) for question in generated.questions["question"]]

    def sum_answers(question_numbers):
        return sum(figures[f"q{number}"].to_numpy() for number in question_numbers)

    for total in (1000, 2000, 3000):
        items = [n for n in numbers if total < n < total + 500 and n % 20 == 0]
        assert (sum_answers(items) == sum_answers([total])).all()
        for item in items:
            breakdown_sum = sum_answers(n for n in numbers if item < n < item + 19)
            assert np.all((breakdown_sum == sum_answers([item])) | (breakdown_sum == 0))


def test_returns_have_missing_and_negative_figures(generated):
    assert 0.75 < generated.returns.height / (2 * 4000) < 0.9
    assert 0 < generated.returns["q1000"].is_null().mean() < 0.05
    assert 0.01 < (generated.returns["q3500"] < 0).mean() < 0.15


def test_recorded_code_determines_form_and_supplementary_questions(generated):
    returns = generated.returns
    assert returns.group_by("CurrentSIC").agg(pl.n_unique("FormType"))["FormType"].max() == 1
    assert returns.drop_nulls("q9040")["FormType"].unique().to_list() == ["0661"]
    assert generated.to_wide_table().drop_nulls("q9040")["code"].str.starts_with("64").any()


def test_wide_table_has_every_firm_and_same_figures_as_returns(generated):
    wide = generated.to_wide_table()
    assert wide.columns[:7] == ["firm_id", "name", "description", "code", "period", "size", "q1000"]
    assert wide["firm_id"].n_unique() == 4000
    assert wide["q1000"].sum() == generated.returns["q1000"].sum()


def test_figures_predict_codes_with_moderate_accuracy(generated):
    latest = generated.to_wide_table().filter(period="202512")
    rows = latest.join(generated.truth, left_on="firm_id", right_on="ruref")
    ratios = rows.select(
        "size", "q1000", pl.col("^q[12].*$").name.suffix("s") / "q1000", pl.col("^q3.*$") / "q3000"
    )
    figures, codes = ratios.fill_nan(0).fill_null(0).to_numpy().clip(-1e9, 1e9), rows["true_code"]
    forest = RandomForestClassifier(30, random_state=0).fit(figures[:3000], codes[:3000])
    assert 0.5 < forest.score(figures[3000:], codes[3000:]) < 0.72


def test_permissions_have_perturbed_names_and_unregistered_firms(generated, firms):
    entries = generated.permissions.unique("regulator_id")
    linked = entries.join(firms, on="regulator_id")
    assert linked.height == firms["regulator_id"].count() < entries.height
    assert 0.2 < (linked["name"] == linked["name_right"]).mean() < 0.6
    assert (linked["company_number"] == linked["company_number_right"]).all()


def test_second_channel_has_different_vocabulary(generated):
    def list_words(data):
        return data.register["description"].str.to_lowercase().str.extract_all(r"\w+").explode()

    vocabulary = list_words(generated).unique().implode()
    first_coverage, second_coverage = (
        list_words(generate_register(300, 1, 10, channel=channel)).is_in(vocabulary).mean()
        for channel in (0, 1)
    )
    assert first_coverage > 0.95
    assert second_coverage < 0.6


def test_generate_register_creates_new_firms_with_true_codes(generated):
    new = generate_register(
        codes=["64191", "66220"], first_index=4000, question_count=40, missing_rate=1, error_rate=0
    )
    assert new.truth["true_code"].to_list() == ["64191", "66220"]
    assert new.register["frosic2007"].is_null().all()
    assert not set(new.register["ruref"]) & set(generated.register["ruref"])


def test_resample_firms_gives_figures_of_new_code(generated):
    references = generated.register["ruref"].head(50).to_list()
    resampled = generated.resample_firms(references, ["64192"] * 50, seed=7)
    assert resampled["firm_id"].to_list() == references
    assert (resampled["q2020"] / resampled["q2000"]).median() > 0.6


def test_resample_firms_rejects_non_financial_code(generated):
    with pytest.raises(ValueError, match="01110"):
        generated.resample_firms(["1"], ["01110"], seed=7)


def test_files_written_in_blocks_equal_tables(tmp_path):
    generated = replace(generate_register(200, question_count=20), block_size=70)
    paths = generated.write_files(tmp_path)
    assert generated.register["ruref"].n_unique() == 200
    assert paths["firms"].read_text() == generated.register.write_csv()
    assert paths["returns"].read_text() == generated.returns.write_csv(separator="|")
    assert paths["permissions"].read_text() == generated.permissions.write_csv(separator="|")
    wide_path = generated.write_wide_table(tmp_path / "wide.csv")
    assert wide_path.read_text() == generated.to_wide_table().write_csv()
