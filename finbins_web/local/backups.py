"""Create and restore backups of the whole database, in `pg_dump`'s custom format."""

import json
import os
import subprocess
from pathlib import Path
from typing import IO

from django.db import connection
from psycopg.conninfo import make_conninfo

from finbins_web.core.exceptions import ConflictError, FinBinsError, InvalidInputError
from finbins_web.core.files import write_atomically
from finbins_web.core.sql import execute_sql, fetch_rows
from finbins_web.local.binaries import get_program_path
from finbins_web.local.schema import check_migrations_known, migrate_if_needed

_MAGIC_BYTES = b"PGDMP"
_TABLES_FILLED_BY_MIGRATIONS = (
    "django_migrations",
    "django_content_type",
    "auth_permission",
    "auth_group",
)
_CLEAR_DATABASE_SQL = "DROP SCHEMA IF EXISTS features, public CASCADE; CREATE SCHEMA public"
_OTHER_CONNECTIONS_SQL = """
    SELECT pid FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid()
        AND backend_type = 'client backend'
"""
_KEPT_REVOCATIONS_SQL = """
    SELECT coalesce(jsonb_object_agg(change, names), '{}') FROM (
        SELECT change, array_agg(DISTINCT name) AS names FROM kept_revocation GROUP BY change
    ) AS changes
"""


def create_backup(path: Path) -> None:
    """Write a consistent snapshot of the database to `path`. FinBins may be running."""
    if "django_migrations" not in connection.introspection.table_names():
        raise ConflictError("This installation is empty. Check that FINBINS_HOME is correct.")
    if path.is_dir() or not path.parent.is_dir():
        raise InvalidInputError(f"{path} is not a file in a directory that exists.")
    if path.exists() and not _is_backup(path):
        raise InvalidInputError(f"{path} exists and is not a backup. Name another file.")
    with write_atomically(path) as temporary_path:
        # zstd is faster, but pg_dump writes it with no checksum, so corruption would go undetected.
        options = ["--format=custom", "--compress=gzip:1", f"--file={temporary_path}"]
        _run_client("pg_dump", *options, *_get_connection_options())


def restore_backup(path: Path, *, replace: bool) -> dict[str, list[str]]:
    """Replace the database's content with the backup at `path` in one transaction, and migrate it.

    Unless `replace`, the database must have no data. Return the revocations that were kept, as
    client or user names by the description of the change.
    """
    if not _is_backup(path):
        raise InvalidInputError(f"{path} is not a FinBins backup.")
    try:
        _run_client("pg_restore", f"--file={os.devnull}", str(path.absolute()))
    except FinBinsError as error:
        raise InvalidInputError(f"{path} is corrupt or truncated. Nothing was changed.") from error
    check_migrations_known(_read_applied_migrations(path), str(path))
    if fetch_rows(_OTHER_CONNECTIONS_SQL):
        raise ConflictError("The database is in use. Stop FinBins, then restore.")
    if not replace and _has_data():
        raise ConflictError(
            "This installation holds data, which a restore would discard. "
            "Restore into another FINBINS_HOME, or add --replace."
        )
    kept_revocations = _load_backup(path)
    migrate_if_needed()
    execute_sql("ANALYZE")
    return kept_revocations


def _load_backup(path: Path) -> dict[str, list[str]]:
    revocations_sql, report_sql = "", "SELECT '{}'"  # For a new installation, which has no tables.
    if {"api_token", "auth_user"} <= set(connection.introspection.table_names()):
        revocations_sql = Path(__file__).with_name("revocations.sql").read_text()
        report_sql = _KEPT_REVOCATIONS_SQL
    prologue = f"SET client_min_messages = error; BEGIN; {revocations_sql}\n{_CLEAR_DATABASE_SQL}"
    options = ["--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", "--set=VERBOSITY=terse"]
    options += ["--tuples-only", "--no-align", *_get_connection_options()]
    options += [f"--command={prologue}", "--file=-", f"--command={report_sql}"]
    # The script commits in its last line, so a truncated one changes nothing. psql's own
    # --single-transaction would commit the part that it had read.
    command = [get_program_path("pg_restore"), "--single-transaction", "--no-owner"]
    command += ["--no-privileges", "--file=-", str(path.absolute())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as reader:
        output = _run_client("psql", *options, stdin=reader.stdout)
        if reader.wait():
            raise FinBinsError(f"{path} could not be read to its end. Nothing was changed.")
    return json.loads(output.rstrip("\n").rpartition("\n")[2])


def _is_backup(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC_BYTES)) == _MAGIC_BYTES


def _read_applied_migrations(path: Path) -> list[tuple[str, str]]:
    options = ["--data-only", "--table=django_migrations", "--file=-", str(path.absolute())]
    lines = _run_client("pg_restore", *options).splitlines()
    rows = [line.split("\t") for line in lines if "\t" in line]
    applied = [(app, name) for _, app, name, _ in rows]
    if ("jobs", "0001_initial") not in applied:
        raise InvalidInputError(f"{path} is not a FinBins backup.")
    return applied


def _has_data() -> bool:
    return any(
        fetch_rows(f"SELECT 1 FROM {connection.ops.quote_name(table)} LIMIT 1")
        for table in connection.introspection.table_names()
        if not table.startswith(_TABLES_FILLED_BY_MIGRATIONS)
    )


def _get_connection_options() -> list[str]:
    """Return a client's options, without the password, since other users can read arguments."""
    parameters = connection.get_connection_params()
    excluded_keys = ("password", "context", "cursor_factory", "prepare_threshold")
    conninfo = make_conninfo(**{key: parameters[key] for key in parameters.keys() - excluded_keys})
    return ["--no-password", "--dbname", conninfo]


def _run_client(name: str, *arguments: str, stdin: IO[bytes] | None = None) -> str:
    """Run the PostgreSQL program `name`, and return its standard output."""
    password = connection.settings_dict["PASSWORD"]
    result = subprocess.run(
        [get_program_path(name), *arguments],
        env=os.environ | ({"PGPASSWORD": password} if password else {}),
        stdin=stdin,
        capture_output=True,
        text=True,
        umask=0o077,
    )
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise FinBinsError(f"Nothing was changed, because PostgreSQL's {name} failed: {cause}")
    return result.stdout
