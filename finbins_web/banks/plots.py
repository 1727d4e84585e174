"""The charts of a study's report, drawn from the parts of its summary."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from django.utils.safestring import SafeString

from classifier.banks.config import LABELS, METHOD_LABELS
from finbins_web.banks.templatetags.banks import get_cluster_color
from finbins_web.core.charts import COLOURS, escape_label, render_chart

_GREY = "#8C8C8C"
_BOTTOM_LEGEND = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "x": 0} | {
    "itemsizing": "constant"
}
_FULL_HOVER_NAME = {"hoverlabel": {"namelength": -1}}
ClusterSummaries = Sequence[Mapping[str, Any]]


def plot_dendrogram(method: str, tree: Mapping[str, Any], clusters: ClusterSummaries) -> SafeString:
    """Draw the top of `tree` horizontally, with a marker for each branch sized by its banks."""
    layout = tree["dendrogram"]
    branches = np.array(layout["branches"])
    sizes, majority_labels = branches.sum(axis=1), branches.argmax(axis=1)
    positions = np.arange(len(branches))
    links = {
        "x": [x for link in layout["heights"] for x in (*link, None)],
        # SciPy puts leaves at 5, 15, 25 and so on.
        "y": [y for link in layout["across"] for y in (*((x - 5) / 10 for x in link), None)],
    }
    traces = [
        {**links, "mode": "lines", "line": {"color": _GREY, "width": 1.5}}
        | {"hoverinfo": "skip", "showlegend": False}
    ]
    for label, cluster in enumerate(clusters):
        mask = majority_labels == label
        marker_sizes = 6 + 12 * np.sqrt(sizes[mask] / sizes.max())
        traces.append(
            {"x": 0 * positions[mask], "y": positions[mask], "mode": "markers"}
            | {"name": _format_legend_name(cluster)}
            | {
                "marker": {
                    "color": get_cluster_color(label + 1),
                    "size": marker_sizes,
                    "opacity": 1,
                }
            }
            | {"text": [f"{row[label]:,} of {row.sum():,} banks" for row in branches[mask]]}
            | {"hoverinfo": "text+name", **_FULL_HOVER_NAME}
        )
    cut_line = {"x0": layout["cut_at"], "x1": layout["cut_at"], "y0": 0, "y1": 1, "yref": "paper"}
    return render_chart(
        f"{METHOD_LABELS[method]}: the top {len(branches)} branches, and the cut",
        traces,
        x_label="Diameter of the cluster split" if method == "diana" else "Ward's distance",
        y_label="Banks in the branch",
        yaxis={"tickvals": positions, "ticktext": [f"{size:,}" for size in sizes]}
        | {"showgrid": False, "zeroline": False, "range": [len(branches), -1]},
        shapes=[{"type": "line", **cut_line, "line": {"dash": "dash", "color": COLOURS[3]}}],
        legend=_BOTTOM_LEGEND,
        height=540 + 20 * len(clusters),
    )


def plot_scores(banks: pl.DataFrame, clusters: ClusterSummaries) -> SafeString:
    """Draw `banks` (`name`, `cluster`, `scores`) on three components. A missing one is 0."""
    traces = []
    for cluster in clusters:
        number = cluster["cluster"]
        members = banks.filter(pl.col("cluster") == number)
        coordinates = {
            axis: members["scores"]
            .list.get(index, null_on_oob=True)
            .fill_null(0)
            .round(3)
            .to_list()
            for index, axis in enumerate("xyz")
        }
        marker = {
            "size": 2.5 if len(members) > 300 else 4,
            "color": get_cluster_color(number),
            "symbol": ("circle", "diamond", "square")[(number - 1) // len(COLOURS)],
        }
        traces.append(
            {"type": "scatter3d", "mode": "markers", "name": _format_legend_name(cluster)}
            | {
                "marker": marker,
                **coordinates,
                "text": [escape_label(name) for name in members["name"]],
            }
            | {"hoverinfo": "text+name", **_FULL_HOVER_NAME}
        )
    scene: dict[str, Any] = {
        f"{axis}axis": {"title": {"text": f"Component {number}"}, "gridcolor": _GREY}
        for number, axis in enumerate("xyz", 1)
    }
    return render_chart(
        "Banks on the first three components: drag to turn, point at one for its name",
        traces,
        font={"family": "sans-serif"},  # WebGL cannot inherit the page's font.
        scene=scene | {"aspectmode": "cube", "camera": {"eye": {"x": 1.5, "y": 1.5, "z": 0.8}}},
        legend=_BOTTOM_LEGEND,
        height=620,
    )


def plot_profile(
    title: str, denominator: str, variables: Sequence[str], clusters: ClusterSummaries
) -> SafeString:
    """Draw each cluster's median of `variables`, which are ratios to `denominator`."""
    labels = [LABELS[name].capitalize().replace(" ", "<br>") for name in variables]
    traces = [
        {"type": "bar", "name": _format_legend_name(cluster), "x": labels, **_FULL_HOVER_NAME}
        | {"y": [cluster["medians"][name] for name in variables]}
        | {"marker": {"color": get_cluster_color(cluster["cluster"])}}
        for cluster in clusters
    ]
    return render_chart(
        f"{title}: the median bank of each model",
        traces,
        y_label=f"Share of {denominator}",
        yaxis={"tickformat": ".0%"},
        showlegend=False,
    )


