"""The temporary table `staged`, in which validated rows are repaired before they are merged.

Each repair returns a note for the user, which is empty if it changed nothing.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import polars as pl
from django.db import connection

from finbins_web.core.exceptions import InvalidInputError
from finbins_web.core.sql import execute_sql, fetch_rows
from finbins_web.register.models import Feature, Scheme
from finbins_web.register.schemes import get_or_create_code_ids
from finbins_web.register.services.features import get_or_create_features
from finbins_web.tables.formats.base import prefetch_batches
from finbins_web.tables.services import copy_frame, to_literals

CODE_ID_COLUMNS = ("code_id", "coder_code_id", "model_code_id")
_COLUMN_TYPES = {
    "line": "bigint",
    "reference": 'text COLLATE "C"',
    "period": "date",
    "name": "text",
    "description": "text",
    "size": "float8",
    "ceased": "boolean",
    "company_number": "text",
    "address": "text",
    "postcode": "text",
    "categories": "jsonb",
    "code_id": "int",
    "coder_code_id": "int",
    "model_code_id": "int",
    "uncodable": "boolean",
    "form_type": "text",
    "figure_ids": "int[]",
    "amounts": "float8[]",
}
_MAX_LISTED_FIRMS = 20
# Fewer firms than this are too small a sample to judge ids by names.
_MIN_NAMED_FIRMS = 20
_HAS_LEADING_ZERO = "reference >= '00' AND reference < '0:'"
_IS_UNKNOWN_FIRM = "NOT EXISTS (SELECT FROM register_firm WHERE reference = staged.reference)"


@dataclass
class StagedRows:
    """A summary of the table `staged`."""

    row_count: int = 0
    # The columns that the input had. The others are null.
    columns: set[str] = field(default_factory=set)
    figure_ids: list[int] = field(default_factory=list)


def stage_rows(batches: Iterable[pl.DataFrame], scheme: Scheme) -> StagedRows:
    """Fill `staged`, until the transaction ends, from `batches`, which have the same columns.

    New features, and new codes of the scheme `own`, are added to the register.
    """
    _reset_table()
    remaining = iter(batches)
    if (first_batch := next(remaining, None)) is None:
        return StagedRows()
    categories = _get_column_features(first_batch, Feature.Kind.CATEGORY)
    figures = _get_column_features(first_batch, Feature.Kind.FIGURE)
    category_names = {column: feature.name for column, feature in categories.items()}
    figure_ids = {column: feature.pk for column, feature in figures.items()}
    staged = StagedRows(figure_ids=list(figure_ids.values()))
    packed = (
        _pack_features(batch, category_names, figure_ids)
        for batch in chain([first_batch], remaining)
    )
    # Python validates and packs the next batch while PostgreSQL reads this one.
    for rows in prefetch_batches(packed):
        _copy_rows(_add_code_ids(rows, scheme) if "code" in rows.columns else rows, staged)
    # Autovacuum does not analyze temporary tables.
    execute_sql("ANALYZE staged (line, reference)")
    return staged


def stage_unstored_rows(
    rows: pl.DataFrame, category_columns: Sequence[str], figure_columns: Sequence[str]
) -> tuple[StagedRows, pl.Series]:
    """Like `stage_rows`, but add nothing to the register. Also return the distinct codes.

    A category's key is its column name, a figure's id is its index in `figure_columns`, and a
    code's id is its index in the returned codes.
    """
    _reset_table()
    codes = pl.Series(dtype=pl.String)
    if "code" in rows.columns:
        codes = rows["code"].drop_nulls().unique().sort()
        rows = rows.with_columns(code_id=pl.col("code").rank("dense") - 1)
    category_names = {column: column for column in category_columns}
    figure_ids = {column: index for index, column in enumerate(figure_columns)}
    staged = StagedRows(figure_ids=list(figure_ids.values()))
    _copy_rows(_pack_features(rows, category_names, figure_ids), staged)
    execute_sql("ANALYZE staged (line, reference, period)")
    return staged, codes


def pack_figures(figures: np.ndarray, figure_ids: list[int]) -> pl.DataFrame:
    """Return each row's `figure_ids` and `amounts` as a survey return stores them, or nulls.

    `figures` has shape (n_rows, len(figure_ids)), with NaN for an unanswered question.
    """
    rows, columns = np.nonzero(~np.isnan(figures))
    cells = {
        "row": rows,
        "figure_ids": np.array(figure_ids)[columns],
        "amounts": figures[rows, columns],
    }
    lists = pl.DataFrame(cells).set_sorted("row").group_by("row").agg(pl.all())
    all_rows = pl.DataFrame({"row": np.arange(len(figures))})
    return all_rows.join(lists, on="row", how="left", maintain_order="left").drop("row")


def derive_references() -> str:
    """Set each reference to a hash of the row's text, so that a repeated import adds no firm."""
    execute_sql("""
        UPDATE staged SET reference = derived.reference FROM (
            SELECT line, concat_ws(
                '-', 'f' || digest, nullif(row_number() OVER (PARTITION BY digest ORDER BY line), 1)
            ) AS reference
            FROM staged, left(encode(sha256(convert_to(
                ROW(name, description, company_number, address, postcode)::text, 'UTF8'
            )), 'hex'), 16) AS digest
        ) AS derived WHERE staged.line = derived.line
    """)
    execute_sql("ANALYZE staged (reference)")
    return (
        "The file has no firm_id, so each firm got one that is made from its text. "
        "A row whose text differs in a later file is another firm."
    )


