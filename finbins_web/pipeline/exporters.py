"""Export the register: its current results, its state at a past time, or its changes since."""

import datetime
from collections.abc import Iterator
from pathlib import Path

import polars as pl
from django.db import transaction

from finbins_web.core.exceptions import InvalidInputError
from finbins_web.core.sql import execute_sql
from finbins_web.pipeline.selectors import (
    ColumnSpecs,
    iter_frames,
    iter_results,
    require_current_scheme,
)
from finbins_web.register.models import Coding, Scheme
from finbins_web.register.schemes import get_or_create_scheme
from finbins_web.tables.writer import write_table


def write_export(
    path: Path, *, scheme: str | None = None, as_of: str | None = None, since: str | None = None
) -> None:
    """Write one row per firm to `path`, in the format of its extension.

    `scheme` is a scheme's key, by default that of the scheme in use at the time exported. `as_of`
    selects the state at an ISO date or time, and `since` the firms recoded from one on.
    """
    is_outermost = transaction.get_autocommit()
    with transaction.atomic():
        if is_outermost:
            # All chunks read one snapshot, however long the file takes to write.
            execute_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        selected = _get_used_scheme(scheme) if scheme else require_current_scheme()
        if as_of and since:
            raise InvalidInputError(
                "Export the register as of a date or its changes since one, not both."
            )
        if as_of:
            time = parse_datetime(as_of, end_of_day=True)
            frames = _iter_state_at(selected if scheme else _get_scheme_at(selected, time), time)
        elif since:
            frames = _iter_changes_since(selected, parse_datetime(since, end_of_day=False))
        else:
            frames = iter_results(selected)
        write_table(frames, path)


def parse_datetime(text: str, *, end_of_day: bool) -> datetime.datetime:
    """Parse an ISO date or time, in UTC unless it has an offset.

    A date means its first instant, or its last with `end_of_day`.
    """
    try:
        parsed = datetime.datetime.fromisoformat(text.strip())
    except ValueError as error:
        raise InvalidInputError(
            f'"{text}" is not a date like 2026-03-31 or 2026-03-31T17:00.'
        ) from error
    if end_of_day and len(text.strip()) <= len("2026-03-31"):
        parsed = datetime.datetime.combine(parsed, datetime.time.max)
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=datetime.UTC)


def _get_used_scheme(name: str) -> Scheme:
    scheme = get_or_create_scheme(name)
    if not scheme.is_current and not Coding.objects.filter(scheme=scheme).exists():
        raise InvalidInputError(
            f"No firm has a code in {scheme}. To move there: finbins recode --to {name}"
        )
    return scheme


def _get_scheme_at(scheme: Scheme, time: datetime.datetime) -> Scheme:
    """Return `scheme`, or its predecessor that was in use at `time`."""
    while scheme.predecessor and scheme.adopted_at and scheme.adopted_at > time:
        scheme = scheme.predecessor
    return scheme


def _iter_state_at(scheme: Scheme, time: datetime.datetime) -> Iterator[pl.DataFrame]:
    """Yield the firms that existed at `time`, with the codes, names and sizes they had then."""
    tables = f"""
        register_firm AS firm
        LEFT JOIN {_build_last_change_sql("code_change", "created_at <= %(time)s")} ON true,
        LATERAL (
            (SELECT name, size, ceased, 1 AS priority FROM features.vectors
             WHERE firm_id = firm.id AND known_from <= %(time)s AND firm.changed_at > %(time)s
             ORDER BY revision DESC LIMIT 1)
            UNION ALL SELECT firm.name, firm.size, firm.ceased, 2
            ORDER BY priority LIMIT 1
        ) AS past_firm
    """
    columns = _build_history_columns("past_firm")
    return iter_frames(scheme, columns, tables, "firm.created_at <= %(time)s", {"time": time})


def _iter_changes_since(scheme: Scheme, time: datetime.datetime) -> Iterator[pl.DataFrame]:
    """Yield the firms recoded from `time` on, with their current codes and those before it."""
    tables = f"""
        register_firm AS firm
        JOIN {_build_last_change_sql("code_change", "true")} ON true
        LEFT JOIN {_build_last_change_sql("earlier_change", "created_at < %(time)s")} ON true
    """
    condition = """EXISTS (
        SELECT FROM register_codechange WHERE firm_id = firm.id AND scheme_id = %(scheme)s
          AND created_at >= %(time)s AND code_id IS DISTINCT FROM previous_id
    )"""
    columns = _build_history_columns("firm") | {
        "previous_code": ("earlier_change.code_id", pl.Int32),
        "coded_by": ("nullif(code_change.created_by_name, '')", pl.String),
        "reason": ("nullif(code_change.reason, '')", pl.String),
    }
    return iter_frames(scheme, columns, tables, condition, {"time": time})


def _build_last_change_sql(alias: str, condition: str) -> str:
    """Return a lateral subquery for the last code change of `firm` that meets `condition`."""
    return f"""LATERAL (
        SELECT * FROM register_codechange
        WHERE firm_id = firm.id AND scheme_id = %(scheme)s AND {condition} ORDER BY id DESC LIMIT 1
    ) AS {alias}"""


def _build_history_columns(firm_alias: str) -> ColumnSpecs:
    """Take the code from the alias `code_change`, and name, size and ceased from `firm_alias`."""
    coded_at = """
        to_char(code_change.created_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"')
    """
    source = "CASE WHEN code_change.code_id IS NOT NULL THEN code_change.source END"
    return {
        "firm_id": ("firm.reference", pl.String),
        "name": (f"nullif({firm_alias}.name, '')", pl.String),
        "code": ("code_change.code_id", pl.Int32),
        "code_source": (source, pl.String),
        "coded_at": (coded_at, pl.String),
        "size": (f"{firm_alias}.size", pl.Float64),
        "ceased": (f"{firm_alias}.ceased", pl.Boolean),
    }
