"""Endpoints for feature searches."""

import datetime
from typing import Any, Literal

from django.http import HttpRequest, HttpResponse
from ninja import Query, Router
from pydantic import BaseModel, ConfigDict, Field

from classifier.search.planner import DEFAULT_BUDGET_SECONDS
from finbins_web.api.auth import Bearer
from finbins_web.api.problems import get_first_or_404
from finbins_web.api.routers.jobs import JobOut, create_job_response, serialize_job
from finbins_web.api.serialization import create_json_response
from finbins_web.jobs.services import cancel_job, resume_job
from finbins_web.search import selectors, services, tasks
from finbins_web.search.models import Search, SearchOptions
from finbins_web.search.report import create_file_response

router = Router(tags=["searches"])
_RUN_AUTH, _READ_AUTH = Bearer("jobs"), Bearer("read", "jobs")


class SearchIn(BaseModel, title="NewSearch"):
    model_config = ConfigDict(extra="forbid")

    levels: list[int] = Field([], description="In digits. By default the scheme's lowest three.")
    configurations: list[str] = Field([], description="Such as rff. By default all eight.")
    figures: list[str] = Field([], description="Search only these.")
    budget: float = Field(
        DEFAULT_BUDGET_SECONDS, description="Seconds of one core for enumerating."
    )
    exhaustive: bool = False
    seed: int = 0
    start: bool = Field(True, description="If false, it waits with its estimate to be started.")


class CandidateIn(BaseModel, title="Winner"):
    model_config = ConfigDict(extra="forbid")

    level: int
    configuration: str
    rank: int = 1


class SearchPlanOut(BaseModel, title="Planned"):
    level: int
    configuration: str
    candidates: int
    exhaustive: bool
    estimated_seconds: float


class SearchOut(BaseModel, title="SearchStatus"):
    id: int
    url: str
    status: Literal["planning", "planned", "waiting", "running", "done", "failed", "cancelled"]
    created_at: datetime.datetime
    options: dict[str, Any]
    plan: list[SearchPlanOut]
    estimated_seconds: float | None = Field(description="Of one core, shared among the workers.")
    progress: float = Field(description="The fraction of the whole search that is done.")
    seconds_left: float | None
    job: JobOut
    summary: dict[str, Any] | None = Field(description="As summary.json. Not given in lists.")


class SearchListOut(BaseModel, title="Searches"):
    searches: list[SearchOut]


def _serialize_search(
    request: HttpRequest, search: Search, *, include_summary: bool = True
) -> SearchOut:
    return SearchOut(
        id=search.pk,
        status=search.status,  # type: ignore[arg-type]
        created_at=search.created_at,
        options=search.options,
        progress=search.progress,
        seconds_left=search.seconds_left,
        url=f"/api/v1/searches/{search.pk}",
        plan=[
            SearchPlanOut(
                level=state.level,
                configuration=state.configuration,
                candidates=state.candidate_count,
                exhaustive=state.is_exhaustive,
                estimated_seconds=state.estimated_seconds,
            )
            for state in search.get_requested_states()
        ],
        estimated_seconds=search.estimated_seconds or None,
        job=serialize_job(request, search.job),
        summary=selectors.build_summary(search) if search.findings and include_summary else None,
    )


def _create_search_response(request: HttpRequest, search: Search) -> HttpResponse:
    status = _serialize_search(request, search)
    return create_json_response(status.model_dump(), 202, Location=status.url)


def _get_search(search_id: int) -> Search:
    return get_first_or_404(
        Search.objects.select_related("job").filter(pk=search_id), f"search {search_id}"
    )


@router.post("/searches", auth=_RUN_AUTH, response={202: SearchOut}, operation_id="plan_search")
def plan_search(request: HttpRequest, search: SearchIn) -> HttpResponse:
    """Search for the figures and ratios that best separate the codes."""
    options = SearchOptions(
        levels=search.levels,
        configurations=search.configurations,
        figures=search.figures,
        budget=search.budget,
        exhaustive=search.exhaustive,
        seed=search.seed,
    )
    return _create_search_response(
        request, services.plan_search(options=options, start=search.start)
    )


@router.get("/searches", auth=_READ_AUTH, response=SearchListOut, operation_id="list_searches")
def list_searches(
    request: HttpRequest, before: int | None = None, limit: int = Query(20, ge=1, le=100)
) -> SearchListOut:
    """Searches, newest first. For the next page, give the last one's id as `before`."""
    searches = Search.objects.select_related("job").order_by("-pk")
    searches = searches if before is None else searches.filter(pk__lt=before)
    return SearchListOut(
        searches=[
            _serialize_search(request, search, include_summary=False) for search in searches[:limit]
        ]
    )


@router.get(
    "/searches/{int:search_id}", auth=_READ_AUTH, response=SearchOut, operation_id="read_search"
)
def read_search(request: HttpRequest, search_id: int) -> SearchOut:
    """A search's plan and progress, and its summary once it is done."""
    return _serialize_search(request, _get_search(search_id))


@router.get("/searches/{int:search_id}/files/{name}", operation_id="read_search_file")
def read_search_file(
    request: HttpRequest,
    search_id: int,
    name: Literal["report.html", "candidates.csv", "summary.json"],
) -> HttpResponse:
    """One of the output files of a finished search."""
    return create_file_response(_get_search(search_id), name)


@router.post(
    "/searches/{int:search_id}/start",
    auth=_RUN_AUTH,
    response={202: SearchOut},
    operation_id="start_search",
)
def start_search(request: HttpRequest, search_id: int) -> HttpResponse:
    """Start a planned search, or resume one that failed or was cancelled."""
    search = _get_search(search_id)
    if search.job.can_resume:
        resume_job(job=search.job)
    else:
        tasks.start_search(search=search)
    return _create_search_response(request, search)


@router.post(
    "/searches/{int:search_id}/cancel",
    auth=_RUN_AUTH,
    response=SearchOut,
    operation_id="cancel_search",
)
def cancel_search(request: HttpRequest, search_id: int) -> SearchOut:
    """Cancel a search. It can be resumed."""
    search = _get_search(search_id)
    cancel_job(job=search.job)
    return _serialize_search(request, search)


@router.post(
    "/searches/{int:search_id}/train",
    auth=_RUN_AUTH,
    response={202: JobOut},
    operation_id="train_on_winner",
)
def train_on_winner(request: HttpRequest, search_id: int, candidate: CandidateIn) -> HttpResponse:
    """Train a model on a candidate's terms."""
    return create_job_response(
        request,
        services.train_on_candidate(
            search=_get_search(search_id),
            level=candidate.level,
            configuration=candidate.configuration,
            rank=candidate.rank,
        ),
    )
