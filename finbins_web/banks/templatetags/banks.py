"""Template tags that format business models, ratios and validity indices."""

from collections.abc import Mapping
from typing import Any

from django import template
from django.utils.html import format_html

from finbins_web.banks.models import InclusionStatus
from finbins_web.core.charts import COLOURS

register = template.Library()


def get_cluster_color(number: int) -> str:
    """Return the chart color of cluster `number`, which starts at 1."""
    return COLOURS[(number - 1) % len(COLOURS)]


@register.simple_tag
def render_cluster(cluster: int | Mapping[str, Any] | None, name: str | None = None) -> str:
    """Render a cluster's chart color and `name`. `cluster` is its number, or a row with both."""
    if isinstance(cluster, Mapping):
        return render_cluster(cluster["cluster"], cluster["business_model"])
    if not cluster:
        return ""
    markup = '<span style="color: {}" aria-hidden="true">●</span>&nbsp;{}'
    return format_html(markup, get_cluster_color(cluster), name or cluster)


@register.filter
def format_ratio(value: float | None, decimals: int = 0) -> str:
    """Format `value` as a percentage, or as an empty string if it is missing."""
    return f"{value:z,.{decimals}%}" if isinstance(value, float | int) else ""


@register.filter
def format_index_value(value: float | None) -> str:
    """Format a validity index to about three significant digits."""
    if value is None:
        return ""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


@register.filter
def format_inclusion_status(status: str | None) -> str:
    """Return the label of `status`, or "New" for a bank imported after the study."""
    return str(InclusionStatus(status).label) if status else "New"
