"""Banks' ratios, their predicted clusters, and their paths: a placement for each year."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from classifier.banks.config import LABELS, VARIABLES
from finbins_web.banks.models import Bank, InclusionStatus, Placement, Study
from finbins_web.core.exceptions import InvalidInputError
from finbins_web.core.sql import fetch_binary_rows
from finbins_web.features import bank_variables

if TYPE_CHECKING:
    from classifier.banks.model import ClusterModel

# Ratios to total assets beyond which a bank is a specialised lender.
_MAX_CONSUMER_LOANS, _MIN_DEPOSITS = 0.5, 0.01
_SCHEMA: dict[str, Any] = {
    "bank_id": pl.Int64,
    "year": pl.Int64,
    "years": pl.List(pl.Int64),
    "total_assets": pl.Float64,
    "variables": pl.List(pl.Float64),
    "consumer_share": pl.Float64,
    "parent_id": pl.String,
    "specialised": pl.Boolean,
}
_PEER_COUNT = 5


def fetch_ratios(query: str, parameters: Mapping[str, Any]) -> pl.DataFrame:
    """Run a `query` from `features.bank_variables`, and sort its rows by bank and year.

    For subsidiaries and specialised lenders, the added columns `set_aside` and `reason` hold an
    `InclusionStatus` and its explanation. They are null for other banks.
    """
    # polars parses lists from JSON several times faster than from Python objects.
    [(text,)] = fetch_binary_rows(
        f"SELECT coalesce(json_agg(ratios), '[]')::text FROM ({query}) AS ratios", parameters
    )
    rows = pl.read_json(text.encode(), schema=_SCHEMA)
    deposits = pl.col("variables").list.get(VARIABLES.index("customer_deposits"))
    is_subsidiary = pl.col("parent_id") != ""
    reason = (
        pl.when(is_subsidiary)
        .then("Owned by " + pl.col("parent_id"))
        .when("specialised")
        .then(pl.lit("Marked as specialised in its filing"))
        .when(pl.col("consumer_share") > _MAX_CONSUMER_LOANS)
        .then(pl.lit(f"Consumer loans are over {_MAX_CONSUMER_LOANS:.0%} of assets"))
        .when(deposits < _MIN_DEPOSITS)
        .then(pl.lit(f"Deposits are under {_MIN_DEPOSITS:.0%} of assets"))
    )
    set_aside = (
        pl.when(is_subsidiary)
        .then(pl.lit(InclusionStatus.SUBSIDIARY.value))
        .when(reason.is_not_null())
        .then(pl.lit(InclusionStatus.SPECIALISED.value))
    )
    return rows.with_columns(set_aside=set_aside, reason=reason).sort("bank_id", "year")


def to_ratio_matrix(rows: pl.DataFrame) -> NDArray[np.float64]:
    """Return the `variables` column with shape (n_rows, 13), and NaN for a missing value."""
    return rows["variables"].list.to_array(len(VARIABLES)).to_numpy().reshape(-1, len(VARIABLES))


def format_variables(variables: Iterable[str]) -> str:
    """Join the display labels of `variables` with commas."""
    return ", ".join(LABELS[name] for name in variables)


def load_cluster_model(study: Study) -> ClusterModel:
    """Return the study's model, from a per-process cache."""
    return _load_cached_model(study.pk, study.created_at)


# `created_at` is in the key because a restored backup can reuse a study's id.
@lru_cache(maxsize=4)
def _load_cached_model(study_id: int, created_at: datetime) -> ClusterModel:
    from classifier.banks.model import ClusterModel  # SciPy is slow to import.

    artifacts = Study.objects.values_list("model_artifact", flat=True)
    return ClusterModel.from_bytes(bytes(artifacts.get(pk=study_id, created_at=created_at)))


def predict_clusters(rows: pl.DataFrame, model: ClusterModel) -> pl.DataFrame:
    """Add the prediction columns of `Placement` to `rows` from `fetch_ratios`.

    Cluster numbers start at 1. Predictions are null where too many variables are missing.
    """
    ratios = to_ratio_matrix(rows)
    predictions, can_predict = model.predict(ratios), pl.Series(model.can_predict(ratios))
    columns = {
        "cluster": predictions.labels + 1,
        "runner_up": predictions.runner_up_labels + 1,
        "confidence": predictions.confidence,
        "far": predictions.is_far,
    }
    return rows.with_columns(
        pl.when(can_predict).then(pl.Series(values)).alias(name) for name, values in columns.items()
    ).with_columns(placed_in="cluster", years_filed=pl.col("years").list.len())


# The field names of `PeerBank` and `PathStep` are the API's JSON keys.
@dataclass(frozen=True)
class PeerBank:
    __pydantic_config__ = {"title": "Peer"}  # The schema name in OpenAPI.

    bank_id: str
    name: str
    business_model: str
    distance: float  # Over the study's variables, in arcsinh-damped standard deviations.


@dataclass(frozen=True)
class PathStep:
    """One year of a path. `business_model` is null if too many variables are missing."""

    __pydantic_config__ = {"title": "Step"}  # The schema name in OpenAPI.

    year: int
    years_filed: int
    cluster: int | None
    business_model: str | None
    placed_in: str | None  # The predicted model, which a ruling can override.
    confidence: float | None
    runner_up: str | None
    far: bool | None
    set_aside: str | None
    missing: list[str]
    variables: dict[str, float | None]


@dataclass(frozen=True)
class BankPath:
    steps: list[PathStep]
    peers: list[PeerBank]  # In the latest year.

    @property
    def latest(self) -> PathStep | None:
        return self.steps[-1] if self.steps else None


