"""Template filters that format codes, proportions and figures."""

import math

from django import template
from django.utils.html import format_html

from finbins_web.register.models import Code

register = template.Library()


@register.filter("code_label")
def format_code_label(code: Code | None, default: str = "No code") -> str:
    """Return `code` and its title as HTML, or `default` if there is no code."""
    if not code:
        return default
    return format_html('<span class="code">{}</span> {}', code.code, code.title)


@register.filter("percent")
def format_percent(proportion: float | None) -> str:
    """Round to a whole percentage, but to 0% or 100% only if `proportion` is exactly 0 or 1.

    >>> [format_percent(proportion) for proportion in (0, 0.001, 0.456, 0.999, 1)]
    ['0%', '<1%', '46%', '>99%', '100%']
    """
    if not isinstance(proportion, float | int):
        return ""
    if 0 < proportion < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= proportion < 1 else f"{proportion:.0%}"


@register.filter("precise_percent")
def format_precise_percent(proportion: float | None) -> str:
    """Round to a percentage with one decimal, because models differ by less than one point."""
    return f"{proportion:.1%}" if isinstance(proportion, float | int) else ""


@register.filter("figure")
def format_figure(amount: float | None) -> str:
    """Use thousands separators, or three significant digits below 100. A missing value is "".

    >>> [format_figure(amount) for amount in (1234567.8, -12.3456, 0.00123, 0, None)]
    ['1,234,568', '-12.3', '0.00123', '0', '']
    """
    if not isinstance(amount, float | int) or math.isnan(amount):
        return ""
    return f"{amount:,.0f}" if abs(amount) >= 100 else f"{amount:.3g}"


@register.filter("feature_value")
def format_feature_value(value: float | None, denominator_name: str | None) -> str:
    """Format a model's input: a ratio if it has a denominator, or else a float32 figure."""
    if value is None:
        return ""
    return f"{value:,.1%}" if denominator_name else format_figure(float(f"{value:.7g}"))