def restore_leading_zeros(*, may_add_firms: bool) -> str:
    """Match the reference 7 to the register's 007, or 007 to its 7: spreadsheets drop zeros.

    If `may_add_firms`, the row could also be a new firm, and the firms' names decide.
    """
    if fetch_rows(f"SELECT FROM staged WHERE {_HAS_LEADING_ZERO} LIMIT 1"):
        # In a file that has both 007 and 7, they are different firms.
        join_condition = """
            firm.reference = ltrim(staged.reference, '0') AND staged.reference LIKE '0%'
            AND NOT EXISTS (SELECT FROM staged AS other WHERE other.reference = firm.reference)
        """
    elif fetch_rows(f"SELECT FROM register_firm WHERE {_HAS_LEADING_ZERO} LIMIT 1"):
        join_condition = (
            "ltrim(firm.reference, '0') = staged.reference AND firm.reference LIKE '0%'"
        )
    else:
        return ""
    matches = f"""
        SELECT line, staged.reference AS file_reference, firm.reference,
               lower(staged.name) = lower(nullif(firm.name, '')) AS has_same_name,
               count(*) OVER (PARTITION BY line) > 1 OR staged.reference <>
                   min(staged.reference) OVER (PARTITION BY firm.id) AS is_ambiguous
        FROM staged JOIN register_firm AS firm ON {join_condition}
        WHERE staged.reference ~ '^[0-9]+$' AND {_IS_UNKNOWN_FIRM}
    """
    first_match = fetch_rows(f"""
        SELECT line, file_reference, reference, is_ambiguous, bool_or(has_same_name) OVER ()
        FROM ({matches}) AS matches ORDER BY is_ambiguous DESC, line, reference LIMIT 1
    """)
    if not first_match:
        return ""
    # `any_name_matches` is None if no match has a name on both sides.
    [(line, file_reference, reference, is_ambiguous, any_name_matches)] = first_match
    if may_add_firms and any_name_matches is False:
        return ""
    if is_ambiguous or (may_add_firms and not any_name_matches):
        raise InvalidInputError(
            f'Line {line}: the firm "{file_reference}" may be the register\'s "{reference}", if a '
            "spreadsheet has dropped its zeros, or another firm. Save the references as text from "
            "the original, or give the firms' names too. Nothing was imported."
        )
    row_count = execute_sql(f"""
        UPDATE staged SET reference = matches.reference FROM ({matches}) AS matches
        WHERE staged.line = matches.line
    """)
    return (
        f"{row_count:,} of the references differ from the register's only in zeros that a "
        f'spreadsheet has dropped: "{file_reference}" was read as "{reference}".'
    )


