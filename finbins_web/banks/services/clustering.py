"""Create a study: select its years and banks, cluster them, and store members and summary."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import polars as pl
from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Count
from scipy.cluster.hierarchy import dendrogram

from classifier.banks.clustering import (
    UNSTABLE_JACCARD,
    Clustering,
    build_contingency_table,
    compute_adjusted_rand,
    find_tiny_clusters,
)
from classifier.banks.config import (
    INCOME,
    LABELS,
    MAX_BANKS,
    MIN_BANKS,
    NEAR_DUPLICATE_CORRELATION,
    VARIABLES,
    StudyConfig,
)
from classifier.banks.hierarchy import (
    compute_structure_coefficient,
    cophenetic_correlation,
    cut,
    order_leaves,
)
from classifier.banks.preprocessing import FloatArray, find_near_duplicates
from classifier.banks.study import StudyResult, fit_study
from classifier.banks.validity.vote import SELECTION_RULES
from classifier.exceptions import ClusteringError
from finbins_web.banks.models import (
    Bank,
    Cluster,
    Filing,
    InclusionStatus,
    Member,
    Study,
    StudyOptions,
)
from finbins_web.banks.selectors.placements import (
    fetch_ratios,
    format_variables,
    predict_clusters,
    to_ratio_matrix,
)
from finbins_web.banks.services.placements import insert_assignments
from finbins_web.core.exceptions import InvalidInputError
from finbins_web.core.sql import execute_sql
from finbins_web.features import bank_variables

_MAX_DENDROGRAM_BRANCHES = 24
_DEFAULT_YEAR_COUNT = 3
_MISSING_FRACTION_NOTED = 0.1  # A variable that more banks than this lack gets a note.


@transaction.atomic
def create_study(*, options: StudyOptions, user: User | None = None) -> Study:
    """Cluster the eligible banks, and store a draft study."""
    selection = _filter_eligible_banks(options)
    eligible = selection.banks.filter(pl.col("status").is_null())
    is_dropped = np.isin(VARIABLES, selection.dropped_variables)
    ratios = np.where(is_dropped, np.nan, to_ratio_matrix(eligible))
    try:
        result = fit_study(ratios, options.config)
    except ClusteringError as error:
        raise InvalidInputError(str(error)) from error
    excluded = selection.banks.filter(pl.col("status").is_not_null())
    members = pl.concat([_build_members(eligible, result), excluded], how="diagonal")
    domestic = members.filter(pl.col("status") != InclusionStatus.OTHER_COUNTRY.value)
    study = Study.objects.create(
        first_year=selection.years[0],
        last_year=selection.years[-1],
        countries=domestic["country"].unique().sort().to_list(),
        options=options.to_json(),
        summary=_summarize_study(result, members, ratios, options.config, selection.notes),
        model_artifact=result.model.to_bytes(),
        created_by=user,
    )
    Cluster.objects.bulk_create(
        Cluster(study=study, number=number, name=cluster_name.name)
        for number, cluster_name in enumerate(result.clustering.names, 1)
    )
    insert_assignments(Member, members.with_columns(study_id=study.pk))
    execute_sql("ANALYZE banks_member")
    return study


def _build_members(eligible: pl.DataFrame, result: StudyResult) -> pl.DataFrame:
    """Add the `Member` columns to `eligible`. An outlier gets its predicted cluster."""
    clustered = pl.DataFrame(
        {
            "bank_id": eligible["bank_id"][result.member_rows],
            "fitted_cluster": result.model.labels + 1,
            "scores": pl.Series(result.pca.scores).cast(pl.List(pl.Float64)),
            **{method: labels + 1 for method, labels in result.tree_labels.items()},
        }
    )
    model_indices = np.concatenate([result.member_rows, result.outlier_rows]).argsort()
    is_outlier = pl.col("fitted_cluster").is_null()
    factor = pl.col("lof").round(2).cast(pl.String)
    return (
        predict_clusters(eligible, result.model)
        .with_columns(lof=result.outlier_factors, model_index=model_indices)
        .join(clustered, "bank_id", "left")
        .with_columns(
            cluster=pl.coalesce("fitted_cluster", "cluster"),
            status=pl.when(is_outlier)
            .then(pl.lit(InclusionStatus.OUTLIER.value))
            .otherwise(pl.lit(InclusionStatus.CLUSTERED.value)),
            reason=pl.when(is_outlier).then("Local outlier factor " + factor).otherwise(pl.lit("")),
        )
    )


def _summarize_study(
    result: StudyResult,
    members: pl.DataFrame,
    ratios: FloatArray,
    config: StudyConfig,
    notes: list[str],
) -> dict[str, Any]:
    """Return the part of summary.json that never changes. Its keys are stored and public."""
    pca, k = result.pca, len(result.clustering.names)
    variables = [VARIABLES[column] for column in result.model.columns]
    member_ratios = ratios[result.member_rows]
    status_counts = dict(members["status"].value_counts().iter_rows())
    table = build_contingency_table(result.tree_labels["diana"], result.tree_labels["ward"], k)
    summary = {
        **_summarize_clustering(result.clustering, member_ratios),
        "alternative": result.alternative
        and _summarize_clustering(result.alternative, member_ratios),
        "k_chosen_by": "user" if config.k else "vote",
        "banks": len(result.member_rows),
        "funnel": [
            {"step": "banks", "banks": len(members)},
            *(
                {"step": step, "banks": status_counts.get(step, 0)}
                for step in InclusionStatus.values
            ),
        ],
        "notes": notes + _list_notes(result, config),
        "variables": variables,
        "correlations": _summarize_correlations(result, config),
        "components": {
            "eigenvalues": pca.eigenvalues,
            "loadings": dict(zip(variables, pca.loadings, strict=True)),
            "variance_kept": pca.explained_variance_ratio,
            "plain_variance_kept": pca.scores.var(axis=0, ddof=1).sum() / len(variables),
            "core_banks": pca.h,
            "core_eigenvalues": pca.core_eigenvalues,
            "kaiser": (pca.core_eigenvalues > 1).sum(),
            "above_average": (pca.core_eigenvalues > pca.core_eigenvalues.mean()).sum(),
        },
        "trees": {method: _summarize_tree(result, method) for method in result.trees},
        "diana_against_ward": {"table": table, "adjusted_rand": compute_adjusted_rand(table)},
    }
    # The round trip converts NumPy values, and writes NaN and infinity as null.
    return orjson.loads(orjson.dumps(summary, default=lambda array: array.tolist()))


def _list_notes(result: StudyResult, config: StudyConfig) -> list[str]:
    notes = [
        f"Dropped, as a near-duplicate of {LABELS[kept]}: {LABELS[dropped]}."
        for dropped, kept in result.near_duplicates.items()
    ]
    if labels := format_variables(result.constant_variables):
        notes.append(f"Dropped, as it is the same for every bank: {labels}.")
    if (rank := len(result.pca.eigenvalues)) < config.component_count:
        notes.append(f"The variables span only {rank} of the {config.component_count} components.")
    return notes


def _summarize_correlations(result: StudyResult, config: StudyConfig) -> dict[str, Any]:
    names, matrix = result.varying_variables, result.correlations
    pairs = find_near_duplicates(matrix, config.max_correlation or NEAR_DUPLICATE_CORRELATION)
    duplicates = [
        {"drop": names[dropped], "repeats": names[kept], "correlation": matrix[dropped, kept]}
        for dropped, kept in pairs
    ]
    return {"variables": names, "matrix": matrix, "near_duplicates": duplicates}


def _summarize_clustering(clustering: Clustering, ratios: FloatArray) -> dict[str, Any]:
    k, rand = len(clustering.names), clustering.stability.adjusted_rand
    return {
        "method": clustering.method,
        "k": k,
        "clusters": [_summarize_cluster(clustering, ratios, label) for label in range(k)],
        "silhouette": clustering.silhouette,
        "stability": {"adjusted_rand": np.sort(rand), "median_adjusted_rand": np.median(rand)},
    }


def _summarize_cluster(clustering: Clustering, ratios: FloatArray, label: int) -> dict[str, Any]:
    cluster_ratios, name = ratios[clustering.labels == label], clustering.names[label]
    jaccard = clustering.stability.jaccard[label]
    return {
        "cluster": label + 1,
        "business_model": name.name,
        "published_name": name.is_published,
        "description": name.description,
        "nearest_profile": name.nearest_profile,
        "gap_to_profile": name.rms_error,
        "banks": len(cluster_ratios),
        "jaccard": jaccard,
        "unstable": jaccard < UNSTABLE_JACCARD,
        "tiny": find_tiny_clusters(clustering.labels)[label],
        "means": dict(zip(VARIABLES, cluster_ratios.mean(axis=0), strict=True)),
        "medians": dict(zip(VARIABLES, np.median(cluster_ratios, axis=0), strict=True)),
    }


def _summarize_tree(result: StudyResult, method: str) -> dict[str, Any]:
    tree, vote = result.trees[method], result.votes[method]
    k, branch_count = len(result.clustering.names), min(_MAX_DENDROGRAM_BRANCHES, len(tree) + 1)
    layout = dendrogram(tree, branch_count, "lastp", no_plot=True, no_labels=True)
    branches = cut(tree, branch_count)
    branch_order = list(dict.fromkeys(branches[order_leaves(tree)[0]]))
    branch_table = build_contingency_table(branches, result.model.labels, branch_count)
    return {
        "cophenetic_correlation": cophenetic_correlation(result.pca.scores, tree),
        "coefficient": compute_structure_coefficient(tree),
        "sizes": np.bincount(result.tree_labels[method]),
        "voted_k": vote.k,
        "votes": [{"k": candidate, "votes": count} for candidate, count in vote.votes.items()],
        "ballot": [
            {"index": name, "rule": rule, "k": vote.choices[name]}
            for name, rule in SELECTION_RULES.items()
        ],
        "values": vote.values,
        "dendrogram": {
            "across": layout["icoord"],
            "heights": layout["dcoord"],
            "cut_at": tree[-k : len(tree) - k + 2, 2].mean(),
            "branches": branch_table[branch_order],  # Banks by branch and by cluster of the study.
        },
    }


@dataclass(frozen=True)
class BankSelection:
    years: range
    banks: pl.DataFrame  # Every bank. `status` is null for those that are eligible.
    dropped_variables: list[str]  # Missing for most banks.
    notes: list[str]


def _filter_eligible_banks(options: StudyOptions) -> BankSelection:
    """Apply every filter that precedes LOF. Raises if too few or too many banks remain."""
    notes: list[str] = []
    years = _select_years(options, notes)
    ratios = fetch_ratios(
        bank_variables.build_period_variables_sql(), {"last": years[-1], "span": len(years)}
    )
    schema = {"bank_id": pl.Int64, "country": pl.String}
    banks = pl.DataFrame(list(Bank.objects.values_list("pk", "country")), schema, orient="row")
    banks = banks.join(ratios, "bank_id", "left").sort("bank_id")
    is_foreign = ~pl.col("country").is_in(options.countries) & bool(options.countries)
    banks = banks.with_columns(
        pl.col("years").fill_null([]),
        pl.col("variables").fill_null(pl.lit([None] * len(VARIABLES), pl.List(pl.Float64))),
        status=pl.when(is_foreign)
        .then(pl.lit(InclusionStatus.OTHER_COUNTRY.value))
        .otherwise("set_aside"),
        reason=pl.when(is_foreign).then(pl.lit("Not in a chosen country")).otherwise("reason"),
    )
    if banks.filter(~is_foreign)["parent_id"].is_null().all():
        notes.append("The filings give no parent_id, so subsidiaries remain among the banks.")
    banks, dropped_variables = _exclude_incomplete_banks(banks, years, notes)
    _validate_bank_count(banks)
    return BankSelection(years, banks, dropped_variables, notes)


def _select_years(options: StudyOptions, notes: list[str]) -> range:
    known_countries = set(Bank.objects.values_list("country", flat=True).distinct())
    if unknown := [country for country in options.countries if country not in known_countries]:
        choices = ", ".join(sorted(known_countries - {""})[:40]) or "none, as the filings give none"
        raise InvalidInputError(
            f"No bank is in {', '.join(unknown)}. The banks' countries are: {choices}."
        )
    filings = Filing.objects.all()
    if options.countries:
        filings = filings.filter(bank__country__in=options.countries)
    counts = dict(filings.values_list("year").annotate(Count("pk")))
    if years := options.parse_years():
        if empty_years := [year for year in years if year not in counts]:
            raise InvalidInputError(
                f"There are no filings for {_format_years(empty_years)}. "
                f"There are for {_format_years(counts)}."
            )
        return years
    # A year for which only the early filers have filed would exclude every other bank.
    last = max(year for year in counts if counts[year] >= _get_previous_peak(year, counts) / 2)
    if later := [year for year in counts if year > last]:
        notes.append(f"Passed over, as most banks have not filed for it: {_format_years(later)}.")
    first = last
    while last - first + 1 < _DEFAULT_YEAR_COUNT and counts.get(first - 1, 0) >= counts[last] / 2:
        first -= 1
    if last - first + 1 < _DEFAULT_YEAR_COUNT:
        notes.append(f"Most banks have no filing for {first - 1}, so the study starts in {first}.")
    return range(first, last + 1)


def _get_previous_peak(year: int, filing_counts: dict[int, int]) -> int:
    """Return the largest filing count among the three filed years before `year`."""
    earlier_years = sorted(other for other in filing_counts if other < year)[-_DEFAULT_YEAR_COUNT:]
    return max((filing_counts[other] for other in earlier_years), default=0)


def _exclude_incomplete_banks(
    banks: pl.DataFrame, years: range, notes: list[str]
) -> tuple[pl.DataFrame, list[str]]:
    """Drop the variables that most banks lack, then exclude banks that lack a year or variable."""
    is_missing, is_eligible = np.isnan(to_ratio_matrix(banks)), banks["status"].is_null().to_numpy()
    has_all_years = is_eligible & (banks["years"].list.len() == len(years)).to_numpy()
    is_dropped = is_missing[has_all_years].sum(axis=0) > has_all_years.sum() / 2
    is_missing &= ~is_dropped
    if dropped := np.compress(is_dropped, VARIABLES).tolist():
        notes.append(f"Dropped, as most banks do not give it: {format_variables(dropped)}.")
    missing_counts = is_missing[has_all_years].sum(axis=0)
    if (is_common := missing_counts > _MISSING_FRACTION_NOTED * has_all_years.sum()).any():
        labels = format_variables(np.compress(is_common, VARIABLES))
        notes.append(
            f"Many banks are left out for a gap in {labels}. If a gap means none, write 0."
        )
    indices = np.flatnonzero(is_eligible & (~has_all_years | is_missing.any(axis=1)))
    rows = banks[indices].select("years", "total_assets").iter_rows()
    reasons = [
        _describe_missing_data({*years} - {*filed}, assets, np.compress(mask, VARIABLES).tolist())
        for (filed, assets), mask in zip(rows, is_missing[indices], strict=True)
    ]
    banks = banks.with_columns(
        banks["status"].scatter(indices, InclusionStatus.MISSING_DATA.value),
        banks["reason"].scatter(indices, pl.Series(reasons, dtype=pl.String)),
    )
    return banks, dropped


def _describe_missing_data(
    missing_years: set[int], total_assets: float | None, missing_variables: list[str]
) -> str:
    if missing_years:
        return f"No filing for {_format_years(missing_years)}"
    if total_assets is None:
        return "Total assets are missing, or not above zero"
    if {"net_interest_income", "fee_income"} <= set(missing_variables) <= set(INCOME):
        return "Net banking income is missing, or not above zero"
    return f"No figure for {format_variables(missing_variables)}"


def _validate_bank_count(banks: pl.DataFrame) -> None:
    eligible_count = banks["status"].null_count()
    if eligible_count > MAX_BANKS:
        raise InvalidInputError(
            f"A study takes at most {MAX_BANKS:,} banks, got {eligible_count:,}. "
            "Choose fewer countries."
        )
    if eligible_count < MIN_BANKS:
        counts = banks["status"].drop_nulls().value_counts(sort=True).iter_rows()
        causes = "".join(
            f" {InclusionStatus(status).label}: {count:,}." for status, count in counts
        )
        raise InvalidInputError(
            f"A study needs {MIN_BANKS} banks, and {eligible_count} of {len(banks):,} are left."
            f"{causes}"
        )


def _format_years(years: Iterable[int]) -> str:
    return ", ".join(map(str, sorted(years)))
