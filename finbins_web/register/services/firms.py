"""The one merge of firms into the register, for files and for the API, and its preview."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import polars as pl
from django.db import IntegrityError, transaction

from finbins_web.core.exceptions import ConflictError
from finbins_web.core.locks import AdvisoryLock, acquire_transaction_lock
from finbins_web.core.sql import execute_sql, fetch_rows
from finbins_web.register.models import CodeSource, Scheme
from finbins_web.register.services.codes import assign_codes
from finbins_web.register.services.returns import build_new_returns_query, merge_returns
from finbins_web.register.services.staging import (
    CODE_ID_COLUMNS,
    StagedRows,
    stage_rows,
    stage_unstored_rows,
)
from finbins_web.tables.schema import CATEGORY

# From this many firms, an insert is first tried without ON CONFLICT.
MIN_OPTIMISTIC_INSERT_FIRMS = 5000
_MAX_INSERTS_WITHOUT_ANALYZE = 100
# Each field of a firm, with the SQL value that means "unknown".
_FIRM_FIELDS = {
    "name": "''",
    "description": "''",
    "size": "NULL",
    "ceased": "false",
    "company_number": "''",
    "address": "''",
    "postcode": "''",
}
_PREVIEW_DTYPES = {
    "firm_id": pl.String,
    "name": pl.String,
    "description": pl.String,
    "size": pl.Float64,
    "ceased": pl.Boolean,
    "code": pl.Int32,
    "categories": pl.String,
}
_STAGED_FIELDS = (*_FIRM_FIELDS, *CODE_ID_COLUMNS, "uncodable")
# A row from an earlier period than the firm's only fills unknown fields.
_IS_OLDER = "incoming.last_period < firm.period"
_LATEST_RETURN_PERIOD = """(
    SELECT max(period) FROM register_surveyreturn WHERE firm_id = firm.id AND superseded_at IS NULL
)"""
# If an export shows a coder's code that no coder here ever gave, someone has edited the cell. It
# then counts as a source's code, which disputes the decision.
_RECLASSIFY_EDITED_DECISIONS = """
    UPDATE staged SET code_id = coder_code_id, coder_code_id = NULL
    FROM register_firm AS firm JOIN register_coding AS coding ON coding.firm_id = firm.id
    WHERE firm.reference = staged.reference AND staged.coder_code_id IS NOT NULL
      AND coding.scheme_id = %(scheme)s AND coding.source = 'coder'
      AND NOT EXISTS (
          SELECT FROM register_codechange
          WHERE firm_id = firm.id AND code_id = staged.coder_code_id AND source = 'coder'
      )
"""


@dataclass(frozen=True)
class MergeCounts:
    rows: int = 0
    firms: int = 0
    new_firms: int = 0
    changed_firms: int = 0
    codes: int = 0
    returns: int = 0

    def to_json(self) -> dict[str, int]:
        """Return the counts as an import job stores them. The keys must not change."""
        return {
            "rows": self.rows,
            "firms": self.firms,
            "new_firms": self.new_firms,
            "changed_firms": self.changed_firms,
            "codes": self.codes,
            "returns": self.returns,
        }


def lock_firms(firm_ids: Sequence[int]) -> None:
    """Lock the firms' rows in order of id, which prevents deadlocks. Every writer does so first."""
    execute_sql(
        "SELECT FROM register_firm WHERE id = ANY(%(ids)s::bigint[]) ORDER BY id FOR NO KEY UPDATE",
        {"ids": list(firm_ids)},
    )


@transaction.atomic
def merge_firms(
    batches: Iterable[pl.DataFrame], *, scheme: Scheme, reason: str, client: str = ""
) -> MergeCounts:
    """Merge validated rows of the firm schema. An empty field leaves the stored value unchanged.

    Figures are the exception in a file: its row is a complete return, so an empty figure erases
    the stored one. An API `client` sends only what it knows. `reason` goes into the code history.
    """
    staged = stage_rows(batches, scheme)
    return merge_staged_rows(staged, scheme=scheme, reason=reason, client=client)


