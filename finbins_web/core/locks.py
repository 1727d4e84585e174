"""All PostgreSQL advisory locks.

The key of a named lock is the 32-bit `hashtext` of its value. The key of a chunk's lease is
`CHUNK_LEASE_KEY_OFFSET` plus the chunk's id, which is outside that range.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum, unique

from finbins_web.core.sql import execute_sql

CHUNK_LEASE_KEY_OFFSET = 0x4A << 56


@unique
class AdvisoryLock(StrEnum):
    """The named locks. Processes exclude each other only if they agree on the values."""

    MIGRATIONS = "migrations"
    SCHEMES = "finbins.schemes"  # Loading or selecting a scheme.
    SCHEME_CHANGE = "recoding"  # Shared by merges of firms, exclusive for a change of scheme.
    LINKING = "linking"  # Linking the regulator's entries to firms.
    LIVE_MODEL = "the live model"  # Shared by scoring, exclusive for changes of the live version.
    BANK_FILINGS = "bank filings"  # Shared by cluster assignment, exclusive for imports.
    CHANGE_FEED = "finbins.feed"  # Appending to the API's change feed.
    API_LOAD = "api load"  # Enqueuing a bulk load; scoped by the request's digest.


def acquire_transaction_lock(lock: AdvisoryLock, *, shared: bool = False, scope: str = "") -> None:
    """Wait for `lock` and hold it until the transaction ends.

    Holders with `shared` exclude only exclusive holders. Each `scope` is a separate lock.
    """
    function = "pg_advisory_xact_lock_shared" if shared else "pg_advisory_xact_lock"
    execute_sql(f"SELECT {function}(hashtext(%(name)s))", {"name": lock.value + scope})


@contextmanager
def hold_session_lock(lock: AdvisoryLock) -> Iterator[None]:
    """Hold `lock` exclusively for the `with` block, which may span transactions."""
    parameters = {"name": lock.value}
    execute_sql("SELECT pg_advisory_lock(hashtext(%(name)s))", parameters)
    try:
        yield
    finally:
        execute_sql("SELECT pg_advisory_unlock(hashtext(%(name)s))", parameters)
