"""Suggestions, statuses and flags after scoring."""

import polars as pl
import pytest

from finbins_web.jobs.schedules import enqueue_scheduled
from finbins_web.lifecycle.services import (
    start_scoring,
)
from finbins_web.lifecycle.tasks import RecalibrateJob
from finbins_web.pipeline.exporters import write_export
from finbins_web.pipeline.selectors import iter_results
from finbins_web.register.models import CodeChange, Firm, Scheme
from finbins_web.review.models import Case
from finbins_web.review.services.decisions import decide_case
from finbins_web.scoring.models import Suggestion
from finbins_web.scoring.services import score_firms

LIFE_INSURER = "Life assurance, annuities and whole of life policies"


def read_results():
    return pl.concat(iter_results(Scheme.get_current()))


def test_scoring_gives_every_firm_five_suggestions_and_status(live_version):
    results = read_results()
    assert results["code_5"].null_count() == 0
    assert set(results["status"]) == {"unchallenged", "flagged", "auto_coded", "needs_coding"}
    recorded = results.filter(pl.col("recorded_code").is_not_null())
    assert (recorded["code"] == recorded["recorded_code"]).all()
    automatic = results.filter(status="auto_coded")
    assert (automatic["code"] == automatic["code_1"]).all()


def test_flags_are_rare_and_mostly_true(live_version, synthetic):
    truth = dict(synthetic.truth.select(pl.nth(0, 1)).iter_rows())
    flagged = read_results().filter(status="flagged").select("firm_id", "code")
    is_wrong = [truth[firm] != code for firm, code in flagged.iter_rows()]
    assert 3 <= len(is_wrong) <= 0.05 * len(truth)
    assert sum(is_wrong) > len(is_wrong) / 2


def test_score_job_scores_only_stale_firms(live_version, run_jobs, import_text):
    job = start_scoring()
    run_jobs()
    job.refresh_from_db()
    assert job.result == {"firms": 0}

    firm = Firm.objects.first()
    import_text(f'firm_id,description\n{firm.reference},"{LIFE_INSURER}"\n')
    assert Suggestion.objects.order_by("scored_at").last().firm == firm
    assert Suggestion.objects.filter(firm_revision__gt=1).count() == 1


def test_scoring_uses_model_not_trained_on_firm(import_text, synthetic, train_version):
    """Each planted firm has a word of its own, by which a model would memorize its wrong code."""
    words = ["zebedil", "quorvax", "mintral", "ploskin", "druvant"]
    firms = (
        synthetic.to_wide_table()
        .select("firm_id", "description", "code")
        .unique("firm_id")
        .sort("firm_id")
    )
    planted = {"firm_id": words, "description": [f"{word} " * 3 for word in words]}
    planted["code"] = ["01110", "10110", "20110", "30110", "41100"]
    import_text(pl.concat([firms, pl.DataFrame(planted)]).write_csv())
    train_version()
    for rescored in (False, True):
        if rescored:
            import_text("firm_id,postcode\n" + "".join(f"{word},AB1 2CD\n" for word in words))
        results = read_results().filter(pl.col("firm_id").is_in(words))
        assert (results["code_1"] != results["code"]).all()


def test_ceased_firm_has_no_open_case(live_version, import_text):
    case = Case.objects.open().first()
    import_text(f"firm_id,ceased\n{case.firm.reference},yes\n")
    assert not case.firm.cases.open().exists()


def test_non_trading_firm_is_not_flagged_or_recoded(live_version, import_text, get_export_row):
    import_text(f'firm_id,description,code\ndormant,"{LIFE_INSURER}",99999\n')
    result = get_export_row("dormant")
    assert (result["code"], result["status"], result["case"]) == ("99999", "unchallenged", None)


def test_coarse_code_is_kept_and_opens_completion_case(live_version, import_text, get_export_row):
    import_text(f'firm_id,description,code\ncoarse,"{LIFE_INSURER}",65.1\n')
    result = get_export_row("coarse")
    assert (result["code"], result["status"], result["case"]) == (
        "651",
        "unchallenged",
        "completion",
    )


def test_source_code_replaces_automatic_code(live_version, import_text, get_export_row):
    firm = read_results().filter(status="auto_coded")["firm_id"][0]
    import_text(f"firm_id,code\n{firm},01110\n")
    assert (get_export_row(firm)["code"], get_export_row(firm)["code_source"]) == (
        "01110",
        "source",
    )


def test_reimported_export_changes_nothing(live_version, import_text, tmp_path):
    write_export(tmp_path / "out.csv")
    before, change_count = read_results(), CodeChange.objects.count()
    imported = import_text((tmp_path / "out.csv").read_text())
    assert read_results().equals(before)
    assert CodeChange.objects.count() == change_count
    assert not {"figure", "category"} & {column["role"] for column in imported["columns"]}


def test_dismissed_flags_lower_suspicion_of_other_flags_only(live_version, coder, run_jobs):
    def get_suspicions(**filters):
        return dict(Suggestion.objects.filter(**filters).values_list("firm", "suspicion"))

    flags = Case.objects.open().filter(kind="flag")
    before, unflagged = get_suspicions(flagged=True), get_suspicions(flagged=False)
    assert not enqueue_scheduled(RecalibrateJob)
    for case in flags.order_by("pk")[1:]:
        decide_case(case_id=case.pk, code=case.code, user=coder)
    assert enqueue_scheduled(RecalibrateJob)
    run_jobs()
    [remaining] = flags.all()
    assert (
        remaining.suspicion
        == get_suspicions()[remaining.firm_id]
        < before[remaining.firm_id] - 0.02
    )
    assert get_suspicions(flagged=False) == unflagged

    # Neither a second fit nor a rescoring moves it again.
    RecalibrateJob.enqueue()
    run_jobs()
    assert flags.get().suspicion == remaining.suspicion
    live_version.refresh_from_db()
    score_firms(version=live_version, firm_ids=[remaining.firm_id])
    assert get_suspicions()[remaining.firm_id] == pytest.approx(remaining.suspicion, abs=2e-3)
