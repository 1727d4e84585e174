"""Jobs that score the firms that requests have stored, and prune expired request state."""

from collections.abc import Sequence
from datetime import timedelta
from typing import ClassVar, TypedDict

from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Now

from finbins_web.accounts.models import RateLimitCounter
from finbins_web.api.models import Backlog, IdempotencyKey, ResultPage
from finbins_web.core.sql import fetch_rows
from finbins_web.jobs.base import JobDefinition, SingleChunkStage, Stage
from finbins_web.jobs.models import ACTIVE_STATUSES, Job
from finbins_web.lifecycle.rescoring import rescore_stale_firms
from finbins_web.register.models import Scheme
from finbins_web.scoring.models import ModelVersion

RETENTION_PERIOD = timedelta(days=7)
# The request that created a younger backlog is probably still scoring it.
_GRACE_PERIOD = timedelta(seconds=20)


@transaction.atomic
def clear_backlog(*, backlog_id: int, scheme: Scheme, version: ModelVersion | None) -> int:
    """Delete backlog `backlog_id`, score its stale firms, and return their count.

    It is deleted even if `version` is None, because the first model to go live scores every firm.
    """
    rows = fetch_rows(
        "DELETE FROM api_backlog WHERE id = %(id)s RETURNING firm_ids", {"id": backlog_id}
    )
    return rescore_stale_firms(scheme=scheme, version=version, firm_ids=rows[0][0]) if rows else 0


class LoadArguments(TypedDict):
    """The stored arguments of a `LoadJob`."""

    client: str
    digest: str  # Of the request.
    sent: int
    errors: int


class BacklogArguments(TypedDict):
    backlog_id: int


class ScoreLoadStage(Stage[BacklogArguments]):
    def get_backlogs(self) -> QuerySet[Backlog]:
        return Backlog.objects.filter(job=self.job)

    def plan_chunks(self) -> list[BacklogArguments]:
        backlog_ids = self.get_backlogs().order_by("pk").values_list("pk", flat=True)
        return [{"backlog_id": backlog_id} for backlog_id in backlog_ids]

    def run_chunk(self, arguments: BacklogArguments) -> int:
        scheme = Scheme.objects.get(is_current=True)
        version = ModelVersion.get_live(scheme)
        return clear_backlog(backlog_id=arguments["backlog_id"], scheme=scheme, version=version)


class LoadJob(JobDefinition):
    kind, title = "api-load", "Score a large load from the API"
    stages: ClassVar[Sequence[type[Stage[BacklogArguments]]]] = (ScoreLoadStage,)
    queue = "quick"

    def finish_job(self) -> dict[str, int]:
        return {"firms": sum(self.job.get_results(0))}


def _get_orphaned_backlogs() -> QuerySet[Backlog]:
    backlogs = Backlog.objects.filter(created_at__lt=Now() - _GRACE_PERIOD)
    return backlogs.exclude(job__status__in=ACTIVE_STATUSES)


class ScoreOrphansStage(ScoreLoadStage):
    def get_backlogs(self) -> QuerySet[Backlog]:
        return _get_orphaned_backlogs()


class CatchUpJob(LoadJob):
    """Scores firms whose request or job failed, or was killed, after they were stored."""

    kind, title = "api-catch-up", "Score firms that the API left pending"
    stages = (ScoreOrphansStage,)
    exclusive = True
    schedule = timedelta(seconds=30)

    @classmethod
    def should_run(cls) -> bool:
        # A model that always fails must not fill the job list.
        recent_failures = Job.objects.filter(
            kind=cls.kind, status="failed", finished_at__gt=Now() - timedelta(minutes=10)
        )
        return _get_orphaned_backlogs().exists() and not recent_failures.exists()


class PruneRequestsStage(SingleChunkStage):
    def run(self) -> None:
        RateLimitCounter.objects.filter(ends_at__lt=Now()).delete()
        for model in (IdempotencyKey, ResultPage):
            model.objects.filter(created_at__lt=Now() - RETENTION_PERIOD).delete()


class PruneRequestsJob(JobDefinition):
    kind, title = "api-tidy", "Delete expired API requests"
    stages = (PruneRequestsStage,)
    schedule = "30 3 * * *"
