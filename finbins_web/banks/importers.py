"""Banks' filings: the file's columns, the check of its units, and the merge that the API shares."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import polars as pl
from django.db import connection, transaction

from classifier.banks.config import VARIABLES
from finbins_web.banks.models import Bank
from finbins_web.core.exceptions import InvalidInputError
from finbins_web.core.locks import AdvisoryLock, acquire_transaction_lock
from finbins_web.core.sql import execute_sql, fetch_rows
from finbins_web.features.bank_variables import AMOUNT_COLUMNS
from finbins_web.register.importers import Importer, ImportResult, InputFile
from finbins_web.tables.schema import (
    BooleanType,
    Column,
    ColumnMapping,
    FileSchema,
    NumberType,
    PeriodType,
    ReferenceType,
    SampleRows,
    TextType,
    normalize_header,
)
from finbins_web.tables.services import copy_frame

_BANKS = "(banks|creditinstitutions)"
# The amounts' headers in statements and vendors' data, as patterns for `normalize_header`.
_HEADER_PATTERNS = {
    "total_assets": "assets|balancesheettotal",
    "net_loans": "(net|total)?(customer)?loans((and)?(advances|leases))?(tocustomers)?(net)?",
    "securities": "(total|investment)securities",
    "interbank_assets": f"(loans(andadvances)?to|duefrom){_BANKS}|interbank(loans|lending)",
    "trading_assets": "(financial)?assetsheldfortrading|tradingsecurities",
    "customer_deposits": "(total)?(customer)?deposits(fromcustomers)?|duetocustomers",
    "wholesale_debt": "debtsecurities(issued|inissue)|wholesalefunding",
    "interbank_liabilities": f"(deposits(from|by)|dueto){_BANKS}|interbank(deposits|borrowing)",
    "equity": "(total)?(shareholders|stockholders)?equity",
    "net_interest_income": "nii|netinterestrevenue",
    "fee_income": "net(fees?(and)?commissions?|fees?|commissions?)(income)?",
    "trading_income": "(net)?trading(income|revenue)",
    "other_income": "otheroperatingincome",
    "assets_under_management": "aum",
    "net_income": "netprofit|profitaftertax|profitfortheyear",
}
_SCALE_PATTERNS = {
    "thousands": "k|th|000s?|thousands?",
    "millions": "m|mn|mil|millions?",
    "billions": "bn|billions?",
}
_CURRENCY = "eur|usd|gbp|chf"
_UNIT = f"(in)?({_CURRENCY})?({'|'.join(_SCALE_PATTERNS.values())})?({_CURRENCY})?"
_ID = Column(
    "bank_id",
    ReferenceType(),
    ("id", "lei", "idrssd"),
    True,
    "rssd(id)?|leicode|bank(code|number)|bic",
)
_NAME = Column(
    "name", TextType(), ("bank_name",), header_pattern="bank|(institution|company|entity)(name)?"
)
_FILING_FIELDS = ("parent_id", "specialised", *AMOUNT_COLUMNS)
_NO_PARENT_MARKERS = ("0", "-", "none", "n/a", "na", "null", "nan")


def _fall_back_to_name_as_id(schema: FileSchema, sample_rows: SampleRows) -> FileSchema:
    """If the file has no id column, read its name column as `bank_id`."""
    if any(map(_ID.match_header, sample_rows)):
        return schema
    id_column = replace(_ID, header_pattern=f"(bank)?name|{_NAME.header_pattern}")
    return replace(schema, columns=[id_column, *schema.columns[1:]])


def _make_amount_column(name: str) -> Column:
    pattern = f"({normalize_header(name)}|{_HEADER_PATTERNS.get(name, name)}){_UNIT}"
    return Column(name, NumberType(), header_pattern=pattern)


BANK_FILE_SCHEMA = FileSchema(
    [
        _ID,
        Column(
            "year",
            PeriodType(),
            ("period", "date", "fiscal_year"),
            True,
            "fy|(financial|report(ing)?|closing)(year|date|period)|yearend",
        ),
        _NAME,
        Column("country", TextType(100), ("country_code",)),
        Column("parent_id", ReferenceType(), ("parent",)),
        Column("specialised", BooleanType(), ("specialized",)),
        *map(_make_amount_column, AMOUNT_COLUMNS),
    ],
    key=("bank_id", "year"),
    adapter=_fall_back_to_name_as_id,
)


class BankImporter(Importer):
    kind, title = "banks", "Banks and their yearly financials"

    def import_file(self, file: InputFile) -> ImportResult:
        with file.open_table(BANK_FILE_SCHEMA) as table:
            roles = {column.role for column in table.columns}
            _validate_amount_headers(table.columns, file.name)
            counts = merge_filings(map(normalize_filings, table.iter_batches()))
            missing = ", ".join(name for name in VARIABLES if name not in roles)
            note = f"It has no column for {missing}. --column ROLE=HEADER names one."
            return table.build_result(counts, note if missing else "")


def _validate_amount_headers(columns: Sequence[ColumnMapping], file_name: str) -> None:
    """Reject a file whose headers show that its amounts cannot be divided by its total assets."""
    headers = {column.role: column.header for column in columns if column.role in AMOUNT_COLUMNS}
    if "total_assets" not in headers:
        raise InvalidInputError(
            f"{file_name} has no column for total_assets. "
            "Name it with --column total_assets=HEADER. Nothing was imported."
        )
    header_by_unit = {_infer_unit(header): header for header in headers.values()}
    header_by_unit.pop(None, None)
    if len(header_by_unit) > 1 or "percent" in header_by_unit:
        units = " and ".join(f'"{header}" in {unit}' for unit, header in header_by_unit.items())
        raise InvalidInputError(
            f"{file_name} gives {units}. Give amounts, all in one unit. Nothing was imported."
        )


def _infer_unit(header: str) -> str | None:
    if "%" in header:
        return "percent"
    for scale, pattern in _SCALE_PATTERNS.items():
        if re.search(rf"([\W_]|{_CURRENCY})({pattern})[\W_]*({_CURRENCY})?\W*$", header.lower()):
            return scale
    return None


def normalize_filings(rows: pl.DataFrame) -> pl.DataFrame:
    """Give validated `rows` every filing column. A null leaves the stored value unchanged."""
    if "parent_id" in rows:
        parent = pl.col("parent_id")
        is_marker = parent.str.to_lowercase().is_in(_NO_PARENT_MARKERS)
        has_parent = (parent != pl.col("bank_id")) & ~is_marker
        rows = rows.with_columns(pl.when(has_parent).then(parent).otherwise(pl.lit("")))
    fields = ("name", "country", *_FILING_FIELDS)
    rows = rows.with_columns(pl.lit(None).alias(field) for field in fields if field not in rows)
    return rows.select("line", "bank_id", pl.col("year").dt.year(), *fields).with_columns(
        pl.col("name", "parent_id").cast(pl.String),
        pl.col("country").cast(pl.String).str.to_uppercase(),
        pl.col("specialised").cast(pl.Boolean),
        pl.col(AMOUNT_COLUMNS).cast(pl.Float64),
    )


@transaction.atomic
def merge_filings(batches: Iterable[pl.DataFrame]) -> dict[str, int]:
    """Insert or update banks and filings from normalized `batches`, and return the counts."""
    acquire_transaction_lock(AdvisoryLock.BANK_FILINGS)
    fields = ", ".join(_FILING_FIELDS)
    execute_sql(f"""
        CREATE TEMP TABLE staged_filings AS
        SELECT 0::bigint AS line, reference AS bank_id, year, name, country, {fields}
        FROM banks_bank, banks_filing LIMIT 0
    """)
    with connection.cursor() as cursor:
        for batch in batches:
            copy_frame(cursor, "staged_filings", batch)
    execute_sql("ANALYZE staged_filings")
    _reject_duplicate_years()
    new_bank_count = _upsert_banks()
    old_values = ", ".join(f"old.{field}" for field in _FILING_FIELDS)
    new_values = ", ".join(f"coalesce(excluded.{field}, old.{field})" for field in _FILING_FIELDS)
    [(changed_count, bank_count, row_count)] = fetch_rows(f"""
        WITH changed AS (
            INSERT INTO banks_filing AS old (bank_id, year, {fields})
            SELECT bank.id, year, {fields}
            FROM staged_filings AS staged JOIN banks_bank AS bank ON bank.reference = staged.bank_id
            ORDER BY bank.id, year
            ON CONFLICT (bank_id, year) DO UPDATE SET ({fields}) = ({new_values})
            WHERE ({new_values}) IS DISTINCT FROM ({old_values})
            RETURNING bank_id
        ), revised_banks AS (
            UPDATE banks_bank SET revision = revision + 1 WHERE id IN (SELECT bank_id FROM changed)
        )
        SELECT (SELECT count(*) FROM changed), count(DISTINCT bank_id), count(*) FROM staged_filings
    """)
    execute_sql("DROP TABLE staged_filings")
    if changed_count > 1000:
        execute_sql("ANALYZE banks_bank, banks_filing")
    return {
        "rows": row_count,
        "banks": bank_count,
        "new_banks": new_bank_count,
        "new_or_changed_filings": changed_count,
    }


def _reject_duplicate_years() -> None:
    for reference, year, first_line, last_line in fetch_rows("""
        SELECT bank_id, year, min(line), max(line) FROM staged_filings
        GROUP BY bank_id, year HAVING count(*) > 1 ORDER BY 3 LIMIT 1
    """):
        raise InvalidInputError(
            f'Lines {first_line} and {last_line} both give bank "{reference}" in {year}. '
            "Give one row a year, with the year-end balance sheet and the whole year's income. "
            "Nothing was imported."
        )


def _upsert_banks() -> int:
    """Keep each bank's latest non-empty name and country, and return the number of new banks."""
    staged_values = ", ".join(
        f"coalesce((array_agg({field} ORDER BY year DESC) FILTER (WHERE {field} > ''))[1], '')"
        for field in ("name", "country")
    )
    merged_values = ", ".join(
        f"CASE WHEN excluded.name_year >= old.name_year AND excluded.{field} > ''"
        f" OR old.{field} = '' THEN excluded.{field} ELSE old.{field} END"
        for field in ("name", "country")
    )
    merged_values += ", greatest(old.name_year, excluded.name_year)"
    previous_count = Bank.objects.count()
    execute_sql(f"""
        INSERT INTO banks_bank AS old (reference, name, country, name_year, revision)
        SELECT bank_id, {staged_values},
               coalesce(max(year) FILTER (WHERE name > '' OR country > ''), 0), 0
        FROM staged_filings GROUP BY bank_id ORDER BY bank_id
        ON CONFLICT (reference) DO UPDATE SET (name, country, name_year) = ({merged_values})
        WHERE (old.name, old.country, old.name_year) <> ({merged_values})
    """)
    return Bank.objects.count() - previous_count
