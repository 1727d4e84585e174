"""Endpoints that list, start, cancel and resume jobs."""

import datetime
from typing import Any, Literal

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from ninja import Query, Router
from pydantic import BaseModel, ConfigDict, Field

from finbins_web.api import schemas
from finbins_web.api.auth import SCOPES, Bearer, get_request_token
from finbins_web.api.models import ResultPage
from finbins_web.api.problems import ApiError, get_first_or_404
from finbins_web.api.results import load_annotated_results, redact_results
from finbins_web.api.serialization import create_json_response
from finbins_web.api.tasks import RETENTION_PERIOD, LoadJob
from finbins_web.jobs import services
from finbins_web.jobs.models import Job
from finbins_web.lifecycle.services import start_scoring, start_training
from finbins_web.register.schemes import select_scheme

router = Router(tags=["jobs"], auth=Bearer("jobs"))

_REDACTED_ERROR = "The error may quote firms' data. Read it with the scope read, or in the admin."


class JobOut(BaseModel, title="JobStatus"):
    id: int
    url: str
    kind: str
    title: str
    status: Literal["waiting", "running", "done", "failed", "cancelled"]
    stage: int
    progress: float = Field(description="The fraction of the stage that is done.")
    parent: int | None = Field(description="The job that started this one.")
    result: Any
    error: str | None
    created_at: datetime.datetime
    finished_at: datetime.datetime | None
    sent: int | None = Field(description="For a load: its item count.")
    errors: int | None = Field(description="For a load: how many items were rejected.")
    results_url: str | None


class JobListOut(BaseModel, title="Jobs"):
    jobs: list[JobOut]


class JobIn(BaseModel, title="NewJob"):
    model_config = ConfigDict(extra="forbid")

    kind: Literal["train", "score"]


def serialize_job(request: HttpRequest, job: Job) -> JobOut:
    """Serialize `job`. Its error and result may quote firms' data, which needs the scope `read`."""
    url = f"/api/v1/jobs/{job.pk}"
    load = job.arguments if job.kind == LoadJob.kind else {}
    can_read = "read" in get_request_token(request).scopes
    return JobOut(
        id=job.pk,
        url=url,
        kind=job.kind,
        title=job.title,
        status=job.status,  # type: ignore[arg-type]
        stage=job.stage,
        progress=job.progress,
        parent=job.parent_id,
        result=job.result if can_read else _redact_result(job),
        error=(job.error if can_read else _REDACTED_ERROR) if job.error else None,
        created_at=job.created_at,
        finished_at=job.finished_at,
        sent=load.get("sent"),
        errors=load.get("errors"),
        results_url=f"{url}/results" if load else None,
    )


def _redact_result(job: Job) -> dict[str, Any] | None:
    """Keep the top-level counts and ids. A training result describes only the model."""
    if not isinstance(job.result, dict):
        return None
    return {
        key: value
        for key, value in job.result.items()
        if job.kind == "train" or isinstance(value, int)
    }


def create_job_response(request: HttpRequest, job: Job) -> HttpResponse:
    """Return a 202 with the status of `job`, and its URL as the Location."""
    status = serialize_job(request, job)
    return create_json_response(status.model_dump(), 202, Location=status.url)


def _get_visible_jobs(request: HttpRequest) -> QuerySet[Job]:
    """Return all jobs, or without the scope `read` or `jobs`, only the client's own loads."""
    token = get_request_token(request)
    can_list_all = {"read", "jobs"} & set(token.scopes)
    return Job.objects.all() if can_list_all else Job.objects.filter(arguments__client=token.name)


def _get_job(request: HttpRequest, job_id: int) -> Job:
    return get_first_or_404(_get_visible_jobs(request).filter(pk=job_id), f"job {job_id}")


@router.get("/jobs", auth=Bearer(*SCOPES), response=JobListOut, operation_id="list_jobs")
def list_jobs(
    request: HttpRequest, before: int | None = None, limit: int = Query(50, ge=1, le=1000)
) -> JobListOut:
    """Jobs, newest first. For the next page, give the last one's id as `before`."""
    jobs = _get_visible_jobs(request)
    if before is not None:
        jobs = jobs.filter(pk__lt=before)
    return JobListOut(jobs=[serialize_job(request, job) for job in jobs.order_by("-pk")[:limit]])


@router.post("/jobs", response={202: JobOut}, operation_id="start_job")
def start_job(request: HttpRequest, job: JobIn) -> HttpResponse:
    """Train a model, or score the firms whose data changed."""
    return create_job_response(
        request, start_training() if job.kind == "train" else start_scoring()
    )


@router.get("/jobs/{int:job_id}", auth=Bearer(*SCOPES), response=JobOut, operation_id="read_job")
def read_job(request: HttpRequest, job_id: int) -> JobOut:
    """A job's status and progress, and its result or error."""
    return serialize_job(request, _get_job(request, job_id))


@router.get(
    "/jobs/{int:job_id}/results",
    auth=Bearer("read", "write"),
    response=schemas.ResultPageOut,
    operation_id="read_results",
)
def read_results(request: HttpRequest, job_id: int, page: int = Query(1, ge=1)) -> HttpResponse:
    """A load's current results, in the order sent, 1,000 to a page."""
    job = _get_job(request, job_id)
    token = get_request_token(request)
    if "read" not in token.scopes and job.arguments.get("client") != token.name:
        raise ApiError(403, "This token lacks the scope read.")
    pages = ResultPage.objects.filter(job=job)
    description = f"page {page} of job {job_id}. Results are kept for {RETENTION_PERIOD.days} days"
    annotations = get_first_or_404(pages.filter(number=page), description).entries
    results = redact_results(token, load_annotated_results(select_scheme(name=None), annotations))
    return create_json_response({"results": results, "page": page, "pages": pages.count()})


@router.post("/jobs/{int:job_id}/cancel", response=JobOut, operation_id="cancel_job")
def cancel_job(request: HttpRequest, job_id: int) -> JobOut:
    """Cancel a waiting or running job."""
    job = _get_job(request, job_id)
    services.cancel_job(job=job)
    return serialize_job(request, job)


@router.post("/jobs/{int:job_id}/resume", response=JobOut, operation_id="resume_job")
def resume_job(request: HttpRequest, job_id: int) -> JobOut:
    """Resume a job that failed or was cancelled."""
    job = _get_job(request, job_id)
    services.resume_job(job=job)
    return serialize_job(request, job)
