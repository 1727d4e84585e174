"""Store banks' yearly placements in a study, detect moves, and record rulings on them."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.db.models import Exists, OuterRef, QuerySet
from django.utils import timezone

from finbins_web.banks.importers import merge_filings
from finbins_web.banks.models import Bank, ClusterAssignment, Move, PlacedRevision, Placement, Study
from finbins_web.banks.selectors.placements import (
    fetch_ratios,
    load_cluster_model,
    predict_clusters,
)
from finbins_web.core.exceptions import ConflictError, InvalidInputError
from finbins_web.core.locks import AdvisoryLock, acquire_transaction_lock
from finbins_web.core.sql import execute_sql
from finbins_web.features import bank_variables
from finbins_web.tables.services import copy_frame

_MIN_MOVE_CONFIDENCE = 0.8  # The cluster is at least nine times as probable as the runner-up.


def insert_assignments(model_class: type[ClusterAssignment], rows: pl.DataFrame) -> None:
    """COPY `rows`, which has a column for each field but the id, into the model's table."""
    columns = [field.attname for field in model_class._meta.fields if not field.primary_key]
    with connection.cursor() as cursor:
        copy_frame(cursor, model_class._meta.db_table, rows[columns])


def get_stale_banks(study: Study) -> QuerySet[Bank]:
    """Return the banks whose current revision is not yet placed in `study`."""
    placed = PlacedRevision.objects.filter(
        study=study, bank=OuterRef("pk"), revision=OuterRef("revision")
    )
    return Bank.objects.filter(~Exists(placed))


@transaction.atomic
def place_banks(*, study: Study, bank_ids: Sequence[int]) -> int:
    """Recompute the banks' placements and pending moves, keep their rulings, and count them."""
    locked_ids = _lock_banks(study.pk, bank_ids)
    parameters = {"study": study.pk, "ids": locked_ids, "span": study.year_count}
    moves = Move.objects.filter(study=study, bank__in=locked_ids)
    rulings = pl.DataFrame(
        list(moves.exclude(ruling=None).values_list("bank", "year", "ruling")),
        dict.fromkeys(("bank_id", "year", "ruling"), pl.Int64),
        orient="row",
    )
    ratios = fetch_ratios(bank_variables.build_yearly_variables_sql(), parameters)
    placements = (
        predict_clusters(ratios, load_cluster_model(study))
        .join(rulings, ["bank_id", "year"], "left", maintain_order="left")
        .with_columns(
            pl.col("set_aside").fill_null(""),
            study_id=study.pk,
            cluster=pl.coalesce("ruling", "cluster"),
        )
    )
    execute_sql(
        "DELETE FROM banks_placement"
        " WHERE study_id = %(study)s AND bank_id = ANY(%(ids)s::bigint[])",
        parameters,
    )
    insert_assignments(Placement, placements)
    # A move that is detected again keeps its id, so that a form already open on it stays valid.
    pending_moves = Move.objects.bulk_create(
        [Move(study=study, **fields) for fields in _detect_moves(placements, study.last_year)],
        update_conflicts=True,
        unique_fields=["study", "bank", "year"],
        update_fields=["from_cluster", "to_cluster", "confidence"],
    )
    moves.filter(ruling=None).exclude(pk__in=[move.pk for move in pending_moves]).delete()
    execute_sql(
        """
        INSERT INTO banks_placedrevision (study_id, bank_id, revision)
        SELECT %(study)s, id, revision FROM banks_bank WHERE id = ANY(%(ids)s::bigint[])
        ON CONFLICT (study_id, bank_id) DO UPDATE SET revision = excluded.revision
        """,
        parameters,
    )
    return len(locked_ids)


@transaction.atomic
def store_and_place_filings(*, filings: pl.DataFrame) -> None:
    """Merge normalized `filings`, and place their banks in the current study if there is one."""
    merge_filings([filings])
    if study := Study.objects.get_current():
        banks = Bank.objects.filter(reference__in=filings["bank_id"].unique().to_list())
        place_banks(study=study, bank_ids=list(banks.values_list("pk", flat=True)))


@transaction.atomic
def record_ruling(*, move: Move, cluster: int, reason: str = "", user: User | None = None) -> Move:
    """Accept `move`, or override it with another `cluster`. Revised filings keep the ruling."""
    _lock_banks(move.study_id, [move.bank_id])
    current = Move.objects.filter(pk=move.pk, to_cluster=move.to_cluster).first()
    if not current:
        raise ConflictError("The bank's filings have changed, and this move no longer holds.")
    if current.ruled_at:
        raise ConflictError(f"This move was already {current.status}.")
    if cluster not in move.study.get_cluster_names():
        raise InvalidInputError(f"{move.study} has no cluster {cluster}.")
    if cluster != move.to_cluster and not reason.strip():
        raise InvalidInputError("Give a reason for overriding the move.")
    current.ruling, current.reason = cluster, reason.strip()
    current.ruled_by, current.ruled_at = user, timezone.now()
    current.save()
    place_banks(study=move.study, bank_ids=[move.bank_id])
    return current


def _lock_banks(study_id: int, bank_ids: Sequence[int]) -> list[int]:
    """Lock the study against deletion and the banks against updates, and return the locked ids."""
    execute_sql("SELECT FROM banks_study WHERE id = %(id)s FOR KEY SHARE", {"id": study_id})
    # An import locks banks in another order, so running beside one could deadlock.
    acquire_transaction_lock(AdvisoryLock.BANK_FILINGS, shared=True)
    banks = Bank.objects.filter(pk__in=bank_ids).order_by("pk").select_for_update(no_key=True)
    return list(banks.values_list("pk", flat=True))


def _detect_moves(placements: pl.DataFrame, study_year: int) -> Iterator[dict[str, Any]]:
    """Yield confident years that differ from the last confident, ruled or `study_year` placement.

    A bank that drifts across a cluster boundary thus moves once, and one that oscillates does not.
    """
    is_ruled = pl.col("ruling").is_not_null()
    is_confident = (
        (pl.col("confidence") >= _MIN_MOVE_CONFIDENCE)
        & ~pl.col("far")
        & (pl.col("set_aside") == "")
    )
    return (
        placements.drop_nulls("cluster")
        .filter(is_ruled | is_confident | (pl.col("year") == study_year))
        .with_columns(from_cluster=pl.col("cluster").shift().over("bank_id"))
        .filter(pl.col("from_cluster") != pl.col("cluster"), is_confident, ~is_ruled)
        .select("bank_id", "year", "from_cluster", "confidence", to_cluster="cluster")
        .iter_rows(named=True)
    )
