"""The accuracy that audits measure, and the firms that a blind audit hides from its coder.

Firms that an audit found uncodable count in none of the accuracies.
"""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from django.contrib.auth.models import User
from django.db.models import Count, F, Func, Q, QuerySet
from django.utils import timezone

from classifier.metrics import compute_wilson_interval
from finbins_web.register.models import CodeSource, Scheme
from finbins_web.review.models import Audit

_DEFAULT_MAX_AGE = datetime.timedelta(days=365)
# For each accuracy: the field with its outcome, and the audits that are a random sample for it.
_ACCURACIES = {
    "register": ("is_code_correct", Q(automatic_only=False)),
    "automatic": ("is_code_correct", Q(source=CodeSource.MODEL)),
    "model": ("is_suggestion_correct", Q(automatic_only=False)),
}
_AGGREGATES = {
    f"{name}_{suffix}": Count("pk", filter=is_sampled & Q(**{f"{field}__in": outcomes}))
    for name, (field, is_sampled) in _ACCURACIES.items()
    for suffix, outcomes in (("correct", [True]), ("total", [True, False]))
}


@dataclass(frozen=True)
class Proportion:
    """`success_count` successes in `total` trials."""

    success_count: int
    total: int

    @property
    def value(self) -> float | None:
        return self.success_count / self.total if self.total else None

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval."""
        return compute_wilson_interval(self.success_count, self.total)


def get_hidden_firms(user: User) -> QuerySet[Audit, Any]:
    """Return a subquery of the ids of the firms that `user` is auditing, which every page hides.

    An expired lease still hides its firm, because `user` can answer until another coder takes it.
    """
    return Audit.objects.filter(lease_owner=user).values("firm")


def is_firm_hidden(firm_id: int, user: User) -> bool:
    """Return whether `user` is auditing the firm `firm_id`."""
    return get_hidden_firms(user).filter(firm=firm_id).exists()


def get_recent_audits(
    scheme: Scheme | None, max_age: datetime.timedelta = _DEFAULT_MAX_AGE
) -> QuerySet[Audit]:
    """Return the audits of `scheme` that were drawn less than `max_age` ago."""
    return Audit.objects.filter(scheme=scheme, drawn_at__gt=timezone.now() - max_age)


def get_audit_accuracy(audits: QuerySet[Audit]) -> dict[str, Proportion]:
    """Return the accuracies that `audits` measure.

    The keys are "register" (codes in force), "automatic" (automatic codes) and "model" (best
    suggestions).
    """
    return _build_proportions(audits.aggregate(**_AGGREGATES))


def get_grouped_audit_accuracy(
    audits: QuerySet[Audit], key: F | Func
) -> dict[Any, dict[str, Proportion]]:
    """Return `get_audit_accuracy` for each value of `key` that has a settled audit."""
    rows = audits.exclude(settled_at=None).values(key=key).annotate(**_AGGREGATES).order_by("key")
    return {row["key"]: _build_proportions(row) for row in rows}


def get_coder_agreement(audits: QuerySet[Audit]) -> Proportion:
    """Return the proportion of `audits` with two answers in which the answers are equal."""
    counts = audits.aggregate(success_count=Count("pk", Q(agreed=True)), total=Count("agreed"))
    return Proportion(**counts)


def get_audit_summary(scheme: Scheme | None) -> dict[str, Any]:
    """Return the labelled `metrics` of recent audits, and the counts of unsettled ones."""
    audits = get_recent_audits(scheme)
    accuracy = get_audit_accuracy(audits)
    unsettled = Audit.objects.filter(scheme=scheme, settled_at=None)
    return {
        "metrics": [
            ("Codes in force that are right", accuracy["register"]),
            ("Automatic codes that are right", accuracy["automatic"]),
            ("Best suggestions that are right", accuracy["model"]),
            ("Agreement between two coders", get_coder_agreement(audits)),
        ],
        "unanswered_count": unsettled.filter_unanswered().count(),
        "disputed_count": unsettled.filter_disputed().count(),
    }


def _build_proportions(counts: Mapping[str, Any]) -> dict[str, Proportion]:
    return {
        name: Proportion(counts[f"{name}_correct"], counts[f"{name}_total"]) for name in _ACCURACIES
    }
