"""The beat schedule."""

from datetime import datetime

from celery.schedules import BaseSchedule, schedstate

from finbins_web.jobs.schedules import get_next_run_time, get_schedules
from workers.app import app


class CronSchedule(BaseSchedule):
    """A cron expression in UTC, with cron's semantics.

    Celery's `crontab` differs from cron: it requires both the day of the month and the day of the
    week to match, and rejects 7 for Sunday.
    """

    def __init__(self, expression: str) -> None:
        super().__init__()
        self.expression = expression

    def is_due(self, last_run_at: datetime) -> schedstate:
        now = self.now()
        seconds_until_next = (get_next_run_time(self.expression, now) - now).total_seconds()
        return schedstate(
            get_next_run_time(self.expression, last_run_at) <= now, seconds_until_next
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CronSchedule) and other.expression == self.expression

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return CronSchedule, (self.expression,)  # Beat pickles its entries.


app.conf.beat_schedule = {
    "sweep": {"task": "finbins.sweep", "schedule": 3, "options": {"expires": 30}},
    "prune": {"task": "finbins.prune", "schedule": CronSchedule("0 4 * * *")},
} | {
    f"start {kind}": {
        "task": "finbins.start_scheduled",
        "schedule": CronSchedule(schedule) if isinstance(schedule, str) else schedule,
        "args": [kind],
    }
    for kind, schedule in get_schedules().items()
}
