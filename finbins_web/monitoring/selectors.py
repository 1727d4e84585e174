"""Summaries of weekly metrics, for the monitoring page and Prometheus."""

import datetime
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from django.db.models import Max, QuerySet

from finbins_web.monitoring.models import WeeklyMetrics
from finbins_web.monitoring.significance import Moments
from finbins_web.register.models import Scheme
from finbins_web.review.selectors.audits import Proportion

DISPLAY_WINDOW = datetime.timedelta(weeks=105)


@dataclass(frozen=True)
class MetricsSummary:
    """Metrics pooled over several weeks or clients. Each drift is the maximum among them."""

    firm_count: int
    auto_coded: Proportion
    confidence: float | None
    unknown_words: float | None
    code_drift: float | None
    figure_drift: float | None
    drifting_figure: str

    @classmethod
    def from_weeks(cls, weeks: Sequence[WeeklyMetrics]) -> MetricsSummary:
        figure_drift = _find_maximum(week.figure_drift for week in weeks)
        return cls(
            sum(week.firm_count for week in weeks),
            Proportion(
                sum(week.auto_coded_count for week in weeks),
                sum(week.uncoded_count for week in weeks),
            ),
            _compute_pooled_mean([week.confidence for week in weeks]),
            _compute_pooled_mean([week.unknown_words for week in weeks]),
            _find_maximum(week.code_drift for week in weeks),
            figure_drift,
            next((week.drifting_figure for week in weeks if week.figure_drift == figure_drift), ""),
        )


def _compute_pooled_mean(groups: Sequence[Sequence[float]]) -> float | None:
    moments = Moments.from_groups(groups)
    return moments.mean if moments.size else None


def _find_maximum(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def get_recent_weeks(scheme: Scheme | None) -> QuerySet[WeeklyMetrics]:
    """Return the weeks within `DISPLAY_WINDOW` of the latest, oldest first, without histograms."""
    weeks = WeeklyMetrics.objects.filter(scheme=scheme).defer("code_counts", "figure_counts")
    latest = weeks.aggregate(latest=Max("start"))["latest"]
    return weeks.filter(start__gt=latest - DISPLAY_WINDOW).order_by("start") if latest else weeks


def summarize_weeks(
    weeks: Sequence[WeeklyMetrics], group_by: Literal["start", "client"]
) -> dict[Any, MetricsSummary]:
    """Return a summary for each value of the field `group_by`, in ascending order."""
    groups = defaultdict(list)
    for week in weeks:
        groups[getattr(week, group_by)].append(week)
    return {key: MetricsSummary.from_weeks(groups[key]) for key in sorted(groups)}
