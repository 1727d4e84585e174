import pickle
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from fixtures._job_classes import DailyJob
from hypothesis import given, settings
from hypothesis import strategies as st

from finbins_web.core.exceptions import InvalidInputError
from finbins_web.jobs.models import Job
from finbins_web.jobs.registry import get_job_classes
from finbins_web.jobs.schedules import enqueue_scheduled, get_period_start, get_schedules
from workers.schedule import CronSchedule

VARIABLE = "FINBINS_SCHEDULE_DAILY_SQUARES"


def test_enqueue_scheduled_creates_one_job_per_period(run_jobs):
    for _ in range(2):
        enqueue_scheduled(DailyJob)
        run_jobs()
    assert Job.objects.count() == 1


def test_enqueue_scheduled_skips_job_without_work(db, monkeypatch):
    monkeypatch.setattr(DailyJob, "should_run", lambda: False)
    assert enqueue_scheduled(DailyJob) is None


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("30 5 * * 1", "30 5 * * 1"),
        ("@weekly", "0 0 * * 0"),
        ("90", timedelta(seconds=90)),
        ("", timedelta(days=1)),
        ("off", None),
    ],
)
def test_environment_overrides_schedule(monkeypatch, value, expected):
    monkeypatch.setenv(VARIABLE, value)
    assert get_schedules().get("daily-squares") == expected


@pytest.mark.parametrize("value", ["nightly", "0 2 31 2 *", "0 2 * * 8", "0 0 2 * * *", "0"])
def test_invalid_schedule_is_rejected(monkeypatch, value):
    monkeypatch.setenv(VARIABLE, value)
    with pytest.raises(InvalidInputError, match=f"{VARIABLE} is .* cron line"):
        get_schedules()


@pytest.mark.parametrize(
    ("expression", "expected_days"),
    [
        ("0 2 1 * 1", [1, 5, 12, 19, 26]),  # The first of the month, or a Monday.
        ("0 2 * * 7", [4, 11, 18, 25]),
        ("0 2 * * 0", [4, 11, 18, 25]),
        ("0 2 * * 6-7", [3, 4, 10, 11, 17, 18, 24, 25]),
        ("0 2 */2 * mon", [5, 19]),  # A day field that starts with * must match as well.
    ],
)
def test_beat_and_worker_follow_cron(monkeypatch, expression, expected_days):
    """Step through April 2027, which starts on a Thursday, one hour at a time."""
    monkeypatch.setenv(VARIABLE, expression)
    schedule = pickle.loads(pickle.dumps(CronSchedule(get_schedules()["daily-squares"])))
    last_run_at, periods = datetime(2027, 4, 1, tzinfo=UTC), []
    for now in [last_run_at + timedelta(hours=hour) for hour in range(30 * 24)]:
        schedule.nowfun = lambda now=now: now
        if schedule.is_due(last_run_at).is_due:
            last_run_at = now
            periods.append(get_period_start(expression, now))
    assert periods == [datetime(2027, 4, day, 2, tzinfo=UTC) for day in expected_days]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(-10, 6 * 86400), st.integers(0, 23), st.integers(0, 59))
def test_period_start_is_independent_of_delay(delay, hour, minute):
    due_at = datetime(2026, 3, 1, hour, minute, tzinfo=UTC)
    now = due_at + timedelta(seconds=delay)
    assert get_period_start(f"{minute} {hour} * * sun", now) == due_at


def test_architecture_page_lists_every_job_kind():
    page = (Path(__file__).parents[3] / "docs" / "architecture.md").read_text()
    rows = set(re.findall(r"(?m)^\| `([\w-]+)` \| `(\w+)` `(\w+)` \|.*\| (quick|bulk) \|", page))
    assert rows == {
        (kind, job_class.__module__.split(".")[1], job_class.__name__, job_class.queue)
        for kind, job_class in get_job_classes().items()
        if job_class.__module__.startswith("finbins_web.")
    }
