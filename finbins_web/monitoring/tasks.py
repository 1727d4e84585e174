"""Jobs that monitor new firms, survey returns and audits, and that mail and prune."""

from datetime import timedelta

from django.db.models.functions import Now

from finbins_web.features.tasks import IdRange, IdRangeStage
from finbins_web.jobs.base import JobDefinition, SingleChunkStage
from finbins_web.jobs.models import Job, JobStatus
from finbins_web.lifecycle.services import prune_versions
from finbins_web.monitoring import alerts, drift
from finbins_web.monitoring.models import WeeklyMetrics
from finbins_web.register.models import Scheme
from finbins_web.scoring.models import FirstScoring

_MAIL_BACKOFF = timedelta(hours=1)


class AggregateScoringsStage(IdRangeStage):
    def get_id_query(self) -> str:
        return "SELECT firm_id FROM scoring_firstscoring"

    def run_chunk(self, arguments: IdRange) -> int:
        return drift.aggregate_first_scorings(
            first_id=arguments["first"], last_id=arguments["last"]
        )


class MonitorJob(JobDefinition):
    """Add new firms to the weekly metrics, then test the changed weeks for drift, oldest first."""

    kind, title = "monitor", "Monitor new firms"
    stages = (AggregateScoringsStage,)
    exclusive = True
    schedule = timedelta(minutes=15)

    @classmethod
    def should_run(cls) -> bool:
        return FirstScoring.objects.exists()

    def finish_job(self) -> dict[str, int]:
        changed_weeks = WeeklyMetrics.objects.filter(is_tested=False).order_by("start", "client")
        alert_count = sum(drift.detect_weekly_drift(week=week) for week in changed_weeks.iterator())
        return {"firms": sum(self.job.get_results(0)), "alerts": alert_count}


class CheckReturnsStage(SingleChunkStage):
    def run(self) -> bool:
        return alerts.check_returns()


class CheckReturnsJob(JobDefinition):
    kind, title = "check-returns", "Report a jump in survey returns"
    stages = (CheckReturnsStage,)
    exclusive = True
    schedule = timedelta(minutes=5)

    @classmethod
    def should_run(cls) -> bool:
        return bool(Scheme.get_current() and alerts.describe_returns_jump())


class EnforceTargetStage(SingleChunkStage):
    def run(self) -> bool:
        return alerts.enforce_target_error()


class EnforceTargetJob(JobDefinition):
    kind, title = "enforce-target", "Enforce the target error"
    stages = (EnforceTargetStage,)
    queue, exclusive = "quick", True
    schedule = timedelta(seconds=30)

    @classmethod
    def should_run(cls) -> bool:
        return bool(alerts.find_version_over_target())


class MailAlertsStage(SingleChunkStage):
    def run(self) -> int:
        return alerts.mail_alerts()


class MailAlertsJob(JobDefinition):
    """Separate from the jobs that raise alerts, so that a mail server outage loses none."""

    kind, title = "mail-alerts", "Mail alerts"
    stages = (MailAlertsStage,)
    queue, exclusive = "quick", True
    schedule = timedelta(minutes=1)

    @classmethod
    def should_run(cls) -> bool:
        recent_failures = Job.objects.filter(
            kind=cls.kind, status=JobStatus.FAILED, finished_at__gt=Now() - _MAIL_BACKOFF
        )
        return (
            alerts.get_unmailed_alerts().exists()
            and bool(alerts.get_recipients())
            and not recent_failures.exists()
        )


class PruneModelsStage(SingleChunkStage):
    def run(self) -> dict[str, int]:
        drift.prune_weeks()
        return prune_versions()


class PruneModelsJob(JobDefinition):
    kind, title = "prune-models", "Prune old models and weeks"
    stages = (PruneModelsStage,)
    exclusive = True
    schedule = "45 3 * * *"

    def finish_job(self) -> dict[str, int]:
        return self.job.get_results(0)[0]
