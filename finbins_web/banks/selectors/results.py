"""A study's results as JSON and as tables, for files, pages and the API."""

from collections.abc import Sequence
from typing import Any

import polars as pl
from django.db.models import QuerySet

from classifier.banks.config import ASSETS, VARIABLES
from finbins_web.banks.models import Member, Study
from finbins_web.core.sql import fetch_rows
from finbins_web.jobs.models import Job

_BASE_SCHEMA = {
    "bank__reference": pl.String,
    "bank__name": pl.String,
    "bank__country": pl.String,
    "cluster": pl.Int64,
    "confidence": pl.Float64,
    "runner_up": pl.Int64,
    "far": pl.Boolean,
}
# Outliers are included. Subsidiaries would be counted twice, so they are excluded, as are
# specialised lenders.
_INCLUDED_PLACEMENTS = """
    SELECT placement.* FROM banks_placement AS placement
    JOIN banks_bank AS bank ON bank.id = bank_id
    WHERE study_id = %(study)s AND cluster IS NOT NULL AND set_aside = ''
      AND country = ANY(%(countries)s::text[])
"""


def get_job_study(job: Job) -> Study:
    """Return the study that a finished `BankStudyJob` created."""
    return Study.objects.defer_artifact().get(pk=(job.result or {})["study"])


def get_cluster_summaries(study: Study) -> list[dict[str, Any]]:
    """Return the stored summary of each cluster, with its current name."""
    names, clusters = study.get_cluster_names(), study.summary["clusters"]
    return [cluster | {"business_model": names[cluster["cluster"]]} for cluster in clusters]


def get_study_summary(study: Study, countries: Sequence[str] | None = None) -> dict[str, Any]:
    """Return summary.json. `by_year` and `moves` cover `countries`, by default the study's."""
    parameters = {"study": study.pk, "countries": list(countries or study.countries)}
    return {
        "study": study.pk,
        "years": list(range(study.first_year, study.last_year + 1)),
        "countries": [country for country in study.countries if country],
        "published_at": study.published_at,
        "options": study.options,
        **study.summary,
        "clusters": get_cluster_summaries(study),
        "by_year": _aggregate_by_year(parameters),
        "moves": _count_transitions(parameters),
    }


def _aggregate_by_year(parameters: dict[str, Any]) -> list[dict[str, Any]]:
    """Return ratios of sums by year and cluster, which weights each bank by its size."""

    def build_ratio_sql(numerator: str, denominator: str) -> str:
        # Sums of `numeric` do not depend on the row order.
        condition = f"FILTER (WHERE {numerator} IS NOT NULL AND {denominator} > 0)"
        return (
            f"(sum({numerator}::numeric) {condition}"
            f" / sum(({denominator})::numeric) {condition})::float8"
        )

    assets = "sum(total_assets::numeric)"
    all_assets = f"sum({assets}) OVER (PARTITION BY year)"
    earning_assets = " + ".join(f"coalesce({name}, 0)" for name in ASSETS)
    columns = {
        "year": "year",
        "cluster": "cluster",
        "banks": "count(*)",
        "share_of_assets": f"({assets} / nullif({all_assets}, 0))::float8",
        "return_on_assets": build_ratio_sql("net_income", "total_assets"),
        "net_interest_margin": build_ratio_sql("net_interest_income", earning_assets),
    }
    query = f"""
        SELECT {", ".join(columns.values())}
        FROM ({_INCLUDED_PLACEMENTS}) AS placement JOIN banks_filing USING (bank_id, year)
        GROUP BY year, cluster ORDER BY year, cluster
    """
    return [dict(zip(columns, row, strict=True)) for row in fetch_rows(query, parameters)]


def _count_transitions(parameters: dict[str, Any]) -> list[dict[str, int]]:
    """Count the banks that went from each cluster in one year to each cluster in the next."""
    query = f"""
        SELECT year, previous_cluster, cluster, count(*) FROM (
            SELECT year, cluster, lag(cluster) OVER path AS previous_cluster,
                   lag(year) OVER path AS previous_year
            FROM ({_INCLUDED_PLACEMENTS}) AS placement
            WINDOW path AS (PARTITION BY bank_id ORDER BY year)
        ) AS transition WHERE previous_year = year - 1 GROUP BY 1, 2, 3 ORDER BY 1, 2, 3
    """
    keys = ("year", "from", "to", "banks")
    return [dict(zip(keys, row, strict=True)) for row in fetch_rows(query, parameters)]


def build_banks_table(study: Study, members: QuerySet[Member] | None = None) -> pl.DataFrame:
    """Return banks.csv: a row for each of `members`, by default every bank of the study."""
    table = _build_table(
        study,
        study.members.order_by("bank__reference") if members is None else members,
        status=pl.String,
        reason=pl.String,
        total_assets=pl.Float64,
        lof=pl.Float64,
        diana=pl.Int64,
        ward=pl.Int64,
        scores=pl.List(pl.Float64),
        variables=pl.List(pl.Float64),
    )
    components = range(len(study.summary["components"]["eigenvalues"]))
    return (
        table.with_columns(
            *(pl.col("scores").list.get(i).alias(f"component_{i + 1}") for i in components),
            *(pl.col("variables").list.get(i).alias(name) for i, name in enumerate(VARIABLES)),
        )
        .drop("scores", "variables")
        .rename({"diana": "diana_cluster", "ward": "ward_cluster"})
    )


def build_paths_table(study: Study) -> pl.DataFrame:
    """Return paths.csv: a row for each bank and each year that it filed."""
    rows = study.placements.order_by("bank__reference", "year")
    table = _build_table(study, rows, year=pl.Int64, years_filed=pl.Int64, set_aside=pl.String)
    return table.select("bank_id", "year", pl.exclude("bank_id", "year"))


def _build_table(study: Study, rows: QuerySet[Any], **extra_schema: Any) -> pl.DataFrame:
    schema, names = _BASE_SCHEMA | extra_schema, study.get_cluster_names()
    table = pl.DataFrame(list(rows.values_list(*schema)), schema, orient="row")
    return table.select(
        pl.col("bank__reference").alias("bank_id"),
        pl.col("bank__name").alias("name"),
        pl.col("bank__country").alias("country"),
        "cluster",
        pl.col("cluster").replace_strict(names, return_dtype=pl.String).alias("business_model"),
        pl.col("confidence").round(4),
        pl.col("runner_up").replace_strict(names, return_dtype=pl.String),
        "far",
        *extra_schema,
    ).with_columns(pl.col(pl.String).replace("", None))