def plot_correlations(correlations: Mapping[str, Any]) -> SafeString:
    """Draw the variables' correlation matrix as a heat map."""
    labels = [LABELS[name].capitalize() for name in correlations["variables"]]
    heatmap = {
        "type": "heatmap",
        "z": np.round(correlations["matrix"], 2),
        "x": labels,
        "y": labels,
        "zmin": -1,
        "zmax": 1,
        "colorscale": [[0, COLOURS[3]], [0.5, "#F4F4F4"], [1, COLOURS[0]]],
        "texttemplate": "%{z:.2f}",
        "showscale": False,
    }
    return render_chart(
        "Correlations between the variables",
        [heatmap],
        xaxis={"tickangle": -45},
        yaxis={"autorange": "reversed"},
        height=520,
    )


def plot_index(title: str, index_name: str, trees: Mapping[str, Any], y_title: str) -> SafeString:
    """Draw a validity index against the number of clusters, with a line for each tree."""
    traces = [
        {"x": [vote["k"] for vote in tree["votes"]], "y": tree["values"][index_name]}
        | {"name": METHOD_LABELS[method], "mode": "lines+markers"}
        for method, tree in trees.items()
    ]
    return render_chart(
        title,
        traces,
        x_label="Clusters",
        y_label=y_title,
        xaxis={"dtick": 1},
        yaxis={"exponentformat": "none"},
    )


def plot_votes(trees: Mapping[str, Any]) -> SafeString:
    """Draw the votes for each number of clusters, with a bar for each tree."""
    traces = [
        {"type": "bar", "name": METHOD_LABELS[method], "x": [vote["k"] for vote in tree["votes"]]}
        | {"y": [vote["votes"] for vote in tree["votes"]]}
        for method, tree in trees.items()
    ]
    return render_chart(
        "Votes for each number of clusters",
        traces,
        x_label="Clusters",
        y_label="Indices",
        xaxis={"dtick": 1},
    )


def plot_eigenvalues(components: Mapping[str, Any]) -> SafeString:
    """Draw a scree plot, with the retained components highlighted."""
    values, retained_count = components["core_eigenvalues"], len(components["eigenvalues"])
    colors = [COLOURS[0] if index < retained_count else _GREY for index in range(len(values))]
    bars = {"type": "bar", "x": list(range(1, len(values) + 1)), "y": values}
    return render_chart(
        f"Robust eigenvalues; the first {retained_count} are kept",
        [bars | {"marker": {"color": colors}}],
        x_label="Component",
        y_label="Eigenvalue",
        xaxis={"dtick": 1},
    )


def plot_time_series(
    title: str, measure: str, rows: Sequence[Any], clusters: ClusterSummaries
) -> SafeString:
    """Draw `measure`, a key of the summary's `by_year` rows, with a line for each cluster."""
    traces = []
    for cluster in clusters:
        series = [row for row in rows if row["cluster"] == cluster["cluster"]]
        traces.append(
            {"x": [row["year"] for row in series], "y": [row[measure] for row in series]}
            | {"name": _format_legend_name(cluster), "mode": "lines+markers", **_FULL_HOVER_NAME}
            | {"line": {"color": get_cluster_color(cluster["cluster"])}}
        )
    return render_chart(
        f"{title} by business model",
        traces,
        x_label="Year",
        y_label=title,
        xaxis={"dtick": 1, "tickformat": "d"},
        yaxis={"tickformat": ".1%", "rangemode": "tozero"},
        showlegend=False,
    )


def _format_legend_name(cluster: Mapping[str, Any]) -> str:
    return escape_label(f"{cluster['cluster']}. {cluster['business_model']}")
