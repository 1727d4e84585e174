"""GET /metrics, for Prometheus. No value is held in memory, so any web process can serve it."""

from collections.abc import Callable, Iterator, Mapping

from django.db.models import Count, Min, Sum
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.views.decorators.http import require_safe
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from finbins_web.api.auth import require_token
from finbins_web.jobs.broker import QUEUES, get_queues_without_workers
from finbins_web.jobs.models import Job
from finbins_web.monitoring.models import Alert, WeeklyMetrics
from finbins_web.monitoring.selectors import MetricsSummary
from finbins_web.register.models import Scheme
from finbins_web.review.selectors.audits import get_audit_accuracy, get_recent_audits
from finbins_web.review.selectors.cases import QUEUE_KINDS, get_counters
from finbins_web.scoring.models import ModelVersion

_WEEKLY_GAUGES: dict[str, tuple[str, Callable[[MetricsSummary], float | None]]] = {
    "confidence": ("The mean confidence index of new firms", lambda week: week.confidence),
    "unknown_words": (
        "The mean share of new firms' words that the model does not know",
        lambda week: week.unknown_words,
    ),
    "code_drift": ("Drift in new firms' predicted codes", lambda week: week.code_drift),
    "figure_drift": (
        "Drift in the figure of new firms that drifted most",
        lambda week: week.figure_drift,
    ),
}


def _build_family(
    name: str,
    help_text: str,
    label: str,
    values: Mapping[str, float | None],
    is_counter: bool = False,
) -> Metric:
    family_class = CounterMetricFamily if is_counter else GaugeMetricFamily
    family = family_class(f"finbins_{name}", help_text, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key], value)
    return family


def _build_gauge(name: str, help_text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"finbins_{name}", help_text, value)


def _collect_job_metrics() -> Iterator[Metric]:
    jobs = GaugeMetricFamily("finbins_jobs", "Jobs on record.", labels=["kind", "status"])
    for kind, status, count in Job.objects.values_list("kind", "status").annotate(Count("pk")):
        jobs.add_metric([kind, status], count)
    yield jobs
    now = timezone.now()
    oldest_created_at = Job.objects.active().aggregate(oldest=Min("created_at"))["oldest"] or now
    age = (now - oldest_created_at).total_seconds()
    yield _build_gauge("oldest_job_seconds", "The age of the oldest unfinished job.", age)
    unserved_queues = get_queues_without_workers()
    is_served = {queue: queue not in unserved_queues for queue in QUEUES}
    yield _build_family("workers_up", "Whether workers serve the queue.", "queue", is_served)


def _collect_model_metrics(scheme: Scheme | None) -> Iterator[Metric]:
    live = ModelVersion.get_live(scheme)
    yield _build_gauge(
        "live_model", "The number of the live version, or 0.", live.pk if live else 0
    )
    is_enabled = bool(live and live.codes_new_firms)
    yield _build_gauge("automatic_coding", "Whether automatic coding is switched on.", is_enabled)
    if live:
        yield _build_gauge("target_error", "The live version's target error.", live.target_error)
        as_of = live.as_of.timestamp()
        yield _build_gauge("model_data_timestamp_seconds", "When its data were fixed.", as_of)
    alerts = dict(Alert.objects.open().values_list("measure").annotate(Count("pk")).order_by())
    counts = {measure: alerts.get(measure, 0) for measure in Alert.Measure.values}
    yield _build_family("open_alerts", "Alerts that nobody has dismissed.", "measure", counts)


def _collect_review_metrics(scheme: Scheme) -> Iterator[Metric]:
    counts = get_counters(scheme)
    yield _build_family(
        "open_cases", "Open cases.", "kind", {kind: counts[kind] for kind, _ in QUEUE_KINDS}
    )
    accuracies = {
        name: accuracy
        for name, accuracy in get_audit_accuracy(get_recent_audits(scheme)).items()
        if accuracy.total
    }
    for name, help_text, values in (
        ("audits", "The last year's audits", [accuracy.total for accuracy in accuracies.values()]),
        (
            "audited_accuracy",
            "The proportion of them that were correct",
            [accuracy.value for accuracy in accuracies.values()],
        ),
        (
            "audited_accuracy_low",
            "Its 95% interval",
            [accuracy.interval[0] for accuracy in accuracies.values()],
        ),
        (
            "audited_accuracy_high",
            "Its 95% interval",
            [accuracy.interval[1] for accuracy in accuracies.values()],
        ),
    ):
        yield _build_family(name, f"{help_text}.", "of", dict(zip(accuracies, values, strict=True)))


def _collect_client_metrics(scheme: Scheme) -> Iterator[Metric]:
    weeks = WeeklyMetrics.objects.filter(scheme=scheme).defer("code_counts", "figure_counts")
    for name, column, help_text in (
        ("new_firms", "firm_count", "Firms scored for the first time."),
        ("new_firms_uncoded", "uncoded_count", "Those of them that came without a code."),
        ("new_firms_automatic", "auto_coded_count", "Those of them that were coded automatically."),
    ):
        totals = dict(weeks.values_list("client").annotate(Sum(column)))
        yield _build_family(name, help_text, "client", totals, is_counter=True)
    latest_weeks = weeks.order_by("client", "-start").distinct("client")
    summaries = {week.client: MetricsSummary.from_weeks([week]) for week in latest_weeks}
    for name, (help_text, get_value) in _WEEKLY_GAUGES.items():
        values = {client: get_value(summary) for client, summary in summaries.items()}
        yield _build_family(name, f"{help_text}, in the client's latest week.", "client", values)


class _DatabaseCollector(Collector):
    def collect(self) -> Iterator[Metric]:
        scheme = Scheme.get_current()
        yield from _collect_job_metrics()
        yield from _collect_model_metrics(scheme)
        if scheme:
            yield from _collect_review_metrics(scheme)
            yield from _collect_client_metrics(scheme)


@require_safe
@require_token("metrics")
def export_metrics(request: HttpRequest) -> HttpResponse:
    """Return all metrics in the Prometheus text format."""
    return HttpResponse(
        generate_latest(_DatabaseCollector()), content_type=CONTENT_TYPE_PLAIN_0_0_4
    )
