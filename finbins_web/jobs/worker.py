"""Lease chunks and run them in a worker process, with retries.

A lease is an advisory lock of the worker's database connection. It has no timeout, so it outlasts
any fit, and it ends when the worker dies. TCP keepalives detect the loss of a remote worker.
"""

import logging
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from typing import Any

from django.db import IntegrityError, connection, transaction
from django.db.models import F
from django.utils import timezone

from finbins_web.core.exceptions import FinBinsError
from finbins_web.core.locks import CHUNK_LEASE_KEY_OFFSET
from finbins_web.jobs.base import get_job_class
from finbins_web.jobs.broker import notify_workers
from finbins_web.jobs.models import PLANNING_CHUNK, Chunk, Job, JobStatus
from finbins_web.jobs.services import fail_job

# Per chunk, and counted separately: stopping FinBins also kills workers in the middle of a chunk.
MAX_ERRORS = 3
MAX_WORKER_DEATHS = 6
RETRY_DELAY = timedelta(seconds=1)
_TIME_SLICE = 5  # Seconds, after which the process returns to Celery for other queues' messages.

_KEEPALIVE_SQL = """
    SET client_connection_check_interval = '1s';
    SET tcp_keepalives_idle = 15; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SET tcp_user_timeout = '30s'; SET idle_in_transaction_session_timeout = 0
"""
# Round-robin order. For an exclusive kind, only the running job, or else the oldest.
_READY_JOBS_SQL = """
    SELECT * FROM jobs_job WHERE id IN (
        SELECT DISTINCT ON (kind, CASE WHEN NOT exclusive THEN id END) id FROM jobs_job
        WHERE status IN ('waiting', 'running') AND queue = %s
        ORDER BY kind, CASE WHEN NOT exclusive THEN id END, status = 'waiting', id
    ) ORDER BY last_leased_at, id LIMIT 200
"""
# OFFSET 0 keeps the planner from trying the lock on rows that it will not return.
_LOCK_CHUNK_SQL = """
    SELECT id FROM (
        SELECT id FROM jobs_chunk
        WHERE job_id = %s AND NOT done AND (retry_at IS NULL OR retry_at <= %s)
        ORDER BY number OFFSET 0
    ) AS pending WHERE pg_try_advisory_lock(%s + id) LIMIT 1
"""
_COUNT_ATTEMPT_SQL = (
    "UPDATE jobs_chunk SET attempts = attempts + 1 WHERE id = %s AND NOT done RETURNING *"
)

logger = logging.getLogger(__name__)


class _JobStoppedError(Exception):
    """The job was cancelled, or failed, while this chunk was running."""


def process_queue(queue: str) -> None:
    """Run chunks from `queue` until none is available or the time slice ends."""
    deadline = time.monotonic() + _TIME_SLICE
    while run_next_chunk(queue):
        if time.monotonic() > deadline:
            notify_workers(queue)
            return


def run_next_chunk(queue: str) -> bool:
    """Lease and run one chunk from `queue`. Return False if none was available."""
    with lease_next_chunk(queue) as chunk:
        if chunk:
            if (pending_count := chunk.job.chunks_total - chunk.job.chunks_done - 1) > 0:
                notify_workers(queue, pending_count)
            _attempt_chunk(chunk)
        return chunk is not None


def _attempt_chunk(chunk: Chunk) -> None:
    session = connection.connection
    try:
        # Each earlier attempt either recorded an error or ended with its worker.
        if chunk.attempts - 1 - chunk.error_count >= MAX_WORKER_DEATHS:
            raise FinBinsError(
                f"{MAX_WORKER_DEATHS} workers died on the same chunk of this job. "
                "The machine may be short of memory."
            )
        with transaction.atomic():
            (_plan_stage if chunk.number == PLANNING_CHUNK else _run_chunk)(chunk)
    except _JobStoppedError:
        pass
    except FinBinsError as error:
        fail_job(job=chunk.job, error=str(error))
    except Exception as error:
        if session.closed:
            raise  # The lease ended with the connection, which is no fault of the chunk.
        _retry_or_fail(chunk, error)


