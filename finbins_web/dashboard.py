"""The home page, which shows panels from several apps."""

from collections.abc import Callable
from typing import Any, NamedTuple

from django.http import HttpRequest

from finbins_web.monitoring.views import get_alerts_panel_context
from finbins_web.review.views.panels import get_jobs_panel_context, get_work_panel_context


class DashboardPanel(NamedTuple):
    """A template that receives the result of `get_context` as `panel`. None hides the panel."""

    template: str
    get_context: Callable[[HttpRequest], dict[str, Any] | None]
    permission: str


PANELS = [
    DashboardPanel(
        "monitoring/parts/alerts.html", get_alerts_panel_context, "monitoring.view_week"
    ),
    DashboardPanel("review/parts/work_panel.html", get_work_panel_context, "review.view_case"),
    DashboardPanel("review/parts/jobs_panel.html", get_jobs_panel_context, "review.view_case"),
]


def build_dashboard_context(request: HttpRequest, context: dict[str, Any]) -> dict[str, Any]:
    """Add the panels that `request.user` may see to the admin index's `context`."""
    panels = [
        (panel.template, panel_context)
        for panel in PANELS
        if request.user.has_perm(panel.permission)
        and (panel_context := panel.get_context(request)) is not None
    ]
    return context | {"title": "Home", "panels": panels}
