"""Imports through the page and through `finbins up`."""

from django.core.files.uploadedfile import SimpleUploadedFile
from django.db.models import Max
from django.urls import reverse

from finbins_web.jobs.models import Job
from finbins_web.local.initial_load import load_initial_data
from finbins_web.register.models import Scheme
from finbins_web.scoring.models import ModelVersion


def test_failed_import_offers_form_with_its_options(admin_client, run_jobs):
    data = {
        "kind": "firms",
        "file": SimpleUploadedFile("firms.csv", b"unit,code\n1,77\n"),
        "code_list": SimpleUploadedFile("list.csv", b"code\n11\n"),
        "column": "firm_id=unit",
    }
    url = admin_client.post(reverse("import"), data).url
    run_jobs()
    page = admin_client.get(url).text
    assert "is not a code in list.csv" in page
    assert 'value="firm_id=unit"' in page
    assert not Scheme.objects.exists()


def test_up_trains_before_scoring_and_only_after_changes(run_jobs, tmp_path):
    path = tmp_path / "firms.csv"
    path.write_text("id,kind,code\n1,bank,64191\n2,life,65110\n")

    def run_initial_load(**options):
        last_job_id = Job.objects.aggregate(last=Max("pk", default=0))["last"]
        load_initial_data({"demo": False, "file": str(path)} | options)
        jobs = Job.objects.filter(pk__gt=last_job_id, parent=None).order_by("pk")
        return list(jobs.values_list("kind", flat=True))

    assert run_initial_load() == ["import", "train", "score"]
    assert run_initial_load() == ["import", "score"]
    assert run_initial_load(target_error=0.01) == ["import", "train", "score"]
    assert run_initial_load(target_error=0.01) == ["import", "score"]

    # The option is applied even if its version was held back.
    first, second = ModelVersion.objects.order_by("pk")
    ModelVersion.objects.filter(pk=second.pk).update(status=ModelVersion.Status.WAITING)
    ModelVersion.objects.filter(pk=first.pk).update(status=ModelVersion.Status.LIVE)
    assert run_initial_load(target_error=0.01) == ["import", "score"]
    assert run_initial_load(target_error=0.05) == ["import", "train", "score"]


def test_small_import_tests_leakage_only_if_it_adds_feature(import_text, monkeypatch):
    codes = ["64191", "65110", "66110"] * 50
    import_text(
        "id,code,old\n" + "".join(f"{row},{code},{code}\n" for row, code in enumerate(codes))
    )
    tested_schemes = []
    monkeypatch.setattr(
        "finbins_web.pipeline.tasks.exclude_leaky_features",
        lambda scheme: tested_schemes.append(scheme) or {},
    )
    assert list(import_text("id,old\n1,65110\n")["left_out"]) == ["old"]
    assert import_text("id,name\n1,Firm\n")["left_out"] == {}
    assert not tested_schemes
    import_text("id,new\n1,65110\n")
    assert tested_schemes


def test_imported_export_keeps_code_sources(import_text, get_export_row):
    import_text(
        "firm_id,code,code_source,recorded_code,code_1\n"
        "1,65110,model,,65110\n2,65110,coder,64191,64191\n3,64191,model,,65110\n"
    )
    assert [get_export_row(firm)["code_source"] for firm in "123"] == ["model", "coder", "source"]
    assert (get_export_row("2")["code"], get_export_row("2")["recorded_code"]) == ("65110", "64191")
