"""Apply pending migrations. A stored fingerprint shows in one query that there are none."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import django
from django.core.management import call_command
from django.db import connection
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder

from finbins_web.core.exceptions import ConflictError
from finbins_web.core.locks import AdvisoryLock, hold_session_lock
from finbins_web.core.sql import execute_sql, fetch_rows

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# `accounts/groups.py` is included because `migrate` also grants the groups their permissions.
_FINGERPRINT_PATTERNS = (
    "*/migrations/*.py",
    "accounts/groups.py",
    "features/alembic/versions/*.py",
    "../migrations/versions/*.py",
)


def migrate_if_needed() -> None:
    """Run `migrate`, under a lock, unless the database has this release's fingerprint."""
    fingerprint = compute_fingerprint()
    if _read_fingerprint() == fingerprint:
        return
    with hold_session_lock(AdvisoryLock.MIGRATIONS):
        if _read_fingerprint() != fingerprint:
            applied = MigrationRecorder(connection).applied_migrations()
            check_migrations_known(applied, "This database")
            call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
            store_fingerprint(fingerprint)


def check_migrations_known(applied: Iterable[tuple[str, str]], subject: str) -> None:
    """Raise if `subject` has `applied` a migration, as (app, name), from a later release."""
    migrations = MigrationLoader(None).disk_migrations
    replaced = {key for migration in migrations.values() for key in migration.replaces}
    if unknown := sorted(set(applied) - migrations.keys() - replaced):
        raise ConflictError(
            f"{subject} was made by a later FinBins (migration {'.'.join(unknown[0])}). "
            "Upgrade FinBins to open it."
        )


def compute_fingerprint() -> str:
    """Return a hash of Django's version and of every file that affects `migrate`."""
    digest = hashlib.sha256(django.__version__.encode())
    paths = (path for pattern in _FINGERPRINT_PATTERNS for path in _PACKAGE_DIRECTORY.glob(pattern))
    for path in sorted(paths):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def store_fingerprint(fingerprint: str | None) -> None:
    """Store `fingerprint`, or clear it for None, as the comment of the migrations table."""
    if "django_migrations" in connection.introspection.table_names():
        execute_sql("COMMENT ON TABLE django_migrations IS %(text)s", {"text": fingerprint})


def _read_fingerprint() -> str | None:
    return fetch_rows("SELECT obj_description(to_regclass('django_migrations'), 'pg_class')")[0][0]
