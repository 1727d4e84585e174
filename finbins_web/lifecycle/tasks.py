"""Jobs that train, score, recalibrate and withdraw model versions."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Literal, TypedDict

from django.db.models import Q
from django.db.models.functions import Now

from finbins_web.features.tasks import (
    IdRange,
    IdRangeStage,
    RefreshFeaturesStage,
    split_into_id_ranges,
)
from finbins_web.jobs.base import JobDefinition, Stage
from finbins_web.jobs.models import Job, JobStatus
from finbins_web.jobs.registry import get_job_classes
from finbins_web.lifecycle import training
from finbins_web.lifecycle.promotion import evaluate_challenger
from finbins_web.lifecycle.rescoring import (
    FLAGGED_FIRMS_SQL,
    fit_flag_calibration,
    get_stale_firms_sql,
    is_flag_calibration_stale,
    recalibrate_flags,
    rescore_stale_firms,
)
from finbins_web.lifecycle.selectors import get_automatic_codings, needs_retraining
from finbins_web.lifecycle.training import OptionChanges
from finbins_web.register.models import CodeSource, Scheme
from finbins_web.register.services.codes import assign_codes
from finbins_web.register.services.firms import lock_firms
from finbins_web.review.services.cases import sync_cases
from finbins_web.scoring.models import ModelVersion

_RETRAINING_BACKOFF = timedelta(days=1)


class TrainingDataJob(JobDefinition):
    """A job that changes the training data in bulk. A scheduled training waits for it."""


class TrainArguments(TypedDict, total=False):
    """A scheduled training has no key: it takes the current scheme and changes no option."""

    scheme: int
    options: OptionChanges
    held: str
    """A reason for the version to wait for a manual promotion."""


class CreateVersionArguments(TypedDict):
    open: Literal[True]


class VersionArguments(TypedDict):
    version: int


class StepArguments(VersionArguments):
    step: str


class CreateVersionResult(VersionArguments):
    stages: list[list[str]]
    """The step names of each estimator stage."""


class CreateVersionStage(Stage[CreateVersionArguments]):
    """Resolve the options here, so that a training inherits from one queued before it."""

    def plan_chunks(self) -> list[CreateVersionArguments]:
        return [{"open": True}]

    def run_chunk(self, arguments: CreateVersionArguments) -> CreateVersionResult:
        job_arguments: TrainArguments = self.job.arguments
        version = training.create_version(
            scheme=_get_job_scheme(job_arguments) or Scheme.objects.get(is_current=True),
            changes=job_arguments.get("options", {}),
            user=self.job.created_by,
        )
        return {"version": version.pk, "stages": training.plan_steps(version)}


class EstimatorStage(Stage[StepArguments]):
    """One of the estimator's stages: tuning, or fitting the fold models."""

    def __init__(self, job: Job, version_id: int, steps: list[str]) -> None:
        super().__init__(job)
        self.version_id, self.steps = version_id, steps

    def plan_chunks(self) -> list[StepArguments]:
        return [{"version": self.version_id, "step": step} for step in self.steps]

    def run_chunk(self, arguments: StepArguments) -> None:
        training.run_step(version=_get_version(arguments), step=arguments["step"])


class AssembleModelStage(Stage[VersionArguments]):
    def __init__(self, job: Job, version_id: int) -> None:
        super().__init__(job)
        self.version_id = version_id

    def plan_chunks(self) -> list[VersionArguments]:
        return [{"version": self.version_id}]

    def run_chunk(self, arguments: VersionArguments) -> None:
        version = _get_version(arguments)
        training.assemble_model(version=version)
        fit_flag_calibration(version=version)


class TrainJob(JobDefinition):
    """Train a version and evaluate it as a challenger. Start it with `services.start_training`.

    An `EstimatorStage` for each entry of `CreateVersionResult.stages` follows, and then the
    `AssembleModelStage`.
    """

    kind, title = "train", "Train a model"
    stages = (RefreshFeaturesStage, CreateVersionStage)
    exclusive, resumable = True, False
    schedule = timedelta(minutes=5)

    @classmethod
    def should_run(cls) -> bool:
        blocking_kinds = [
            kind
            for kind, job_class in get_job_classes().items()
            if issubclass(job_class, cls | TrainingDataJob)
        ]
        failed_recently = Q(
            kind=cls.kind,
            schedule_key__isnull=False,
            status__in=[JobStatus.FAILED, JobStatus.CANCELLED],
            finished_at__gt=Now() - _RETRAINING_BACKOFF,
        )
        blocking_jobs = Job.objects.active().filter(kind__in=blocking_kinds)
        if (blocking_jobs | Job.objects.filter(failed_recently)).exists():
            return False
        scheme = Scheme.get_current()
        return bool(scheme and needs_retraining(scheme))

    def get_stage(self, index: int) -> Stage[Any] | None:
        if index < len(self.stages):
            return super().get_stage(index)
        [result] = self._get_creation_results()
        later_stages: list[Stage[Any]] = [
            *(EstimatorStage(self.job, result["version"], steps) for steps in result["stages"]),
            AssembleModelStage(self.job, result["version"]),
        ]
        return dict(enumerate(later_stages, start=len(self.stages))).get(index)

    def finish_job(self) -> dict[str, Any]:
        [result] = self._get_creation_results()
        version = _get_version(result)
        evaluate_challenger(version=version, hold_reason=self.job.arguments.get("held", ""))
        if version.is_live:
            ScoreJob.enqueue({"scheme": version.scheme_id}, parent=self.job)
        return {"version": version.pk, "status": version.status, "reason": version.reason}

    def clean_up(self) -> None:
        version_ids = [result["version"] for result in self._get_creation_results()]
        unfinished = ModelVersion.objects.filter(status=ModelVersion.Status.TRAINING)
        unfinished.filter(pk__in=version_ids).delete()

    def _get_creation_results(self) -> list[CreateVersionResult]:
        """Return the one result of `CreateVersionStage`, or none before it has run."""
        return self.job.get_results(self.stages.index(CreateVersionStage))


