"""The report's charts."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from textwrap import shorten, wrap
from typing import Any

import numpy as np
from django.utils.safestring import SafeString

from finbins_web.core.charts import COLOURS, escape_label, render_chart
from finbins_web.search.density import (
    CELLS_PER_DECADE,
    DensityGrid,
    choose_unit,
    estimate_density,
    to_positions,
)
from finbins_web.search.formatting import format_level
from finbins_web.search.selectors import get_test_result

_LINE_STYLES = ("solid", "dash", "dot", "solid", "dashdot", "longdash", "solid")
_THOUSANDS_SUFFIXES = ("", "k", "m", "bn", "tn")
_MAX_TICKS = 7


def plot_accuracies(summary: Mapping[str, Any]) -> SafeString:
    """Plot each winner's test accuracy, with the two baselines hatched (ONS's figure 2)."""
    traces = []
    for level in summary["levels"]:
        results = {
            result["configuration"]: get_test_result(result)
            for result in summary["searches"]
            if result["level"] == level["level"]
        }
        results |= {"Largest code": level["majority"], "All figures": level["all_figures"]}
        accuracies = np.array([result["accuracy"] for result in results.values()])
        low, high = np.transpose([result["interval"] for result in results.values()])
        errors = {"array": high - accuracies, "arrayminus": accuracies - low}
        traces.append(
            {
                "type": "bar",
                "name": format_level(level["level"]),
                "x": list(results),
                "y": accuracies,
                "error_y": errors | {"color": COLOURS[6], "thickness": 1.2},
                "marker": {"pattern": {"shape": [""] * (len(results) - 2) + ["/", "/"]}},
            }
        )
    return render_chart(
        "Best accuracy by configuration and level, with 95% intervals",
        traces,
        x_label="Configuration (f: a figure, r: a ratio)",
        y_label="Accuracy on held-out firms",
        yaxis={"tickformat": ".0%", "hoverformat": ".1%", "rangemode": "tozero"},
        showlegend=True,
    )


def plot_pair_densities(
    plot_data: Mapping[str, Any], labels: Sequence[str], code_titles: Mapping[str, str], level: int
) -> SafeString | None:
    """Plot each code's density for each pair of figures, as a lower triangle (ONS's figure 1).

    `plot_data` is a finding's `plot`, and `labels` names its figures. Return None if there is only
    one figure, or no code has enough firms to show.
    """
    codes, values = np.array(plot_data["codes"]), np.array(plot_data["values"])
    units = [choose_unit(row) for row in values]
    positions = np.column_stack(list(map(to_positions, values, units, strict=True)))
    traces, legend_codes = [], set()
    drawn_cells: list[list[int]] = [[] for _ in labels]
    for index, code in enumerate(plot_data["largest"]):
        name = escape_label(shorten(f"{code} {code_titles.get(code, '')}", 48, placeholder="…"))
        for x_figure, y_figure in combinations(range(len(labels)), 2):
            if grid := estimate_density(positions[codes == code][:, [x_figure, y_figure]]):
                traces.append(
                    _build_contour(grid, index)
                    | {"name": name, "showlegend": code not in legend_codes}
                    | {"xaxis": f"x{x_figure + 1}", "yaxis": f"y{y_figure}"}
                )
                legend_codes.add(code)
                drawn_cells[x_figure] += grid.x.tolist()
                drawn_cells[y_figure] += grid.y.tolist()
    if not traces:
        return None

    figure_axes = list(map(_build_axis, labels, units, drawn_cells, strict=True))
    size = len(labels) - 1
    axes: dict[str, Any] = {}
    for index in range(size):
        suffix = str(index + 1) if index else ""
        axes[f"xaxis{suffix}"], axes[f"yaxis{suffix}"] = figure_axes[index : index + 2]
    return render_chart(
        f"The leading figures in pairs, for the largest codes at {format_level(level)}",
        traces,
        height=160 + 230 * size,
        grid={"rows": size, "columns": size, "xgap": 0.06, "ygap": 0.06},
        legend={"x": 1, "xanchor": "right"} if size > 1 else {},
        showlegend=True,
        **axes,
    )


def _build_contour(grid: DensityGrid, code_index: int) -> dict[str, Any]:
    return {
        "type": "contour",
        "x": grid.x,
        "y": grid.y,
        "z": grid.values,
        # Plotly fills the region that violates the constraint. The value is off the cells' own.
        "contours": {"type": "constraint", "operation": "<", "value": 0.995},
        "fillcolor": f"{COLOURS[code_index]}22",
        "line": {"color": COLOURS[code_index], "dash": _LINE_STYLES[code_index], "width": 2},
        "legendgroup": str(code_index),
        "hoverinfo": "skip",
    }


def _build_axis(label: str, unit: float, cells: Sequence[int]) -> dict[str, Any]:
    """Return an axis that spans `cells`, with ticks at zero and at powers of ten."""
    low, high = min(cells, default=-1), max(cells, default=1)
    step = -(-(high - low) // (CELLS_PER_DECADE * _MAX_TICKS))
    powers = unit * 10.0 ** np.arange(step, max(-low, high) / CELLS_PER_DECADE, step)
    ticks = np.array([0, *powers, *-powers])
    return {
        "title": {
            "text": "<br>".join(map(escape_label, wrap(label, 28, max_lines=3, placeholder="…")))
        },
        "range": [low, high],
        "tickvals": to_positions(ticks, unit).round(3),
        "ticktext": [_format_amount(tick) for tick in ticks],
    }


def _format_amount(amount: float) -> str:
    exponent = int(np.log10(max(abs(amount), 1)) + 1e-9)
    thousands = min(exponent // 3, len(_THOUSANDS_SUFFIXES) - 1)
    return f"{amount / 1000**thousands:g}{_THOUSANDS_SUFFIXES[thousands]}"
