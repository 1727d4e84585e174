"""Per-token rate limiting, across all web processes."""

import math
import threading
import time
from dataclasses import dataclass

from django.db.models.functions import Now

from finbins_web.accounts.models import increment_counter
from finbins_web.api.models import Token
from finbins_web.api.problems import ApiError

WINDOW_SECONDS = 60
MAX_LEASE_FRACTION = 0.001  # Of the token's rate.


@dataclass
class QuotaLease:
    """Requests that this process has reserved in a token's current window."""

    reserved_count: int = 0
    remaining_count: int = 0
    expires_at: float = math.inf  # By `time.monotonic`.


class RateLimiter:
    """A fixed-window limiter that reserves quota in batches, to avoid a query per request.

    Reserved quota stays valid until its window ends. Batches start at one request and double, so
    a process never holds more unused quota than it has used, nor more than `max_lease_fraction`
    of the rate. The rate is never exceeded.
    """

    def __init__(self, max_lease_fraction: float = MAX_LEASE_FRACTION) -> None:
        self._max_lease_fraction = max_lease_fraction
        self._leases: dict[str, QuotaLease] = {}
        self._lock = threading.Lock()

    def charge_request(self, token: Token) -> None:
        """Count one request against `token.rate`. Raises a 429 when the window's quota is spent."""
        now = time.monotonic()
        with self._lock:
            lease = self._leases.get(token.digest)
            if lease is None or lease.expires_at <= now:
                lease = self._leases[token.digest] = QuotaLease()
            if lease.remaining_count:
                lease.remaining_count -= 1
                return
        batch_size = max(1, min(lease.reserved_count, int(token.rate * self._max_lease_fraction)))
        window = increment_counter(f"token {token.pk}", seconds=WINDOW_SECONDS, amount=batch_size)
        previous_total = window.total - batch_size
        granted_count = min(batch_size, token.rate - previous_total)
        if granted_count < 1:
            detail = f"This token may make {token.rate:,} requests a minute."
            raise ApiError(429, detail, headers=window.retry_after)
        with self._lock:
            lease.reserved_count += granted_count
            lease.remaining_count += granted_count - 1
            lease.expires_at = now + window.seconds_left
        if not previous_total:
            Token.objects.filter(pk=token.pk).update(last_used_at=Now())


rate_limiter = RateLimiter()