class RescoreArguments(IdRange):
    scheme: int
    version: int | None


class RescoreStage(Stage[RescoreArguments]):
    def plan_chunks(self) -> list[RescoreArguments]:
        if not (scheme := _get_job_scheme(self.job.arguments) or Scheme.get_current()):
            return []
        version = ModelVersion.get_live(scheme)
        version_id = version.pk if version else None
        id_ranges = split_into_id_ranges(
            get_stale_firms_sql(version), {"scheme": scheme.pk, "version": version_id}
        )
        return [{"scheme": scheme.pk, "version": version_id, **id_range} for id_range in id_ranges]

    def run_chunk(self, arguments: RescoreArguments) -> int:
        scheme = Scheme.objects.get(pk=arguments["scheme"])
        version = ModelVersion.get_live(scheme)
        if (version and version.pk) != arguments["version"]:
            return 0  # The promotion enqueued another job.
        return rescore_stale_firms(scheme=scheme, version=version, firm_ids=arguments)


class ScoreJob(JobDefinition):
    """Rescore every firm whose data, code or model changed, with the version live at the start.

    The optional argument `scheme` is a scheme's id, by default the current one's.
    """

    kind, title = "score", "Score firms"
    stages = (RescoreStage,)
    exclusive = True
    schedule = "0 2 * * *"

    def finish_job(self) -> dict[str, int]:
        return {"firms": sum(self.job.get_results(0))}


class RecalibrateArguments(IdRange, VersionArguments):
    pass


class RecalibrateFlagsStage(Stage[RecalibrateArguments]):
    def plan_chunks(self) -> list[RecalibrateArguments]:
        if not (live := ModelVersion.get_live(Scheme.get_current())):
            return []
        fit_flag_calibration(version=live)
        id_ranges = split_into_id_ranges(FLAGGED_FIRMS_SQL, {"scheme": live.scheme_id})
        return [{"version": live.pk, **id_range} for id_range in id_ranges]

    def run_chunk(self, arguments: RecalibrateArguments) -> int:
        return recalibrate_flags(
            version=_get_version(arguments), first_id=arguments["first"], last_id=arguments["last"]
        )


class RecalibrateJob(JobDefinition):
    """Fit the live version's flag calibration to the decided flags, and apply it to the rest."""

    kind, title = "recalibrate", "Recalibrate flags from decisions"
    stages = (RecalibrateFlagsStage,)
    exclusive = True
    schedule = timedelta(hours=1)

    @classmethod
    def should_run(cls) -> bool:
        live = ModelVersion.get_live(Scheme.get_current())
        return bool(live and is_flag_calibration_stale(live))

    def finish_job(self) -> dict[str, int]:
        return {"flags": sum(self.job.get_results(0))}


class WithdrawCodesStage(IdRangeStage):
    """Clear a version's automatic codes and open their cases. A chunk returns its firm count."""

    def get_id_query(self) -> str:
        return """
            SELECT firm_id FROM register_coding
            WHERE model_version = %(version)s AND source = 'model' AND code_id IS NOT NULL
        """

    def run_chunk(self, arguments: IdRange) -> int:
        version = _get_version(self.job.arguments)
        codings = get_automatic_codings(version).filter(
            firm__gte=arguments["first"], firm__lte=arguments["last"]
        )
        lock_firms(list(codings.values_list("firm", flat=True)))
        firm_ids = list(codings.values_list("firm", flat=True))  # Read again, under the locks.
        assign_codes(
            dict.fromkeys(firm_ids),
            scheme=version.scheme,
            source=CodeSource.MODEL,
            user=self.job.created_by,
            model_version=version.pk,
            reason=f"{version} was withdrawn",
        )
        sync_cases(scheme=version.scheme, firm_ids=firm_ids)
        return len(firm_ids)


class WithdrawJob(JobDefinition):
    """Its arguments are `VersionArguments`."""

    kind, title = "withdraw", "Send automatic codes back to review"
    stages = (WithdrawCodesStage,)

    def finish_job(self) -> dict[str, int]:
        return {"firms": sum(self.job.get_results(0))}


def _get_version(arguments: VersionArguments) -> ModelVersion:
    return ModelVersion.objects.get(pk=arguments["version"])


def _get_job_scheme(arguments: Mapping[str, Any]) -> Scheme | None:
    return Scheme.objects.get(pk=arguments["scheme"]) if "scheme" in arguments else None
