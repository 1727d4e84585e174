"""Raise, mail and dismiss alerts, and run the checks on audits and survey returns."""

import datetime
import logging
import math
from typing import Any

from django.conf import settings
from django.contrib.auth.models import User
from django.core.mail import send_mail
from django.db import transaction
from django.db.models import Q, QuerySet
from django.db.models.functions import Now
from django.urls import reverse
from django.utils import timezone

from finbins_web.core.exceptions import FinBinsError
from finbins_web.core.sql import fetch_rows
from finbins_web.lifecycle.promotion import stop_automatic_coding
from finbins_web.lifecycle.services import record_retraining_trigger
from finbins_web.monitoring.models import Alert, get_week_start
from finbins_web.monitoring.significance import exceeds_target_error
from finbins_web.register.models import CodeSource, Feature, Scheme
from finbins_web.review.models import Audit
from finbins_web.scoring.models import ModelVersion
from finbins_web.scoring.services import lock_versions

_MAX_TESTED_RETURNS, _MIN_TESTED_RETURNS = 1000, 30
# An annual flow that follows a quarterly one is four times as large, which is not an error.
_MIN_JUMP_FACTOR = 8
# Older returns are not tested, and an alert suspends the test for as long, so none is repeated.
_MAX_RETURN_AGE = datetime.timedelta(days=7)

# Select each figure's median log10 ratio to the same firm's previous return.
_MEDIAN_CHANGES_SQL = """
    SELECT answer.figure_id, percentile_disc(0.5) WITHIN GROUP (ORDER BY log_ratio)
           AS median
    FROM (SELECT * FROM register_surveyreturn ORDER BY id DESC LIMIT %(limit)s) AS new
    CROSS JOIN LATERAL (
        SELECT figure_ids, amounts FROM register_surveyreturn
        WHERE firm_id = new.firm_id AND period < new.period AND superseded_at IS NULL
        ORDER BY period DESC LIMIT 1
    ) AS old
    CROSS JOIN unnest(new.figure_ids, new.amounts) AS answer (figure_id, amount)
    CROSS JOIN LATERAL (
        SELECT log(abs(nullif(amount, 0)))
               - log(abs(nullif(old.amounts[array_position(old.figure_ids, figure_id)], 0)))
    ) AS compared (log_ratio)
    WHERE new.superseded_at IS NULL AND new.received_at > now() - %(max_age)s
    GROUP BY 1 HAVING count(log_ratio) >= %(min_count)s ORDER BY 1
"""

logger = logging.getLogger(__name__)


@transaction.atomic
def raise_alert(**fields: Any) -> None:
    """Create an `Alert` from `fields`, and bring the next scheduled training forward."""
    alert = Alert.objects.create(**fields)
    record_retraining_trigger(scheme_id=alert.scheme_id)
    logger.info("alert_raised", extra={"alert": alert.pk, "measure": alert.measure})


def dismiss_alert(*, alert_id: int, user: User) -> None:
    """Record `user` as dismissing the alert, unless it is already dismissed."""
    alerts = Alert.objects.filter(pk=alert_id, dismissed_at=None)
    alerts.update(dismissed_at=Now(), dismissed_by=user)


def get_recipients() -> list[str]:
    """Return the email addresses of the active supervisors and superusers."""
    users = User.objects.filter(Q(is_superuser=True) | Q(groups__name="supervisor"))
    addresses = users.filter(is_active=True).exclude(email="").values_list("email", flat=True)
    return sorted(set(addresses))


def get_unmailed_alerts() -> QuerySet[Alert]:
    """Return the open alerts that have not been mailed."""
    return Alert.objects.open().filter(mailed_at=None)


