"""Base classes of jobs. Each app subclasses them in its `tasks` module."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar

from django.contrib.auth.models import User
from django.db import transaction

from finbins_web.core.exceptions import FinBinsError
from finbins_web.jobs.broker import notify_workers
from finbins_web.jobs.models import PLANNING_CHUNK, Chunk, Job
from finbins_web.jobs.registry import get_job_classes


class Stage[Arguments: Mapping[str, Any]]:
    """A set of chunks that can run in parallel, after all chunks of the previous stage.

    `Arguments` is a `TypedDict`. Its keys are stored in the chunk's row, and so must not change.
    """

    def __init__(self, job: Job) -> None:
        self.job = job

    def plan_chunks(self) -> Sequence[Arguments]:
        """Return the arguments of each chunk. An empty sequence skips the stage."""
        raise NotImplementedError

    def run_chunk(self, arguments: Arguments) -> Any:
        """Run one chunk, and return its JSON-serializable result."""
        raise NotImplementedError


class SingleChunkStage(Stage[Mapping[str, Any]]):
    """A stage of one chunk with no arguments. Subclasses implement `run`."""

    def run(self) -> Any:
        """Run the stage, and return its JSON-serializable result."""
        raise NotImplementedError

    def plan_chunks(self) -> Sequence[Mapping[str, Any]]:
        return [{}]

    def run_chunk(self, arguments: Mapping[str, Any]) -> Any:
        return self.run()


class JobDefinition:
    """A kind of job. List each subclass in `settings.JOB_CLASSES`.

    Workers call the stages' methods and `finish_job`, each in the transaction that records it as
    done. A `FinBinsError` fails the job at once, and any other exception after retries.
    """

    kind: ClassVar[str]
    """Stored in the job's row."""
    title: ClassVar[str]
    stages: ClassVar[Sequence[type[Stage[Any]]]] = ()
    """A chunk stores the index of its stage, so a released stage must keep its index."""
    queue: ClassVar[str] = "bulk"
    """`quick` has separate workers, for jobs that a user or client waits for."""
    exclusive: ClassVar[bool] = False
    """Whether jobs of this kind run one at a time."""
    resumable: ClassVar[bool] = True
    """Set it to False if `clean_up` deletes what the remaining chunks need."""
    schedule: ClassVar[str | timedelta | None] = None
    """A cron expression in UTC, or an interval, at which beat enqueues the job."""

    def __init__(self, job: Job) -> None:
        self.job = job

    @classmethod
    @transaction.atomic
    def enqueue(
        cls,
        arguments: Mapping[str, Any] | None = None,
        *,
        user: User | None = None,
        parent: Job | None = None,
        schedule_key: str | None = None,
    ) -> Job:
        """Create a job, and notify a worker on commit.

        A command that waits for `parent` waits for this job too. If a job of this kind already has
        `schedule_key`, return that job instead.
        """
        if get_job_classes().get(cls.kind) is not cls:
            raise LookupError(f"{cls.__name__} is not listed in settings.JOB_CLASSES.")
        fields = {
            "queue": cls.queue,
            "exclusive": cls.exclusive,
            "arguments": dict(arguments or {}),
            "created_by": user,
            "parent": parent,
        }
        if schedule_key is None:
            job, created = Job.objects.create(kind=cls.kind, **fields), True
        else:
            job, created = Job.objects.get_or_create(
                kind=cls.kind, schedule_key=schedule_key, defaults=fields
            )
        if created:
            Chunk.objects.create(job=job, stage=0, number=PLANNING_CHUNK)
            transaction.on_commit(partial(notify_workers, job.queue))
        return job

    @classmethod
    def should_run(cls) -> bool:
        """Return whether a scheduled run has any work to do."""
        return True

    def get_stage(self, index: int) -> Stage[Any] | None:
        """Return stage `index`, or None after the last. Override it if the stage count varies."""
        return self.stages[index](self.job) if index < len(self.stages) else None

    def finish_job(self) -> Any:
        """Run after the last stage, and return the job's JSON-serializable result."""

    def clean_up(self) -> None:
        """Run after the job has failed or been cancelled."""


def get_job_class(kind: str) -> type[JobDefinition]:
    """Return the registered class of `kind`, or raise `FinBinsError`."""
    if kind not in get_job_classes():
        raise FinBinsError(f'This version of FinBins has no job of the kind "{kind}".')
    return get_job_classes()[kind]
