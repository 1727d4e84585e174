"""Run raw SQL on Django's connection. Placeholders have the form `%(name)s`."""

from collections.abc import Mapping
from typing import Any

import psycopg
from django.db import connection


def execute_sql(statement: str, parameters: Mapping[str, Any] | None = None) -> int:
    """Run `statement` and return the number of affected rows."""
    with connection.cursor() as cursor:
        cursor.execute(statement, parameters)
        return cursor.rowcount


def fetch_rows(
    statement: str, parameters: Mapping[str, Any] | None = None
) -> list[tuple[Any, ...]]:
    """Run `statement` and return all result rows."""
    with connection.cursor() as cursor:
        cursor.execute(statement, parameters)
        return cursor.fetchall()


def fetch_binary_rows(statement: str, parameters: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    """Like `fetch_rows`, in the binary protocol; Django's cursor transfers bytes as hex text."""
    connection.ensure_connection()
    with connection.wrap_database_errors, psycopg.Cursor(connection.connection) as cursor:
        return cursor.execute(statement.encode(), parameters, binary=True).fetchall()
