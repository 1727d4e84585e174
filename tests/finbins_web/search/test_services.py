"""Searches as jobs and by command."""

import csv
import json
from dataclasses import replace

import polars as pl
import pytest
from django.core.management import call_command

from classifier.search.sampling import SearchSample
from finbins_web.core.exceptions import FinBinsError
from finbins_web.jobs.models import Chunk
from finbins_web.jobs.progress import wait_for_job
from finbins_web.jobs.services import cancel_job
from finbins_web.jobs.worker import run_next_chunk
from finbins_web.register.models import Feature
from finbins_web.scoring.models import ModelVersion
from finbins_web.search import preparation, scoring
from finbins_web.search.management.commands.search import Command
from finbins_web.search.models import Search, SearchOptions, StoredSample
from finbins_web.search.report import build_report_context
from finbins_web.search.selectors import build_candidate_table, build_summary, get_finding
from finbins_web.search.services import plan_search, train_on_candidate
from finbins_web.search.tasks import start_search


def test_command_searches_a_file_and_keeps_nothing(finbins, separable_firms, tmp_path):
    separable_firms.write_csv(tmp_path / "firms.csv", float_precision=2)
    output = finbins("search", "firms.csv", "--out", "results", "--configuration", "RF").stdout
    assert output.index("Estimated time") < output.index("all figures")
    assert "cursic is left out" in output and not finbins.home.exists()

    summary = json.loads((tmp_path / "results/summary.json").read_text())
    assert [result["level"] for result in summary["searches"]] == [3, 4, 5]
    with (tmp_path / "results/candidates.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["level", "configuration", "rank", "terms", "score"]
    for result in summary["searches"]:
        assert (result["candidates_scored"], result["exhaustive"]) == (28 * 8, True)
        assert result["best"] in ("loans/assets fees", "assets/loans fees")
        assert result["seconds"] > 0
        level_rows = [row for row in rows if row["level"] == str(result["level"])]
        assert (level_rows[0]["rank"], level_rows[0]["terms"]) == ("1", result["best"])
        assert [row["score"] for row in level_rows] == sorted(
            (row["score"] for row in level_rows), key=float
        )
    assert summary["searches"][0]["test_accuracy"] > 0.9
    lowest_level = summary["levels"][-1]
    assert (lowest_level["firms"], lowest_level["test_firms"]) == (180, 60)
    assert lowest_level["majority"]["accuracy"] == 0.25
    assert [pair["codes"] for pair in lowest_level["pairs"]] == [["65110", "65120"]]
    assert "Codes that no figure separates" in (tmp_path / "results/report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--configuration=frr", "--out=results"], 'no configuration "frr"'),
        (
            ["--budget=nan", "--out=results"],
            "budget must be between 0 and 604,800 seconds, got nan",
        ),
        (["absent.csv", "--out=results"], "There is no file absent.csv"),
        (["--out=existing"], "existing is a file"),
        (["--ignore=q1", "--out=results"], "need a FILE"),
        ([], "Name a directory"),
    ],
)
def test_validate_options_rejects_invalid_arguments(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "existing").touch()
    options = vars(Command().create_parser("finbins", "search").parse_args(arguments))
    with pytest.raises(FinBinsError, match=message):
        Command().validate_options(options)


def test_plan_search_rejects_an_impossible_search_with_the_cause(
    searchable_register, run_search, monkeypatch
):
    for options, message in [
        ({"levels": [6]}, "no level of 6 digits. Its levels are 2, 3, 4, 5"),
        ({"figures": ["turnover"]}, '"turnover" is not a figure'),
        ({"figures": ["FEES", "loans"], "configurations": ["fff"]}, r"too few figures \(2\)"),
    ]:
        with pytest.raises(FinBinsError, match=message):
            run_search(**options)
    monkeypatch.setattr(preparation, "MAX_SEARCH_SECONDS", 1)
    with pytest.raises(FinBinsError, match="Allow beam search"):
        run_search(exhaustive=True)


def test_plan_search_excludes_a_figure_that_leaks_the_code(searchable_register, run_search):
    # As when the codes come from coders, after the import.
    Feature.objects.update(exclusion_reason="")
    search = plan_search(options=SearchOptions(levels=[2], configurations=["f"]))
    wait_for_job(search.job)
    search.refresh_from_db()
    assert "cursic" not in search.figures and "cursic is left out" in search.notes[0]
    with pytest.raises(FinBinsError, match='"cursic" is left out'):
        run_search(figures=["cursic"])


