"""Store the regulator's entries, link them to firms, and copy their permissions to the firms."""

from collections.abc import Iterable, Sequence

import polars as pl
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.utils import timezone

from finbins_web.core.exceptions import InvalidInputError
from finbins_web.core.locks import AdvisoryLock, acquire_transaction_lock
from finbins_web.core.sql import execute_sql, fetch_rows
from finbins_web.register.models import Firm, RegulatorEntry
from finbins_web.register.services.firms import lock_firms
from finbins_web.tables.services import copy_frame

_LINKING_FIELDS = ("name", "address", "postcode", "company_number")
_PAGE_ROWS = 100_000
_MAX_PRETESTED_FIRMS = 10_000
_IS_UNLINKED = "firm_id IS NULL AND decided_at IS NULL"
_PERMISSIONS_UNION = (
    "ARRAY(SELECT DISTINCT unnest(entry.permissions || excluded.permissions) ORDER BY 1)"
)


def merge_entries(batches: Iterable[pl.DataFrame], *, is_complete: bool) -> int:
    """Upsert the entries of a permissions file, and return their number.

    If the file `is_complete`, its permissions replace an entry's. Otherwise they are added.
    """
    columns = ", ".join(f"{name} text" for name in ("regulator_id", *_LINKING_FIELDS, "permission"))
    execute_sql(f"CREATE TEMP TABLE incoming_entries (line bigint, {columns})")
    with connection.cursor() as cursor:
        for batch in batches:
            copy_frame(cursor, "incoming_entries", batch)
    execute_sql("ANALYZE incoming_entries")
    permissions = "excluded.permissions" if is_complete else _PERMISSIONS_UNION
    last_values = ", ".join(
        f"coalesce((array_agg({field} ORDER BY line DESC) FILTER (WHERE {field} <> ''))[1], '')"
        for field in _LINKING_FIELDS
    )
    updates = ", ".join(
        f"{field} = coalesce(nullif(excluded.{field}, ''), entry.{field})"
        for field in _LINKING_FIELDS
    )
    entry_count = execute_sql(f"""
        INSERT INTO register_regulatorentry AS entry
            (regulator_id, {", ".join(_LINKING_FIELDS)}, permissions)
        SELECT regulator_id, {last_values}, array_remove(array_agg(DISTINCT permission), NULL)
        FROM (
            -- One spelling of each permission, whatever its letter case: the register's, if any.
            SELECT line, regulator_id, {", ".join(_LINKING_FIELDS)},
                   coalesce(stored_name, min(permission) OVER (PARTITION BY lower(permission)))
                       AS permission
            FROM incoming_entries LEFT JOIN (
                SELECT min(permission) AS stored_name
                FROM register_regulatorentry, unnest(permissions) AS permission
                GROUP BY lower(permission)
            ) AS spellings ON lower(stored_name) = lower(permission)
        ) AS normalized
        GROUP BY regulator_id ORDER BY min(line)
        ON CONFLICT (regulator_id) DO UPDATE SET {updates}, permissions = {permissions}
    """)
    unlinkable = fetch_rows("""
        SELECT line, regulator_id FROM incoming_entries JOIN register_regulatorentry AS entry
            USING (regulator_id)
        WHERE entry.name = '' AND entry.company_number = '' ORDER BY line LIMIT 1
    """)
    for line, regulator_id in unlinkable:
        raise InvalidInputError(
            f'Line {line}: the entry "{regulator_id}" has no name or company number to link it by, '
            "here or in an earlier file. Give one, or name its column with --column name=HEADER. "
            "Nothing was imported."
        )
    execute_sql("DROP TABLE incoming_entries")
    return entry_count


@transaction.atomic
def link_entries() -> dict[str, int]:
    """Link the entries that have no firm and no decision. Return all entries' counts by status."""
    acquire_transaction_lock(AdvisoryLock.LINKING)
    entries = _fetch_records("register_regulatorentry", _IS_UNLINKED)
    if entries.height:
        _store_links(entries, _fetch_records("register_firm", "true"))
    _update_firm_permissions(
        [firm for (firm,) in fetch_rows("SELECT DISTINCT firm_id FROM register_regulatorentry")]
    )
    [(linked, doubtful, total)] = fetch_rows("""
        SELECT count(firm_id), count(*) FILTER (WHERE candidates <> '{}'), count(*)
        FROM register_regulatorentry
    """)
    return {"linked": linked, "doubtful": doubtful, "with_no_firm": total - linked - doubtful}


