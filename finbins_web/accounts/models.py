"""Rate limit counters, in PostgreSQL so that a limit holds across processes and hosts.

Users and groups are Django's own models.
"""

import math
from typing import NamedTuple

from django.db import models
from django.db.models import F

from finbins_web.core.sql import fetch_rows


class RateLimitCounter(models.Model):
    """The number of events with one key in a fixed time window."""

    key = models.TextField(primary_key=True)
    count = models.BigIntegerField()
    ends_at = models.DateTimeField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.key}: {self.count}"


# An increment that a crash loses does no harm, so its commit does not wait for the disk.
_INCREMENT_SQL = """
    INSERT INTO accounts_ratelimitcounter AS counter (key, count, ends_at)
    VALUES (%(key)s, %(amount)s, statement_timestamp() + make_interval(secs => %(seconds)s))
    ON CONFLICT (key) DO UPDATE SET
        count = excluded.count
            + CASE WHEN counter.ends_at > statement_timestamp() THEN counter.count ELSE 0 END,
        ends_at = CASE WHEN counter.ends_at > statement_timestamp()
                       THEN counter.ends_at ELSE excluded.ends_at END
    RETURNING count, extract(epoch FROM ends_at - statement_timestamp())::float8,
              set_config('synchronous_commit', 'off', true)
"""


class WindowUsage(NamedTuple):
    """A counter's value after an increment, and the time until it is reset."""

    total: int
    seconds_left: float

    @property
    def retry_after(self) -> dict[str, str]:
        """The HTTP header for a rejected request."""
        return {"Retry-After": str(max(1, math.ceil(self.seconds_left)))}


def increment_counter(key: str, *, seconds: int, amount: int = 1) -> WindowUsage:
    """Add `amount` to counter `key`. If its window has ended, start one that lasts `seconds`."""
    parameters = {"key": key, "seconds": seconds, "amount": amount}
    [(total, seconds_left, _)] = fetch_rows(_INCREMENT_SQL, parameters)
    return WindowUsage(total, seconds_left)


def decrement_counter(key: str) -> None:
    """Subtract one from counter `key`, unless it is zero."""
    RateLimitCounter.objects.filter(key=key, count__gt=0).update(count=F("count") - 1)
