"""Real Celery workers, killed or disconnected."""

import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
from django.contrib.auth.models import Group
from fixtures import _job_classes
from fixtures._job_classes import QuickJob, SquaresJob
from fixtures.command import wait_until

from finbins_web.core.exceptions import FinBinsError
from finbins_web.jobs import broker, schedules
from finbins_web.jobs.models import Job
from finbins_web.jobs.progress import wait_for_job
from finbins_web.jobs.services import cancel_job
from finbins_web.local.supervision import Service, create_beat_service, create_worker_service


@pytest.fixture
def start_service(supervisor):
    def start_service(service, **environment):
        tests = Path(_job_classes.__file__).parents[1]
        environment["PYTHONPATH"] = f"{tests}:{tests.parent}"
        celery, _, *rest = service.arguments
        arguments = [celery, "--app=fixtures._celery_app", *rest]
        supervisor.add(replace(service, arguments=arguments, environment=environment))
        return supervisor.processes[service.name]

    return start_service


def enqueue_blocked_job(release_file, count=6):
    """A job whose chunks wait until `release_file` exists, and the two processes that run them."""
    job = SquaresJob.enqueue({"count": count, "release_file": str(release_file)})
    wait_until(lambda: len(list(release_file.parent.glob(f"{release_file.name}.*.pid"))) == 2)
    return job, [
        int(path.suffixes[0][1:]) for path in release_file.parent.glob(f"{release_file.name}.*.pid")
    ]


def count_rows(job):
    return Group.objects.filter(name__endswith=f" of job {job.pk}").count()


def test_job_result_survives_killed_workers_and_flushed_redis(start_service, tmp_path):
    worker = start_service(create_worker_service(process_count=2))
    faults = {
        "one process": lambda pids: os.kill(pids[0], signal.SIGKILL),
        "the whole worker": lambda pids: os.killpg(worker.pid, signal.SIGKILL),
    }
    for name, fault in faults.items():
        job, pids = enqueue_blocked_job(tmp_path / name)
        fault(pids)
        broker.get_redis_client().flushall()
        (tmp_path / name).touch()
        assert (wait_for_job(job).result, count_rows(job)) == (55, 6), name


def test_bulk_queue_neither_starves_quick_queue_nor_floods_redis(start_service, tmp_path):
    start_service(create_worker_service(["bulk"], process_count=2))
    start_service(create_worker_service(["quick"], process_count=1))
    bulk, [pid, _] = enqueue_blocked_job(tmp_path / "release_file", count=5000)
    assert os.getpriority(os.PRIO_PROCESS, pid) > os.getpriority(os.PRIO_PROCESS, 0)
    if (autogroup := Path(f"/proc/{pid}/autogroup")).exists():
        assert autogroup.read_text().endswith("nice 10\n")
    assert wait_for_job(QuickJob.enqueue()).result == 5
    assert broker.get_redis_client().llen("bulk") <= 2 * broker.MAX_QUEUED_MESSAGES

    cancel_job(job=bulk)
    (tmp_path / "release_file").touch()
    assert wait_for_job(SquaresJob.enqueue()).result == 5
    assert count_rows(bulk) == 0


def test_failing_chunk_fails_job_and_logs_no_firm_data(start_service, capfd):
    start_service(create_worker_service(process_count=2))
    crashing = SquaresJob.enqueue({"crash": 1, "message": "Synthetic Firm Ltd"})
    dying = SquaresJob.enqueue({"die": 1})
    with pytest.raises(FinBinsError, match="ValueError: Synthetic Firm Ltd"):
        wait_for_job(crashing)
    with pytest.raises(FinBinsError, match="6 workers died"):
        wait_for_job(dying)
    log = capfd.readouterr().err
    assert "ValueError" in log
    assert "Synthetic Firm" not in log


def test_beat_requeues_job_after_lost_message(start_service, monkeypatch):
    lost = SquaresJob.enqueue()
    broker.get_redis_client().flushall()
    for kind in schedules.get_schedules():  # Their messages would wake the worker too.
        monkeypatch.setenv(schedules.get_schedule_variable(kind), "off")
    start_service(create_worker_service(process_count=1))
    start_service(create_beat_service())
    wait_until(Job.objects.filter(pk=lost.pk, status="done").exists, timeout=60)


def test_two_beats_enqueue_one_job_per_period(start_service):
    environment = {"FINBINS_SCHEDULE_DAILY_SQUARES": "1"}
    start_service(create_worker_service(process_count=2), **environment)
    for name in ("beat-one", "beat-two"):
        arguments = [*create_beat_service().arguments, f"--schedule={name}"]
        start_service(Service(name, arguments), **environment)
    scheduled = Job.objects.filter(kind="daily-squares", status="done")
    wait_until(lambda: scheduled.count() >= 4)
    keys = list(scheduled.values_list("schedule_key", flat=True))
    assert len({key[: len("2026-01-01T00:00:00")] for key in keys}) == len(keys)


def test_enqueue_succeeds_without_redis(transactional_db, settings, tmp_path):
    settings.FINBINS_BROKER_URL = f"redis+socket://{tmp_path}/absent.sock"
    assert SquaresJob.enqueue() in Job.objects.active()
