"""Real jobs, with a worker or PostgreSQL killed in the middle of a chunk."""

import io
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from datetime import timedelta

import polars as pl
import psutil
import psycopg
import pytest
from django.db import connection, transaction
from django.utils import timezone
from fixtures.command import wait_until
from polars.testing import assert_frame_equal

from finbins_web.banks.models import Placement, Study, StudyOptions
from finbins_web.banks.selectors.results import build_banks_table
from finbins_web.banks.services.studies import start_study
from finbins_web.core.sql import fetch_rows
from finbins_web.jobs.broker import QUEUES
from finbins_web.jobs.models import Chunk
from finbins_web.jobs.progress import wait_for_job
from finbins_web.jobs.services import requeue_active_jobs
from finbins_web.jobs.worker import run_next_chunk
from finbins_web.lifecycle.services import start_training
from finbins_web.local.installation import Installation
from finbins_web.local.servers import run_servers
from finbins_web.local.supervision import create_worker_service
from finbins_web.pipeline.selectors import iter_results
from finbins_web.pipeline.services import start_import, start_recoding
from finbins_web.register.models import Scheme
from finbins_web.register.schemes import get_or_create_scheme, select_scheme
from finbins_web.register.services.firms import merge_firms
from finbins_web.register.tasks import LinkJob
from finbins_web.tables.options import ReadOptions

DESCRIPTIONS = {
    "64191": "Takes deposits",
    "65110": "Insures lives",
    "64205": "Holds the group's shares",
}
FIRMS = "firm_id,description,code,period,loans\n" + "".join(
    f"{code}-{n},{text},{code if n else ''},2020,{n}\n"
    for code, text in DESCRIPTIONS.items()
    for n in range(8)
)
COUNTED_TABLES = (
    "register_firm register_codechange register_surveyreturn features.vectors review_case "
    "scoring_modelversion scoring_suggestion tables_upload"
)


class TableLock:
    """Blocks writes to a table until it is closed."""

    def __init__(self, table, host):
        self._table = table
        self._session = psycopg.connect(host=host, user="finbins")
        self._session.execute(f"LOCK {table} IN SHARE MODE")

    def count_blocked_writers(self):
        query = """SELECT FROM pg_locks
                   WHERE relation = %s::regclass AND mode = 'RowExclusiveLock' AND NOT granted"""
        return self._session.execute(query, [self._table]).rowcount

    def close(self):
        self._session.close()


def start_text_import(kind, text):
    file, scheme = io.BytesIO(text.encode()), select_scheme(name=None)
    return start_import(
        kind=kind, file=file, name=kind, options=ReadOptions(), scheme=scheme.key, follow_up=None
    )


def start_linking():
    """Merge a firm as the API does, after its regulator entry, and enqueue the linking."""
    firm = pl.DataFrame(
        {"line": [1], "firm_id": ["late"], "name": ["Late"], "company_number": "77"}
    )
    merge_firms([firm], scheme=Scheme.get_current(), reason="Sent", client="client")
    return LinkJob.enqueue()


# The function that starts each job, and the tables at whose writes it or its child is killed.
STEPS = [
    (lambda: start_text_import("firms", FIRMS), ["register_surveyreturn", "features.vectors"]),
    (
        lambda: start_text_import(
            "permissions", "FRN,name,company_number,permission\n1,Late,77,Lend\n"
        ),
        [],
    ),
    (start_linking, ["register_firm"]),
    (start_training, ["scoring_modelartifact", "review_case"]),
    (lambda: start_recoding(new_scheme=get_or_create_scheme("nace-2.1")), ["register_codechange"]),
]


def read_state():
    results = pl.concat(iter_results(Scheme.get_current())).drop("model_version")
    counts = {
        table: fetch_rows(f"SELECT count(*) FROM {table}") for table in COUNTED_TABLES.split()
    }
    return (
        results,
        counts,
        fetch_rows("SELECT permissions FROM register_firm WHERE permissions <> '{}'"),
    )


@pytest.fixture
def run_with_kills(supervisor):
    """Run a job to its end on a real worker, which is killed as it writes to each table."""
    service = replace(create_worker_service(process_count=1), environment={"FINBINS_DEBUG": "1"})
    supervisor.add(service)
    worker = psutil.Process(supervisor.processes[service.name].pid)

    def run_job(start, tables):
        with transaction.atomic():
            job = start()
            job.chunks.update(retry_at=timezone.now() + timedelta(1))  # Until the locks are held.
        with ExitStack() as stack:
            host = connection.settings_dict["HOST"]
            locks = [stack.enter_context(closing(TableLock(table, host))) for table in tables]
            job.chunks.update(retry_at=None)
            for lock in locks:
                wait_until(lambda lock=lock: requeue_active_jobs() or lock.count_blocked_writers())
                [process] = [child for child in worker.children() if "python" in child.exe()]
                process.kill()
                lock.close()
        return wait_for_job(job)

    return run_job


def run_without_kills(starts, observe):
    """Return `observe()` after each job, with nothing killed, and roll everything back."""
    states = []
    with transaction.atomic():
        for start in starts:
            start()
            while any(run_next_chunk(queue) for queue in QUEUES):
                pass
            states.append(observe())
        transaction.set_rollback(True)
    return states


def get_retried_kinds():
    chunks = Chunk.objects.filter(attempts__gt=1).order_by("pk")
    return " ".join(chunks.values_list("job__kind", flat=True))


def test_register_jobs_give_same_result_after_worker_kill(run_with_kills):
    states = run_without_kills([start for start, _ in STEPS], read_state)
    for (start, tables), expected in zip(STEPS, states, strict=True):
        run_with_kills(start, tables)
        results, *stored = read_state()
        # Unlike a worker, this process sums on several threads, which changes the last digit.
        assert_frame_equal(results, expected[0], abs_tol=1e-5)
        assert stored == list(expected[1:])
    assert get_retried_kinds() == "import import link train score recode"
    assert states[-1][-1] == [(["Lend"],)]


def test_bank_study_gives_same_result_after_worker_kill(run_with_kills, filings):
    def start_bank_study():
        return start_study(options=StudyOptions.from_json({"k": 5}))

    def read_placements():
        study = Study.objects.get()
        return build_banks_table(study).rows(), Placement.objects.count(), study.moves.count()

    run_with_kills(lambda: start_text_import("banks", filings.write_csv()), [])
    [expected] = run_without_kills([start_bank_study], read_placements)
    run_with_kills(start_bank_study, ["banks_member", "banks_placement"])
    assert read_placements() == expected
    assert get_retried_kinds() == "bank-study place-banks"


def test_import_gives_same_result_after_postgresql_kill(finbins, tmp_path):
    (tmp_path / "firms.csv").write_text(FIRMS)
    installation = Installation(finbins.home)
    host = installation.get_database_settings()["HOST"]
    with run_servers(installation):
        finbins("user", "acknowledged", "--group", "coder")
        lock = TableLock("register_surveyreturn", host)
        command = finbins.start("import", "firms", "firms.csv")
        wait_until(lock.count_blocked_writers)
        server = psutil.Process(int((installation.run_directory / "postgres.pid").read_text()))
        for process in (server, *server.children()):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        lock.close()

        assert "24 new firms" in command.communicate()[0]
        assert command.returncode == 0
        with psycopg.connect(host=host, user="finbins") as database:
            tables = ["auth_user", *COUNTED_TABLES.split()[:4], "tables_upload"]
            counts = [database.execute(f"SELECT FROM {table}").rowcount for table in tables]
    assert counts == [1, 24, 21, 24, 24, 0]
