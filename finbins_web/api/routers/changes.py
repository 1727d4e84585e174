"""Code changes: the schema of a firm's history, and the feed of all changes.

Ids are allocated before commit, so a change can become visible with a lower id than one that a
client has already read. Each read therefore first appends the newly visible changes, as spans of
ids. A firm is locked while its code changes, so its own changes stay in order. Nothing here waits
for an open transaction, or depends on transaction ids, which a restore resets.
"""

import datetime
import re
from typing import Any, Literal

from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from ninja import Query, Router
from pydantic import BaseModel, Field

from finbins_web.api.problems import ApiError
from finbins_web.api.serialization import create_json_response
from finbins_web.core.locks import AdvisoryLock, acquire_transaction_lock
from finbins_web.core.sql import execute_sql, fetch_rows
from finbins_web.register.models import CodeChange

router = Router(tags=["changes"])

START_CURSOR, NOW_CURSOR = "start", "now"
_EPOCH = datetime.datetime.fromtimestamp(0, datetime.UTC)

_APPEND_SPANS_SQL = """
    WITH gaps AS (
        SELECT coalesce((SELECT ids FROM api_feedgaps), '{[1,)}') AS ids
    ),
    spans AS (
        INSERT INTO api_feedspan (first, last)
        SELECT run.* FROM gaps, unnest(ids) AS gap, LATERAL (
            SELECT min(id), max(id) FROM (
                SELECT id, id - row_number() OVER (ORDER BY id) AS run_key FROM register_codechange
                WHERE id >= lower(gap) AND id < coalesce(upper(gap), 9223372036854775807)
            ) AS visible_change GROUP BY run_key
        ) AS run ORDER BY 1
        RETURNING int8range(first, last, '[]') AS span
    )
    INSERT INTO api_feedgaps (id, ids)
    SELECT 1, (SELECT ids FROM gaps) - range_agg(span) FROM spans HAVING count(*) > 0
    ON CONFLICT (id) DO UPDATE SET ids = excluded.ids
"""

_NEXT_IDS_SQL = """
    WITH cursor_span AS (
        SELECT coalesce((
            SELECT id FROM api_feedspan WHERE first <= %(after_id)s ORDER BY first DESC LIMIT 1
        ), 0)
    )
    SELECT change_id FROM (
        SELECT id, last,
               CASE id WHEN (TABLE cursor_span) THEN %(after_id)s::bigint + 1 ELSE first END
                   AS first
        FROM api_feedspan WHERE id >= (TABLE cursor_span) ORDER BY id LIMIT %(limit)s + 1
    ) AS span, generate_series(first, least(last, first + %(limit)s)) AS change_id
    ORDER BY span.id, change_id LIMIT %(limit)s
"""

_LOOKUPS_BY_KEY = {
    "id": "id",
    "firm_id": "firm__reference",
    "scheme": "scheme__key",
    "code": "code__code",
    "title": "code__title",
    "previous_code": "previous__code",
    "source": "source",
    "by": "created_by_name",
    "model_version": "model_version",
    "reason": "reason",
    "at": "created_at",
}


class ChangeOut(BaseModel, title="Change"):
    id: int
    firm_id: str
    scheme: str
    code: str | None = Field(description="Null if it was withdrawn, or the firm cannot be coded.")
    title: str | None
    previous_code: str | None
    source: Literal["source", "coder", "model"]
    by: str | None = Field(description="The coder.")
    model_version: int | None
    reason: str
    at: datetime.datetime


class HistoryOut(BaseModel, title="History"):
    history: list[ChangeOut]


class FeedOut(BaseModel, title="Feed"):
    changes: list[ChangeOut]
    cursor: str = Field(description="Keep this, and send it with the next request.")
    more: bool = Field(description="Whether to ask again at once.")


def serialize_changes(changes: QuerySet[CodeChange]) -> list[dict[str, Any]]:
    """Return `changes` as dictionaries that match `ChangeOut`."""
    rows = changes.values_list(*_LOOKUPS_BY_KEY.values())
    items = [dict(zip(_LOOKUPS_BY_KEY, row, strict=True)) for row in rows]
    return [item | {"by": item["by"] or None} for item in items]


@router.get("/changes", response=FeedOut, operation_id="follow_changes")
def follow_changes(
    request: HttpRequest, cursor: str = START_CURSOR, limit: int = Query(1000, ge=1, le=10_000)
) -> HttpResponse:
    """Every change of code after a cursor, each once. Begin with `start` or with `now`."""
    ids, next_cursor = _read_feed(cursor or START_CURSOR, limit)
    items = {item["id"]: item for item in serialize_changes(CodeChange.objects.filter(pk__in=ids))}
    return create_json_response(
        {"changes": [items[pk] for pk in ids], "cursor": next_cursor, "more": len(ids) == limit}
    )


def _read_feed(cursor: str, limit: int) -> tuple[list[int], str]:
    """Return the ids of up to `limit` changes after `cursor`, and the cursor that follows them."""
    with transaction.atomic():
        acquire_transaction_lock(AdvisoryLock.CHANGE_FEED)
        # The planner overestimates the rows in the gaps, and would use JIT or a sequential scan.
        execute_sql("SET LOCAL jit = off; SET LOCAL enable_seqscan = off")
        execute_sql(_APPEND_SPANS_SQL)
    if cursor == NOW_CURSOR:
        rows = fetch_rows("SELECT last FROM api_feedspan ORDER BY id DESC LIMIT 1")
        return [], _build_cursor(rows[0][0]) if rows else START_CURSOR
    rows = fetch_rows(_NEXT_IDS_SQL, {"after_id": _parse_cursor(cursor), "limit": limit})
    ids = [change_id for (change_id,) in rows]
    return ids, _build_cursor(ids[-1]) if ids else cursor


def _build_cursor(change_id: int) -> str:
    """Return the change's id and timestamp. The id alone could be reused after a restore."""
    timestamps = CodeChange.objects.filter(pk=change_id).values_list("created_at", flat=True)
    if not (created_at := timestamps.first()):
        return ""
    return f"{change_id}-{(created_at - _EPOCH) // datetime.timedelta(microseconds=1):x}"


def _parse_cursor(cursor: str) -> int:
    """Return the id of the change at `cursor`, or 0 for the start."""
    if cursor == START_CURSOR:
        return 0
    match = re.fullmatch(r"([0-9]{1,18})-[0-9a-f]+", cursor)
    if not match:
        cause = f'Give "{START_CURSOR}", "{NOW_CURSOR}" or a cursor from this feed'
        raise ApiError.from_field_errors(("cursor", cause))
    if _build_cursor(int(match[1])) != cursor:
        raise ApiError(
            410,
            "This cursor is from another register, or is newer than the backup from which this one"
            " was restored. Read the feed again from its start.",
        )
    return int(match[1])
