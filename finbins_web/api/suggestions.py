"""The results that firms would get if they were new to the register. Nothing is stored.

Each web process caches the live model, and a thread loads it before a request needs it.
"""

import gc
import logging
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, make_dataclass
from functools import cache, cached_property, lru_cache
from itertools import batched, repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
import sqlalchemy as sa
from django.db import DatabaseError, connection
from django.urls import resolve
from numpy.typing import NDArray
from sqlalchemy.dialects.postgresql import ARRAY

from classifier.data import SIZE_FIGURE, FirmBatch
from finbins_web.api import limits
from finbins_web.api.limits import MAX_BATCH_SIZE
from finbins_web.api.problems import ApiError
from finbins_web.api.results import (
    FirmResult,
    apply_annotations,
    build_annotations,
    serialize_suggestions,
)
from finbins_web.api.validation import (
    ModelFeatures,
    ValidatedBatch,
    get_item_list,
    get_model_features,
    validate_items,
)
from finbins_web.core.sql import fetch_binary_rows
from finbins_web.features.selectors import build_packed_columns, unpack_figures
from finbins_web.features.services import build_figures_subquery
from finbins_web.features.tables import compile_sql
from finbins_web.pipeline.selectors import RANKS
from finbins_web.register.models import Scheme
from finbins_web.register.schemes import SchemeIndex, get_code_type, get_scheme_index
from finbins_web.register.schemes.builder import normalize_code
from finbins_web.register.services.firms import combine_rows
from finbins_web.review.state import NewFirmState, get_new_firm_status
from finbins_web.scoring.models import ModelVersion
from finbins_web.scoring.services import calibrate_error_probabilities
from finbins_web.scoring.storage import load_model
from finbins_web.tables.schema import FIGURE, CodeType

if TYPE_CHECKING:
    from classifier import RegisterCoder

_WARMUP_RETRY_DELAY = 60  # Seconds.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LiveModel:
    """The live version, with all that a request needs from the database to use it."""

    version: ModelVersion
    model: RegisterCoder
    features: ModelFeatures
    scheme_index: SchemeIndex
    code_type: CodeType
    expires_at: float  # By `time.monotonic`.

    def get_display_code(self, code: str) -> str:
        """Return `code` as the scheme displays it: an own scheme with 64.19 accepts 6419 too."""
        if code in self.scheme_index.ids:
            return code
        return self._codes_by_normalized_code.get(normalize_code(code), code)

    @cached_property
    def _codes_by_normalized_code(self) -> dict[str, str]:
        return {normalize_code(code): code for code in self.scheme_index.ids}


_cached_model: LiveModel | None = None


def get_live_model() -> LiveModel:
    """Return the model that was live within the last `CACHE_TTL`. Raises a 409 if there is none."""
    global _cached_model
    now = time.monotonic()  # Before the query, so that a slow query cannot extend the TTL.
    if _cached_model and now < _cached_model.expires_at:
        return _cached_model
    version = ModelVersion.get_live(Scheme.get_current())
    if not version:
        raise ApiError(409, "No model has been trained yet. Run: finbins train")
    _cached_model = LiveModel(
        version=version,
        model=load_model(version),
        features=get_model_features(version),
        scheme_index=get_scheme_index(version.scheme),
        code_type=get_code_type(version.scheme),
        expires_at=now + limits.CACHE_TTL,
    )
    return _cached_model


def compute_suggestions(body: Any) -> list[FirmResult]:
    """Return one result per item of `body["firms"]`, in request order."""
    items = get_item_list(body, "firms", MAX_BATCH_SIZE)
    live = get_live_model()
    batch = validate_items(items, live.code_type)
    results: dict[str, FirmResult] = {}
    if batch.rows.height:
        firms, rows = _build_firm_batch(batch, live)
        results = dict(zip(firms.references, _predict_results(firms, rows, live), strict=True))
    return apply_annotations(build_annotations(batch, live.features), results)


