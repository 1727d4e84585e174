"""Enqueue each scheduled job once per period, however many beat processes run."""

import os
from datetime import UTC, datetime, timedelta

from cronsim import CronSim, CronSimError
from django.utils import timezone

from finbins_web.core.exceptions import InvalidInputError
from finbins_web.jobs.base import JobDefinition
from finbins_web.jobs.models import Job, JobStatus
from finbins_web.jobs.registry import get_job_classes

_MAX_CLOCK_SKEW = timedelta(seconds=20)  # Beat's clock may be ahead of the worker's.
_CRON_MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}

type Schedule = str | timedelta
"""A five-field cron expression in UTC, or an interval."""


def get_schedules() -> dict[str, Schedule]:
    """Return the schedule of each periodic job kind, after `FINBINS_SCHEDULE_<KIND>` overrides."""
    schedules = {}
    for kind, job_class in get_job_classes().items():
        variable = get_schedule_variable(kind)
        value = os.environ.get(variable, "").strip()
        if job_class.schedule is not None and value != "off":
            schedules[kind] = _parse_schedule(variable, value) if value else job_class.schedule
    return schedules


def get_schedule_variable(kind: str) -> str:
    """Return the name of the environment variable that overrides the schedule of `kind`."""
    return f"FINBINS_SCHEDULE_{kind.upper().replace('-', '_')}"


def _parse_schedule(variable: str, value: str) -> Schedule:
    if value.isdecimal() and int(value):
        return timedelta(seconds=int(value))
    expression = _CRON_MACROS.get(value, value)
    try:
        # cronsim reads six fields as starting with seconds, which cron does not.
        if len(expression.split()) == 5 and get_next_run_time(expression, timezone.now()):
            return expression
    except CronSimError, StopIteration:  # A syntax error, or a day such as 31 February.
        pass
    raise InvalidInputError(
        f'{variable} is "{value}". Give a cron line such as "0 2 * * *", seconds, or "off".'
    )


def get_next_run_time(expression: str, after: datetime) -> datetime:
    """Return the first time later than `after` that matches the cron `expression`, in UTC."""
    return next(CronSim(expression, after.astimezone(UTC)))


def get_period_start(schedule: Schedule, now: datetime) -> datetime:
    """Return the latest time at which `schedule` was due, as of `now`."""
    if isinstance(schedule, timedelta):
        return now - (now - datetime.fromtimestamp(0, UTC)) % schedule
    # The iterator yields only times earlier than its start.
    start = now.astimezone(UTC) + _MAX_CLOCK_SKEW + timedelta(seconds=1)
    return next(CronSim(schedule, start, reverse=True))


def enqueue_scheduled(job_class: type[JobDefinition]) -> Job | None:
    """Enqueue this period's job, unless it has no work or the previous one is still waiting."""
    schedule = get_schedules().get(job_class.kind)
    waiting = Job.objects.filter(
        kind=job_class.kind, status=JobStatus.WAITING, schedule_key__isnull=False
    )
    if schedule is None or waiting.exists() or not job_class.should_run():
        return None
    return job_class.enqueue(schedule_key=get_period_start(schedule, timezone.now()).isoformat())
