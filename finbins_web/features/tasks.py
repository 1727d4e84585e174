"""Job stages that split a set of rows into id ranges."""

from collections.abc import Mapping
from typing import Any, TypedDict

from finbins_web.core.sql import fetch_rows
from finbins_web.features.services import build_stale_features_sql, refresh_features_in_range
from finbins_web.jobs.base import Stage

ROWS_PER_CHUNK = 5000


class IdRange(TypedDict):
    """Both bounds are inclusive."""

    first: int
    last: int


def split_into_id_ranges(query: str, parameters: Mapping[str, Any] | None = None) -> list[IdRange]:
    """Split the ids that the SQL `query` selects into ascending ranges of `ROWS_PER_CHUNK` ids."""
    ranges_query = f"""
        SELECT min(id), max(id) FROM (
            SELECT id, (row_number() OVER (ORDER BY id) - 1) / {ROWS_PER_CHUNK} AS chunk
            FROM ({query}) AS selected (id)
        ) AS numbered GROUP BY chunk ORDER BY chunk
    """
    return [{"first": first, "last": last} for first, last in fetch_rows(ranges_query, parameters)]


class IdRangeStage(Stage[IdRange]):
    """One chunk per id range. Subclasses implement `get_id_query` and `run_chunk`.

    A stage whose chunks need further keys extends `IdRange` and calls `split_into_id_ranges`.
    """

    def get_id_query(self) -> str:
        """Return SQL that selects the ids. Its named parameters are the job's arguments."""
        raise NotImplementedError

    def plan_chunks(self) -> list[IdRange]:
        return split_into_id_ranges(self.get_id_query(), self.job.arguments or None)


class RefreshFeaturesStage(IdRangeStage):
    """Derive a feature vector for each firm whose data changed. A chunk returns its firm count."""

    def get_id_query(self) -> str:
        return build_stale_features_sql()

    def run_chunk(self, arguments: IdRange) -> int:
        return refresh_features_in_range(arguments["first"], arguments["last"])
