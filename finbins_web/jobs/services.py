"""Cancel, resume, requeue and prune jobs. `JobDefinition.enqueue` creates them."""

import logging
from datetime import timedelta
from functools import partial

from django.db import transaction
from django.db.models import Exists, F, ForeignObjectRel, OuterRef
from django.utils import timezone

from finbins_web.core.exceptions import ConflictError
from finbins_web.jobs.broker import notify_workers
from finbins_web.jobs.models import Chunk, Job, JobStatus
from finbins_web.jobs.registry import get_job_classes

JOB_RETENTION = timedelta(days=90)

logger = logging.getLogger(__name__)


def cancel_job(*, job: Job) -> None:
    """Cancel `job`. Finished chunks stay committed, and running chunks roll back when they end."""
    _stop_job(job, JobStatus.CANCELLED)


def fail_job(*, job: Job, error: str, traceback: str = "") -> None:
    """Mark `job` as failed, with the `error` that users see and the administrators' `traceback`."""
    _stop_job(job, JobStatus.FAILED, error.replace("\0", ""), traceback.replace("\0", ""))


def _stop_job(job: Job, status: JobStatus, error: str = "", traceback: str = "") -> None:
    active = Job.objects.active().filter(pk=job.pk)
    was_active = active.update(
        status=status, error=error, traceback=traceback, finished_at=timezone.now()
    )
    job.refresh_from_db()
    if was_active and status == JobStatus.FAILED:
        logger.error("job_failed", extra={"job": job.pk, "kind": job.kind})
    if was_active and (job_class := get_job_classes().get(job.kind)):
        try:
            with transaction.atomic():
                job_class(job).clean_up()
        except Exception:
            logger.exception("Clean-up of job %s failed.", job.pk)


@transaction.atomic
def resume_job(*, job: Job) -> None:
    """Requeue the unfinished chunks of a failed or cancelled `job`, and reset their retries."""
    if not Job.objects.select_for_update(no_key=True).get(pk=job.pk).can_resume:
        raise ConflictError(f"{job} cannot be resumed.")
    Job.objects.filter(pk=job.pk).update(
        status=JobStatus.WAITING,
        error="",
        traceback="",
        finished_at=None,
        eta_baseline_at=timezone.now(),
        eta_baseline_chunks=F("chunks_done"),
    )
    job.chunks.filter(done=False).update(attempts=0, error_count=0, retry_at=None)
    job.refresh_from_db()
    transaction.on_commit(partial(notify_workers, job.queue))


def requeue_active_jobs() -> None:
    """Notify a worker of each queue with unfinished jobs, in case a message or worker was lost."""
    for queue in Job.objects.active().values_list("queue", flat=True).distinct():
        notify_workers(queue)


def prune_jobs() -> None:
    """Delete jobs that ended over `JOB_RETENTION` ago, unless another app's row refers to them."""
    expired = Job.objects.filter(finished_at__lt=timezone.now() - JOB_RETENTION)
    for relation in Job._meta.get_fields(include_hidden=True):
        if isinstance(relation, ForeignObjectRel) and relation.field.model not in (Job, Chunk):
            rows = relation.field.model._base_manager
            expired = expired.exclude(Exists(rows.filter(**{relation.field.name: OuterRef("pk")})))
    while job_ids := list(expired.values_list("pk", flat=True)[:1000]):
        Job.objects.filter(pk__in=job_ids).delete()
