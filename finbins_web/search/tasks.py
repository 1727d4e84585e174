"""A search is two jobs, so that its estimate can be seen before the work starts.

Every command imports this module, so the stages import their numba-dependent modules lazily.
"""

from typing import Any, NotRequired, TypedDict

from django.contrib.auth.models import User
from django.db import transaction

from finbins_web.core.exceptions import ConflictError
from finbins_web.features.tasks import RefreshFeaturesStage
from finbins_web.jobs.base import JobDefinition, SingleChunkStage, Stage
from finbins_web.jobs.models import Job
from finbins_web.search.models import Search, StoredSample


class ScoringArguments(TypedDict):
    batch: dict[str, Any]


class EvaluationArguments(TypedDict):
    """Without `configuration`, the chunk evaluates the level's baselines and diagnostics."""

    level: int
    configuration: NotRequired[str]


class PrepareSearchStage(SingleChunkStage):
    def run(self) -> None:
        from finbins_web.search.preparation import prepare_search

        prepare_search(Search.get_by_job(self.job))


class PlanSearchJob(JobDefinition):
    """Fixes the sample and the plan. With the argument `start`, it then starts the search."""

    kind, title = "search-plan", "Plan a feature search"
    stages = (RefreshFeaturesStage, PrepareSearchStage)

    def finish_job(self) -> dict[str, int]:
        search = Search.get_by_job(self.job)
        if self.job.arguments["start"]:
            start_search(search=search, user=self.job.created_by, parent=self.job)
        return {"search": search.pk}


class ScoreCandidatesStage(Stage[ScoringArguments]):
    """One round of candidate batches. It has no chunks once every state is done."""

    def __init__(self, job: Job, index: int) -> None:
        super().__init__(job)
        self.index = index

    def plan_chunks(self) -> list[ScoringArguments]:
        from finbins_web.search.scoring import advance_search

        batches = advance_search(Search.get_by_job(self.job), previous_stage=self.index - 1)
        return [{"batch": batch} for batch in batches]

    def run_chunk(self, arguments: ScoringArguments) -> dict[str, Any]:
        from finbins_web.search.scoring import score_batch

        return score_batch(self.job, arguments["batch"])


class EvaluateFinalistsStage(Stage[EvaluationArguments]):
    def plan_chunks(self) -> list[EvaluationArguments]:
        from finbins_web.search.evaluation import estimate_evaluation_seconds

        search = Search.get_by_job(self.job)
        search.current_stage_seconds = estimate_evaluation_seconds(search)
        search.future_stages_seconds = 0
        search.save(update_fields=["current_stage_seconds", "future_stages_seconds"])
        # The lowest levels take longest, and so go first.
        return [EvaluationArguments(level=size["level"]) for size in reversed(search.sizes)] + [
            EvaluationArguments(level=state.level, configuration=state.configuration)
            for state in reversed(search.get_requested_states())
        ]

    def run_chunk(self, arguments: EvaluationArguments) -> dict[str, Any]:
        from finbins_web.search import evaluation, scoring

        scoring.clear_scorer_cache()
        search, sample = Search.get_by_job(self.job), scoring.load_sample(self.job)
        level = arguments["level"]
        if configuration := arguments.get("configuration"):
            return evaluation.evaluate_configuration(search, sample, level, configuration)
        return evaluation.evaluate_level(search, sample, level)


class RunSearchJob(JobDefinition):
    """A scoring stage for each round of candidates, and then one evaluation stage."""

    kind, title = "search", "Search for features"

    def get_stage(self, index: int) -> Stage[Any] | None:
        if Search.has_unfinished_states(self.job):
            return ScoreCandidatesStage(self.job, index)
        is_evaluated = self.job.chunks.filter(stage=index - 1, arguments__has_key="level").exists()
        return None if is_evaluated else EvaluateFinalistsStage(self.job)

    def finish_job(self) -> dict[str, int]:
        search = Search.get_by_job(self.job)
        search.findings = self.job.get_results(self.job.stage)
        search.save(update_fields=["findings"])
        StoredSample.objects.filter(search=search).delete()
        return {"search": search.pk}


@transaction.atomic
def start_search(*, search: Search, user: User | None = None, parent: Job | None = None) -> Job:
    """Enqueue the job that executes the plan of `search`, or return it if it exists already.

    `parent` is the planning job, when that starts the search itself.
    """
    locked = Search.objects.select_for_update().get(pk=search.pk)
    if not locked.started:
        if not locked.plan or (locked.status != "planned" and not parent):
            raise ConflictError(f"{search} has no plan to start: its status is {locked.status}.")
        locked.job, locked.started = RunSearchJob.enqueue(user=user, parent=parent), True
        locked.save(update_fields=["job", "started"])
    search.refresh_from_db()
    return search.job
