"""A training that cannot obtain the pretrained model fails, and users see the remedy."""

from django.urls import reverse

from finbins_web.jobs.models import Job, JobStatus
from finbins_web.lifecycle.services import start_training
from finbins_web.scoring.models import ModelVersion

FIRMS_CSV = "firm_id,text,code\n1,A bank,6419\n2,An insurer,6511\n"


def test_run_command_fails_with_remedy_when_download_fails(finbins, mock_hub, tmp_path):
    (tmp_path / "firms.csv").write_text(FIRMS_CSV)
    arguments = ["run", "firms.csv", "--scheme", "own", "--out", "result.csv"]
    process = finbins(*arguments, check=False, env=mock_hub.environment)
    assert process.returncode == 1
    assert "Could not download Xenova/all-MiniLM-L6-v2" in process.stderr
    assert "FINBINS_PRETRAINED=off" in process.stderr
    assert "Traceback" not in process.stderr
    assert not (tmp_path / "result.csv").exists()


def test_job_page_shows_remedy_when_pretrained_model_is_missing(
    import_text, run_jobs, admin_client, monkeypatch, tmp_path
):
    monkeypatch.setenv("FINBINS_PRETRAINED", str(tmp_path))
    import_text(FIRMS_CSV, scheme="own")
    job_id = start_training(options={}).pk
    run_jobs()
    assert Job.objects.get(pk=job_id).status == JobStatus.FAILED
    assert not ModelVersion.objects.filter(status="live").exists()
    page = admin_client.get(reverse("admin:jobs_job_change", args=[job_id]))
    assert "FINBINS_PRETRAINED=off" in page.text
