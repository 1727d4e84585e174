"""Read feature vectors and training sets as arrays, as of any time."""

import datetime
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import orjson
import sqlalchemy as sa
from numpy.typing import NDArray

from classifier.data import SIZE_FIGURE, FirmBatch
from finbins_web.core.sql import fetch_binary_rows, fetch_rows
from finbins_web.features.services import FIRM_IDS
from finbins_web.features.tables import FIGURE_COLUMNS, compile_sql, firms, vectors
from finbins_web.register.models import Feature, Scheme

# Accuracy plateaus well below this row count, while memory use keeps growing.
MAX_TRAINING_FIRMS = 1_000_000
_FETCH_BATCH_SIZE = 20_000

_TRAINING_CODES_SQL = """
    SELECT firm_id, code.code FROM (
        SELECT DISTINCT ON (firm_id) firm_id, code_id, source FROM register_codechange
        WHERE scheme_id = %(scheme)s AND created_at <= coalesce(%(as_of)s::timestamptz, 'infinity')
        ORDER BY firm_id DESC, id DESC
    ) AS latest_change
    JOIN register_code AS code ON code.id = code_id
    WHERE source <> 'model' AND NOT code.non_trading
    ORDER BY source <> 'coder', hashint8(firm_id), firm_id
    LIMIT %(max_firms)s
"""
_ACTIVE_WRITERS_SQL = """
    SELECT virtualtransaction FROM pg_locks
    WHERE relation IN ('register_codechange'::regclass, 'features.vectors'::regclass)
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND mode = 'RowExclusiveLock' AND pid <> pg_backend_pid()
"""


@dataclass(frozen=True)
class FeatureSelection:
    """The figures (by id) and categories to read."""

    figures: dict[int, str]
    categories: list[str]

    @classmethod
    def from_names(cls, figures: Collection[str], categories: Collection[str]) -> FeatureSelection:
        """Select the `figures` that exist in the register, in id order, and `categories`."""
        stored = Feature.objects.filter(kind=Feature.Kind.FIGURE, name__in=figures).order_by("pk")
        return cls(dict(stored.values_list("pk", "name")), list(categories))

    @classmethod
    def from_features(cls, features: Sequence[Feature]) -> FeatureSelection:
        """Select `features`, in their order."""
        return cls(
            {f.pk: f.name for f in features if f.kind == Feature.Kind.FIGURE},
            [f.name for f in features if f.kind == Feature.Kind.CATEGORY],
        )


@dataclass(frozen=True)
class FeatureVectors:
    """Firms in order of id, each with the revision that was read."""

    ids: list[int]
    revisions: list[int]
    firms: FirmBatch


def build_packed_columns(figures: Any) -> list[sa.ColumnElement[bytes]]:
    """Select the `FIGURE_COLUMNS` of `figures` in binary format, without the 20-byte header."""
    start = sa.literal_column("21", sa.Integer)
    return [sa.func.substring(sa.func.array_send(figures[name]), start) for name in FIGURE_COLUMNS]


@cache
def _build_read_sql() -> str:
    as_of = sa.bindparam("as_of", type_=sa.DateTime(timezone=True))
    vector = (
        sa.select(vectors)
        .where(vectors.c.firm_id == firms.c.id)
        .where(vectors.c.known_from <= sa.func.coalesce(as_of, sa.literal_column("'infinity'")))
        .order_by(vectors.c.revision.desc())
        .limit(sa.literal_column("1"))
        .lateral()
    )
    attributes = [
        *vector.c["name", "description"],
        sa.cast(vector.c.categories, sa.Text),
        *vector.c["permissions", "size"],
    ]
    return compile_sql(
        sa.select(
            firms.c.id,
            vector.c.revision,
            firms.c.reference,
            *attributes,
            *build_packed_columns(vector.c),
        )
        .select_from(firms.join(vector, sa.true()))
        .where(firms.c.id == sa.any_(FIRM_IDS))
        .order_by(firms.c.id)
    )


