from datetime import timedelta

import pytest
from django.contrib.auth.models import Group
from django.db.models import F
from django.utils import timezone
from fixtures._job_classes import CleanUpJob, ExclusiveJob, SquaresJob

from finbins_web.core.exceptions import FinBinsError
from finbins_web.jobs.models import Job
from finbins_web.jobs.progress import wait_for_job
from finbins_web.jobs.services import cancel_job, prune_jobs, resume_job
from finbins_web.jobs.worker import run_next_chunk


def enqueue_squares(**arguments):
    return SquaresJob.enqueue(arguments)


def count_square_rows():
    return Group.objects.filter(name__startswith="square").count()


def run_chunks(chunk_count):
    for _ in range(chunk_count):
        assert run_next_chunk("bulk")


def test_job_runs_its_stages_in_order(run_jobs):
    job = wait_for_job(enqueue_squares(count=4))
    assert (job.status, job.result, job.get_results(0)) == ("done", 14, [0, 1, 4, 9])


def test_enqueue_rejects_unregistered_class(db):
    class UnregisteredJob(SquaresJob):
        kind = "unregistered"

    with pytest.raises(LookupError, match="UnregisteredJob is not listed in settings.JOB_CLASSES"):
        UnregisteredJob.enqueue()


def test_wait_for_job_raises_error_of_child(run_jobs):
    with pytest.raises(FinBinsError, match="Rejected square"):
        wait_for_job(enqueue_squares(child={"reject": 0}))


def test_worker_logs_outcome_of_each_job(run_jobs, caplog):
    job = enqueue_squares(child={"reject": 0})
    run_jobs()
    events = [(record.msg, record.job) for record in caplog.records if hasattr(record, "job")]
    assert events == [("job_done", job.pk), ("job_failed", job.children.get().pk)]


def test_finbins_error_fails_job_without_retry_and_rolls_back_chunk(run_jobs):
    job = enqueue_squares(reject=1)
    run_jobs()
    job.refresh_from_db()
    assert (job.status, job.error, count_square_rows()) == ("failed", "Rejected square.", 1)
    assert job.chunks.get(number=2).attempts == 1


@pytest.mark.parametrize("death_count", [0, 2, 5])
def test_chunk_gets_three_tries_whatever_the_worker_deaths(run_jobs, caplog, death_count):
    job = enqueue_squares(count=1, crash=0)
    run_chunks(1)
    job.chunks.filter(done=False).update(attempts=F("attempts") + death_count)
    run_jobs(may_crash=True)
    job.refresh_from_db()
    assert job.status == "failed"
    assert job.error.endswith("failed after 3 tries. ValueError: broken")
    assert sum(record.exc_info is not None for record in caplog.records) == 3


def test_resume_job_continues_from_unfinished_chunks(run_jobs):
    job = enqueue_squares(count=4)
    run_chunks(3)
    cancel_job(job=job)
    run_jobs()
    assert (job.status, count_square_rows()) == ("cancelled", 2)
    resume_job(job=job)
    assert (wait_for_job(job).result, count_square_rows()) == (14, 4)


def test_keyboard_interrupt_cancels_child_jobs(run_jobs, monkeypatch, capsys):
    def raise_interrupt():
        raise KeyboardInterrupt

    job = enqueue_squares(child={})
    while not job.children.exists():
        run_chunks(1)
    monkeypatch.setattr("finbins_web.jobs.progress.requeue_active_jobs", raise_interrupt)
    monkeypatch.setattr("django.db.connection.close", lambda: None)
    with pytest.raises(KeyboardInterrupt):
        wait_for_job(job)
    assert (job.status, job.children.get().status) == ("done", "cancelled")
    assert f"{job.children.get()} is cancelled." in capsys.readouterr().err


def test_resume_job_rejects_job_that_was_cleaned_up(db):
    job = CleanUpJob.enqueue()
    run_chunks(2)
    cancel_job(job=job)
    assert count_square_rows() == 0
    with pytest.raises(FinBinsError, match="cannot be resumed"):
        resume_job(job=job)


def test_jobs_of_one_queue_run_round_robin(db):
    long_job, short_job = enqueue_squares(count=1000), enqueue_squares(count=1)
    run_chunks(10)
    assert list(Job.objects.active()) == [long_job]
    assert short_job.get_results(2) == [0]


def test_exclusive_jobs_run_one_at_a_time(run_jobs):
    ExclusiveJob.enqueue(), ExclusiveJob.enqueue()
    run_jobs()
    first, second = Job.objects.order_by("pk")
    assert first.finished_at <= second.started_at


def test_remaining_time_extrapolates_throughput():
    started_at = timezone.now() - timedelta(minutes=10)
    job = Job(status="running", chunks_total=100, chunks_done=25, eta_baseline_at=started_at)
    assert job.remaining_time.total_seconds() == pytest.approx(1800, rel=0.01)


def test_prune_jobs_deletes_only_expired_jobs(run_jobs):
    expired, recent = wait_for_job(enqueue_squares()), wait_for_job(enqueue_squares())
    waiting = enqueue_squares()
    Job.objects.filter(pk=expired.pk).update(finished_at=timezone.now() - timedelta(days=91))
    prune_jobs()
    assert set(Job.objects.all()) == {recent, waiting}
