"""Update stored suggestions: rescore stale firms, and recalibrate flags from decisions."""

from collections.abc import Sequence
from typing import Any

from django.db import transaction
from django.db.models import Count, Max, QuerySet

from finbins_web.core.sql import execute_sql, fetch_rows
from finbins_web.features.services import refresh_features
from finbins_web.features.tasks import IdRange
from finbins_web.register.models import Scheme
from finbins_web.register.services.firms import lock_firms
from finbins_web.review.models import Case, Decision
from finbins_web.review.services.cases import DISPUTED_FIRMS_SQL, sync_cases
from finbins_web.scoring.models import ModelVersion, Suggestion
from finbins_web.scoring.services import STALE_SUGGESTIONS_SQL, score_firms

FLAGGED_FIRMS_SQL = """
    SELECT firm_id FROM scoring_suggestion WHERE scheme_id = %(scheme)s AND flagged
"""

_MAX_DECISIONS = 2000


def get_stale_firms_sql(version: ModelVersion | None) -> str:
    """Return SQL for the ids of firms that rescoring would change.

    Its named parameters are the ids `scheme` and `version`.
    """
    return f"{STALE_SUGGESTIONS_SQL} UNION {DISPUTED_FIRMS_SQL}" if version else DISPUTED_FIRMS_SQL


@transaction.atomic
def rescore_firms(*, scheme: Scheme, version: ModelVersion | None, firm_ids: Sequence[int]) -> None:
    """Rescore `firm_ids`. Without a `version`, update only their features and cases."""
    refresh_features(firm_ids)
    if version:
        score_firms(version=version, firm_ids=firm_ids)
    else:
        lock_firms(firm_ids)
    sync_cases(scheme=scheme, firm_ids=firm_ids)


def rescore_stale_firms(
    *, scheme: Scheme, version: ModelVersion | None, firm_ids: Sequence[int] | IdRange
) -> int:
    """Rescore the stale firms among `firm_ids`, a list or a range, and return their count."""
    parameters: dict[str, object] = {"scheme": scheme.pk, "version": version and version.pk}
    if isinstance(firm_ids, Sequence):
        condition = "id = ANY(%(ids)s::bigint[])"
        parameters["ids"] = list(firm_ids)
    else:
        condition = "id BETWEEN %(first)s AND %(last)s"
        parameters |= {"first": firm_ids["first"], "last": firm_ids["last"]}
    rows = fetch_rows(
        f"SELECT id FROM ({get_stale_firms_sql(version)}) AS stale (id) WHERE {condition}",
        parameters,
    )
    if rows:
        rescore_firms(scheme=scheme, version=version, firm_ids=[firm_id for (firm_id,) in rows])
    return len(rows)


def is_flag_calibration_stale(version: ModelVersion) -> bool:
    """Return whether a flag was decided, or a decision undone, since the last fit."""
    current = _summarize_decisions(version)
    return any(version.flag_calibration.get(key, 0) != value for key, value in current.items())


def fit_flag_calibration(*, version: ModelVersion) -> None:
    """Fit and save the calibration of `version` on the last `_MAX_DECISIONS` decided flags."""
    from classifier.suspicion import learn_from_decisions

    summary = _summarize_decisions(version)
    latest = _get_flag_decisions(version).order_by("-pk")[:_MAX_DECISIONS]
    rows = list(latest.values_list("snapshot__raw_suspicion", "outcome"))
    version.flag_calibration = {}
    if rows:
        was_wrong = [outcome != Decision.Outcome.KEPT for _, outcome in rows]
        parameters = learn_from_decisions([probability for probability, _ in rows], was_wrong)
        version.flag_calibration = summary | {"curve": list(parameters)}
    version.save(update_fields=["flag_calibration"])


@transaction.atomic
def recalibrate_flags(*, version: ModelVersion, first_id: int, last_id: int) -> int:
    """Apply the calibration of `version` to the flags and cases of an inclusive range of firms.

    Return the number of flags updated.
    """
    from classifier.suspicion import recalibrate

    flags = Suggestion.objects.filter(
        scheme=version.scheme_id,
        version=version,
        flagged=True,
        firm__gte=first_id,
        firm__lte=last_id,
    ).exclude(raw_suspicion=None)
    locked_ids = list(flags.values_list("firm", flat=True))
    lock_firms(locked_ids)
    raw_by_firm: dict[int, Any] = dict(
        flags.filter(firm__in=locked_ids).values_list("firm", "raw_suspicion")
    )
    firm_ids, probabilities = list(raw_by_firm), list(raw_by_firm.values())
    if version.flag_calibration:
        probabilities = recalibrate(probabilities, True, version.flag_calibration["curve"]).tolist()
    execute_sql(
        """UPDATE scoring_suggestion SET suspicion = probability
           FROM unnest(%(ids)s::bigint[], %(probabilities)s::float8[])
               AS calibrated (id, probability)
           WHERE firm_id = calibrated.id AND scheme_id = %(scheme)s""",
        {"scheme": version.scheme_id, "ids": firm_ids, "probabilities": probabilities},
    )
    sync_cases(scheme=version.scheme, firm_ids=firm_ids)
    return len(firm_ids)


def _get_flag_decisions(version: ModelVersion) -> QuerySet[Decision]:
    return Decision.objects.filter(
        scheme=version.scheme_id,
        kind=Case.Kind.FLAG,
        undone_at=None,
        code__isnull=False,
        snapshot__raw_suspicion__gt=0,
    )


def _summarize_decisions(version: ModelVersion) -> dict[str, int]:
    """Return the count and last id of the decisions, which change when one is made or undone."""
    return _get_flag_decisions(version).aggregate(decisions=Count("pk"), last=Max("pk", default=0))