@transaction.atomic
def mail_alerts() -> int:
    """Send the unmailed alerts in one message, and return their count."""
    alerts, addresses = list(get_unmailed_alerts().order_by("pk")), get_recipients()
    if not alerts or not addresses:
        return 0
    titles = dict.fromkeys(str(alert).lower() for alert in alerts)
    url = f"{settings.FINBINS_URL}{reverse('monitoring')}" if settings.FINBINS_URL else ""
    lines = [*(alert.message for alert in alerts), f"See the Monitoring page. {url}".strip()]
    try:
        send_mail(f"FinBins alert: {', '.join(titles)}", "\n\n".join(lines), None, addresses)
    except OSError as error:
        raise FinBinsError(f"Could not mail the alerts: {error}") from error
    return Alert.objects.filter(pk__in=[alert.pk for alert in alerts]).update(mailed_at=Now())


def find_version_over_target() -> ModelVersion | None:
    """Return the live version if it codes automatically and audits reject its target error."""
    live = ModelVersion.get_live(Scheme.get_current())
    if not (live and live.codes_automatically):
        return None
    return live if exceeds_target_error(_get_audit_errors(live), live.target_error) else None


@transaction.atomic
def enforce_target_error() -> bool:
    """Stop automatic coding and raise an alert if audits require it. Return whether they did."""
    if not find_version_over_target():  # The usual case, which must not block scoring.
        return False
    lock_versions()
    if not (version := find_version_over_target()):
        return False
    is_wrong = _get_audit_errors(version)
    recent = f" ({sum(is_wrong[-50:])} of the last 50)" if len(is_wrong) > 100 else ""
    reason = (
        f"Audits found {sum(is_wrong):,} of {len(is_wrong):,} automatic codes wrong{recent}, "
        f"against a target of {version.target_error * 100:g}%."
    )
    stop_automatic_coding(version=version, reason=reason)
    raise_alert(
        scheme_id=version.scheme_id,
        measure=Alert.Measure.ERROR,
        week=get_week_start(timezone.now().date()),
        version=version,
        message=f"{reason} {version} has stopped coding automatically, until a supervisor "
        "restarts it or a new model goes live.",
    )
    return True


def _get_audit_errors(version: ModelVersion) -> list[bool]:
    """Return whether each automatic code audited since the last (re)start was wrong, in order."""
    audits = Audit.objects.filter(
        model_version=version.pk,
        source=CodeSource.MODEL,
        is_auto_codable=True,
        drawn_at__gte=version.automatic_since or version.created_at,
        is_code_correct__isnull=False,
    )
    outcomes = audits.order_by("pk").values_list("is_code_correct", flat=True)
    return [not is_correct for is_correct in outcomes]


def describe_returns_jump() -> str | None:
    """Return an alert message if a figure jumped in the latest returns, unless one is recent.

    Weekly metrics cover only new firms. This detects a change in a survey's unit or question,
    which would mislead the model about every respondent.
    """
    alerts = Alert.objects.filter(measure=Alert.Measure.RETURNS)
    if alerts.filter(raised_at__gt=Now() - _MAX_RETURN_AGE).exists():
        return None
    medians = fetch_rows(
        _MEDIAN_CHANGES_SQL,
        {
            "limit": _MAX_TESTED_RETURNS,
            "max_age": _MAX_RETURN_AGE,
            "min_count": _MIN_TESTED_RETURNS,
        },
    )
    jumps = {pk: median for pk, median in medians if abs(median) >= math.log10(_MIN_JUMP_FACTOR)}
    if not jumps:
        return None
    figure_id = max(jumps, key=lambda pk: abs(jumps[pk]))
    factor = 10 ** min(abs(jumps[figure_id]), 99)
    direction = "larger" if jumps[figure_id] > 0 else "smaller"
    total = f" In all, {len(jumps)} figures jumped." if len(jumps) > 1 else ""
    return (
        f'In the latest returns, "{Feature.objects.get(pk=figure_id)}" is typically {factor:,.0f} '
        f"times {direction} than the same firm's answer for the period before.{total} "
        "Check the unit."
    )


def check_returns() -> bool:
    """Raise an alert if a figure jumped in the latest returns. Return whether one did."""
    scheme, message = Scheme.get_current(), describe_returns_jump()
    if scheme and message:
        week = get_week_start(timezone.now().date())
        raise_alert(scheme=scheme, measure=Alert.Measure.RETURNS, week=week, message=message)
    return bool(message)
