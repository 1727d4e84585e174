"""The monitoring page's charts."""

import datetime
from collections.abc import Mapping
from typing import Any

from finbins_web.core.charts import COLOURS, render_chart
from finbins_web.lifecycle.plots import LEGEND_BELOW, PERCENT_AXIS
from finbins_web.monitoring.drift import MIN_DRIFT
from finbins_web.monitoring.selectors import MetricsSummary
from finbins_web.review.selectors.audits import Proportion
from finbins_web.scoring.models import ModelVersion

ROLLING_WINDOW = datetime.timedelta(weeks=4)
_ACCURACY_TITLES = {
    "automatic": "Automatic codes",
    "model": "Best suggestions",
    "register": "Codes in force",
}


def _plot_time_series(title: str, y_label: str, data: list[dict[str, Any]], **layout: Any) -> str:
    starts = sorted({start for trace in data for start in trace["x"]})
    margin = datetime.timedelta(days=4)
    xaxis = {"type": "date", "range": [starts[0] - margin, starts[-1] + margin]}
    if len(starts) < 9:
        xaxis |= {"tickvals": starts, "tickformat": "%-d %b %Y"}
    return render_chart(
        title,
        data,
        x_label="Week beginning",
        y_label=y_label,
        xaxis=xaxis,
        legend=LEGEND_BELOW,
        **layout,
    )


def _build_reference_line(height: float, text: str) -> dict[str, Any]:
    line = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": height, "y1": height}
    return line | {"line": {"color": COLOURS[6], "dash": "dash"}, "name": text, "showlegend": True}


def plot_weekly_metrics(weeks: Mapping[datetime.date, MetricsSummary]) -> list[str]:
    """Return the HTML of the five weekly charts, or none for fewer than two weeks."""
    if len(weeks) < 2:
        return []

    def build_trace(values: list[Any], name: str = "", dash: str = "solid") -> dict[str, Any]:
        style = {"mode": "lines+markers", "marker": {"size": 5}, "line": {"dash": dash}}
        return {"x": list(weeks), "y": values, "name": name} | style

    rows = weeks.values()
    volume = build_trace([row.firm_count for row in rows])
    # A register's first import can be far larger than any later week, and then needs a log axis.
    is_skewed = max(volume["y"]) > 20 * sorted(volume["y"])[len(rows) // 2]
    from_zero = {"rangemode": "tozero"}
    count_axis = {"tickformat": ",d"} | ({"type": "log"} if is_skewed else from_zero)
    return [
        _plot_time_series("New firms", "Firms", [volume], yaxis=count_axis),
        _plot_time_series(
            "Share coded automatically",
            "Of firms without a code",
            [build_trace([row.auto_coded.value for row in rows])],
            yaxis=PERCENT_AXIS | {"range": [-0.03, 1.03]},
        ),
        _plot_time_series(
            "The confidence index",
            "Mean",
            [build_trace([row.confidence for row in rows])],
            yaxis={"range": [0, 1.03]},
        ),
        _plot_time_series(
            "Words that the model does not know",
            "Mean share of a firm's words",
            [build_trace([row.unknown_words for row in rows])],
            yaxis=PERCENT_AXIS | from_zero,
        ),
        _plot_time_series(
            "Drift from earlier weeks",
            "Beyond chance (Cohen's w)",
            [
                build_trace([row.code_drift for row in rows], "Predicted codes"),
                build_trace([row.figure_drift for row in rows], "Figures", "dot"),
            ],
            yaxis={"autorangeoptions": {"include": [-0.02, MIN_DRIFT + 0.05]}},
            shapes=[_build_reference_line(MIN_DRIFT, "Alert from here")],
        ),
    ]


def plot_audit_accuracy(
    weeks: Mapping[datetime.date, Mapping[str, Proportion]], live: ModelVersion | None
) -> list[str]:
    """Return the chart of accuracy over each `ROLLING_WINDOW`, or none without audits."""
    traces: list[dict[str, Any]] = []
    for name, title in _ACCURACY_TITLES.items():
        proportions = {}
        for start in weeks:
            window = [weeks[day][name] for day in weeks if start - ROLLING_WINDOW < day <= start]
            if total := sum(proportion.total for proportion in window):
                proportions[start] = Proportion(
                    sum(proportion.success_count for proportion in window), total
                )
        values = [
            proportion.success_count / proportion.total for proportion in proportions.values()
        ]
        bounds = [proportion.interval for proportion in proportions.values()]
        error_bars = {
            "array": [high - value for value, (_, high) in zip(values, bounds, strict=True)],
            "arrayminus": [value - low for value, (low, _) in zip(values, bounds, strict=True)],
        }
        if proportions:
            trace = {"name": title, "x": list(proportions), "y": values, "mode": "markers"}
            visible = "legendonly" if traces else True
            traces.append({**trace, "error_y": error_bars | {"width": 0}, "visible": visible})
    if not traces:
        return []
    has_target = traces[0]["name"] == _ACCURACY_TITLES["automatic"]
    return [
        _plot_time_series(
            "Audited accuracy over four weeks, with 95% intervals",
            "Codes that are right",
            traces,
            yaxis=PERCENT_AXIS,
            showlegend=True,
            shapes=[_build_reference_line(1 - live.target_error, "Target")]
            if live and has_target
            else [],
        )
    ]
