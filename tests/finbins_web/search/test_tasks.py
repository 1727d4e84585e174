"""A search on real Celery workers."""

import os
import signal

from fixtures.command import wait_until

from finbins_web.jobs import broker
from finbins_web.jobs.models import Job
from finbins_web.jobs.services import requeue_active_jobs
from finbins_web.jobs.worker import run_next_chunk
from finbins_web.lifecycle.tasks import ScoreJob
from finbins_web.local.supervision import create_worker_service
from finbins_web.search import scoring
from finbins_web.search.models import SearchOptions
from finbins_web.search.selectors import build_summary
from finbins_web.search.services import plan_search
from finbins_web.search.tasks import start_search


def get_results_without_times(search):
    return [result | {"seconds": None} for result in build_summary(search)["searches"]]


def test_search_result_is_unchanged_by_a_killed_worker_and_flushed_redis(
    supervisor, searchable_register, run_search, run_jobs, monkeypatch
):
    options = {"levels": [5], "configurations": ["rff", "rrff"], "budget": 0.05}
    baseline = run_search(**options)
    search = plan_search(options=SearchOptions(**options))
    run_jobs()
    job = start_search(search=search)
    monkeypatch.setattr(scoring, "MAX_CHUNK_SECONDS", 0.0001)  # So that the kill falls mid-stage.
    run_next_chunk("bulk")

    def has_job_state(job, **fields):
        requeue_active_jobs()
        return Job.objects.filter(pk=job.pk, **fields).exists()

    service = create_worker_service(process_count=2)
    supervisor.add(service)
    wait_until(lambda: has_job_state(job, chunks_done__gte=5))
    os.killpg(supervisor.processes[service.name].pid, signal.SIGKILL)
    broker.get_redis_client().flushall()
    assert has_job_state(job, stage=0, status="running")

    other_job = ScoreJob.enqueue()
    wait_until(lambda: has_job_state(job, finished_at__isnull=False))
    search.refresh_from_db()
    assert get_results_without_times(search) == get_results_without_times(baseline)
    assert search.plan[-1]["best"] == baseline.plan[-1]["best"]
    assert has_job_state(other_job, status="done", finished_at__lt=search.job.finished_at)
