"""Jobs and their chunks."""

from datetime import timedelta
from typing import Any

from django.conf import settings
from django.core.serializers.json import DjangoJSONEncoder
from django.db import models
from django.db.models import Q
from django.utils import timezone

from finbins_web.jobs.registry import get_job_classes


class JobStatus(models.TextChoices):
    WAITING = "waiting"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


ACTIVE_STATUSES = (JobStatus.WAITING, JobStatus.RUNNING)
PLANNING_CHUNK = 0  # The number of the chunk that plans its stage, or finishes the job.


class JobQuerySet(models.QuerySet["Job"]):
    def active(self) -> JobQuerySet:
        return self.filter(status__in=ACTIVE_STATUSES)


class Job(models.Model):
    kind = models.CharField(max_length=50)
    queue = models.CharField(max_length=10)
    exclusive = models.BooleanField(default=False)
    arguments = models.JSONField(default=dict, encoder=DjangoJSONEncoder)
    schedule_key = models.CharField(max_length=200, null=True, blank=True)
    created_by = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.SET_NULL, null=True, blank=True, related_name="jobs"
    )
    parent = models.ForeignKey(
        "self", models.SET_NULL, null=True, blank=True, related_name="children"
    )

    status = models.CharField(max_length=10, choices=JobStatus, default=JobStatus.WAITING)
    stage = models.PositiveIntegerField(default=0)
    chunks_total = models.PositiveIntegerField(default=0)  # In this stage, as is chunks_done.
    chunks_done = models.PositiveIntegerField(default=0)
    result = models.JSONField(null=True, blank=True, encoder=DjangoJSONEncoder)
    error = models.TextField(blank=True)
    traceback = models.TextField(blank=True)  # Here and not in a log, as it may quote firms' data.

    created_at = models.DateTimeField(default=timezone.now)
    started_at = models.DateTimeField(null=True, blank=True)
    finished_at = models.DateTimeField(null=True, blank=True)
    last_leased_at = models.DateTimeField(default=timezone.now)  # The oldest is leased next.
    # Throughput is measured from the start of the stage, or from when the job was resumed.
    eta_baseline_at = models.DateTimeField(default=timezone.now)
    eta_baseline_chunks = models.PositiveIntegerField(default=0)

    objects = JobQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["kind", "schedule_key"], name="one_job_per_schedule_key"
            ),
            models.UniqueConstraint(
                fields=["kind"],
                condition=Q(exclusive=True, status="running"),
                name="one_running_exclusive_job",
            ),
        ]
        indexes = [
            models.Index(
                fields=["kind", "id"],
                condition=Q(status__in=["waiting", "running"]),
                name="active_jobs",
            )
        ]

    def __str__(self) -> str:
        return f"{self.title} (job {self.pk})"

    @property
    def title(self) -> str:
        job_class = get_job_classes().get(self.kind)
        return job_class.title if job_class else self.kind

    @property
    def is_active(self) -> bool:
        return self.status in ACTIVE_STATUSES

    @property
    def can_resume(self) -> bool:
        job_class = get_job_classes().get(self.kind)
        is_stopped = self.status in (JobStatus.FAILED, JobStatus.CANCELLED)
        return bool(is_stopped and job_class and job_class.resumable)

    @property
    def progress(self) -> float:
        """The fraction of the current stage's chunks that are done."""
        if self.status == JobStatus.DONE:
            return 1.0
        return self.chunks_done / self.chunks_total if self.chunks_total else 0.0

    @property
    def remaining_time(self) -> timedelta | None:
        """The time until the current stage ends, at its throughput so far."""
        done_count = self.chunks_done - self.eta_baseline_chunks
        if self.status != JobStatus.RUNNING or done_count <= 0:
            return None
        time_per_chunk = (timezone.now() - self.eta_baseline_at) / done_count
        return time_per_chunk * (self.chunks_total - self.chunks_done)

    def get_results(self, stage: int) -> list[Any]:
        """Return the results of the finished chunks of `stage`, in planning order."""
        done = self.chunks.filter(stage=stage, done=True).exclude(number=PLANNING_CHUNK)
        return list(done.order_by("number").values_list("result", flat=True))


class Chunk(models.Model):
    job = models.ForeignKey(Job, models.CASCADE, related_name="chunks", db_index=False)
    stage = models.PositiveIntegerField()
    number = models.PositiveIntegerField()
    arguments = models.JSONField(default=dict, encoder=DjangoJSONEncoder)
    result = models.JSONField(null=True, encoder=DjangoJSONEncoder)
    done = models.BooleanField(default=False)
    attempts = models.PositiveSmallIntegerField(default=0)  # Leases, however they ended.
    error_count = models.PositiveSmallIntegerField(default=0)  # Attempts that raised.
    retry_at = models.DateTimeField(null=True)

    class Meta:
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(fields=["job", "stage", "number"], name="one_chunk_per_number")
        ]
        indexes = [
            models.Index(fields=["job", "number"], condition=Q(done=False), name="pending_chunks")
        ]

    def __str__(self) -> str:
        return f"Job {self.job_id}, stage {self.stage}, chunk {self.number}"
