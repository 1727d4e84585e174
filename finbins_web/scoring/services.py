"""Score stored firms, save their suggestions, and assign automatic codes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from django.db import connection
from numpy.typing import NDArray

from finbins_web.core.locks import AdvisoryLock, acquire_transaction_lock
from finbins_web.core.sql import execute_sql, fetch_rows
from finbins_web.features.selectors import FeatureSelection, read_vectors
from finbins_web.register.models import CodeSource
from finbins_web.register.schemes import get_scheme_index
from finbins_web.register.services.codes import assign_codes
from finbins_web.register.services.firms import lock_firms
from finbins_web.scoring.models import ModelVersion
from finbins_web.scoring.state import FIRM_STATE
from finbins_web.scoring.storage import load_model
from finbins_web.scoring.successors import restrict_to_successors
from finbins_web.tables.services import copy_frame

if TYPE_CHECKING:
    from classifier.ensemble.model import Predictions

# A firm left uncoded while automatic coding was stopped is stale again after the restart.
STALE_SUGGESTIONS_SQL = f"""
    SELECT firm.id FROM {FIRM_STATE} AS firm
    WHERE NOT (firm.is_scored AND firm.version_id = %(version)s)
       OR (firm.code_id IS NULL AND firm.scored_at
           < (SELECT automatic_since FROM scoring_modelversion WHERE id = %(version)s))
"""

# Select (firm id, new code id) for automatic codes that change. If the top suggestion differs from
# the code, it replaces it when auto-codable, and otherwise the code is cleared. A code that was
# cleared by a withdrawal of its version is never assigned again.
_AUTOMATIC_CHANGES_SQL = f"""
    SELECT firm.id, CASE WHEN may_assign THEN firm.best_code_id END
    FROM {FIRM_STATE} AS firm,
         LATERAL (SELECT firm.is_auto_codable AND %(automatic)s) AS eligibility (may_assign)
    WHERE firm.id = ANY(%(ids)s::bigint[]) AND firm.is_scored
      AND coalesce(firm.code_source, 'model') = 'model'
      AND firm.code_id IS DISTINCT FROM firm.best_code_id
      AND (firm.code_id IS NOT NULL OR (may_assign AND NOT EXISTS (
          SELECT FROM scoring_modelversion
          WHERE id = firm.coding_version_id AND withdrawn_at IS NOT NULL
      )))
"""

_INSERT_SNAPSHOTS_SQL = """
    INSERT INTO scoring_suggestionsnapshot
        (firm_id, version_id, firm_revision, code_ids, probabilities, scored_at)
    SELECT firm_id, version_id, firm_revision, code_ids, probabilities, scored_at
    FROM scoring_suggestion WHERE scheme_id = %(scheme)s AND firm_id = ANY(%(ids)s::bigint[])
"""

_FIRST_SCORING_COLUMNS = """
    firm_id, scheme_id, version_id, code_id, uncoded, is_auto_codable, confidence, unknown_words,
    scored_at
