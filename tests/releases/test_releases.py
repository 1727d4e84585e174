"""What each release stored opens whole, and gives the answers that the release gave."""

import gzip
import json
from pathlib import Path

import polars as pl
import pytest
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import Client
from polars.testing import assert_frame_equal
from releases.replay import replay_installation, restore_backup

from finbins_web.jobs.models import Job
from finbins_web.review.models import Decision

DIRECTORIES = sorted(Path(__file__).parent.glob("*-queued"))
PAGES_BY_GROUP = {
    "coder": ("review/queue/", "review/case/2/", "review/case/3/", "firms/", "firms/1/", "codes/"),
    "analyst": (
        *("models/", "models/1/", "models/2/", "monitoring/", "totals/"),
        *("searches/", "searches/1/", "searches/1/report.html", "searches/2/", "searches/3/"),
        *("banks/studies/", "banks/studies/1/", "banks/studies/1/report.html"),
        *("banks/find/", "banks/find/B00001/", "banks/moves/", "import/", "import/1/"),
    ),
    "supervisor": ("", "history/", "audits/", "links/1/", "jobs/job/", "api/token/"),
}


def find_differences(actual, expected, path):
    """Yield each difference. `actual` may have additional keys, and floats may differ by 0.001."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            yield from find_differences(actual.get(key, "<missing>"), value, f"{path}/{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            yield from find_differences(*pair, f"{path}/{index}")
    elif actual != (pytest.approx(expected, 1e-6, 1e-3) if type(expected) is float else expected):
        yield f"{path}: expected {expected!r}, got {actual!r}"


@pytest.fixture(params=DIRECTORIES, ids=lambda path: path.name)
def directory(request, transactional_db, run_jobs, monkeypatch, tmp_path):
    monkeypatch.setenv("FINBINS_PRETRAINED", str(request.param / "pretrained"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return request.param


def test_restored_installation_gives_recorded_answers_and_job_results(directory, run_jobs):
    expected = json.loads(gzip.decompress((directory / "expected.json.gz").read_bytes()))
    actual = dict(replay_installation(directory, run_jobs))
    differences = list(find_differences(actual, expected, ""))
    assert not differences, "\n".join([f"{len(differences)} differences:", *differences[:40]])


def test_restored_installation_keeps_pages_and_tokens(directory, client):
    restore_backup(directory)
    for group, paths in PAGES_BY_GROUP.items():
        client.force_login(User.objects.get(username=group))
        statuses = {path: client.get(f"/admin/{path}").status_code for path in paths}
        assert statuses == dict.fromkeys(paths, 200)
    for job_id in Job.objects.active().values_list("pk", flat=True):
        assert client.get(f"/admin/jobs/job/{job_id}/change/").status_code == 200

    tokens = json.loads((directory / "inputs.json").read_text())["tokens"]
    statuses = {
        name: [
            Client().get(path, headers={"Authorization": f"Bearer {token}"}).status_code
            for path in ("/api/v1/openapi.json", "/api/v1/firms", "/metrics")
        ]
        for name, token in tokens.items()
    }
    assert statuses == {"portal": [200] * 3, "limited": [200, 403, 403], "revoked": [401] * 3}


def test_installation_without_word_vectors_gives_recorded_export(
    transactional_db, run_jobs, client, tmp_path
):
    directory = Path(__file__).parent / "0.1.0"
    restore_backup(directory)
    call_command("import", "firms", str(directory / "later.csv"))
    call_command("export", "--out", str(tmp_path / "actual.csv"))
    expected = pl.read_csv(directory / "expected.csv", infer_schema_length=None)
    actual = pl.read_csv(tmp_path / "actual.csv", infer_schema_length=None)
    assert_frame_equal(actual.select(expected.columns), expected, abs_tol=1e-3)
    assert Decision.objects.get().reason == "Synthetic"

    client.force_login(User.objects.create_superuser("administrator"))
    for path in ("models/1/", "searches/1/", "banks/studies/1/"):
        assert client.get(f"/admin/{path}").status_code == 200