def check_ids_against_names() -> None:
    """Reject ids that are not the register's, such as row numbers, if the names show it.

    They would duplicate every firm or overwrite other firms, and neither can be reverted.
    """
    sample = "SELECT DISTINCT reference, name FROM (SELECT * FROM staged LIMIT 1000) AS sample"
    prefix = "left(regexp_replace(lower({}.name), '^the |[[:punct:][:space:]]', '', 'g'), 3)"
    [(named_count, known_count, renamed_count)] = fetch_rows(f"""
        SELECT count(*), count(firm.id), count(*) FILTER (
            WHERE firm.name <> '' AND {prefix.format("firm")} <> {prefix.format("incoming")}
        )
        FROM ({sample}) AS incoming LEFT JOIN register_firm AS firm USING (reference)
        WHERE incoming.name <> ''
    """)
    if renamed_count >= max(_MIN_NAMED_FIRMS, 0.8 * known_count):
        cause = "have the ids of firms with other names"
    elif (
        named_count >= _MIN_NAMED_FIRMS
        and not known_count
        # In a small file, firms with existing names may well be new.
        and _has_half_as_many_firms_as_register()
        and _count_name_matches(sample) >= 0.8 * named_count
    ):
        cause = "are in the register already, under other ids"
    else:
        return
    raise InvalidInputError(
        f"Going by their names, most of the file's firms {cause}. Give the register's own ids, or "
        "confirm these with --column firm_id=HEADER. Nothing was imported."
    )


def drop_unknown_firms() -> tuple[int, str]:
    """Delete the staged rows of firms that the register lacks. Return their count and a note."""
    first_rows = fetch_rows(f"""
        WITH deleted AS (DELETE FROM staged WHERE {_IS_UNKNOWN_FIRM} RETURNING reference, line)
        SELECT reference, line, count(*) OVER () FROM deleted
        ORDER BY line LIMIT {_MAX_LISTED_FIRMS}
    """)
    if not first_rows:
        return 0, ""
    row_count = first_rows[0][2]
    references = ", ".join(f"{reference} (line {line})" for reference, line, _ in first_rows)
    return row_count, (
        f"{row_count:,} of the returns are for unknown firms and were left out: {references}"
        f"{' and others' * (row_count > _MAX_LISTED_FIRMS)}. Import those firms, then this file "
        "again."
    )


def drop_copied_titles(staged: StagedRows) -> str:
    """Clear descriptions that were looked up from the code, since they would leak the label."""
    if not {"description", "code_id"} <= staged.columns:
        return ""
    letters = "regexp_replace(lower({}), '[[:punct:][:space:][:digit:]]', '', 'g')"
    is_title = f"title <> '' AND {letters.format('description')} = {letters.format('title')}"
    [(copy_count, sample_size)] = fetch_rows(f"""
        SELECT count(*) FILTER (WHERE {is_title}), count(*)
        FROM (
            SELECT * FROM staged WHERE description <> '' AND code_id IS NOT NULL LIMIT 200
        ) AS sample JOIN register_code ON id = code_id
    """)
    # A few firms do describe themselves with the exact title.
    if copy_count < max(10, sample_size / 2):
        return ""
    # A reworded title is recognized by being identical for several firms with its code.
    dropped_count = execute_sql(f"""
        UPDATE staged SET description = NULL FROM register_code
        WHERE id = code_id AND ({is_title} OR (code_id, description) IN (
            SELECT code_id, description FROM staged
            GROUP BY code_id, description HAVING count(DISTINCT reference) > 1
        ))
    """)
    return (
        f"{dropped_count:,} descriptions only repeat the title of the firm's code, which would "
        "hide a wrong code, and were left out. --column description=HEADER keeps them."
    )


def _has_half_as_many_firms_as_register() -> bool:
    return not fetch_rows("""
        SELECT FROM register_firm OFFSET 2 * (SELECT count(DISTINCT reference) FROM staged) LIMIT 1
    """)