def _retry_or_fail(chunk: Chunk, error: Exception) -> None:
    error_count = chunk.error_count + 1
    logger.error("%s failed on try %s.", chunk, error_count, exc_info=error)
    if error_count < MAX_ERRORS:
        retry_at = timezone.now() + RETRY_DELAY * error_count
        Chunk.objects.filter(pk=chunk.pk).update(error_count=error_count, retry_at=retry_at)
    else:
        cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        fail_job(
            job=chunk.job,
            error=f"{chunk.job} failed after {error_count} tries. {cause}",
            traceback="".join(traceback.format_exception(error)),
        )


def _run_chunk(chunk: Chunk) -> None:
    job = chunk.job
    stage = get_job_class(job.kind)(job).get_stage(chunk.stage)
    if stage is None:
        raise FinBinsError(f"{job} has no stage {chunk.stage} in this version of FinBins.")
    _mark_done(chunk, stage.run_chunk(chunk.arguments), chunks_done=F("chunks_done") + 1)
    # That update locks the job's row, so exactly one chunk finds that it is the last.
    if Job.objects.filter(pk=job.pk, chunks_done=F("chunks_total")).exists():
        Chunk.objects.create(job=job, stage=chunk.stage + 1, number=PLANNING_CHUNK)


def _plan_stage(chunk: Chunk) -> None:
    """Create the chunks of the next non-empty stage, or finish the job if there is none."""
    job = chunk.job
    definition = get_job_class(job.kind)(job)
    for index in count(chunk.stage):
        if (stage := definition.get_stage(index)) is None:
            result = definition.finish_job()
            _mark_done(
                chunk, None, status=JobStatus.DONE, result=result, finished_at=timezone.now()
            )
            logger.info("job_done", extra={"job": job.pk, "kind": job.kind})
            return
        if chunk_arguments := stage.plan_chunks():
            break
    Chunk.objects.bulk_create(
        (
            Chunk(job=job, stage=index, number=number, arguments=arguments)
            for number, arguments in enumerate(chunk_arguments, start=1)
        ),
        batch_size=2000,
    )
    _mark_done(
        chunk,
        None,
        stage=index,
        chunks_total=len(chunk_arguments),
        chunks_done=0,
        eta_baseline_at=timezone.now(),
        eta_baseline_chunks=0,
    )


def _mark_done(chunk: Chunk, chunk_result: Any, /, **job_fields: Any) -> None:
    if not Job.objects.filter(pk=chunk.job_id, status=JobStatus.RUNNING).update(**job_fields):
        raise _JobStoppedError
    if not Chunk.objects.filter(pk=chunk.pk, done=False).update(done=True, result=chunk_result):
        raise _JobStoppedError


def enable_keepalives() -> None:
    """Make PostgreSQL release this worker's leases soon after it dies, even during a query."""
    with connection.cursor() as cursor:
        cursor.execute(_KEEPALIVE_SQL)


@contextmanager
def lease_next_chunk(queue: str) -> Iterator[Chunk | None]:
    """Lease a chunk of the least recently leased job in `queue`, or yield None."""
    for job in Job.objects.raw(_READY_JOBS_SQL, [queue]):
        while (chunk_id := _lock_chunk(job)) is not None:
            session = connection.connection
            try:
                if not _mark_running(job):
                    break
                # Another worker may have finished it between our snapshot and our lock.
                for chunk in Chunk.objects.raw(_COUNT_ATTEMPT_SQL, [chunk_id]):
                    chunk.job = job
                    yield chunk
                    return
            finally:
                if not session.closed:
                    session.execute(
                        "SELECT pg_advisory_unlock(%s)", [CHUNK_LEASE_KEY_OFFSET + chunk_id]
                    )
    yield None


def _lock_chunk(job: Job) -> int | None:
    with connection.cursor() as cursor:
        cursor.execute(_LOCK_CHUNK_SQL, [job.pk, timezone.now(), CHUNK_LEASE_KEY_OFFSET])
        row = cursor.fetchone()
    return row[0] if row else None


def _mark_running(job: Job) -> bool:
    """Return False if `job` has just stopped, or another of its exclusive kind has started."""
    now = timezone.now()
    job.status, job.started_at = JobStatus.RUNNING, job.started_at or now
    try:
        with transaction.atomic():
            active = Job.objects.active().filter(pk=job.pk)
            return bool(
                active.update(status=job.status, started_at=job.started_at, last_leased_at=now)
            )
    except IntegrityError:
        return False
