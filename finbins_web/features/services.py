"""Derive each firm's feature vector from its survey returns, in SQL."""

from collections.abc import Sequence
from functools import cache

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, aggregate_order_by, insert

from finbins_web.core.sql import execute_sql, fetch_rows
from finbins_web.features.tables import (
    FIGURE_COLUMNS,
    FIRM_COLUMNS,
    compile_sql,
    firms,
    returns,
    vectors,
)

FIRM_IDS = sa.bindparam("ids", type_=ARRAY(sa.BigInteger))


def build_figures_subquery(firm_returns: sa.Select) -> sa.FromClause:
    """Return a lateral subquery of one firm's `FIGURE_COLUMNS`.

    `firm_returns` selects the firm's returns as (period, figure_ids, amounts). A figure's latest
    value is its last non-empty one, and its change is that value minus the previous one.
    """
    survey_return = firm_returns.subquery()
    return_count = firm_returns.with_only_columns(sa.func.count()).scalar_subquery()
    one, two = sa.literal_column("1", sa.Integer), sa.literal_column("2", sa.Integer)
    null_array = sa.cast(sa.null(), ARRAY(sa.Double))
    # One return needs no unpacking, which is most of the cost.
    from_one_return = sa.select(
        survey_return.c.figure_ids,
        survey_return.c.amounts.label("latest"),
        null_array.label("means"),
        null_array.label("changes"),
    ).where(return_count == one)

    cells = sa.func.unnest(survey_return.c.figure_ids, survey_return.c.amounts).table_valued(
        "id", "amount"
    )
    cell = cells.render_derived().lateral()
    newest_first = sa.func.array_agg(
        aggregate_order_by(cell.c.amount, survey_return.c.period.desc()), type_=ARRAY(sa.Double)
    )
    figure = (
        sa.select(
            cell.c.id, newest_first.label("amounts"), sa.func.avg(cell.c.amount).label("mean")
        )
        .select_from(survey_return.join(cell, sa.true()))
        .group_by(cell.c.id)
        .subquery()
    )
    latest = figure.c.amounts[one]
    change = sa.func.coalesce(latest - figure.c.amounts[two], sa.literal_column("'NaN'"))
    # One aggregate node feeds all four arrays, so their elements align in any row order.
    arrays = [sa.func.array_agg(part) for part in (figure.c.id, latest, figure.c.mean, change)]
    from_many_returns = sa.select(*arrays).where(return_count > one).having(sa.func.count() >= one)
    return sa.union_all(from_one_return, from_many_returns).lateral("figures")


def _build_stale_condition() -> sa.ColumnElement[bool]:
    return ~sa.exists().where(
        vectors.c.firm_id == firms.c.id, vectors.c.revision == firms.c.revision
    )


@cache
def _build_refresh_sql() -> str:
    firm_returns = (
        sa.select(returns.c.period, returns.c.figure_ids, returns.c.amounts)
        .where(returns.c.firm_id == firms.c.id, returns.c.superseded_at.is_(None))
        .correlate(firms)
    )
    figures = build_figures_subquery(firm_returns)
    now = sa.select(sa.func.clock_timestamp()).scalar_subquery()
    rows = (
        sa.select(firms.c.id, firms.c.revision, now, *firms.c[FIRM_COLUMNS], *figures.c)
        .select_from(firms.outerjoin(figures, sa.true()))
        .where(firms.c.id == sa.any_(FIRM_IDS), _build_stale_condition())
        .order_by(firms.c.id)
    )
    columns = ["firm_id", "revision", "known_from", *FIRM_COLUMNS, *FIGURE_COLUMNS]
    return compile_sql(insert(vectors).from_select(columns, rows).on_conflict_do_nothing())


def refresh_features(firm_ids: Sequence[int]) -> int:
    """Insert a vector for each of `firm_ids` whose revision has none. Return the row count."""
    return execute_sql(_build_refresh_sql(), {"ids": list(firm_ids)})


def build_stale_features_sql() -> str:
    """Return SQL that selects the ids of firms whose current revision has no vector."""
    return compile_sql(sa.select(firms.c.id).where(_build_stale_condition()))


def refresh_features_in_range(first: int, last: int) -> int:
    """Refresh the firms with ids from `first` to `last`, inclusive. Return the row count."""
    rows = fetch_rows(
        f"SELECT id FROM ({build_stale_features_sql()}) AS stale"
        " WHERE id BETWEEN %(first)s AND %(last)s",
        {"first": first, "last": last},
    )
    return refresh_features([firm_id for (firm_id,) in rows])