def _count_name_matches(sample_query: str) -> int:
    return fetch_rows(f"""
        SELECT count(DISTINCT incoming.reference) FROM ({sample_query}) AS incoming
        JOIN register_firm AS firm ON lower(firm.name) = lower(incoming.name)
    """)[0][0]


def _reset_table() -> None:
    columns = ", ".join(f"{name} {sql_type}" for name, sql_type in _COLUMN_TYPES.items())
    execute_sql(f"CREATE TEMP TABLE IF NOT EXISTS staged ({columns}) ON COMMIT DELETE ROWS")
    execute_sql("DELETE FROM staged")


def _copy_rows(rows: pl.DataFrame, staged: StagedRows) -> None:
    rows = rows.select(name for name in _COLUMN_TYPES if name in rows.columns)
    with connection.cursor() as cursor:
        copy_frame(cursor, "staged", rows)
    staged.row_count += rows.height
    staged.columns |= set(rows.columns)


def _get_column_features(rows: pl.DataFrame, kind: Feature.Kind) -> dict[str, Feature]:
    """Return the feature of each column of `kind`, in order of feature id."""
    columns = [column for column in rows.columns if column.startswith(f"{kind}:")]
    features = get_or_create_features(kind, [column.partition(":")[2] for column in columns])
    return dict(sorted(zip(columns, features, strict=True), key=lambda pair: pair[1].pk))


def _pack_features(
    batch: pl.DataFrame, category_names: Mapping[str, str], figure_ids: Mapping[str, int]
) -> pl.DataFrame:
    """Replace the category columns by one JSON object, and the figure columns by two arrays."""
    rows = batch.drop(*category_names, *figure_ids).rename({"firm_id": "reference"}, strict=False)
    if category_names:
        struct = pl.struct(pl.col(column).alias(name) for column, name in category_names.items())
        rows = rows.hstack(batch.select(categories=struct.struct.json_encode()))
    if figure_ids:
        figures = pack_figures(batch[list(figure_ids)].to_numpy(), list(figure_ids.values()))
        rows = rows.hstack(to_literals(figures))
    return rows


def _add_code_ids(rows: pl.DataFrame, scheme: Scheme) -> pl.DataFrame:
    is_export = "code_source" in rows.columns or "status" in rows.columns
    rows = _split_codes_by_source(rows) if is_export else rows.with_columns(code_id="code")
    columns = [column for column in CODE_ID_COLUMNS if column in rows.columns]
    codes = pl.concat([rows[column] for column in columns]).drop_nulls().unique().sort().to_list()
    code_ids = get_or_create_code_ids(scheme=scheme, codes=codes)
    return rows.with_columns(
        pl.col(*columns).replace_strict(code_ids, default=None, return_dtype=pl.Int32)
    )


def _split_codes_by_source(rows: pl.DataFrame) -> pl.DataFrame:
    """Keep the source of each code of an export, unless an automatic code has been edited."""

    def get_column(name: str) -> pl.Expr:
        return pl.col(name) if name in rows.columns else pl.lit(None, pl.String)

    code, status = pl.col("code"), get_column("status").str.to_lowercase()
    implied = status.replace_strict({"auto_coded": "model", "decided": "coder"}, default=None)
    source = get_column("code_source").str.to_lowercase().fill_null(implied)
    is_from_coder = source.eq_missing("coder")
    # A firm that waits to be rescored may show no suggestion, or a stale one.
    is_unedited = (code == get_column("code_1")).fill_null(True) | status.eq_missing("pending")
    is_from_model = source.eq_missing("model") & is_unedited
    is_not_from_source = is_from_coder | is_from_model | code.is_null()
    return rows.with_columns(
        code_id=pl.when(is_not_from_source).then(get_column("recorded_code")).otherwise(code),
        coder_code_id=pl.when(is_from_coder).then(code),
        model_code_id=pl.when(is_from_model).then(code),
        uncodable=status.eq_missing("uncodable") & code.is_null(),
    )
