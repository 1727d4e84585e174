"""A study's outputs: its report, for the admin and as a file, its other files, and its text."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import orjson
import polars as pl
from django.db.models import F

from classifier.banks.config import ASSETS, FUNDING, INCOME, LABELS, METHOD_LABELS
from finbins_web.banks import plots
from finbins_web.banks.models import InclusionStatus, Study
from finbins_web.banks.plots import ClusterSummaries
from finbins_web.banks.selectors.results import (
    build_banks_table,
    build_paths_table,
    get_cluster_summaries,
    get_study_summary,
)
from finbins_web.core.charts import render_standalone_report
from finbins_web.tables.writer import to_csv_bytes

STUDY_FILE_NAMES = ("report.html", "summary.json", "banks.csv", "paths.csv")
_LARGEST_BANK_COUNT = 50
# The title, denominator and variables of each profile.
_PROFILES = (
    ("Assets", "total assets", [*ASSETS, "assets_under_management"]),
    ("Funding", "total assets", list(FUNDING)),
    ("Income", "net banking income", list(INCOME)),
)
_MEASURE_TITLES = {
    "share_of_assets": "Share of assets",
    "return_on_assets": "Return on assets",
    "net_interest_margin": "Net interest margin",
}
_DISTINCT_SILHOUETTE = 0.5  # Kaufman and Rousseeuw's threshold for a "reasonable structure".


def render_study_file(study: Study, name: str) -> bytes:
    """Return the content of `name`, one of `STUDY_FILE_NAMES`."""
    if name == "report.html":
        context = build_report_context(study)
        return render_standalone_report(str(study), "banks/report.html", context).encode()
    if name == "summary.json":
        return orjson.dumps(get_study_summary(study), option=orjson.OPT_INDENT_2)
    return to_csv_bytes(
        build_banks_table(study) if name == "banks.csv" else build_paths_table(study)
    )


def build_report_context(study: Study, countries: Sequence[str] | None = None) -> dict[str, Any]:
    """Return the context of banks/report.html. `countries` filters its yearly figures."""
    summary = get_study_summary(study, countries)
    clusters, components = summary["clusters"], summary["components"]
    trees = dict(sorted(summary["trees"].items()))
    plotted_clusters = [cluster for cluster in clusters if not cluster["tiny"]]
    largest_members = (
        study.members.exclude(total_assets=None)
        .exclude(status=InclusionStatus.OTHER_COUNTRY)
        .order_by(F("total_assets").desc(), "bank__reference")[:_LARGEST_BANK_COUNT]
    )
    return {
        "study": study,
        "summary": summary,
        "method": METHOD_LABELS[summary["method"]],
        "stability_text": _describe_stability(summary),
        "is_stable": not any(cluster["unstable"] for cluster in clusters),
        "exclusions": _build_exclusion_rows(summary["funnel"]),
        "score_plot": plots.plot_scores(_fetch_scores(study), clusters),
        "profiles": [_build_profile(*profile, clusters) for profile in _PROFILES],
        "trees": [_build_tree_context(method, tree, clusters) for method, tree in trees.items()],
        "vote_plots": [
            plots.plot_votes(trees),
            plots.plot_index("Hubert's statistic: look for a knee", "Hubert", trees, "Statistic"),
            plots.plot_index("Dindex: look for a knee", "Dindex", trees, "Distance to the centre"),
        ],
        "correlation_plot": plots.plot_correlations(summary["correlations"]),
        "duplicates": [
            (LABELS[pair["drop"]], LABELS[pair["repeats"]], pair["correlation"])
            for pair in summary["correlations"]["near_duplicates"]
        ],
        "eigenvalue_plot": plots.plot_eigenvalues(components),
        "loadings": [(LABELS[name], components["loadings"][name]) for name in summary["variables"]],
        "largest_banks": build_banks_table(study, largest_members).to_dicts(),
        "time_plots": [
            plots.plot_time_series(title, measure, summary["by_year"], plotted_clusters)
            for measure, title in _MEASURE_TITLES.items()
        ],
        "plotted_clusters": plotted_clusters,
        "by_year": [row | {"model": clusters[row["cluster"] - 1]} for row in summary["by_year"]],
        "transition_tables": _build_transition_tables(summary["moves"], clusters),
    }


def _build_exclusion_rows(funnel: list[dict[str, Any]]) -> list[dict[str, Any]]:
    remaining, rows = funnel[0]["banks"], []
    for step in funnel[1:-1]:
        remaining -= step["banks"]
        rows.append(step | {"label": InclusionStatus(step["step"]).label, "remaining": remaining})
    return rows


def _fetch_scores(study: Study) -> pl.DataFrame:
    members = study.members.filter(status=InclusionStatus.CLUSTERED).order_by("model_index")
    values = members.values_list("bank__name", "bank__reference", "cluster", "scores")
    rows = [(name or reference, cluster, scores) for name, reference, cluster, scores in values]
    return pl.DataFrame(rows, ["name", "cluster", "scores"], orient="row")


def _build_profile(
    title: str, denominator: str, variables: list[str], clusters: ClusterSummaries
) -> dict[str, Any]:
    available = [name for name in variables if clusters[0]["means"][name] is not None]
    # Assets under management can be hundreds of times total assets, which would hide other bars.
    plotted = [name for name in available if name != "assets_under_management"]
    return {
        "title": title,
        "denominator": denominator,
        "chart": plots.plot_profile(title, denominator, plotted, clusters),
        "labels": [LABELS[name] for name in available],
        "rows": [
            (cluster, [(cluster["means"][name], cluster["medians"][name]) for name in available])
            for cluster in clusters
        ],
    }


def _build_tree_context(
    method: str, tree: Mapping[str, Any], clusters: ClusterSummaries
) -> dict[str, Any]:
    cluster_counts = [vote["k"] for vote in tree["votes"]]
    index_rows = [
        row | {"values": list(zip(cluster_counts, tree["values"][row["index"]], strict=True))}
        for row in tree["ballot"]
    ]
    chart = plots.plot_dendrogram(method, tree, clusters)
    return {**tree, "title": METHOD_LABELS[method], "chart": chart, "index_rows": index_rows}


def _build_transition_tables(
    moves: list[dict[str, int]], clusters: ClusterSummaries
) -> list[dict[str, Any]]:
    """Return a table for all years together, then one for each year, the latest first."""
    years = sorted({move["year"] for move in moves}, reverse=True)
    tables = []
    for year in [None, *years] if years else []:
        counts: Counter[tuple[int, int]] = Counter()
        for move in moves:
            if year in (None, move["year"]):
                counts[move["from"], move["to"]] += move["banks"]
        rows = [
            (source, [counts[source["cluster"], target["cluster"]] for target in clusters])
            for source in clusters
        ]
        tables.append({"year": year, "rows": rows})
    return tables


def describe_study(study: Study) -> Iterator[str]:
    """Yield the lines that `finbins cluster` prints."""
    summary = study.summary
    total, *exclusions, clustered = summary["funnel"]
    yield f"{study}: {clustered['banks']:,} of {total['banks']:,} banks were clustered."
    for step in exclusions:
        if step["banks"]:
            yield f"  {step['banks']:>8,} left out: {InclusionStatus(step['step']).label.lower()}"
    yield from summary["notes"]
    k_source = "by the vote" if summary["k_chosen_by"] == "vote" else "as asked"
    yield f"{METHOD_LABELS[summary['method']]} gives {summary['k']} business models, {k_source}:"
    yield from map(_format_cluster, get_cluster_summaries(study))
    yield _describe_stability(summary)
    if alternative := summary["alternative"]:
        yield from map(_format_cluster, alternative["clusters"])
        yield f"For that study, add: --method {alternative['method']} --k {alternative['k']}"


def _describe_stability(summary: Mapping[str, Any]) -> str:
    """State whether the clusters are stable, and whether the alternative is better."""
    alternative, rerun = summary["alternative"], "when the study is rerun on parts of the banks."
    if unstable_count := sum(cluster["unstable"] for cluster in summary["clusters"]):
        warning = (
            f"Do not rely on this grouping: {unstable_count} of {summary['k']} clusters "
            f"will not hold {rerun}"
        )
        if not alternative:
            return f"{warning} Refining by k-means found none that holds."
        return (
            f"{warning} These {alternative['k']}, refined by k-means, do hold. "
            f"{_describe_silhouette(alternative)}"
        )
    if not alternative:
        return f"These clusters hold {rerun} {_describe_silhouette(summary)}"
    return (
        f"These clusters hold {rerun} So do these {alternative['k']}, which show more of the "
        f"published models. {_describe_silhouette(alternative)}"
    )


def _describe_silhouette(clustering: Mapping[str, Any]) -> str:
    width = clustering["silhouette"]
    if width > _DISTINCT_SILHOUETTE:
        return f"They are distinct kinds of bank (silhouette {width:.2f})."
    return f"They overlap (silhouette {width:.2f}), so the boundaries between them are uncertain."


def _format_cluster(cluster: Mapping[str, Any]) -> str:
    flags = "".join(f", {flag}" for flag in ("tiny", "unstable") if cluster[flag])
    stability = f"Jaccard {cluster['jaccard']:.2f}{flags}"
    return f"  {cluster['banks']:>8,} {cluster['business_model']} ({stability})"