def merge_staged_rows(
    staged: StagedRows, *, scheme: Scheme, reason: str, client: str = ""
) -> MergeCounts:
    """Run the part of `merge_firms` that follows staging, in the caller's transaction."""
    if not staged.row_count:
        return MergeCounts()
    # A change of scheme waits for this lock. Codes that were merged during it would stay unmapped.
    acquire_transaction_lock(AdvisoryLock.SCHEME_CHANGE, shared=True)
    if successor := Scheme.objects.filter(predecessor=scheme).first():
        raise ConflictError(f"The register has just moved to {successor}. Nothing was stored.")
    if "coder_code_id" in staged.columns:
        execute_sql(_RECLASSIFY_EDITED_DECISIONS, {"scheme": scheme.pk})
    firm_count = staged.row_count
    if "period" in staged.columns:
        [(firm_count,)] = fetch_rows("SELECT count(DISTINCT reference) FROM staged")
    latest_query = _build_latest_query(staged, one_row_per_firm=firm_count == staged.row_count)
    new_count = _insert_firms(latest_query, client, firm_count)
    all_new = new_count == firm_count
    changed_count = 0 if all_new else _update_firms(latest_query, staged)
    code_count = _assign_staged_codes(latest_query, staged, scheme, reason, all_new)
    return_count = merge_returns(staged, is_complete=not client, all_new=all_new)
    return MergeCounts(
        staged.row_count, firm_count, new_count, changed_count, code_count, return_count
    )


@contextmanager
def combine_rows(rows: pl.DataFrame, figure_columns: Sequence[str]) -> Iterator[pl.DataFrame]:
    """Combine validated `rows`, several for a firm, by the SQL of a merge, storing nothing.

    Yields a row per firm, in order of first `line`, with `firm_id`, `name`, `description`, `size`,
    `ceased`, `code` and the category columns. Within the block, the temporary table
    `preview_returns (reference, period, figure_ids, amounts)` holds the firms' survey returns, in
    which a figure's id is its index in `figure_columns`.
    """
    category_columns = [name for name in rows.columns if name.startswith(f"{CATEGORY}:")]
    with transaction.atomic():
        staged, codes = stage_unstored_rows(rows, category_columns, figure_columns)
        latest_query = _build_latest_query(staged, one_row_per_firm=False)
        firms = pl.DataFrame(
            fetch_rows(f"""
                SELECT reference, name, description, size, ceased, code_id, categories::text
                FROM ({latest_query}) AS firm ORDER BY line
            """),
            _PREVIEW_DTYPES,
            orient="row",
        )
        firms = firms.with_columns(code=codes.gather(firms["code"]))
        if category_columns:
            categories = pl.Struct(dict.fromkeys(category_columns, pl.String))
            firms = firms.hstack(firms["categories"].str.json_decode(categories).struct.unnest())
        execute_sql(f"CREATE TEMP TABLE preview_returns AS {build_new_returns_query()}")
        execute_sql("CREATE INDEX ON preview_returns (reference); ANALYZE preview_returns (period)")
        yield firms.drop("categories")
        transaction.set_rollback(True)


def _build_latest_query(staged: StagedRows, *, one_row_per_firm: bool) -> str:
    """Return a query for each staged firm's latest non-null fields. An undated row is the latest.

    `period` is the latest that gave a name, description or code, and `last_period` that of any row.
    """
    describes_firm = "num_nonnulls(name, description, code_id) > 0"
    if one_row_per_firm:
        return f"""
            SELECT line, reference, period AS last_period, {", ".join(_STAGED_FIELDS)},
                   CASE WHEN {describes_firm} THEN period END AS period,
                   jsonb_strip_nulls(categories) AS categories
            FROM staged
        """
    latest_fields = ", ".join(
        f"(array_agg({field} ORDER BY period NULLS LAST) FILTER (WHERE {field} IS NOT NULL))"
        f"[count({field})] AS {field}"
        if field in staged.columns
        else f"(array_agg({field}) FILTER (WHERE false))[1] AS {field}"
        for field in _STAGED_FIELDS
    )
    execute_sql("DROP TABLE IF EXISTS pg_temp.latest")
    execute_sql(f"""
        CREATE TEMP TABLE latest ON COMMIT DROP AS
        SELECT min(line) AS line, reference, {latest_fields},
               max(period) FILTER (WHERE {describes_firm}) AS period,
               jsonb_overlay(jsonb_strip_nulls(categories) ORDER BY period NULLS LAST)
                   AS categories,
               max(period) AS last_period
        FROM staged GROUP BY reference
    """)
    execute_sql("ANALYZE latest (line, reference)")
    return "SELECT * FROM latest"