def read_vectors(
    firm_ids: Sequence[int], selection: FeatureSelection, as_of: datetime.datetime | None = None
) -> FeatureVectors:
    """Return the vectors of `firm_ids` as of `as_of` (default: now), with `selection`'s features.

    A firm with no vector at that time is omitted. The last figure column is the firm's size.
    """
    ids = sorted(firm_ids)
    shape = (3, len(ids), len(selection.figures) + 1)
    figures = np.full(shape, np.nan, np.float32)
    attributes: list[tuple[Any, ...]] = []
    for start in range(0, len(ids), _FETCH_BATCH_SIZE):
        rows = fetch_binary_rows(
            _build_read_sql(), {"ids": ids[start : start + _FETCH_BATCH_SIZE], "as_of": as_of}
        )
        unpack_figures(
            [row[8:] for row in rows], list(selection.figures), figures[:, len(attributes) :]
        )
        attributes += [row[:8] for row in rows]
    read_ids, revisions, references, names, descriptions, categories, permissions, sizes = (
        map(list, zip(*attributes, strict=True)) if attributes else ([] for _ in range(8))
    )
    latest, means, changes = figures[:, : len(attributes)]
    latest[:, -1] = means[:, -1] = np.array(sizes, np.float64)
    values = [orjson.loads(text) for text in categories] if selection.categories else []
    columns = {name: [firm.get(name) for firm in values] for name in selection.categories}
    figure_names = [*selection.figures.values(), SIZE_FIGURE]
    return FeatureVectors(
        read_ids,
        revisions,
        FirmBatch(
            references,
            names,
            descriptions,
            columns,
            figure_names,
            latest,
            means,
            changes,
            permissions,
        ),
    )


def unpack_figures(
    rows: Sequence[Sequence[bytes | None]],
    figure_ids_by_column: list[int],
    out: NDArray[np.float32],
) -> None:
    """Scatter `rows` of `build_packed_columns` into `out`.

    `out` has shape (3, n_firms, n_figures): latest values, means and changes. Cells without a value
    are not written.
    """
    if not rows or not figure_ids_by_column:
        return
    figure_ids, *blocks = zip(*rows, strict=True)

    def decode_elements(arrays: Sequence[bytes | None], dtype: str) -> NDArray[Any]:
        joined = b"".join(filter(None, arrays))
        return np.frombuffer(joined, [("length", ">i4"), ("value", dtype)])["value"]

    cell_figure_ids = decode_elements(figure_ids, ">i4")
    cell_rows = np.repeat(np.arange(len(rows)), [len(packed or b"") // 8 for packed in figure_ids])
    column_by_figure_id = np.full(
        max(max(figure_ids_by_column), cell_figure_ids.max(initial=0)) + 1, -1
    )
    column_by_figure_id[figure_ids_by_column] = np.arange(len(figure_ids_by_column))
    cell_columns = column_by_figure_id[cell_figure_ids]
    for block_index, arrays in enumerate(blocks):
        has_array = np.array([packed is not None for packed in arrays])[cell_rows]
        row_indices, column_indices = cell_rows[has_array], cell_columns[has_array]
        is_selected = column_indices >= 0
        out[block_index, row_indices[is_selected], column_indices[is_selected]] = decode_elements(
            arrays, ">f8"
        )[is_selected]
        if block_index == 0:
            out[1, : len(rows)] = out[0, : len(rows)]


@dataclass(frozen=True)
class TrainingSet:
    """Firms in order of id, with their codes."""

    ids: list[int]
    firms: FirmBatch
    codes: list[str]


def get_snapshot_time() -> datetime.datetime:
    """Return the current time, once all transactions with earlier timestamps have ended."""
    [(now,)] = fetch_rows("SELECT clock_timestamp()")
    writers = set(fetch_rows(_ACTIVE_WRITERS_SQL))
    while writers := writers & set(fetch_rows(_ACTIVE_WRITERS_SQL)):
        time.sleep(0.05)
    return now


def read_training_set(
    scheme: Scheme,
    selection: FeatureSelection,
    as_of: datetime.datetime | None = None,
    max_firms: int = MAX_TRAINING_FIRMS,
) -> TrainingSet:
    """Return the firms that a coder or source had coded in `scheme` at `as_of` (default: now).

    Above `max_firms`, keep those that coders decided and a deterministic sample of the rest.
    """
    code_by_firm_id = dict(
        fetch_rows(
            _TRAINING_CODES_SQL, {"scheme": scheme.pk, "as_of": as_of, "max_firms": max_firms}
        )
    )
    vectors = read_vectors(list(code_by_firm_id), selection, as_of)
    return TrainingSet(
        vectors.ids, vectors.firms, [code_by_firm_id[firm_id] for firm_id in vectors.ids]
    )
