"""Wait for a job in a terminal, with a progress bar."""

import sys
import time
from collections import deque

from django.conf import settings
from django.db import InterfaceError, OperationalError, connection
from tqdm import tqdm

from finbins_web.core.exceptions import FinBinsError
from finbins_web.jobs.models import Job, JobStatus
from finbins_web.jobs.services import cancel_job, requeue_active_jobs

_REQUEUE_INTERVAL = 1  # Seconds.
_OUTAGE_TIMEOUT = 60  # Seconds without a response from PostgreSQL.
_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar:25}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"


def wait_for_job(job: Job) -> Job:
    """Show progress until `job` and its descendants are done, and return it refreshed.

    Raise `FinBinsError` for the first that fails or is cancelled. Ctrl-C cancels them all.
    """
    pending = deque([job])
    try:
        while pending:
            current = pending.popleft()
            _poll_job(current)
            if current.status == JobStatus.CANCELLED:
                raise FinBinsError(f"{current} was cancelled.")
            if current.status == JobStatus.FAILED:
                traceback = current.traceback if settings.FINBINS_DEBUG else ""
                raise FinBinsError(traceback + current.error)
            pending.extend(current.children.order_by("pk"))
    except KeyboardInterrupt:
        connection.close()  # It may have been interrupted in a query.
        _cancel_with_descendants(job)
        raise
    job.refresh_from_db()
    return job


def _cancel_with_descendants(job: Job) -> None:
    # The parent first, since a stopped job can enqueue no more children.
    cancel_job(job=job)
    print(f"{job} is {job.status}.", file=sys.stderr)
    for child in job.children.order_by("pk"):
        _cancel_with_descendants(child)


def _poll_job(job: Job) -> None:
    redraw_interval = 0.1 if sys.stderr.isatty() else 30  # Each redraw is a line in a log file.
    started_at = responded_at = time.monotonic()
    requeued_at = 0.0
    with tqdm(
        desc=job.title, total=1, bar_format=_BAR_FORMAT, mininterval=redraw_interval, miniters=0
    ) as bar:
        while True:
            now = time.monotonic()
            try:
                if now - requeued_at > _REQUEUE_INTERVAL:
                    requeue_active_jobs()
                    requeued_at = now
                job.refresh_from_db()
                responded_at = time.monotonic()
            except (OperationalError, InterfaceError) as error:
                connection.close()
                if now - responded_at > _OUTAGE_TIMEOUT:
                    raise FinBinsError(
                        f"The database has not responded for {_OUTAGE_TIMEOUT} s. "
                        f"{job} continues when it is back."
                    ) from error
            _update_bar(job, bar)
            if not job.is_active:
                return
            time.sleep(min(0.25, 0.02 + (now - started_at) / 50))


def _update_bar(job: Job, bar: tqdm) -> None:
    bar.total = max(job.chunks_total, 1)
    bar.n = round(job.progress * bar.total)
    postfix = [f"stage {job.stage + 1}" if job.status == JobStatus.RUNNING else job.status]
    if remaining_time := job.remaining_time:
        postfix.append(f"{tqdm.format_interval(remaining_time.total_seconds())} left")
    bar.set_postfix_str(", ".join(postfix), refresh=False)
    bar.update(0)