def _insert_firms(latest_query: str, client: str, firm_count: int) -> int:
    values = ", ".join(f"coalesce({field}, {unknown})" for field, unknown in _FIRM_FIELDS.items())
    insert = f"""
        INSERT INTO register_firm (reference, period, client, categories, {", ".join(_FIRM_FIELDS)})
        SELECT reference, period, %(client)s, coalesce(categories, '{{}}'), {values}
        FROM ({latest_query}) AS incoming
        WHERE NOT EXISTS (SELECT FROM register_firm WHERE reference = incoming.reference)
        ORDER BY line
    """
    new_count = None
    if firm_count >= MIN_OPTIMISTIC_INSERT_FIRMS:
        # ON CONFLICT is slower, and needed only if another transaction inserts one of these firms.
        with suppress(IntegrityError), transaction.atomic():
            new_count = execute_sql(insert, {"client": client})
    if new_count is None:
        new_count = execute_sql(f"{insert} ON CONFLICT (reference) DO NOTHING", {"client": client})
    row_estimate = "SELECT reltuples FROM pg_class WHERE oid = 'register_firm'::regclass"
    if new_count > _MAX_INSERTS_WITHOUT_ANALYZE and new_count > fetch_rows(row_estimate)[0][0]:
        # The following joins must not be planned with stale statistics.
        execute_sql("ANALYZE (SKIP_LOCKED) register_firm (id)")
    return new_count


def _update_firms(latest_query: str, staged: StagedRows) -> int:
    is_older = _IS_OLDER
    if "period" in staged.columns and not staged.columns & {"name", "description", "code_id"}:
        # Returns do not change the firm's period, and are ordered among themselves.
        is_older = f"incoming.last_period < greatest(firm.period, {_LATEST_RETURN_PERIOD})"
    execute_sql("""
        SELECT count(*) FROM (
            SELECT FROM register_firm WHERE reference IN (SELECT reference FROM staged)
            ORDER BY id FOR NO KEY UPDATE
        ) AS locked
    """)
    merged = {
        field: f"""
            CASE WHEN incoming.{field} IS NULL OR incoming.{field} = firm.{field} THEN firm.{field}
                 WHEN firm.{field} IS DISTINCT FROM {unknown} AND {is_older} THEN firm.{field}
                 ELSE incoming.{field} END
        """
        for field, unknown in _FIRM_FIELDS.items()
    }
    merged["categories"] = f"""
        CASE WHEN incoming.categories IS NULL OR incoming.categories <@ firm.categories
                 THEN firm.categories
             WHEN {is_older} THEN incoming.categories || firm.categories
             ELSE firm.categories || incoming.categories END
    """
    old_values = ", ".join(f"firm.{field}" for field in merged)
    new_values = ", ".join(merged.values())
    differs = f"({old_values}) IS DISTINCT FROM ({new_values})"
    [(changed_count,)] = fetch_rows(f"""
        WITH updated AS (
            UPDATE register_firm AS firm
            SET ({", ".join(merged)}) = ({new_values}),
                period = greatest(firm.period, incoming.period),
                revision = revision + ({differs})::int,
                changed_at = CASE WHEN {differs} THEN statement_timestamp() ELSE changed_at END
            FROM ({latest_query}) AS incoming
            WHERE firm.reference = incoming.reference
              AND ({differs} OR incoming.period > coalesce(firm.period, '-infinity'))
            RETURNING changed_at
        )
        SELECT count(*) FROM updated WHERE changed_at = statement_timestamp()
    """)
    return changed_count


def _assign_staged_codes(
    latest_query: str, staged: StagedRows, scheme: Scheme, reason: str, all_new: bool
) -> int:
    def assign_column(column: str, source: CodeSource, condition: str) -> int:
        if column not in staged.columns:
            return 0
        query = f"""
            SELECT firm.id, incoming.{column} FROM ({latest_query}) AS incoming
            JOIN register_firm AS firm USING (reference)
            LEFT JOIN register_coding AS stored
                ON stored.firm_id = firm.id AND stored.scheme_id = %(scheme)s
            WHERE {condition}
        """
        is_first = all_new and source == CodeSource.SOURCE
        return assign_codes(query, scheme=scheme, source=source, reason=reason, all_new=is_first)

    is_current = f"(stored.recorded_id IS NULL OR ({_IS_OLDER}) IS NOT TRUE)"
    is_changed = "nullif(incoming.code_id, stored.recorded_id) IS NOT NULL"
    # A decision that was made in this register and then undone is not applied again.
    is_undecided = """(incoming.coder_code_id IS NOT NULL OR incoming.uncodable) AND NOT EXISTS (
        SELECT FROM register_codechange
        WHERE firm_id = firm.id AND scheme_id = %(scheme)s AND source = 'coder'
    )"""
    is_uncoded = "incoming.model_code_id IS NOT NULL AND stored.firm_id IS NULL"
    return (
        assign_column("code_id", CodeSource.SOURCE, f"{is_current} AND {is_changed}")
        # These two come from an export, and never replace later changes in the register.
        + assign_column("coder_code_id", CodeSource.CODER, is_undecided)
        + assign_column("model_code_id", CodeSource.MODEL, is_uncoded)
    )
