"""End-to-end tests on real servers, workers and a browser."""

import polars as pl
import pytest
from django.urls import reverse
from fixtures.command import wait_until
from playwright.sync_api import expect

from finbins_web.api.limits import MAX_BATCH_SIZE
from finbins_web.jobs.models import Job
from finbins_web.local.supervision import create_beat_service
from finbins_web.pipeline.exporters import write_export
from finbins_web.register.models import Firm
from finbins_web.review.models import Case
from finbins_web.scoring.models import Suggestion


@pytest.fixture
def log_in(page, live_server, create_user):
    def log_in(group, path):
        create_user(group)
        page.goto(live_server.url + path)
        page.fill("[name=username]", group)
        page.fill("[name=password]", group)
        page.keyboard.press("Enter")

    return log_in


def test_api_firm_reaches_coder_override_and_export(
    live_version, worker, api, page, log_in, tmp_path
):
    # A load larger than a batch is processed by workers.
    firms = [
        {"firm_id": f"other-{number}", "description": "Bank"} for number in range(MAX_BATCH_SIZE)
    ]
    firms.append({"firm_id": "new", "name": "Zzyzx Ltd", "figures": {"employees": 10**9}})
    api.post("/firms", {"firms": firms}, status=202)
    case = wait_until(Case.objects.open().filter(firm__reference="new").first)

    log_in("coder", reverse("case", args=[case.pk]))
    page.wait_for_selector("#workbench[data-ready]")
    page.keyboard.press("/")
    page.keyboard.type("growing of rice")
    page.keyboard.press("Enter")
    expect(page.locator(".picked")).to_contain_text("01120")
    page.keyboard.type("Its accounts say so")
    page.keyboard.press("Enter")

    change = wait_until(Firm.objects.get(reference="new").history.filter(source="coder").first)
    assert (change.code.code, change.created_by_name, change.reason) == (
        "01120",
        "coder",
        "Its accounts say so",
    )
    write_export(tmp_path / "out.csv")
    exported = pl.read_csv(tmp_path / "out.csv", infer_schema=False).filter(firm_id="new")
    assert exported["code", "code_source", "status"].rows() == [("01120", "coder", "decided")]


def test_beat_rescores_stale_firms(live_version, worker, supervisor, monkeypatch):
    firm = Firm.objects.first()
    Firm.objects.filter(pk=firm.pk).update(description="Life assurance", revision=99)
    monkeypatch.setenv("FINBINS_SCHEDULE_SCORE", "1")
    supervisor.add(create_beat_service())
    wait_until(Suggestion.objects.filter(firm=firm, firm_revision=99).exists)
    assert Job.objects.filter(kind="score").exclude(schedule_key=None).exists()


def test_upload_reports_bad_rows_and_imports_on_retry(worker, page, log_in, tmp_path):
    file = tmp_path / "firms.csv"
    file.write_text("firm_id,text,code\n1,A bank,64191\n2,<b>Bold</b>,12345\n")
    log_in("supervisor", reverse("import"))
    page.set_input_files("[name=file]", file)
    page.get_by_role("button", name="Import").click()
    expect(page.get_by_role("alert")).to_contain_text("line 3, column code", timeout=60_000)

    page.set_input_files("[name=file]", file)
    page.check("[name=skip_bad_rows]")
    page.get_by_role("button", name="Try again").click()
    with page.expect_download(timeout=60_000) as download:
        page.get_by_role("link", name="Download them").click(timeout=60_000)
    assert "<b>Bold</b>,12345" in download.value.path().read_text()
    assert Firm.objects.get().reference == "1"


def test_run_command_writes_export_and_keeps_no_installation(finbins, synthetic, tmp_path):
    firms = (
        synthetic.to_wide_table().select("firm_id", "name", "description", "code").unique("firm_id")
    )
    firms.write_csv(tmp_path / "firms.csv")
    finbins("run", "firms.csv", "--out", "out.csv")
    results = pl.read_csv(tmp_path / "out.csv", infer_schema=False)
    assert results["firm_id"].to_list() == firms["firm_id"].to_list()
    truth = dict(synthetic.truth["ruref", "true_code"].rows())
    is_correct = [truth[firm] == code for firm, code in results["firm_id", "code_1"].rows()]
    assert sum(is_correct) > 0.7 * len(is_correct)
    assert not finbins.home.exists()
