"""The jobs page."""

from datetime import timedelta
from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.defaultfilters import truncatechars
from django.template.loader import render_to_string
from django.utils import timezone
from unfold.admin import ModelAdmin
from unfold.decorators import display

from finbins_web.core.exceptions import FinBinsError
from finbins_web.core.views import render_page
from finbins_web.jobs.broker import get_queues_without_workers
from finbins_web.jobs.models import Job, JobStatus
from finbins_web.jobs.registry import get_job_classes
from finbins_web.jobs.services import cancel_job, resume_job

_STATUS_LABELS = {"Running": "info", "Done": "success", "Failed": "danger", "Cancelled": "warning"}


def _format_duration(duration: timedelta | None) -> str:
    if duration is None:
        return ""
    seconds = round(duration.total_seconds())
    if seconds < 60:
        return f"{seconds} s" if seconds else "under 1 s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


class JobKindFilter(admin.SimpleListFilter):
    title = parameter_name = "kind"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return sorted((kind, job_class.title) for kind, job_class in get_job_classes().items())

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset.filter(kind=self.value()) if self.value() else queryset


@admin.register(Job)
class JobAdmin(ModelAdmin):
    list_display = [
        "format_name",
        "format_status",
        "render_progress",
        "format_created_at",
        "format_elapsed",
        "created_by",
        "format_error",
    ]
    list_filter = ["status", JobKindFilter]
    list_select_related = ["created_by"]
    list_per_page = 50
    show_full_result_count = False
    ordering = ["-pk"]
    actions = None

    class Media:
        js = ["jobs/refresh.js"]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Job | None = None) -> bool:
        return False

    def get_queryset(self, request: HttpRequest) -> Any:
        return super().get_queryset(request).defer("arguments", "result")

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return super().changelist_view(request, {"title": "Jobs"})

    def change_view(self, request: HttpRequest, object_id: str, *_: Any, **__: Any) -> HttpResponse:
        can_change = self.has_change_permission(request)
        if not (can_change if request.method == "POST" else self.has_view_permission(request)):
            raise PermissionDenied
        if not (job := self.get_object(request, object_id)):
            raise Http404
        if request.method == "POST":
            try:
                (resume_job if "resume" in request.POST else cancel_job)(job=job)
            except FinBinsError as error:
                messages.error(request, str(error))
            return redirect(request.path)
        return render_page(
            request,
            "jobs/job.html",
            str(job),
            job=job,
            can_change=can_change,
            progress=self.render_progress(job),
            elapsed=self.format_elapsed(job),
            has_no_worker=job.status == JobStatus.WAITING
            and job.queue in get_queues_without_workers(),
            children=job.children.order_by("pk")[:50],
        )

    @display(description="Job", ordering="pk")
    def format_name(self, job: Job) -> str:
        return str(job)

    @display(description="Status", label=_STATUS_LABELS, ordering="status")
    def format_status(self, job: Job) -> str:
        return job.get_status_display()

    @display(description="Progress")
    def render_progress(self, job: Job) -> str:
        if job.status == JobStatus.DONE or not job.chunks_total:
            return ""
        return render_to_string(
            "jobs/progress.html",
            {"job": job, "remaining_time": _format_duration(job.remaining_time)},
        )

    @display(description="Created (UTC)", ordering="pk")
    def format_created_at(self, job: Job) -> str:
        return f"{job.created_at:%Y-%m-%d %H:%M:%S}"

    @display(description="Time")
    def format_elapsed(self, job: Job) -> str:
        end = job.finished_at or timezone.now()
        return _format_duration(end - job.started_at) if job.started_at else ""

    @display(description="Error")
    def format_error(self, job: Job) -> str:
        return truncatechars(job.error, 80)