"""


def score_firms(*, version: ModelVersion, firm_ids: Sequence[int]) -> None:
    """Save the suggestions of `version` for `firm_ids`, and update their automatic codes.

    The firms' features must be up to date. The firms stay locked until the transaction ends.
    """
    rows = _predict_suggestions(version, firm_ids)
    lock_firms(firm_ids)
    # Checked after predicting, so that a promotion or a stop in the meantime takes effect.
    codes_automatically = lock_live_version(version)
    if rows.is_empty() or codes_automatically is None:
        return
    _upsert_suggestions(rows.with_columns(pl.col("is_auto_codable") & codes_automatically))
    parameters = {
        "scheme": version.scheme_id,
        "ids": list(firm_ids),
        "automatic": codes_automatically,
    }
    changes = dict(fetch_rows(_AUTOMATIC_CHANGES_SQL, parameters))
    assigned = {firm_id: code_id for firm_id, code_id in changes.items() if code_id}
    cleared = dict.fromkeys(changes.keys() - assigned.keys())
    for code_ids, reason in (
        (assigned, "The model is sure"),
        (cleared, "The model no longer stands by it"),
    ):
        assign_codes(
            code_ids,
            scheme=version.scheme,
            source=CodeSource.MODEL,
            model_version=version.pk,
            reason=reason,
        )
    if assigned:
        execute_sql(_INSERT_SNAPSHOTS_SQL, parameters | {"ids": list(assigned)})


def lock_live_version(version: ModelVersion) -> bool | None:
    """Return whether `version` codes automatically, or None if it is not live.

    The result holds until the transaction ends. The caller must already have locked its firms.
    """
    acquire_transaction_lock(AdvisoryLock.LIVE_MODEL, shared=True)
    live = ModelVersion.objects.filter(pk=version.pk, status=ModelVersion.Status.LIVE)
    return live.values_list("codes_automatically", flat=True).first()


def lock_versions() -> None:
    """Wait for the transactions that are writing scores, and block others until the commit."""
    # An advisory lock queues fairly: a busy API's shared row locks could starve a stop.
    acquire_transaction_lock(AdvisoryLock.LIVE_MODEL)


def calibrate_error_probabilities(
    version: ModelVersion, predictions: Predictions
) -> NDArray[np.float32]:
    """Return `predictions.suspicion`, shape (n_firms,), with flagged rows recalibrated."""
    if not version.flag_calibration or not predictions.is_flagged.any():
        return predictions.suspicion
    from classifier.suspicion import recalibrate

    parameters = version.flag_calibration["curve"]
    return recalibrate(predictions.suspicion, predictions.is_flagged, parameters)


def _predict_suggestions(version: ModelVersion, firm_ids: Sequence[int]) -> pl.DataFrame:
    """Return one row per firm with features, in the columns of `Suggestion` but `scored_at`."""
    index = get_scheme_index(version.scheme)
    features = FeatureSelection.from_names(version.figures, version.categories)
    vectors = read_vectors(firm_ids, features)
    if not vectors.ids:
        return pl.DataFrame()
    query = f"SELECT id, given_code_id FROM {FIRM_STATE} AS firm WHERE id = ANY(%(ids)s::bigint[])"
    code_id_by_firm = dict(fetch_rows(query, {"scheme": version.scheme_id, "ids": vectors.ids}))
    evaluated_ids = [code_id_by_firm[firm_id] for firm_id in vectors.ids]
    predictions = load_model(version).predict_with_diagnostics(
        vectors.firms, [index.codes.get(code_id) for code_id in evaluated_ids], include_levels=False
    )
    code_ids = [[index.ids[code] for code in row] for row in predictions.codes.tolist()]
    columns = {
        "firm_id": vectors.ids,
        "firm_revision": vectors.revisions,
        "evaluated_code_id": pl.Series(evaluated_ids, dtype=pl.Int32),
        "code_ids": pl.Series(np.array(code_ids)).arr.to_list(),
        "probabilities": pl.Series(predictions.probabilities.astype(np.float64)).arr.to_list(),
        "is_auto_codable": predictions.is_auto_codable & (not version.has_pending_splits),
        "suspicion": calibrate_error_probabilities(version, predictions),
        "raw_suspicion": np.where(predictions.is_flagged, predictions.suspicion, np.nan),
        "confidence": predictions.confidence,
        "flagged": predictions.is_flagged,
        "anomaly": predictions.is_anomaly,
        "distance": predictions.tree_distance,
        "unknown_words": predictions.unknown_word_ratio,
    }
    rows = restrict_to_successors(version, vectors.firms, pl.DataFrame(columns).fill_nan(None))
    return rows.with_columns(scheme_id=version.scheme_id, version_id=version.pk)


def _upsert_suggestions(rows: pl.DataFrame) -> None:
    """Save `rows` unless a later revision is stored, and record first scorings for monitoring."""
    execute_sql("""
        CREATE TEMP TABLE IF NOT EXISTS staged_suggestions ON COMMIT DELETE ROWS
        AS SELECT * FROM scoring_suggestion WITH NO DATA
    """)
    with connection.cursor() as cursor:
        copy_frame(cursor, "staged_suggestions", rows)
    columns = ", ".join(rows.columns)
    updates = ", ".join(f"{name} = excluded.{name}" for name in [*rows.columns, "scored_at"])
    execute_sql(f"""
        WITH staged AS (DELETE FROM staged_suggestions RETURNING *),
        upserted AS (
            INSERT INTO scoring_suggestion AS existing ({columns}, scored_at)
            SELECT {columns}, statement_timestamp() FROM staged
            ON CONFLICT (firm_id, scheme_id) DO UPDATE SET {updates}
            WHERE existing.firm_revision <= excluded.firm_revision
            RETURNING xmax = 0 AS is_inserted, firm_id, scheme_id, version_id,
                      code_ids[1] AS code_id, evaluated_code_id IS NULL AS uncoded,
                      is_auto_codable, confidence, unknown_words, scored_at
        )
        INSERT INTO scoring_firstscoring ({_FIRST_SCORING_COLUMNS})
        SELECT {_FIRST_SCORING_COLUMNS} FROM upserted WHERE is_inserted
        ON CONFLICT DO NOTHING
    """)
