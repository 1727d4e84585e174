"""Store a small synthetic installation with queued jobs, and record this release's answers on it.

Usage: pytest tests/releases/store.py. It writes tests/releases/VERSION-queued, which must not
exist. The file's name keeps it out of ordinary test runs.
"""

import io
import json
from pathlib import Path
from unittest.mock import patch

import polars as pl
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection
from releases.pretrained import write_pretrained_directory
from releases.replay import RELEASE_DIRECTORY, InstallationClient, record_answers

from finbins_web.banks.synthetic import generate_bank_filings
from finbins_web.demo.synthetic import generate_register
from finbins_web.jobs.base import get_job_class
from finbins_web.jobs.models import Job
from finbins_web.jobs.worker import run_next_chunk
from finbins_web.lifecycle.services import start_training, withdraw_version
from finbins_web.pipeline.scheme_change import prepare_recoding
from finbins_web.pipeline.services import start_import, start_recoding
from finbins_web.register.schemes import get_or_create_scheme
from finbins_web.review.services.cases import claim_next_case
from finbins_web.review.services.decisions import decide_case
from finbins_web.scoring.models import ModelArtifact, ModelVersion
from finbins_web.tables.options import ReadOptions

TITLES = {"64191": "Banks", "65110": "Life insurance", "66220": "Insurance agents and brokers"}
NEW_CODES = {"64191": "K10", "65110": "K20", "66220": "K30"}
SCHEDULED_KINDS = (
    *("monitor", "recalibrate", "check-returns", "enforce-target", "mail-alerts"),
    *("index_names", "link"),
)
# Without its options this file is refused or misread, so each of them affects the result.
AMBIGUOUS_FILE = """Unit;name;description;period;q1000;branch;remark
imported 1;Alder Bank;retail bank;01/02/2025;1,234;7;1
imported 2;Birch Life;life insurer;03/04/2025;2,500;8;2
imported 3;Cedar Brokers;insurance broker;never;3,750;7;3
"""


def write_csv(frame, name):
    frame.write_csv(name)
    return name


def issue_token(*arguments):
    call_command("token", *arguments, stdout=(output := io.StringIO()))
    return output.getvalue().strip()


def hold_job(job_id, *, stage=0, chunk_count=0):
    """Run a job until `chunk_count` chunks of `stage` are done, then hide it from the workers."""
    job = Job.objects.get(pk=job_id)
    while (job.stage, job.chunks_done) < (stage, chunk_count):
        assert run_next_chunk(job.queue)
        job.refresh_from_db()
    assert job.is_active and (not chunk_count or job.chunks_done < job.chunks_total), job
    Job.objects.filter(pk=job_id).update(queue=f"_{job.queue}")


def queue_import(kind, text, **arguments):
    arguments = {"options": ReadOptions(), "follow_up": None} | arguments
    return start_import(kind=kind, file=io.BytesIO(text.encode()), name=f"{kind}.csv", **arguments)


def load_register(register, firms, filings):
    """Import 160 firms and 60 banks, train twice, run a search and publish a study."""
    code_list = pl.DataFrame({"code": list(TITLES), "title": list(TITLES.values())})
    write_csv(code_list, "synthetic-old.csv")
    call_command("import", "firms", write_csv(firms, "firms.csv"), "--scheme", "synthetic-old.csv")
    call_command("import", "questions", write_csv(register.questions, "questions.csv"))
    call_command("import", "permissions", write_csv(register.permissions, "permissions.csv"))
    call_command("train", "--target-error", "0.2", "--figures", "size")
    for group in ("coder", "analyst", "supervisor"):
        call_command("user", group, "--group", group)
    coder = User.objects.get(username="coder")
    case = claim_next_case(user=coder)
    code = case.scheme.codes.get(code="64191")
    decide_case(case_id=case.pk, code=code, user=coder, reason="Synthetic")
    call_command("train", "--target-error", "0.2")
    # Prune version 1 early, to keep the backup small.
    ModelArtifact.objects.filter(version=1).delete()
    ModelVersion.objects.filter(pk=1).update(pruned=True)
    call_command("search", "--configuration", "f", "--level", "5", "--out", "search")
    call_command("import", "banks", write_csv(filings, "banks.csv"))
    call_command("cluster", "--publish", "--k", "4", "--out", "study")