def get_stored_paths(study: Study, banks: Sequence[Bank]) -> list[BankPath]:
    """Return the path of each of `banks`, from its stored placements."""
    placements: dict[int, list[Any]] = {bank.pk: [] for bank in banks}
    for row in Placement.objects.filter(study=study, bank__in=banks).order_by("year").values():
        placements[row["bank_id"]].append(row)
    references = [{bank.reference} for bank in banks]
    return _build_paths(study, [placements[bank.pk] for bank in banks], references)


def predict_merger_path(study: Study, first: Bank, second: Bank) -> BankPath:
    """Return the path of the two banks' summed amounts, without netting mutual positions."""
    if first == second:
        raise InvalidInputError("A merger takes two different banks.")
    parameters = {"ids": [first.pk, second.pk], "span": study.year_count}
    ratios = fetch_ratios(bank_variables.build_merger_variables_sql(), parameters)
    rows = predict_clusters(ratios, load_cluster_model(study)).to_dicts()
    if not rows:
        raise InvalidInputError(f"{first} and {second} have no year in which both filed.")
    return _build_paths(study, [rows], [{first.reference, second.reference}])[0]


def predict_paths(study: Study, filings: pl.DataFrame) -> dict[str, BankPath]:
    """Return a path by bank reference from the normalized `filings` alone, and store nothing."""
    references = filings["bank_id"].unique(maintain_order=True).to_list()
    numbered = filings.with_columns(pl.col("bank_id").cast(pl.Enum(references)).to_physical())
    parameters = {"filings": numbered.write_json(), "span": study.year_count}
    ratios = fetch_ratios(bank_variables.build_unstored_variables_sql(), parameters)
    placements = predict_clusters(ratios, load_cluster_model(study)).partition_by("bank_id")
    rows_by_bank = [frame.to_dicts() for frame in placements]
    paths = _build_paths(study, rows_by_bank, [{reference} for reference in references])
    return dict(zip(references, paths, strict=True))


def _build_paths(
    study: Study, rows_by_bank: list[list[Any]], own_references: list[set[str]]
) -> list[BankPath]:
    """Each bank's rows are sorted by year. Its `own_references` are excluded from its peers."""
    names: dict[Any, str] = study.get_cluster_names()
    model = load_cluster_model(study)
    latest_ratios = {
        index: rows[-1]["variables"]
        for index, rows in enumerate(rows_by_bank)
        if rows and rows[-1]["placed_in"]
    }
    ratios = np.array(list(latest_ratios.values()), float).reshape(-1, len(VARIABLES))
    # Two more, since a merged bank's own two banks can be among the nearest.
    distances, model_indices = model.find_peers(ratios, _PEER_COUNT + 2)
    members = study.members.filter(model_index__in=np.unique(model_indices).tolist())
    peer_fields = {
        model_index: (reference, name, names[cluster])
        for model_index, reference, name, cluster in members.values_list(
            "model_index", "bank__reference", "bank__name", "cluster"
        )
    }
    peers: list[list[PeerBank]] = [[] for _ in rows_by_bank]
    for index, *nearest in zip(latest_ratios, distances, model_indices, strict=True):
        for distance, model_index in zip(*nearest, strict=True):
            peer = PeerBank(*peer_fields[model_index], float(distance))
            if peer.bank_id not in own_references[index]:
                peers[index].append(peer)
    variables = [VARIABLES[column] for column in model.columns]
    return [
        BankPath([_build_step(row, names, variables) for row in rows], bank_peers[:_PEER_COUNT])
        for rows, bank_peers in zip(rows_by_bank, peers, strict=True)
    ]


def _build_step(
    row: Mapping[str, Any], cluster_names: dict[int, str], study_variables: list[str]
) -> PathStep:
    ratios = dict(zip(VARIABLES, row["variables"], strict=True))
    return PathStep(
        year=row["year"],
        years_filed=row["years_filed"],
        cluster=row["cluster"],
        business_model=cluster_names.get(row["cluster"]),
        placed_in=cluster_names.get(row["placed_in"]),
        confidence=row["confidence"],
        runner_up=cluster_names.get(row["runner_up"]),
        far=row["far"],
        set_aside=row["set_aside"] or None,
        missing=[name for name in study_variables if ratios[name] is None],
        variables=ratios,
    )


def compute_percentiles(study: Study, step: PathStep) -> dict[str, float | None]:
    """Rank each variable, 0 to 100, among the study's banks of that cluster. Ties count half."""
    percentiles = fetch_binary_rows(
        """
        SELECT 100 * avg(sign(bank_value - member_value) + 1) / 2
        FROM banks_member, unnest(variables, %(values)s::float8[])
            WITH ORDINALITY AS pair (member_value, bank_value, variable_index)
        WHERE study_id = %(study)s AND cluster = %(cluster)s AND status = 'clustered'
        GROUP BY variable_index ORDER BY variable_index
        """,
        {"study": study.pk, "cluster": step.cluster, "values": list(step.variables.values())},
    )
    return dict.fromkeys(VARIABLES) | {
        name: percentile for name, (percentile,) in zip(VARIABLES, percentiles, strict=False)
    }


def get_inclusion_status(study: Study, bank: Bank) -> dict[str, str]:
    """Return the `status` of `bank` in `study`, with its `label` and `reason`."""
    member = study.members.filter(bank=bank).first()
    if not member:
        return {"status": "new", "label": "New", "reason": "Imported after the study ran"}
    label = InclusionStatus(member.status).label
    return {"status": member.status, "label": label, "reason": member.reason}
