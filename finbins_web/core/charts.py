"""Plotly charts, and self-contained HTML reports.

A page that shows a chart must include "parts/charts.html".
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import orjson
from django.conf import settings
from django.contrib.staticfiles import finders
from django.template.loader import render_to_string
from django.utils.html import format_html
from django.utils.safestring import SafeString, mark_safe

# Okabe and Ito's palette, which colour-blind readers can tell apart; grey replaces black.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#8C8C8C", "#F0E442")


def escape_label(text: object) -> str:
    """Escape a user's `text` for a chart, because Plotly interprets HTML tags in labels."""
    return str(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def render_chart(
    title: str,
    data: Sequence[Mapping[str, Any]],
    *,
    x_label: str = "",
    y_label: str = "",
    **layout: Any,
) -> SafeString:
    """Return the HTML of a chart from Plotly's `data` and `layout`, which may hold NumPy arrays."""
    defaults = {"colorway": COLOURS, "height": 340, "margin": {"t": 44, "r": 16, "b": 44, "l": 56}}
    layout |= {
        "title": {"text": escape_label(title), "font": {"size": 15}},
        "template": {"layout": defaults},
    }
    for axis, label in (("xaxis", x_label), ("yaxis", y_label)):
        layout[axis] = {"title": {"text": escape_label(label)}} | layout.get(axis, {})
    figure = orjson.dumps(
        {"data": data, "layout": layout},
        default=lambda array: array.tolist(),
        option=orjson.OPT_SERIALIZE_NUMPY,
    )
    return format_html(
        '<div class="fb-chart" role="figure" aria-label="{}" data-figure="{}"></div>',
        title,
        figure.decode(),
    )


def render_standalone_report(title: str, body_template: str, context: Mapping[str, Any]) -> str:
    """Render the template `body_template` as a page with its styles and scripts inlined."""
    page_context = {
        "title": title,
        "body_template": body_template,
        "is_synthetic": settings.FINBINS_DEMO,
        "style": _read_static_file("finbins/pages.css"),
        "scripts": [
            _read_static_file("plotly/plotly.min.js"),
            _read_static_file("finbins/charts.js"),
        ],
    }
    return render_to_string("report.html", {**context, **page_context})


def _read_static_file(name: str) -> SafeString:
    return mark_safe(Path(str(finders.find(name))).read_text(encoding="utf-8"))
