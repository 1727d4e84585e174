"""Queries about model versions, and the policy for scheduled retraining."""

import datetime
import os
from typing import Any

from django.db.models import Exists, F, OuterRef, QuerySet

from finbins_web.core.exceptions import ConflictError, InvalidInputError
from finbins_web.lifecycle.models import RetrainingTrigger
from finbins_web.register.models import CodeChange, CodeSource, Coding, Firm, Scheme
from finbins_web.review.models import Audit, Decision
from finbins_web.scoring.models import ModelVersion

Status = ModelVersion.Status

_MAX_AUDIT_AGE = datetime.timedelta(days=365)
_MIN_NEW_CODES = 200


def list_version_summaries() -> QuerySet[Any]:
    """Return all versions, newest first, with `accuracy` and `automatic_share` annotated."""
    return (
        ModelVersion.objects.select_related("scheme")
        .defer("evaluation", "settings", "figures")
        .annotate(
            accuracy=F("evaluation__accuracy"), automatic_share=F("evaluation__automatic__share")
        )
        .order_by("-pk")
    )


def require_live_version() -> ModelVersion:
    """Return the live version of the current scheme, or raise `ConflictError`."""
    if not (live := ModelVersion.get_live(Scheme.get_current())):
        raise ConflictError("No model is live. Train one: finbins train")
    return live


def get_newest_version(scheme: Scheme) -> ModelVersion | None:
    """Return the last version of `scheme` that finished training, whether or not it went live."""
    finished = scheme.versions.exclude(status=Status.TRAINING)
    return finished.defer("evaluation", "settings").order_by("pk").last()


def get_rollback_version(live: ModelVersion) -> ModelVersion | None:
    """Return the newest retired version older than `live` that is not pruned or withdrawn."""
    retired = ModelVersion.objects.filter(scheme=live.scheme_id, status=Status.RETIRED)
    return retired.filter(pk__lt=live.pk, pruned=False, withdrawn_at=None).order_by("pk").last()


def get_promotion_denial_reason(version: ModelVersion) -> str | None:
    """Return why `version` cannot be promoted, or None if it can."""
    if version.is_live:
        return f"{version} is already live."
    if version.status == Status.TRAINING:
        return f"{version} is still in training."
    if version.pruned:
        return f"{version} has been pruned: only its record is left."
    if not version.scheme.is_current:
        return f"{version} is of {version.scheme}, which is not the register's scheme."
    return None


def get_automatic_codings(version: ModelVersion) -> QuerySet[Coding]:
    """Return the current codings whose code `version` assigned."""
    return Coding.objects.filter(
        model_version=version.pk, source=CodeSource.MODEL, code__isnull=False
    )


def get_valid_audits(version: ModelVersion) -> QuerySet[Audit]:
    """Return each firm's last audit in the year before `version.as_of`.

    An audit is left out if a source or a coder has since given the firm another code.
    """
    contradictions = CodeChange.objects.filter(
        firm=OuterRef("firm"),
        scheme=version.scheme_id,
        created_at__gt=OuterRef("settled_at"),
        source__in=[CodeSource.SOURCE, CodeSource.CODER],
    ).exclude(code=OuterRef("final_code"))
    audits = Audit.objects.filter(
        ~Exists(contradictions),
        scheme=version.scheme_id,
        final_code__isnull=False,
        settled_at__range=(version.as_of - _MAX_AUDIT_AGE, version.as_of),
    )
    return audits.order_by("firm_id", "-pk").distinct("firm_id")


def get_retraining_threshold(version: ModelVersion) -> int:
    """Return the number of decisions after `version` that triggers a training.

    It is FINBINS_RETRAIN_AFTER, or else 2% of the training firms, clipped to [100, 5000].
    """
    configured = os.environ.get("FINBINS_RETRAIN_AFTER", "").strip()
    if not configured:
        return min(max(version.firm_count // 50, 100), 5000)
    if not configured.isdecimal() or not int(configured):
        raise InvalidInputError(
            f'FINBINS_RETRAIN_AFTER is "{configured}". Give a number of decisions.'
        )
    return int(configured)


def count_decisions_since(version: ModelVersion) -> int:
    """Count the decisions that gave a code after `version.as_of` and were not undone."""
    decisions = Decision.objects.filter(
        scheme=version.scheme_id, undone_at=None, code__isnull=False
    )
    return decisions.filter(created_at__gt=version.as_of).count()


def needs_retraining(scheme: Scheme) -> bool:
    """Return whether enough has changed in `scheme` for a scheduled training."""
    # Counting from the newest version, live or not, avoids repeating a held-back training.
    if not (newest := get_newest_version(scheme)):
        # A user who imports files trains after the last one. An API client cannot know when to.
        return Firm.objects.exclude(client="").exists()
    has_decisions = count_decisions_since(newest) >= get_retraining_threshold(newest)
    return has_decisions or _has_enough_new_codes(newest)


def _has_enough_new_codes(version: ModelVersion) -> bool:
    """Return whether sources added 25% more codes, or `_MIN_NEW_CODES` followed an alert."""
    changes = CodeChange.objects.filter(
        pk__gt=version.last_code_change_id, scheme=version.scheme_id
    )
    criteria = [
        (changes.filter(source=CodeSource.SOURCE), max(version.firm_count // 4, _MIN_NEW_CODES))
    ]
    triggers = RetrainingTrigger.objects.filter(
        scheme=version.scheme_id, created_at__gt=version.as_of
    )
    if trigger := triggers.order_by("created_at").first():
        after_alert = changes.exclude(source=CodeSource.MODEL).filter(
            created_at__gt=trigger.created_at
        )
        criteria.append((after_alert, _MIN_NEW_CODES))
    return any(rows[:min_count].count() == min_count for rows, min_count in criteria)
