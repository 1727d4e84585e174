"""Use a restored installation as its users would, finish its queued jobs, and record the answers.

It uses only commands, URL paths and the jobs table, so the same code records a release's answers
and replays them on today's code. `pytest tests/releases/replay.py` records, and is to be run only
on a checkout of the release: see CONTRIBUTING.md.
"""

import csv
import gzip
import html
import io
import json
import re
from importlib.metadata import version
from pathlib import Path

from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection
from django.test import Client
from django.utils.html import strip_tags

RELEASE_DIRECTORY = Path(__file__).parent / f"{version('finbins')}-queued"
# Prose, which a later release may reword, and values that depend on the clock.
IGNORED_KEYS = {"notes", "reason", "why", "seconds", "estimated_seconds", "received_at"}
# A training refreshes and scores every firm, which would leave the other jobs nothing to do.
LAST_JOB_KINDS = ("train", "recode", "prune-models", "api-tidy")
EXPLAINED_FIRM_IDS = range(1, 160, 13)
# The large API batch repeats a few descriptions, so its first firms stand for the rest.
UNRECORDED_FIRM_ID = re.compile(r"batch (?!000)")


def remove_ignored_keys(node):
    if isinstance(node, list):
        return [remove_ignored_keys(item) for item in node]
    if isinstance(node, dict):
        return {key: remove_ignored_keys(node[key]) for key in node if key not in IGNORED_KEYS}
    return node


def parse_cell(cell):
    return float(cell) if re.fullmatch(r"-?\d+\.\d+|-?[\d.]+e-?\d+", cell) else cell


def parse_csv(text):
    """Return the rows as dictionaries, with decimal numbers as floats."""
    rows = csv.DictReader(io.StringIO(text))
    return [{column: parse_cell(cell) for column, cell in row.items()} for row in rows]


def fetch_rows(query, *parameters):
    with connection.cursor() as cursor:
        cursor.execute(query, parameters)
        return cursor.fetchall()


def restore_backup(directory):
    """Restore as into an unrelated installation, so that earlier tests leave no revocations."""
    fetch_rows("UPDATE django_migrations SET applied = now() RETURNING id")
    call_command("restore", str(directory / "register.backup"), "--replace")


class InstallationClient:
    """Sends API requests with the stored token "portal", and opens pages as a supervisor."""

    def __init__(self, token):
        self.api = Client(headers={"Authorization": f"Bearer {token}", "Host": "localhost"})
        self.browser = Client(headers={"Host": "localhost"})
        self.browser.force_login(User.objects.get(username="supervisor"))

    def request_json(self, path, body=None):
        """GET `path`, or POST `body` to it, under /api/v1."""
        url = f"/api/v1{path}"
        response = (
            self.api.get(url) if body is None else self.api.post(url, body, "application/json")
        )
        assert response.status_code in (200, 202), response.text
        return remove_ignored_keys(response.json())

    def download_csv(self, path):
        response = self.browser.get(path)
        assert response.status_code == 200, path
        return parse_csv(response.getvalue().decode("utf-8-sig"))

    def read_evidence(self, firm_id):
        """Return the visible text of the live model's explanation for a firm."""
        page = self.browser.get(f"/admin/firms/{firm_id}/evidence/").text
        evidence = page.partition("Evidence for")[2].partition("All figures")[0]
        return " ".join(html.unescape(strip_tags(evidence.replace("<", " <"))).split())

    def export_firms(self):
        columns = "status code code_source code_1 probability_1 code_2 probability_2 suspicion case"
        return {
            row["firm_id"]: {column: row[column] for column in [*columns.split(), "model_version"]}
            for row in self.download_csv("/admin/export/?format=csv")
            if not UNRECORDED_FIRM_ID.match(row["firm_id"])
        }


def record_job_outcome(client, job_id, kind, result):
    """Return a finished job's result, and what it changed as users see it."""
    outcome = {"kind": kind, "result": remove_ignored_keys(result)}
    if kind == "import" and result["bad_rows"]:
        outcome["returns"] = client.request_json("/firms/imported 1/returns")
    elif kind in ("import", "score", "train", "withdraw", "api-catch-up"):
        outcome["firms"] = client.export_firms()
    elif kind == "api-load":
        outcome["results"] = client.request_json(f"/jobs/{job_id}/results")["results"][:5]
    elif kind in ("search", "search-plan"):
        path = f"/admin/searches/{result['search']}"
        outcome["summary"] = remove_ignored_keys(client.browser.get(f"{path}/summary.json").json())
        outcome["candidates"] = client.download_csv(f"{path}/candidates.csv")
    elif kind == "bank-study":
        outcome["summary"] = client.request_json(f"/bank-studies/{result['study']}")
    elif kind == "place-banks":
        outcome["paths"] = client.download_csv("/admin/banks/studies/1/paths.csv")
    elif kind == "recode":
        # Only the mapped codes: 0.1.0 reset the target error here, and later releases keep it.
        outcome["codes"] = {
            firm_id: firm["code"]
            for firm_id, firm in client.export_firms().items()
            if firm["code_source"] in ("source", "coder")
        }
    return outcome


def replay_installation(directory, run_jobs):
    """Restore the backup in `directory`, and yield `(step name, JSON value)` pairs.

    `run_jobs()` must run every pending chunk in this process. The stored jobs are released one at
    a time, so that the results do not depend on how the queue interleaves them.
    """
    restore_backup(directory)
    inputs = json.loads((directory / "inputs.json").read_text())
    client = InstallationClient(inputs["tokens"]["portal"])

    yield "suggestions", client.request_json("/suggestions", {"firms": inputs["firms"]})
    yield "explanations", [client.read_evidence(firm_id) for firm_id in EXPLAINED_FIRM_IDS]
    yield "new banks", client.request_json("/bank-placements", {"filings": inputs["filings"]})
    yield "stored bank", client.request_json("/banks/B00001")
    yield "stored study", client.request_json("/bank-studies/1")

    held_jobs = fetch_rows(
        "UPDATE jobs_job SET queue = 'held' WHERE status IN ('waiting', 'running')"
        " RETURNING id, kind, old.queue"
    )
    for job_id, kind, queue in sorted(held_jobs, key=lambda job: (job[1] in LAST_JOB_KINDS, job)):
        fetch_rows("UPDATE jobs_job SET queue = %s WHERE id = %s RETURNING id", queue, job_id)
        run_jobs()
        unfinished = "SELECT kind, error FROM jobs_job WHERE status <> 'done' AND queue <> 'held'"
        assert fetch_rows(unfinished) == []
        [(result,)] = fetch_rows("SELECT result::text FROM jobs_job WHERE id = %s", job_id)
        yield (
            f"job {job_id}: {kind}",
            record_job_outcome(client, job_id, kind, json.loads(result or "null")),
        )


def record_answers(run_jobs):
    answers = json.dumps(dict(replay_installation(RELEASE_DIRECTORY, run_jobs)), indent=1)
    (RELEASE_DIRECTORY / "expected.json.gz").write_bytes(gzip.compress(answers.encode(), mtime=0))


def test_record_answers(transactional_db, run_jobs, monkeypatch):
    monkeypatch.setenv("FINBINS_PRETRAINED", str(RELEASE_DIRECTORY / "pretrained"))
    record_answers(run_jobs)
