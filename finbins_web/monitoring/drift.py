"""Aggregate first scorings by week and client, and test each week against earlier ones."""

import datetime
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
from django.db import transaction
from django.db.models import Max

from finbins_web.core.sql import fetch_rows
from finbins_web.features.leakage import get_usable_features
from finbins_web.features.selectors import read_vectors
from finbins_web.monitoring.alerts import raise_alert
from finbins_web.monitoring.models import Alert, WeeklyMetrics
from finbins_web.monitoring.significance import Moments, compute_drift, has_mean_shifted
from finbins_web.register.schemes import get_scheme_index
from finbins_web.scoring.models import ModelVersion

Measure = Alert.Measure
Weeks = Sequence[WeeklyMetrics]

MIN_RECENT_FIRMS, MIN_BASELINE_FIRMS = 30, 100
# Smaller effects raise no alert, however significant they are.
MIN_MEAN_SHIFT, MIN_DRIFT = 0.08, 0.3
_MAX_POOLED_SPAN = datetime.timedelta(weeks=4)
_MAX_BASELINE_WEEKS = 12
_MAX_FIGURE_SAMPLE = 1000
_LOOKBACK, _RETENTION = datetime.timedelta(weeks=26), datetime.timedelta(weeks=5 * 52)

# Subqueries by key, because this table's planner statistics are always stale and a join would be
# planned badly. A change of scheme rescores existing firms, which get a null client here.
_POP_FIRST_SCORINGS_SQL = """
    DELETE FROM scoring_firstscoring AS scoring WHERE firm_id BETWEEN %(first)s AND %(last)s
    RETURNING scheme_id, date_trunc('week', scored_at)::date,
        (SELECT client FROM register_firm WHERE id = scoring.firm_id AND created_at > coalesce(
            (SELECT adopted_at FROM register_scheme WHERE id = scoring.scheme_id), '-infinity')),
        firm_id, version_id, (SELECT code FROM register_code WHERE id = scoring.code_id),
        uncoded, uncoded AND is_auto_codable, confidence, unknown_words,
        (SELECT (SELECT non_trading FROM register_code WHERE id = coding.code_id)
         FROM register_coding AS coding
         WHERE firm_id = scoring.firm_id AND scheme_id = scoring.scheme_id) IS NOT TRUE
"""
_FIRST_SCORING_SCHEMA = {
    "scheme_id": pl.Int64,
    "start": pl.Date,
    "client": pl.String,
    "firm_id": pl.Int64,
    "version_id": pl.Int64,
    "code": pl.String,
    "is_uncoded": pl.Boolean,
    "is_auto_coded": pl.Boolean,
    "confidence": pl.Float64,
    "unknown_words": pl.Float64,
    "is_trading": pl.Boolean,
}


@dataclass(frozen=True)
class DriftResult:
    """`message` is empty unless the result warrants an alert."""

    effect_size: float | None = None
    message: str = ""
    figure: str = ""


@transaction.atomic
def aggregate_first_scorings(*, first_id: int, last_id: int) -> int:
    """Move the first scorings of an inclusive range of firms into their weeks.

    Return the number counted, which excludes non-trading firms and those of an earlier scheme.
    """
    rows = fetch_rows(_POP_FIRST_SCORINGS_SQL, {"first": first_id, "last": last_id})
    scorings = pl.DataFrame(rows, _FIRST_SCORING_SCHEMA, orient="row")
    scorings = scorings.filter("is_trading").drop_nulls("client").sort("firm_id")
    groups = scorings.partition_by("scheme_id", "start", "client", as_dict=True)
    # Sorted to avoid deadlocks: chunks on other workers lock the same weeks.
    for (scheme_id, start, client), group in sorted(groups.items()):
        sample_ids = group["firm_id"].shuffle(seed=0).head(_MAX_FIGURE_SAMPLE).to_list()
        histograms = _compute_figure_histograms(sample_ids)
        week, _ = WeeklyMetrics.objects.select_for_update().get_or_create(
            scheme_id=scheme_id, start=start, client=client
        )
        week.versions = sorted({*week.versions, *group["version_id"].unique()})
        week.firm_count += group.height
        week.uncoded_count += int(group["is_uncoded"].sum())
        week.auto_coded_count += int(group["is_auto_coded"].sum())
        week.confidence = _update_moments(week.confidence, group["confidence"])
        week.unknown_words = _update_moments(week.unknown_words, group["unknown_words"])
        week.code_counts = _sum_counts([week.code_counts, Counter(group["code"])])
        for name, counts in histograms.items():
            week.figure_counts[name] = _sum_counts([week.figure_counts.get(name, {}), counts])
        week.is_tested = False
        week.save()
    return scorings.height


