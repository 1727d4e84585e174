"""The monitoring page, and the alerts panel of the home page."""

from typing import Any

from django.db.models import DateField, F
from django.db.models.functions import TruncWeek
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.views.decorators.http import require_POST

from finbins_web.core.views import get_request_user, render_page
from finbins_web.monitoring import alerts
from finbins_web.monitoring.models import Alert, get_client_title
from finbins_web.monitoring.plots import ROLLING_WINDOW, plot_audit_accuracy, plot_weekly_metrics
from finbins_web.monitoring.selectors import DISPLAY_WINDOW, get_recent_weeks, summarize_weeks
from finbins_web.monitoring.tasks import MonitorJob
from finbins_web.register.models import Scheme
from finbins_web.review.selectors.audits import get_grouped_audit_accuracy, get_recent_audits
from finbins_web.scoring.models import FirstScoring, ModelVersion

_MAX_OPEN_ALERTS, _MAX_PAST_ALERTS = 10, 50


def get_alerts_panel_context(request: HttpRequest) -> dict[str, Any] | None:
    """Return the open alerts and any stop that none of them reports, or None if there is none."""
    open_alerts = list(Alert.objects.open()[:_MAX_OPEN_ALERTS])
    live = ModelVersion.get_live(Scheme.get_current())
    is_reported = any(alert.measure == Alert.Measure.ERROR for alert in open_alerts)
    stopped = live if live and not live.codes_automatically and not is_reported else None
    return {"alerts": open_alerts, "stopped_version": stopped} if open_alerts or stopped else None


@require_POST
def dismiss_alert(request: HttpRequest, alert_id: int) -> HttpResponse:
    """Dismiss an alert, and return to the page that showed it."""
    alerts.dismiss_alert(alert_id=alert_id, user=get_request_user(request))
    return redirect("monitoring" if "return_to_monitoring" in request.POST else "admin:index")


def show_monitoring(request: HttpRequest) -> HttpResponse:
    """Show the metrics of all clients, or of the parameter `client`. A POST updates them now."""
    if request.method == "POST" and request.user.has_perm("monitoring.change_alert"):
        job = MonitorJob.enqueue(user=get_request_user(request))
        return redirect("admin:jobs_job_change", job.pk)
    scheme, client = Scheme.get_current(), request.GET.get("client")
    weeks, audits = list(get_recent_weeks(scheme)), get_recent_audits(scheme, DISPLAY_WINDOW)
    clients = sorted({week.client for week in weeks})
    latest_weeks = [week for week in weeks if week.start > weeks[-1].start - ROLLING_WINDOW]
    client_summaries = summarize_weeks(latest_weeks, "client")
    client_accuracy = get_grouped_audit_accuracy(get_recent_audits(scheme), F("firm__client"))
    if client not in clients:
        client = None
    else:
        weeks = [week for week in weeks if week.client == client]
        audits = audits.filter(firm__client=client)
    week_summaries = summarize_weeks(weeks, "start")
    # Grouped by the week of the draw, because an audit measures the code as it was then.
    week_accuracy = get_grouped_audit_accuracy(
        audits, TruncWeek("drawn_at", output_field=DateField())
    )
    return render_page(
        request,
        "monitoring/weeks.html",
        "Monitoring" if client is None else f"Monitoring: {get_client_title(client)}",
        client=client,
        client_rows=[
            (name, get_client_title(name), client_summaries.get(name), client_accuracy.get(name))
            for name in clients
        ],
        week_rows=[
            (start, week_summaries.get(start), week_accuracy.get(start))
            for start in sorted(week_summaries.keys() | week_accuracy.keys(), reverse=True)
        ],
        charts=[
            *plot_weekly_metrics(week_summaries),
            *plot_audit_accuracy(week_accuracy, ModelVersion.get_live(scheme)),
        ],
        panel=get_alerts_panel_context(request),
        past_alerts=Alert.objects.exclude(pk__in=Alert.objects.open())[:_MAX_PAST_ALERTS],
        has_pending_firms=FirstScoring.objects.exists(),
    )