def test_held_out_firms_affect_neither_ranking_nor_best_configuration(
    searchable_register, run_search, run_jobs
):
    options = {"levels": [4], "configurations": ["f", "rf"]}
    baseline, masked = run_search(**options), plan_search(options=SearchOptions(**options))
    run_jobs()
    stored_sample = StoredSample.objects.get(search=masked)
    sample = SearchSample.from_bytes(bytes(stored_sample.content))
    stored_sample.content = replace(sample, figures=sample.figures * ~sample.is_held_out).to_bytes()
    stored_sample.save()
    wait_for_job(start_search(search=masked))
    masked.refresh_from_db()
    assert build_candidate_table(masked).equals(build_candidate_table(baseline))
    assert build_summary(masked)["searches"][1]["test_accuracy"] <= 0.5
    get_finding(baseline, 4, "f")["test"]["accuracy"] = 1.0
    assert build_report_context(baseline)["levels"][0]["best"]["configuration"] == "rf"


def test_search_of_a_tiny_register_omits_what_it_cannot_search(import_text, run_search):
    def format_rows(indices):
        return "firm_id,code,q\n" + "".join(f"{n},6{4 + n % 2},{n % 2 * 50 + n}\n" for n in indices)

    with pytest.raises(FinBinsError, match="The register is empty"):
        run_search()
    import_text(format_rows(range(8)))
    with pytest.raises(FinBinsError, match="Too few firms"):
        run_search()
    import_text(format_rows(range(8, 12)))
    summary = build_summary(run_search())
    assert [(result["level"], result["best"]) for result in summary["searches"]] == [(2, "q")]
    assert "There are too few figures for the configuration rrff." in summary["notes"]


def test_cancelled_search_resumes_on_its_stored_sample(
    searchable_register, run_search, run_jobs, import_text, separable_firms, monkeypatch, tmp_path
):
    options = {"levels": [5], "configurations": ["rff"], "budget": 0}
    baseline = run_search(**options)
    [result] = build_summary(baseline)["searches"]
    assert not result["exhaustive"]
    assert not StoredSample.objects.exists()
    assert Chunk.objects.filter(job=baseline.job, result__has_key="best").count() == 0

    monkeypatch.setattr(scoring, "MAX_CHUNK_SECONDS", 0.002)
    search = plan_search(options=SearchOptions(**options))
    run_jobs()
    start_search(search=search)
    progress = []
    for _ in range(10):
        run_next_chunk("bulk")
        search.refresh_from_db()
        progress.append(search.progress)
    assert progress == sorted(progress) and 0 < progress[-1] < 1 and search.seconds_left > 0
    cancel_job(job=search.job)
    import_text(separable_firms.with_columns(pl.col("fees").reverse()).write_csv(float_precision=2))
    call_command("search", resume=search.pk, out=tmp_path)
    assert pl.read_csv(tmp_path / "candidates.csv").equals(build_candidate_table(baseline))


def test_result_files_escape_figure_names_and_support_codes_without_digits(
    import_text, separable_firms, tmp_path
):
    word_codes = pl.when(pl.col("code") < "65").then(pl.lit("bank")).otherwise(pl.lit("insurer"))
    firms = separable_firms.select("firm_id", "loans", "assets", code=word_codes)
    names = {"loans": "=Prêts <b>", "assets": "Total assets"}
    import_text(firms.rename(names).write_csv(float_precision=2), scheme="own")
    call_command("search", out=tmp_path, configuration=["r"])
    first_row = pl.read_csv(tmp_path / "candidates.csv").row(0)
    assert first_row[:4] == (0, "r", 1, "'=Prêts <b>/Total assets")
    assert "<div>=Prêts &lt;b&gt;/Total assets</div>" in (tmp_path / "report.html").read_text()


def test_estimate_option_scores_and_stores_nothing(searchable_register, capsys):
    call_command("search", estimate=True, budget=0, level=[3], configuration=["rr"])
    output = capsys.readouterr().out
    assert "378 candidates" in output and "not exhaustive" in output and "Estimated time" in output
    assert not Search.objects.exists()


def test_train_on_candidate_creates_a_version_that_awaits_promotion(
    searchable_register, run_search, run_jobs
):
    search = run_search(levels=[2], configurations=["r"])
    with pytest.raises(FinBinsError, match="no candidate 1 for f at level 2"):
        train_on_candidate(search=search, level=2, configuration="f")
    train_on_candidate(search=search, level=2, configuration="r")
    run_jobs()
    version = ModelVersion.objects.get()
    assert version.options == {"figures": ["loans/assets"], "level": 2, "target_error": 0.05}
    assert version.evaluation["accuracy"] > 0.9
    assert version.status == "waiting" and f"promote {version.pk}" in version.reason