def _update_moments(moments: Sequence[float], values: pl.Series) -> list[float]:
    return list(Moments.from_groups([moments, Moments.from_values(values.to_numpy())]))


def _sum_counts(histograms: Iterable[Mapping[str, int]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for histogram in histograms:
        total.update(histogram)
    return total


def _compute_figure_histograms(firm_ids: Sequence[int]) -> dict[str, Counter[str]]:
    """Bin each figure by sign and half powers of ten. Missing values are not counted."""
    firms = read_vectors(firm_ids, get_usable_features()).firms
    magnitudes = np.abs(firms.latest).clip(1e-6)
    bins = np.sign(firms.latest) * (np.floor(2 * np.log10(magnitudes)) + 20)
    return {
        name: Counter(present.astype(int).astype(str).tolist())
        for name, column in zip(firms.figure_names, bins.T, strict=True)
        if (present := column[~np.isnan(column)]).size
    }


def prune_weeks() -> None:
    """Delete weeks older than `_RETENTION`, and the histograms that no test reads any more."""
    if latest := WeeklyMetrics.objects.aggregate(latest=Max("start"))["latest"]:
        WeeklyMetrics.objects.filter(start__lt=latest - _RETENTION).delete()
        old = WeeklyMetrics.objects.filter(start__lt=latest - _LOOKBACK).exclude(code_counts={})
        old.update(code_counts={}, figure_counts={})


def detect_weekly_drift(*, week: WeeklyMetrics) -> int:
    """Test `week`, save its drift, and return the number of alerts raised."""
    history = WeeklyMetrics.objects.filter(
        scheme=week.scheme_id, start__range=(week.start - _LOOKBACK, week.start)
    ).order_by("-start")
    client_weeks = list(history.filter(client=week.client))
    is_new_client = _count_firms(client_weeks[1:]) < MIN_RECENT_FIRMS + MIN_BASELINE_FIRMS
    other_weeks = list(history.exclude(client=week.client)[:100]) if is_new_client else []
    results = {}
    for measure, test in _TESTS.items():
        recent, baseline = _select_samples(measure, client_weeks, other_weeks)
        is_testable = (
            _count_firms(recent) >= MIN_RECENT_FIRMS
            and _count_firms(baseline) >= MIN_BASELINE_FIRMS
        )
        results[measure] = test(recent, baseline) if is_testable else DriftResult()
    week.code_drift = results[Measure.CODES].effect_size
    week.figure_drift = results[Measure.FIGURES].effect_size
    week.drifting_figure, week.is_tested = results[Measure.FIGURES].figure, True
    week.save(update_fields=["code_drift", "figure_drift", "drifting_figure", "is_tested"])
    source = f'from "{week.client}"' if week.client else "from files"
    alert_count = 0
    for measure, result in results.items():
        if result.message and _get_last_alert_week(week, measure) < week.start:
            alert_count += 1
            raise_alert(
                scheme_id=week.scheme_id,
                measure=measure,
                week=week.start,
                client=week.client,
                message=f"New firms {source}, week of {week.start:%-d %B %Y}: {result.message}",
            )
    return alert_count


def _count_firms(weeks: Weeks) -> int:
    return sum(week.firm_count for week in weeks)


def _get_last_alert_week(week: WeeklyMetrics, measure: Measure) -> datetime.date:
    alerts = Alert.objects.filter(scheme=week.scheme_id, client=week.client, measure=measure)
    return max(alerts.values_list("week", flat=True), default=datetime.date.min)


def _select_samples(
    measure: Measure, client_weeks: Weeks, other_weeks: Weeks
) -> tuple[Weeks, Weeks]:
    """Return the recent and baseline weeks for a test of `client_weeks[0]`, the newest.

    A small week is pooled with those just before it. The baseline is the client's earlier weeks,
    from its last alert on, so that one change is reported once. A new client's baseline is the
    other API clients. Files often hold more about a firm than API requests do, so they join that
    baseline only for unknown words.
    """
    latest = client_weeks[0]
    alert_week = _get_last_alert_week(latest, measure)
    if alert_week < latest.start:
        client_weeks = [week for week in client_weeks if week.start >= alert_week]
    if measure != Measure.FIGURES:
        client_weeks = _filter_comparable_weeks(latest, client_weeks)
        other_weeks = _filter_comparable_weeks(latest, other_weeks)
    if latest not in client_weeks:
        return [], []
    recent: list[WeeklyMetrics] = []
    for week in client_weeks:
        if _count_firms(recent) < MIN_RECENT_FIRMS and week.start > latest.start - _MAX_POOLED_SPAN:
            recent.append(week)
    baseline = client_weeks[len(recent) :][:_MAX_BASELINE_WEEKS]
    has_earlier_alert = datetime.date.min < alert_week < latest.start
    if _count_firms(baseline) < MIN_BASELINE_FIRMS and not has_earlier_alert:
        baseline = [week for week in other_weeks if week.client or measure == Measure.WORDS]
    return recent, baseline


def _filter_comparable_weeks(reference: WeeklyMetrics, weeks: Weeks) -> Weeks:
    """Keep the `weeks` scored only by models like the newest model of `reference`.

    Another level, other figures or a very different training size would look like drift.
    """
    version_ids = {pk for week in (reference, *weeks) for pk in week.versions}
    versions = ModelVersion.objects.only("options", "firm_count").in_bulk(version_ids)
    latest = versions[max(reference.versions)]
    comparable_ids = {
        pk
        for pk, version in versions.items()
        if all(version.options.get(key) == latest.options.get(key) for key in ("level", "figures"))
        and max(version.firm_count, latest.firm_count)
        <= 2 * min(version.firm_count, latest.firm_count)
    }
    return [week for week in weeks if comparable_ids.issuperset(week.versions)]


def _test_mean(
    recent: Weeks, baseline: Weeks, *, field: str, min_shift: float, template: str
) -> DriftResult:
    """Test the moments in `field`. `template` formats the baseline mean and the recent one."""
    recent_moments = Moments.from_groups([getattr(week, field) for week in recent])
    baseline_moments = [Moments(*getattr(week, field)) for week in baseline]
    if not has_mean_shifted(recent_moments, baseline_moments, min_shift):
        return DriftResult()
    baseline_mean = Moments.from_groups(baseline_moments).mean
    return DriftResult(message=template.format(baseline_mean, recent_moments.mean))


def _compute_histogram_drift(
    recent: Counter[str], baseline: Counter[str], bins: Sequence[str], test_count: int = 1
) -> float:
    return compute_drift([recent[key] for key in bins], [baseline[key] for key in bins], test_count)


def _test_codes(recent: Weeks, baseline: Weeks) -> DriftResult:
    new, old = (_sum_counts(week.code_counts for week in weeks) for weeks in (recent, baseline))
    drift = _compute_histogram_drift(new, old, sorted(new | old))
    if drift < MIN_DRIFT:
        return DriftResult(drift)
    code = max(sorted(new), key=lambda code: new[code] / new.total() - old[code] / old.total())
    title = get_scheme_index(recent[0].scheme).titles[code]
    return DriftResult(
        drift,
        f"the predicted codes changed. Most of all, {code} {title} rose from "
        f"{old[code] / old.total():.0%} to {new[code] / new.total():.0%} of firms.",
    )


def _test_figures(recent: Weeks, baseline: Weeks) -> DriftResult:
    names = sorted({name for week in recent for name in week.figure_counts})
    drifts = {}
    for name in names:
        new, old = (
            _sum_counts(week.figure_counts.get(name, {}) for week in weeks)
            for weeks in (recent, baseline)
        )
        drifts[name] = _compute_histogram_drift(new, old, sorted(new | old, key=int), len(names))
    max_drift = max(drifts.values(), default=None)
    if not max_drift:
        return DriftResult(max_drift)
    figure, *others = sorted(drifts, key=lambda name: -drifts[name])
    other_count = sum(drifts[name] >= MIN_DRIFT for name in others)
    suffix = f" and of {other_count} more" if other_count else ""
    message = f'the values of "{figure}"{suffix} changed.' if max_drift >= MIN_DRIFT else ""
    return DriftResult(max_drift, message, figure)


_TESTS: dict[Measure, Callable[[Weeks, Weeks], DriftResult]] = {
    Measure.CONFIDENCE: partial(
        _test_mean,
        field="confidence",
        min_shift=-MIN_MEAN_SHIFT,
        template="the mean confidence index fell from {:.2f} to {:.2f}.",
    ),
    Measure.WORDS: partial(
        _test_mean,
        field="unknown_words",
        min_shift=MIN_MEAN_SHIFT,
        template="unknown words rose from {:.0%} to {:.0%}.",
    ),
    Measure.CODES: _test_codes,
    Measure.FIGURES: _test_figures,
}