def queue_jobs(client, run_jobs, firms, filings):
    """Leave a job of every kind unfinished."""
    for kind in SCHEDULED_KINDS:
        hold_job(get_job_class(kind).enqueue().pk)
    hold_job(withdraw_version(version=ModelVersion.objects.get(pk=1)).pk)

    revised = firms.head(60).select("firm_id", description=pl.col("description") + " and advice")
    queue_import("firms", revised.unique(maintain_order=True).write_csv())
    queue_import("banks", filings.write_csv())
    run_jobs()
    hold_job(client.request_json("/jobs", {"kind": "score"})["id"], chunk_count=1)
    hold_job(get_job_class("place-banks").enqueue().pk, chunk_count=1)
    study = {"years": "2020-2021", "countries": ["DE", "FR", "IT", "ES", "AT", "NL"], "k": 3}
    study |= {"method": "ward", "components": 2, "outlier_share": 0.05, "drop_correlated": 0.9}
    hold_job(client.request_json("/bank-studies", study)["id"])

    search = {"levels": [5], "configurations": ["f", "rf"], "budget": 0, "seed": 3}
    client.request_json("/searches", search | {"start": False})
    run_jobs()
    with patch("finbins_web.search.scoring.MAX_CHUNK_SECONDS", 0.002):
        hold_job(client.request_json("/searches/2/start", {})["job"]["id"], stage=1, chunk_count=1)
    search = {"levels": [5], "configurations": ["f"], "figures": ["size", "q1000"]}
    hold_job(client.request_json("/searches", search | {"exhaustive": True})["job"]["id"])

    training_options = {"target_error": 0.25, "totals": ["size"]}
    hold_job(start_training(options=training_options).pk, stage=3, chunk_count=6)
    hold_job(get_job_class("train").enqueue().pk)  # As beat enqueues it.
    hold_job(client.request_json("/searches/1/train", {"level": 5, "configuration": "f"})["id"])

    descriptions = ["retail bank", "life insurance company", "insurance broker"]
    batch = [{"firm_id": f"batch {n:04}", "description": descriptions[n % 3]} for n in range(1001)]
    with patch("finbins_web.api.services.clear_backlog", side_effect=OSError):
        client.request_json("/firms", {"firms": [{"firm_id": "unscored", "name": "Elm Bank"}]})
    hold_job(get_job_class("api-catch-up").enqueue().pk)
    hold_job(client.request_json("/firms", {"firms": batch})["id"], chunk_count=1)

    added = firms.head(60).with_columns(firm_id="added " + pl.col("firm_id"), code=None)
    hold_job(queue_import("firms", added.write_csv(), follow_up="score").pk, stage=1, chunk_count=1)
    options = ReadOptions(
        columns={"firm_id": "Unit"},
        categories=["branch"],
        ignore=["remark"],
        skip_bad_rows=True,
        decimal="comma",
        dates="month-first",
    )
    job = queue_import("firms", AMBIGUOUS_FILE, options=options, use=["branch"], follow_up="train")
    hold_job(job.pk)

    code_list = pl.DataFrame({"code": list(NEW_CODES.values()), "title": list(TITLES.values())})
    table = pl.DataFrame({"old": list(NEW_CODES), "new": list(NEW_CODES.values())})
    scheme = get_or_create_scheme(
        "synthetic-new.csv", Path(write_csv(code_list, "synthetic-new.csv"))
    )
    prepare_recoding(new=scheme, table=Path(write_csv(table, "table.csv")))
    hold_job(start_recoding(new=scheme).pk)
    for kind in ("prune-models", "api-tidy"):
        hold_job(get_job_class(kind).enqueue().pk)
    with connection.cursor() as cursor:
        cursor.execute("UPDATE jobs_job SET queue = ltrim(queue, '_')")
        cursor.execute("UPDATE api_backlog SET created_at = created_at - interval '1 minute'")


def test_store_installation(transactional_db, run_jobs, tmp_path, monkeypatch):
    RELEASE_DIRECTORY.mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FINBINS_PRETRAINED", str(RELEASE_DIRECTORY / "pretrained"))
    codes = (list(TITLES) * 57)[:170]
    register = generate_register(question_count=10, codes=codes, error_rate=0, missing_rate=0.15)
    is_miscoded = pl.col("firm_id").is_in(register.register["ruref"][1:40:12].to_list())
    rows = register.to_wide_table().with_columns(
        code=pl.when(is_miscoded).then(pl.lit("64191")).otherwise("code"),
        region=pl.format("region {}", pl.col("size").cast(pl.Int64) % 3),
    )
    is_stored = pl.col("firm_id").is_in(register.register["ruref"].head(160).to_list())
    firms, new_firms = rows.filter(is_stored), rows.filter(~is_stored)
    write_pretrained_directory(RELEASE_DIRECTORY / "pretrained", rows["description"].drop_nulls())
    filings = generate_bank_filings(63, range(2019, 2023)).drop("drawn_from")
    new_filings = filings.filter(pl.col("bank_id") > "B00060")
    filings = filings.filter(pl.col("bank_id") <= "B00060")

    load_register(register, firms, filings.filter(pl.col("year") < 2022))
    all_scopes = "suggest,write,read,jobs,metrics"
    tokens = {
        "portal": issue_token("portal", "--scope", all_scopes),
        "limited": issue_token("limited", "--scope", "suggest", "--rate", "600"),
        "revoked": issue_token("revoked", "--scope", all_scopes),
    }
    call_command("token", "revoked", "--revoke")
    with patch("finbins_web.features.tasks.ROWS_PER_CHUNK", 20):
        client = InstallationClient(tokens["portal"])
        queue_jobs(client, run_jobs, firms, filings.filter(pl.col("year") == 2022))
    call_command("backup", str(RELEASE_DIRECTORY / "register.backup"))

    new_firms = new_firms.unique("firm_id", keep="last", maintain_order=True).select(
        "firm_id",
        "name",
        "description",
        "code",
        "size",
        figures=pl.struct(pl.col(r"^q\d+$")),
        categories=pl.struct("region"),
    )
    inputs = {"tokens": tokens, "firms": new_firms.to_dicts(), "filings": new_filings.to_dicts()}
    (RELEASE_DIRECTORY / "inputs.json").write_text(json.dumps(inputs, indent=1) + "\n")
    record_answers(run_jobs)
