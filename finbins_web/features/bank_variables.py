"""A bank's thirteen variables, in SQL: ratios of its mean amounts over some years.

Each query selects `bank_id`, `year` (the last of the years), `years` (those filed), `total_assets`
(their mean), `variables`, `consumer_share`, and the latest `parent_id` and `specialised`. A
variable is null when a filing leaves it empty, or when its total is not above zero.
"""

from functools import cache, reduce
from operator import add
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, JSONB, aggregate_order_by, array

from classifier.banks.config import INCOME, VARIABLES
from finbins_web.features.tables import compile_sql

CONSUMER_LOANS = ("credit_card_loans", "other_consumer_loans")
AMOUNT_COLUMNS = ("total_assets", *VARIABLES, *CONSUMER_LOANS, "net_income")

_COLUMN_TYPES: dict[str, Any] = {
    "bank_id": sa.BigInteger,
    "year": sa.Integer,
    "parent_id": sa.Text,
    "specialised": sa.Boolean,
    **dict.fromkeys(AMOUNT_COLUMNS, sa.Double),
}
_BANK_IDS = sa.bindparam("ids", type_=ARRAY(sa.BigInteger))
_SPAN = sa.bindparam("span", type_=sa.Integer)
_LAST_YEAR = sa.bindparam("last", type_=sa.Integer)


def _create_columns() -> list[sa.ColumnClause[Any]]:
    return [sa.column(name, sql_type) for name, sql_type in _COLUMN_TYPES.items()]


filings = sa.table("banks_filing", *_create_columns())


def _select_variables(rows: sa.FromClause, last_year: sa.ColumnElement[int]) -> sa.Select:
    zero, epsilon, first = (sa.literal_column(text, sa.Double) for text in ("0", "1e-9", "1"))

    def sum_amounts(*names: str) -> sa.ColumnElement[float]:
        # In a fixed order, so that the order of a file's rows cannot change the last digit.
        amount = reduce(add, (sa.func.coalesce(rows.c[name], zero) for name in names))
        return sa.func.sum(aggregate_order_by(amount, rows.c.year), type_=sa.Double)

    def is_complete(name: str) -> sa.ColumnElement[bool]:
        return sa.func.count(rows.c[name]) == sa.func.count()

    def select_latest(name: str) -> sa.Label[Any]:
        newest_first = aggregate_order_by(rows.c[name], rows.c.year.desc())
        values = sa.func.array_agg(newest_first).filter(rows.c[name].is_not(None))
        return sa.Grouping(values)[first].label(name)

    assets = sa.case(
        (
            is_complete("total_assets") & (sum_amounts("total_assets") > epsilon),
            sum_amounts("total_assets"),
        )
    )
    income = sa.case((sum_amounts(*INCOME) > epsilon, sum_amounts(*INCOME)))
    ratios = [
        sa.case((is_complete(name), sum_amounts(name) / (income if name in INCOME else assets)))
        for name in VARIABLES
    ]
    return (
        sa.select(
            rows.c.bank_id,
            last_year.label("year"),
            sa.func.array_agg(aggregate_order_by(rows.c.year, rows.c.year)).label("years"),
            (assets / sa.func.count()).label("total_assets"),
            array(ratios).label("variables"),
            (sum_amounts(*CONSUMER_LOANS) / assets).label("consumer_share"),
            select_latest("parent_id"),
            select_latest("specialised"),
        )
        .where(rows.c.year <= last_year, rows.c.year > last_year - _SPAN)
        .group_by(rows.c.bank_id)
    )


def _select_yearly_variables(rows: sa.FromClause) -> sa.Select:
    last_filing = rows.alias("last_filing")
    return (
        _select_variables(rows, last_filing.c.year)
        .where(last_filing.c.bank_id == rows.c.bank_id)
        .group_by(last_filing.c.year)
    )


@cache
def build_period_variables_sql() -> str:
    """Return SQL for every bank over the `span` years up to `last`, its two parameters."""
    return compile_sql(_select_variables(filings, _LAST_YEAR))


@cache
def build_yearly_variables_sql() -> str:
    """Return SQL for the banks `ids`, over the `span` years up to each year that they filed."""
    return compile_sql(
        _select_yearly_variables(filings).where(filings.c.bank_id == sa.any_(_BANK_IDS))
    )


@cache
def build_merger_variables_sql() -> str:
    """Return the yearly SQL for the sum of the banks `ids`, in the years that all of them filed."""
    count = sa.func.count()
    sums = [
        sa.case((sa.func.count(filings.c[name]) == count, sa.func.sum(filings.c[name]))).label(name)
        for name in AMOUNT_COLUMNS
    ]
    null_columns = [
        sa.cast(sa.null(), _COLUMN_TYPES[name]).label(name) for name in ("parent_id", "specialised")
    ]
    merged = (
        sa.select(
            sa.func.min(filings.c.bank_id).label("bank_id"), filings.c.year, *sums, *null_columns
        )
        .where(filings.c.bank_id == sa.any_(_BANK_IDS))
        .group_by(filings.c.year)
        .having(count == sa.func.cardinality(_BANK_IDS))
    )
    return compile_sql(_select_yearly_variables(merged.cte("merged")))


@cache
def build_unstored_variables_sql() -> str:
    """Return the yearly SQL for the parameter `filings`, a JSON array of filings."""
    records = sa.func.jsonb_to_recordset(sa.bindparam("filings", type_=JSONB))
    unstored = records.table_valued(*_create_columns()).render_derived(with_types=True)
    return compile_sql(_select_yearly_variables(sa.select(unstored).cte("unstored")))
