"""Each firm's result (code, status and suggestions), for exports, the API and summaries."""

from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from finbins_web.core.exceptions import ConflictError
from finbins_web.core.sql import fetch_rows
from finbins_web.features.tasks import split_into_id_ranges
from finbins_web.register.models import Scheme
from finbins_web.register.schemes import get_scheme_index
from finbins_web.review.state import FIRM_STATUS

RANKS = range(1, 6)
# Each column's SQL expression and dtype. An Int32 column holds code ids.
ColumnSpecs = dict[str, tuple[str, type[pl.DataType]]]

_FIRMS_SQL = f"{FIRM_STATUS} AS firm"
_SUSPICION_SQL = """
    CASE WHEN firm.code_source = 'model'
             THEN 1 - firm.probabilities[array_position(firm.suggested_code_ids, firm.code_id)]
         WHEN firm.evaluated_code_id = firm.code_id THEN firm.suspicion
    END
"""
_RESULT_COLUMNS: ColumnSpecs = {
    "firm_id": ("firm.reference", pl.String),
    "name": ("nullif(firm.name, '')", pl.String),
    "code": ("firm.code_id", pl.Int32),
    "code_source": ("CASE WHEN firm.code_id IS NOT NULL THEN firm.code_source END", pl.String),
    "recorded_code": ("firm.recorded_code_id", pl.Int32),
    "status": ("firm.status", pl.String),
    **{
        name: column
        for rank in RANKS
        for name, column in {
            f"code_{rank}": (f"firm.suggested_code_ids[{rank}]", pl.Int32),
            f"probability_{rank}": (f"firm.probabilities[{rank}]", pl.Float64),
        }.items()
    },
    "confidence": ("firm.confidence", pl.Float64),
    "suspicion": (_SUSPICION_SQL, pl.Float64),
    "case": ("firm.case_kind", pl.String),
    "model_version": ("firm.version_id", pl.Int64),
    "ceased": ("firm.ceased", pl.Boolean),
    "description": ("nullif(firm.description, '')", pl.String),
}


def _fetch_frame(
    scheme: Scheme,
    columns: ColumnSpecs,
    tables: str,
    condition: str,
    parameters: Mapping[str, object],
) -> pl.DataFrame:
    """Return the rows in order of firm id, with code ids replaced by codes and titles added."""
    columns = {"id": ("firm.id", pl.Int64), **columns}
    expressions = ", ".join(sql for sql, _ in columns.values())
    query = f"SELECT {expressions} FROM {tables} WHERE {condition} ORDER BY firm.id"
    schema = {name: dtype for name, (_, dtype) in columns.items()}
    rows = pl.DataFrame(
        fetch_rows(query, {**parameters, "scheme": scheme.pk}), schema, orient="row"
    )
    index = get_scheme_index(scheme)
    codes = pl.col(pl.Int32).replace_strict(index.codes, default=None, return_dtype=pl.String)
    titles = {
        title: pl.col(name).replace_strict(index.titles, default=None, return_dtype=pl.String)
        for name, title in (("code", "code_title"), ("code_1", "title_1"))
        if name in columns
    }
    return rows.with_columns(codes, pl.col(pl.Float64).round(6)).with_columns(**titles).drop("id")


def iter_frames(
    scheme: Scheme,
    columns: ColumnSpecs,
    tables: str,
    condition: str,
    parameters: Mapping[str, object],
) -> Iterator[pl.DataFrame]:
    """Yield `columns` from `tables` where `condition` holds, one range of firm ids at a time.

    `tables` must define the alias `firm`. An empty register yields one empty frame.
    """
    id_ranges = split_into_id_ranges("SELECT id FROM register_firm") or [{"first": 0, "last": 0}]
    for id_range in id_ranges:
        in_range = f"firm.id BETWEEN %(first)s AND %(last)s AND {condition}"
        yield _fetch_frame(scheme, columns, tables, in_range, {**parameters, **id_range})


def get_results(scheme: Scheme, references: Sequence[str]) -> pl.DataFrame:
    """Return the results of the firms in `references`. Unknown references are skipped."""
    condition = "firm.reference = ANY(%(references)s::text[])"
    return _fetch_frame(
        scheme, _RESULT_COLUMNS, _FIRMS_SQL, condition, {"references": list(references)}
    )


def iter_results(scheme: Scheme) -> Iterator[pl.DataFrame]:
    """Yield every firm's result, one range of firm ids at a time."""
    return iter_frames(scheme, _RESULT_COLUMNS, _FIRMS_SQL, "true", {})


def count_statuses(scheme: Scheme) -> dict[str, int]:
    """Return the number of firms with each status, largest first."""
    query = f"SELECT firm.status, count(*) FROM {_FIRMS_SQL} GROUP BY 1 ORDER BY 2 DESC"
    return dict(fetch_rows(query, {"scheme": scheme.pk}))


def require_current_scheme() -> Scheme:
    """Return the current scheme, or raise `ConflictError` if the register has none."""
    if not (scheme := Scheme.get_current()):
        raise ConflictError("The register is empty. Start with: finbins import firms FILE")
    return scheme
