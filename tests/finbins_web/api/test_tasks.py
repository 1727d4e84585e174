from datetime import timedelta

from django.utils import timezone

from finbins_web.accounts.models import RateLimitCounter
from finbins_web.api import tasks
from finbins_web.api.models import Backlog, IdempotencyKey
from finbins_web.jobs.schedules import enqueue_scheduled


def test_catch_up_job_scores_firm_whose_request_failed_to(api, live_version, run_jobs, monkeypatch):
    firm = {"firm_id": "new", "description": "Building society offering savings and mortgages"}
    with monkeypatch.context() as patch:
        patch.setattr(tasks, "rescore_stale_firms", lambda **_: 1 / 0)
        assert api.submit_firms(firm)[0]["status"] == "pending"
    assert not enqueue_scheduled(tasks.CatchUpJob)
    Backlog.objects.update(created_at=timezone.now() - timedelta(minutes=1))
    assert enqueue_scheduled(tasks.CatchUpJob)
    run_jobs()
    assert api.get("/firms/new")["code_1"] == api.suggest_codes(firm)[0]["code_1"] == "64192"
    assert not Backlog.objects.exists()


def test_prune_job_deletes_expired_keys_and_counters(api, run_jobs):
    api.submit_firms(headers={"Idempotency-Key": "old"})
    IdempotencyKey.objects.update(created_at="2020-01-01T00:00Z")
    api.submit_firms(headers={"Idempotency-Key": "new"})
    RateLimitCounter.objects.update(ends_at="2020-01-01T00:00Z")
    tasks.PruneRequestsJob.enqueue()
    run_jobs()
    assert IdempotencyKey.objects.get().key == "new" and not RateLimitCounter.objects.exists()
