"""A search, its options and the keys under which they are stored."""

import math
from dataclasses import dataclass, field

from django.db import models

from classifier.search.candidates import CONFIGURATIONS
from classifier.search.planner import DEFAULT_BUDGET_SECONDS, SearchState
from classifier.serialization import StoredKeys
from finbins_web.core.exceptions import ConflictError, InvalidInputError
from finbins_web.jobs.models import Job, JobStatus
from finbins_web.register.models import Scheme

MAX_SEARCH_SECONDS = 7 * 24 * 3600  # CPU time of a whole search.
MAX_SEED = 2**31 - 1


@dataclass
class SearchOptions:
    """Validated here for the admin, the API and the command. `budget` is in CPU seconds.

    An empty list means the default: the lowest three levels, every configuration, every figure.
    """

    levels: list[int] = field(default_factory=list)
    configurations: list[str] = field(default_factory=list)
    figures: list[str] = field(default_factory=list)
    budget: float = DEFAULT_BUDGET_SECONDS
    exhaustive: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        names = {name.strip().lower() for name in self.configurations}
        if unknown_names := sorted(names - set(CONFIGURATIONS)):
            raise InvalidInputError(
                f'There is no configuration "{unknown_names[0]}". '
                f"Choose from {', '.join(CONFIGURATIONS)}."
            )
        if not 0 <= self.budget <= MAX_SEARCH_SECONDS:
            raise InvalidInputError(
                f"budget must be between 0 and {MAX_SEARCH_SECONDS:,} seconds, got {self.budget:g}."
            )
        if not 0 <= self.seed <= MAX_SEED:
            raise InvalidInputError(f"seed must be between 0 and {MAX_SEED:,}, got {self.seed}.")
        self.configurations = [name for name in CONFIGURATIONS if name in names]
        self.levels = sorted(set(self.levels))

    @property
    def enumeration_budget_seconds(self) -> float:
        return math.inf if self.exhaustive else self.budget


OPTION_KEYS = StoredKeys(
    SearchOptions,
    levels="levels",
    configurations="configurations",
    figures="figures",
    budget="budget",
    exhaustive="exhaustive",
    seed="seed",
)

_STATE_KEYS = StoredKeys(
    SearchState,
    level="level",
    configuration="configuration",
    is_requested="asked",
    candidate_count="candidates",
    is_exhaustive="exhaustive",
    seconds_per_candidate="seconds_each",
    estimated_seconds="estimate",
    round_count="rounds",
    is_done="done",
    visited_bases="swept",
    scored_count="scored",
    elapsed_seconds="seconds",
    ranking="best",
)


class Search(models.Model):
    """A feature search. One job fixes its sample and its plan; a second executes the plan.

    All times are estimates of CPU seconds on one core.
    """

    scheme = models.ForeignKey(Scheme, models.PROTECT, related_name="searches")
    options = models.JSONField()
    # The planning job until the search is started, and then the search job.
    job = models.OneToOneField(Job, models.PROTECT, related_name="+")
    started = models.BooleanField(default=False)
    figures = models.JSONField(default=list)  # Their names, by figure index.
    sizes = models.JSONField(default=list)  # Each level's firm and code counts.
    estimated_seconds = models.FloatField(default=0)
    notes = models.JSONField(default=list)
    plan = models.JSONField(default=list)  # A `SearchState` for each level and configuration.
    past_stages_seconds = models.FloatField(default=0)
    current_stage_seconds = models.FloatField(default=0)
    future_stages_seconds = models.FloatField(default=0)
    findings = models.JSONField(null=True)  # The results of the evaluation stage's chunks.
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        verbose_name_plural = "searches"
        default_permissions = ("add", "view")

    def __str__(self) -> str:
        return f"Feature search {self.pk}"

    @classmethod
    def get_by_job(cls, job: Job) -> Search:
        if not (search := cls.objects.filter(job=job).first()):
            raise ConflictError("This search has been deleted.")
        return search

    @classmethod
    def has_unfinished_states(cls, job: Job) -> bool:
        """Return whether the search of `job` has candidates left to score, without loading it."""
        return cls.objects.filter(job=job, plan__contains=[{"done": False}]).exists()

    @property
    def status(self) -> str:
        """`planning`, `planned`, and then the job's status."""
        if self.started or self.job.status in (JobStatus.FAILED, JobStatus.CANCELLED):
            return self.job.status
        return "planned" if self.job.status == JobStatus.DONE else "planning"

    @property
    def progress(self) -> float:
        """The completed fraction of all stages."""
        if self.findings:
            return 1.0
        if not self.current_stage_seconds:
            return 0.0
        total = self.past_stages_seconds + self.current_stage_seconds + self.future_stages_seconds
        return (self.past_stages_seconds + self.current_stage_seconds * self.job.progress) / total

    @property
    def seconds_left(self) -> float | None:
        """The wall-clock time left in all stages, at the speed of the current one."""
        if self.status != JobStatus.RUNNING or not self.current_stage_seconds:
            return None
        stage_seconds = self.current_stage_seconds * (1 - self.job.progress)
        remaining_time = self.job.remaining_time
        slowdown = remaining_time.total_seconds() / stage_seconds if remaining_time else 1
        return (stage_seconds + self.future_stages_seconds) * slowdown

    def get_options(self) -> SearchOptions:
        return OPTION_KEYS.from_dict(self.options)

    def get_states(self) -> list[SearchState]:
        return [_STATE_KEYS.from_dict(stored) for stored in self.plan]

    def get_requested_states(self) -> list[SearchState]:
        """Return the states in display order, without those that only seed a beam."""
        order = list(CONFIGURATIONS)
        states = [state for state in self.get_states() if state.is_requested]
        return sorted(states, key=lambda state: (state.level, order.index(state.configuration)))

    def set_states(self, states: list[SearchState]) -> None:
        self.plan = [_STATE_KEYS.to_dict(state) for state in states]


class StoredSample(models.Model):
    """A search's `SearchSample`, kept until the search is done so that workers share no disk."""

    search = models.OneToOneField(Search, models.CASCADE, primary_key=True, related_name="+")
    content = models.BinaryField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"The sample of search {self.search_id}"
