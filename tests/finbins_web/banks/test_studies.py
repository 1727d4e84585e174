import json

import polars as pl
import pytest
from django.core.management import call_command

from classifier.banks.profiles import PUBLISHED_PROFILES
from finbins_web.banks.management.commands.cluster import Command
from finbins_web.banks.models import Study, StudyOptions
from finbins_web.banks.report import describe_study, render_study_file
from finbins_web.banks.selectors.results import build_banks_table
from finbins_web.core.exceptions import FinBinsError
from finbins_web.demo.services import load_demo_banks


def test_demo_publishes_one_study_with_five_models_and_moves(run_jobs):
    load_demo_banks()
    load_demo_banks()
    study = Study.objects.get()
    assert study == Study.objects.get_current()
    assert set(study.get_cluster_names().values()) == set(PUBLISHED_PROFILES)
    assert study.moves.count() > 5


def test_study_gives_each_excluded_bank_a_reason(import_banks, run_study, filings):
    def set_values(bank_id, **values):
        return (
            pl.when(bank_id=bank_id).then(pl.lit(value)).otherwise(name).alias(name)
            for name, value in values.items()
        )

    import_banks(
        filings.with_columns(country=pl.lit("FR"), parent_id=pl.lit(""), other_consumer_loans=0)
        .with_columns(set_values("B00001", country="US"))
        .with_columns(set_values("B00002", parent_id="B00009"))
        .with_columns(set_values("B00003", customer_deposits=0))
        .with_columns(set_values("B00004", securities=None))
        .with_columns(set_values("B00005", net_interest_income=-1e9))
        .with_columns(set_values("B00006", equity=1e9))
        .filter((pl.col("bank_id") != "B00007") | (pl.col("year") != 2023))
    )
    study = run_study(countries="fr")
    table = build_banks_table(study)
    assert study.period == "2022-2024"
    assert table["reason"].to_list()[:5] == [
        "Not in a chosen country",
        "Owned by B00009",
        "Deposits are under 1% of assets",
        "No figure for securities",
        "Net banking income is missing, or not above zero",
    ]
    assert table.select("status", "far").row(5) == ("outlier", True) and table["cluster"][5]
    assert table["reason"][6] == "No filing for 2023"
    total, *steps = study.summary["funnel"]
    assert total["banks"] == sum(step["banks"] for step in steps) == 150
    assert not study.summary["notes"]


def test_unstable_study_of_real_banks_warns_and_offers_alternative(shared, import_banks, run_study):
    filings = pl.read_csv(shared / "data/banks/us_banks_2016_2019.csv.gz", infer_schema=False)
    import_banks(filings.filter(state="TX"))
    output = " ".join(describe_study(run_study()))
    assert "Do not rely on this grouping" in output and "refined by k-means, do hold" in output


def test_study_notes_variable_that_many_banks_lack(import_banks, run_study, filings):
    partly_missing = pl.when(pl.col("bank_id") > "B00050").then("trading_assets")
    import_banks(filings.filter(year=2024).with_columns(partly_missing))
    assert "left out for a gap in trading assets" in run_study(k=5).summary["notes"][-1]


def test_cluster_command_writes_files_and_prints_notes(import_banks, filings, tmp_path, capsys):
    is_filed = (pl.col("year") < 2024) | (pl.col("bank_id") == "B00001")
    import_banks(
        filings.filter(is_filed).drop("parent_id", "trading_income").with_columns(trading_assets=0)
    )
    call_command("cluster", "--out", tmp_path / "out", "--method", "ward", "--k", "3", "--publish")
    output = capsys.readouterr().out
    assert "subsidiaries remain" in output and "most banks have not filed for it: 2024" in output
    assert "do not give it: trading income" in output and "every bank: trading assets" in output
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["k"], summary["years"]) == (3, [2021, 2022, 2023])
    assert len(summary["trees"]["diana"]["ballot"]) == 30
    banks = pl.read_csv(tmp_path / "out/banks.csv").filter(status="clustered")
    assert banks.select("cluster", "ward_cluster").n_unique() == 3
    assert "subsidiaries remain" in (tmp_path / "out/report.html").read_text()
    assert Study.objects.get_current().pk == summary["study"]


def test_cluster_command_on_shuffled_file_gives_same_files(finbins, study, filings, tmp_path):
    filings.sample(fraction=1, shuffle=True, seed=1).write_csv(tmp_path / "shuffled.csv")
    finbins("cluster", "shuffled.csv", "--out", "out", "--years", "2019-2021", "--k", "5")
    for name in ("banks.csv", "paths.csv"):
        assert (tmp_path / "out" / name).read_bytes() == render_study_file(study, name)
    assert not finbins.home.exists()


def test_study_without_enough_data_fails_with_cause(import_banks, run_study, filings):
    with pytest.raises(FinBinsError, match="no banks yet"):
        run_study()
    import_banks(filings.filter(pl.col("bank_id") <= "B00015"))
    for options, message in [
        ({}, "needs 16 banks, and 1. of 15 are left. .*Subsidiary"),
        ({"years": "2016-2018"}, "no filings for 2016, 2017"),
        ({"countries": "FR,XX"}, "No bank is in XX"),
    ]:
        with pytest.raises(FinBinsError, match=message):
            run_study(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"years": "2018-2016"}, 'years must be .* got "2018-2016"'),
        ({"years": "last"}, 'years must be .* got "last"'),
        ({"k": 1}, "clusters must be from 2 to 20, got 1"),
        ({"outlier_share": 2.0}, "outliers must be from 0 to 0.25, got 2.0"),
    ],
)
def test_options_reject_values_out_of_range(options, message):
    with pytest.raises(FinBinsError, match=message):
        StudyOptions.from_json(options)


def test_options_round_trip_under_released_keys():
    stored = {"years": "2016-2018", "countries": ["DE", "FR"], "method": "ward", "k": 4}
    stored |= {"components": 2, "outlier_share": 0.0, "drop_correlated": 0.8}
    options = StudyOptions.from_json(stored)
    assert (options.config.component_count, options.config.max_correlation) == (2, 0.8)
    assert options.to_json() == stored


def test_cluster_command_validates_arguments_before_starting_servers(tmp_path, monkeypatch):
    def is_ephemeral(*arguments):
        command = Command()
        options = vars(command.create_parser("finbins", "cluster").parse_args(arguments))
        command.validate_options(options)
        return command.get_requirements(options).ephemeral

    monkeypatch.chdir(tmp_path)
    (tmp_path / "banks.csv").touch()
    assert is_ephemeral("banks.csv", "--out=study") and not is_ephemeral("--out=study")
    for arguments, message in [
        (["banks.csv", "--out=."], "would overwrite banks.csv"),
        (["banks.csv", "--out=study", "--publish"], "first run: finbins import banks"),
        (["--out=study", "--ignore=equity"], "need a FILE"),
    ]:
        with pytest.raises(FinBinsError, match=message):
            is_ephemeral(*arguments)
