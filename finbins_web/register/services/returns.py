"""Merge staged figures into survey returns."""

from finbins_web.core.sql import execute_sql, fetch_rows
from finbins_web.register.models import UNDATED
from finbins_web.register.services.staging import StagedRows

_MERGE_RETURNS = """
    WITH incoming AS (
        SELECT firm.id AS firm_id, staged.form_type, staged.period IS NOT NULL AS is_dated,
               coalesce(staged.figure_ids, '{}') AS figure_ids,
               coalesce(staged.amounts, '{}') AS amounts,
               -- Undated figures revise the firm's latest return.
               coalesce(
                   staged.period,
                   (SELECT max(period) FROM register_surveyreturn
                    WHERE firm_id = firm.id AND superseded_at IS NULL),
                   %(undated)s
               ) AS period
        FROM staged JOIN register_firm AS firm USING (reference)
        WHERE (staged.period IS NULL) = %(is_undated)s
    ),
    revised AS (
        UPDATE register_surveyreturn AS target SET superseded_at = statement_timestamp()
        FROM (
            SELECT stored.id, coalesce(incoming.form_type, stored.form) AS form, merged.*
            FROM incoming
            JOIN register_surveyreturn AS stored USING (firm_id, period),
            LATERAL (
                SELECT coalesce(array_agg(id ORDER BY id), '{}') AS figure_ids,
                       coalesce(array_agg(coalesce(newer.amount, older.amount) ORDER BY id), '{}')
                           AS amounts
                FROM unnest(incoming.figure_ids, incoming.amounts) AS newer (id, amount)
                FULL JOIN unnest(stored.figure_ids, stored.amounts) AS older (id, amount) USING (id)
                WHERE newer.id IS NOT NULL OR older.id <> ALL (%(replaced_ids)s::int[])
                   -- An undated row is never the complete return of a period.
                   OR (NOT incoming.is_dated AND stored.period <> %(undated)s)
            ) AS merged
            WHERE stored.superseded_at IS NULL
              AND (stored.figure_ids, stored.amounts, stored.form) IS DISTINCT FROM
                  (incoming.figure_ids, incoming.amounts, coalesce(incoming.form_type, stored.form))
        ) AS revision
        WHERE target.id = revision.id
          AND (target.figure_ids, target.amounts, target.form)
              IS DISTINCT FROM (revision.figure_ids, revision.amounts, revision.form)
        RETURNING target.firm_id, target.period, revision.form, revision.figure_ids,
                  revision.amounts
    ),
    inserted AS (
        INSERT INTO register_surveyreturn (firm_id, period, form, figure_ids, amounts)
        SELECT * FROM revised
        UNION ALL
        SELECT firm_id, period, coalesce(form_type, ''), figure_ids, amounts FROM incoming
        WHERE figure_ids <> '{}' AND NOT EXISTS (
            SELECT FROM register_surveyreturn
            WHERE firm_id = incoming.firm_id AND period = incoming.period AND superseded_at IS NULL
        )
        -- The sort completes the read first: a scan planned on an empty table would see it grow.
        ORDER BY firm_id
        RETURNING firm_id
    ),
    updated_firms AS (
        UPDATE register_firm SET revision = revision + 1, changed_at = statement_timestamp()
        WHERE id IN (SELECT firm_id FROM inserted)
    )
    SELECT count(*) FROM inserted
"""
# Firms that the same merge inserted have no return to revise, and no derived features yet.
_INSERT_RETURNS = """
    INSERT INTO register_surveyreturn (firm_id, period, form, figure_ids, amounts)
    SELECT firm.id, coalesce(staged.period, %(undated)s), coalesce(form_type, ''), figure_ids,
           amounts
    FROM staged JOIN register_firm AS firm USING (reference) WHERE figure_ids IS NOT NULL
"""
# Without this, a firm's dated and undated rows would revise each other at every repeated import.
_OVERLAY_UNDATED_ROWS = """
    UPDATE staged AS dated SET form_type = coalesce(undated.form_type, dated.form_type),
        (figure_ids, amounts) = (
            SELECT array_agg(id ORDER BY id),
                   array_agg(coalesce(newer.amount, older.amount) ORDER BY id)
            FROM unnest(undated.figure_ids, undated.amounts) AS newer (id, amount)
            FULL JOIN unnest(dated.figure_ids, dated.amounts) AS older (id, amount) USING (id)
        )
    FROM staged AS undated JOIN (
        SELECT reference, max(period) AS period FROM staged
        WHERE figure_ids IS NOT NULL GROUP BY reference
    ) AS latest_dated USING (reference)
    WHERE undated.period IS NULL AND dated.reference = undated.reference
      AND dated.period = latest_dated.period
"""
_HAS_NO_LATER_RETURN = """NOT EXISTS (
    SELECT FROM register_firm AS firm JOIN register_surveyreturn AS later ON later.firm_id = firm.id
    WHERE firm.reference = dated.reference AND superseded_at IS NULL AND later.period > dated.period
)"""


def merge_returns(staged: StagedRows, *, is_complete: bool, all_new: bool = False) -> int:
    """Insert and revise the returns of the staged firms, and return how many were written.

    The caller has locked the firms, or has just inserted them (`all_new`). If each row
    `is_complete`, an empty figure erases the stored one.
    """
    if not staged.figure_ids:
        return 0
    parameters = {"undated": UNDATED, "replaced_ids": staged.figure_ids if is_complete else []}
    # Dated rows go first, so that a firm's undated row revises the latest of them.
    passes = fetch_rows("SELECT DISTINCT period IS NULL FROM staged ORDER BY 1")
    if len(passes) > 1:
        execute_sql(f"{_OVERLAY_UNDATED_ROWS} AND {_HAS_NO_LATER_RETURN}")
    elif all_new:
        return execute_sql(_INSERT_RETURNS, parameters)
    return sum(
        fetch_rows(_MERGE_RETURNS, parameters | {"is_undated": is_undated})[0][0]
        for (is_undated,) in passes
    )


def build_new_returns_query() -> str:
    """Return a query for the returns that the staged rows would give firms that have none.

    Its columns are `reference`, `period`, `figure_ids` and `amounts`. `staged` is modified.
    """
    execute_sql(_OVERLAY_UNDATED_ROWS)
    return f"""
        SELECT reference, coalesce(period, '{UNDATED}') AS period, figure_ids, amounts FROM (
            SELECT *, count(period) OVER (PARTITION BY reference) AS dated_count
            FROM staged WHERE figure_ids IS NOT NULL
        ) AS with_figures WHERE period IS NOT NULL OR dated_count = 0
    """