def _build_firm_batch(batch: ValidatedBatch, live: LiveModel) -> tuple[FirmBatch, pl.DataFrame]:
    """Return the model's input, and the matching frame of one row per firm."""
    rows = batch.rows
    # The model's name of each column that it uses.
    figure_names: dict[str, str] = {}
    category_names: dict[str, str] = {}
    row_columns = set(rows.columns)
    for column, key in batch.feature_names.keys_by_column.items():
        if column in row_columns and (name := live.features.get(key)):
            (figure_names if column.startswith(FIGURE) else category_names)[column] = name
    figure_columns = list(figure_names)
    if "size" in row_columns:
        figure_names["size"] = SIZE_FIGURE

    # Latest values, means and changes. With one row, the mean is the value and there is no change.
    firm_count = rows["firm_id"].n_unique()
    figures = np.full((3, firm_count, len(figure_names)), np.nan, np.float32)
    if firm_count < rows.height:
        with combine_rows(rows, figure_columns) as rows:
            values = {"references": rows["firm_id"].to_list()}
            arrays = fetch_binary_rows(_compile_preview_figures_query(), values)
        unpack_figures(arrays, list(range(len(figure_columns))), figures)
        if "size" in figure_names:
            figures[:2, :, -1] = rows["size"].to_numpy()
    elif figure_names:
        figures[:2] = rows[list(figure_names)].to_numpy()

    firms = FirmBatch(
        references=rows["firm_id"].to_list(),
        names=[name or "" for name in _get_column(rows, "name")],
        descriptions=[description or "" for description in _get_column(rows, "description")],
        categories={name: rows[column].to_list() for column, name in category_names.items()},
        figure_names=list(figure_names.values()),
        latest=figures[0],
        means=figures[1],
        changes=figures[2],
        permissions=[()] * firm_count,
    )
    return firms, rows


@cache
def _compile_preview_figures_query() -> str:
    """Return SQL that derives each firm's figures from the returns of `combine_rows`."""
    references = sa.func.unnest(sa.bindparam("references", type_=ARRAY(sa.Text)))
    firm = references.table_valued("reference", with_ordinality="ordinal").render_derived("firm")
    returns = sa.table(
        "preview_returns",
        sa.column("reference", sa.Text),
        sa.column("period", sa.Date),
        sa.column("figure_ids", ARRAY(sa.Integer)),
        sa.column("amounts", ARRAY(sa.Double)),
    )
    figures = build_figures_subquery(
        sa.select(*returns.c["period", "figure_ids", "amounts"])
        .where(returns.c.reference == firm.c.reference)
        .correlate(firm)
    )
    query = sa.select(*build_packed_columns(figures.c)).select_from(
        firm.outerjoin(figures, sa.true())
    )
    return compile_sql(query.order_by(firm.c.ordinal))


