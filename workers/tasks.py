"""Celery tasks. Each one calls the job queue, which holds the actual work."""

from finbins_web.jobs import services, worker
from finbins_web.jobs.base import get_job_class
from finbins_web.jobs.broker import WORK_TASK
from finbins_web.jobs.schedules import enqueue_scheduled
from finbins_web.tables.services import prune_uploads
from workers.app import app


@app.task(name=WORK_TASK)
def process_queue(queue: str) -> None:
    worker.process_queue(queue)


@app.task(name="finbins.sweep")
def requeue_active_jobs() -> None:
    services.requeue_active_jobs()


@app.task(name="finbins.prune")
def prune_jobs_and_uploads() -> None:
    services.prune_jobs()
    prune_uploads()


@app.task(name="finbins.start_scheduled")
def enqueue_scheduled_job(kind: str) -> None:
    enqueue_scheduled(get_job_class(kind))
