"""Charts of `ModelVersion.evaluation`."""

from collections.abc import Mapping
from typing import Any

from finbins_web.core.charts import COLOURS, render_chart

PERCENT_AXIS = {"tickformat": ".0%"}
LEGEND_BELOW = {"orientation": "h", "y": -0.25}
_FULL_PERCENT_AXIS = PERCENT_AXIS | {"range": [0, 1.08]}


def plot_evaluation(evaluation: Mapping[str, Any]) -> list[str]:
    """Return the HTML of the four charts of Faria and Seimandi (INSEE, 2023)."""
    return [
        _plot_level_accuracy(evaluation),
        _plot_top_k_accuracy(evaluation),
        _plot_confidence_histogram(evaluation),
        _plot_accuracy_by_review_share(evaluation),
    ]


def _plot_bars(title: str, x_label: str, y_label: str, heights: Mapping[str, float]) -> str:
    bars = {"type": "bar", "x": list(heights), "y": list(heights.values())}
    bars |= {"texttemplate": "%{y:.1%}", "textposition": "outside", "hoverinfo": "skip"}
    return render_chart(
        title,
        [bars],
        x_label=x_label,
        y_label=y_label,
        xaxis={"type": "category"},
        yaxis=_FULL_PERCENT_AXIS,
    )


def _plot_level_accuracy(evaluation: Mapping[str, Any]) -> str:
    heights = {f"Level {level['depth']}": level["accuracy"] for level in evaluation["by_level"]}
    return _plot_bars(
        "Accuracy by level of the scheme",
        "From the broadest to the finest",
        "Firms coded right",
        heights,
    )


def _plot_top_k_accuracy(evaluation: Mapping[str, Any]) -> str:
    heights = {str(row["k"]): row["accuracy"] for row in evaluation["top_k"]}
    return _plot_bars("Top-k accuracy", "Suggestions shown (k)", "Right code among them", heights)


def _plot_confidence_histogram(evaluation: Mapping[str, Any]) -> str:
    histogram, threshold = evaluation["confidence"], evaluation["automatic"]["cut"]
    edges = histogram["edges"]
    centers = [(low + high) / 2 for low, high in zip(edges, edges[1:], strict=False)]
    bars = [
        {
            "type": "bar",
            "name": f"{name.capitalize()} answers ({sum(histogram[name]):,})",
            "x": centers,
            "y": [count / max(sum(histogram[name]), 1) for count in histogram[name]],
        }
        for name in ("right", "wrong")
    ]
    line = {"type": "line", "x0": threshold, "x1": threshold, "y0": 0, "y1": 1, "yref": "paper"}
    line["line"] = {"color": COLOURS[6], "dash": "dash"}
    line |= {"name": "Automatic from here", "showlegend": True}
    return render_chart(
        "The confidence index of right and wrong answers",
        bars,
        x_label="First probability minus the second",
        y_label="Share of such answers",
        yaxis=PERCENT_AXIS,
        legend=LEGEND_BELOW,
        shapes=[] if threshold is None else [line],
    )


def _plot_accuracy_by_review_share(evaluation: Mapping[str, Any]) -> str:
    points = evaluation["by_hand"]
    lines = [
        {
            "name": name,
            "x": [point["share"] for point in points],
            "y": [point[key] for point in points],
            "mode": "lines",
            "line": {"dash": dash},
        }
        for key, name, dash in (
            ("accuracy", "All firms, if coders are right", "solid"),
            ("automatic_accuracy", "Those left to the model", "dot"),
        )
    ]
    return render_chart(
        "Accuracy against the share coded by hand",
        lines,
        x_label="Share coded by hand, least confident first",
        y_label="Firms coded right",
        xaxis=PERCENT_AXIS,
        yaxis={"tickformat": ".1~%"},
        legend=LEGEND_BELOW,
    )


def plot_calibration(evaluation: Mapping[str, Any]) -> str:
    """Return the HTML of the top suggestion's reliability diagram."""
    bins = evaluation["calibration"]
    columns = {key: [row[key] for row in bins] for key in ("claimed", "right", "firms")}
    lines: list[dict[str, Any]] = [
        {
            "name": "This model",
            "x": columns["claimed"],
            "y": columns["right"],
            "text": columns["firms"],
        }
        | {"mode": "lines+markers", "hovertemplate": "%{y:.0%} of %{text:,} firms<extra></extra>"},
        {"name": "Perfect calibration", "x": [0, 1], "y": [0, 1], "mode": "lines"}
        | {"line": {"color": COLOURS[6], "dash": "dash"}},
    ]
    return render_chart(
        "Calibration of the probabilities",
        lines,
        x_label="Probability of the first suggestion",
        y_label="Firms coded right",
        xaxis=PERCENT_AXIS,
        yaxis=PERCENT_AXIS,
        legend=LEGEND_BELOW,
    )