def _predict_results(firms: FirmBatch, rows: pl.DataFrame, live: LiveModel) -> list[FirmResult]:
    """Return each firm's result, with the columns of `pipeline.selectors`, in `firms` order."""
    titles, firm_count = live.scheme_index.titles, len(firms)
    recorded_codes = [code and live.get_display_code(code) for code in _get_column(rows, "code")]
    non_trading = live.scheme_index.non_trading
    trading_codes = [None if code in non_trading else code for code in recorded_codes]
    predictions = live.model.predict_with_diagnostics(firms, trading_codes, include_levels=False)
    probabilities = _round_values(predictions.probabilities)
    ceased = list(map(bool, _get_column(rows, "ceased")))

    # The code in force is the recorded one, or else an automatic one.
    codes, code_sources, suspicions = np.full((3, firm_count), None)
    is_auto_coded = predictions.is_auto_codable & live.version.codes_new_firms
    if any(recorded_codes):
        codes[:] = recorded_codes
        is_recorded = codes.astype(bool)
        code_sources[is_recorded] = "source"
        is_auto_coded &= ~is_recorded
    codes[is_auto_coded], code_sources[is_auto_coded] = predictions.codes[is_auto_coded, 0], "model"
    suspicions[is_auto_coded] = _round_values(1 - probabilities[is_auto_coded, 0])

    states: Iterable[tuple[Any, ...]] = zip(code_sources, ceased, strict=True)
    if any(trading_codes):
        is_evaluated = np.array(trading_codes, object).astype(bool)
        error_probabilities = calibrate_error_probabilities(live.version, predictions)
        suspicions[is_evaluated] = _round_values(error_probabilities[is_evaluated])
        leaves = live.scheme_index.leaves
        states = map(
            NewFirmState,
            code_sources,
            ceased,
            is_evaluated.tolist(),
            # A register with its own scheme adds an unknown code as a leaf.
            [code in leaves or code not in titles for code in trading_codes],
            [code in leaves for code in predictions.codes[:, 0]],
            predictions.is_flagged.tolist(),
            predictions.is_anomaly.tolist(),
            strict=True,
        )
    statuses, case_kinds = zip(*map(_get_status, states), strict=True)

    top_k = probabilities.shape[1]
    top_codes, top_probabilities = (
        predictions.codes.ravel().tolist(),
        probabilities.ravel().tolist(),
    )
    suggestions = serialize_suggestions(top_codes, top_probabilities, titles)
    ranked_columns = {
        f"{name}_{rank}": values[rank - 1 :: top_k] if rank <= top_k else repeat(None)
        for rank in RANKS
        for name, values in (("code", top_codes), ("probability", top_probabilities))
    }
    return _transpose_columns(
        firm_id=firms.references,
        name=_get_column(rows, "name"),
        code=codes.tolist(),
        code_source=code_sources.tolist(),
        recorded_code=recorded_codes,
        status=statuses,
        **ranked_columns,
        confidence=_round_values(predictions.confidence).tolist(),
        suspicion=suspicions.tolist(),
        case=case_kinds,
        model_version=repeat(live.version.pk),
        ceased=ceased,
        description=_get_column(rows, "description"),
        code_title=map(titles.get, codes.tolist()),
        title_1=map(titles.get, top_codes[::top_k]),
        suggestions=batched(suggestions, top_k, strict=True),
        unknown_figures=repeat(()),
        unknown_categories=repeat(()),
    )


@cache
def _get_status(state: tuple[Any, ...]) -> tuple[str, str | None]:
    """Look up a plain tuple of the leading fields, which is cheaper to build than the class."""
    return get_new_firm_status(NewFirmState(*state))


def _transpose_columns(**columns: Iterable[Any]) -> list[dict[str, Any]]:
    """Return one dictionary per row of `columns`, for as many rows as the shortest one has.

    The dictionaries of a class's instances share their keys, which halves the time to build them.
    """
    return list(map(vars, map(_create_row_class(tuple(columns)), *columns.values(), strict=False)))


@cache
def _create_row_class(field_names: tuple[str, ...]) -> type:
    return make_dataclass("Row", field_names)


def _get_column(rows: pl.DataFrame, name: str) -> list[Any]:
    return rows[name].to_list() if name in rows else [None] * rows.height


def _round_values(values: NDArray[np.floating]) -> NDArray[np.float64]:
    return values.astype(np.float64).round(6)


def start_warmup_thread() -> None:
    """Start a thread that loads the live model now, and after each promotion."""
    threading.Thread(target=_poll_live_model, daemon=True).start()


def _poll_live_model() -> None:
    # Importing the views and the estimators takes a second, with or without a model.
    resolve("/healthz")
    from classifier import RegisterCoder, TextCoder  # noqa: F401

    gc.freeze()  # Otherwise a full collection scans those modules, and pauses requests for 0.1 s.
    while True:
        try:
            warm_model(get_live_model().model)
        except ApiError, DatabaseError:
            pass  # There is no model or no database, which requests report.
        except Exception:
            logger.exception("The live model could not be loaded.")
            time.sleep(_WARMUP_RETRY_DELAY)
        finally:
            connection.close()
        time.sleep(limits.CACHE_TTL)


@lru_cache(maxsize=1)
def warm_model(model: RegisterCoder) -> None:
    """Load all artifacts and kernels of `model`, once."""
    compute_suggestions({"firms": [{"firm_id": "1", "description": "Retail bank"}]})
    model.warm()
    gc.collect()  # The previous model has reference cycles, and would stay in memory.