def link_staged_firms(row_count: int) -> None:
    """Link after a merge. That reads every firm, so a small file is first tested for a match."""
    entries = _fetch_records("register_regulatorentry", _IS_UNLINKED)
    if not entries.height:
        return
    from classifier.linking import link_records

    is_staged = "reference IN (SELECT reference FROM staged)"
    if (
        row_count > _MAX_PRETESTED_FIRMS
        or link_records(entries, _fetch_records("register_firm", is_staged)).height
    ):
        link_entries()


def _fetch_records(table: str, condition: str) -> pl.DataFrame:
    schema = {"id": pl.Int64, **dict.fromkeys(_LINKING_FIELDS, pl.String)}
    page_query = f"""SELECT {", ".join(schema)} FROM {table}
                     WHERE {condition} AND id > %(last_id)s ORDER BY id LIMIT {_PAGE_ROWS}"""
    frames, last_id = [pl.DataFrame(schema=schema)], 0
    while rows := fetch_rows(page_query, {"last_id": last_id}):
        frames.append(pl.DataFrame(rows, schema, orient="row"))
        last_id = rows[-1][0]
    return pl.concat(frames, rechunk=True)


def _store_links(entries: pl.DataFrame, firms: pl.DataFrame) -> None:
    from classifier.linking import link_records

    pairs = link_records(entries, firms)
    execute_sql(
        """
        UPDATE register_regulatorentry AS entry
        SET firm_id = matched.firm_id, candidates = coalesce(matched.candidates, '{}')
        FROM unnest(%(unlinked_ids)s::bigint[]) AS unlinked (id) LEFT JOIN (
            SELECT id, min(firm_id) FILTER (WHERE is_match) AS firm_id,
                   array_agg(firm_id ORDER BY rank) FILTER (WHERE NOT is_match) AS candidates
            FROM unnest(%(entries)s::bigint[], %(firms)s::bigint[], %(is_match)s::boolean[])
                WITH ORDINALITY AS pair (id, firm_id, is_match, rank)
            GROUP BY id
        ) AS matched USING (id)
        WHERE entry.id = unlinked.id AND entry.decided_at IS NULL
          AND (matched.firm_id IS NOT NULL
               OR entry.candidates <> coalesce(matched.candidates, '{}'))
        """,
        {
            "unlinked_ids": entries["id"].to_list(),
            "entries": entries["id"].gather(pairs["entry"]).to_list(),
            "firms": firms["id"].gather(pairs["firm"]).to_list(),
            "is_match": pairs["is_match"].to_list(),
        },
    )


def _update_firm_permissions(firm_ids: Sequence[int | None]) -> None:
    """Set the permissions of each of `firm_ids` to those of the entries that are linked to it."""
    outdated = """
        SELECT firm.id, linked.permissions FROM register_firm AS firm, LATERAL (
            SELECT coalesce(array_agg(DISTINCT permission), '{}') AS permissions
            FROM register_regulatorentry AS entry, unnest(entry.permissions) AS permission
            WHERE entry.firm_id = firm.id
        ) AS linked
        WHERE firm.id = ANY(%(ids)s::bigint[]) AND firm.permissions <> linked.permissions
    """
    outdated_ids = [row[0] for row in fetch_rows(outdated, {"ids": list(firm_ids)})]
    lock_firms(outdated_ids)
    execute_sql(
        f"""UPDATE register_firm SET permissions = outdated.permissions, revision = revision + 1,
                                     changed_at = statement_timestamp()
            FROM ({outdated}) AS outdated WHERE register_firm.id = outdated.id""",
        {"ids": outdated_ids},
    )


@transaction.atomic
def decide_link(*, entry_id: int, reference: str | None, user: User) -> RegulatorEntry:
    """Record the decision of `user` that an entry is the firm `reference`, or with None no firm."""
    entry = RegulatorEntry.objects.select_for_update().get(pk=entry_id)
    firm = Firm.objects.filter(reference=reference).first()
    if reference and not firm:
        raise InvalidInputError(f'There is no firm with the reference "{reference}".')
    previous_firm_id, entry.firm = entry.firm_id, firm
    entry.candidates, entry.decided_by, entry.decided_at = [], user, timezone.now()
    entry.save()
    _update_firm_permissions([previous_firm_id, entry.firm_id])
    return entry
