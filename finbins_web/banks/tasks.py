"""Jobs that fit a study and place banks in one."""

from datetime import timedelta

from finbins_web.banks.models import Study, StudyOptions
from finbins_web.banks.services.placements import get_stale_banks, place_banks
from finbins_web.core.sql import execute_sql
from finbins_web.features.tasks import IdRange, split_into_id_ranges
from finbins_web.jobs.base import JobDefinition, SingleChunkStage, Stage
from finbins_web.jobs.models import Job


class StudyIdRange(IdRange):
    study: int


class PlaceBanksStage(Stage[StudyIdRange]):
    def plan_chunks(self) -> list[StudyIdRange]:
        study_id, studies = self.job.arguments.get("study"), Study.objects.defer_artifact()
        study = studies.filter(pk=study_id).first() if study_id else studies.get_current()
        if not study:
            return []
        id_ranges = split_into_id_ranges(str(get_stale_banks(study).values("pk").query))
        return [{"study": study.pk, **id_range} for id_range in id_ranges]

    def run_chunk(self, arguments: StudyIdRange) -> int:
        study = Study.objects.defer_artifact().filter(pk=arguments["study"]).first()
        if not study:  # It was discarded meanwhile.
            return 0
        banks = get_stale_banks(study).filter(pk__range=(arguments["first"], arguments["last"]))
        return place_banks(study=study, bank_ids=list(banks.values_list("pk", flat=True)))


class PlaceBanksJob(JobDefinition):
    """Place each bank whose filings changed, in the argument `study` or else the current study."""

    kind, title = "place-banks", "Place banks"
    stages = (PlaceBanksStage,)
    schedule = timedelta(minutes=1)

    @classmethod
    def should_run(cls) -> bool:
        study = Study.objects.get_current()
        is_active = Job.objects.active().filter(kind=cls.kind).exists()
        return study is not None and not is_active and get_stale_banks(study).exists()

    def finish_job(self) -> dict[str, int]:
        if (bank_count := sum(self.job.get_results(0))) > 1000:
            execute_sql("ANALYZE banks_placement, banks_placedrevision, banks_move")
        return {"banks": bank_count}


class CreateStudyStage(SingleChunkStage):
    def run(self) -> int:
        from finbins_web.banks.services.clustering import create_study  # numba is slow to import.

        options = StudyOptions.from_json(self.job.arguments)
        return create_study(options=options, user=self.job.created_by).pk


class BankStudyJob(JobDefinition):
    """Fit a study, then place every bank in it. Its arguments are `StudyOptions.to_json()`."""

    kind, title = "bank-study", "Study banks"
    stages = (CreateStudyStage,)

    def finish_job(self) -> dict[str, int]:
        [study_id] = self.job.get_results(0)
        PlaceBanksJob.enqueue({"study": study_id}, user=self.job.created_by, parent=self.job)
        return {"study": study_id}
