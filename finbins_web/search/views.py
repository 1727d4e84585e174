"""Searches in the admin."""

from django.contrib import messages
from django.core.paginator import Paginator
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect

from finbins_web.core.exceptions import FinBinsError
from finbins_web.core.views import render_page, require_permission
from finbins_web.jobs.broker import get_queues_without_workers
from finbins_web.jobs.services import cancel_job, resume_job
from finbins_web.register.models import Scheme
from finbins_web.search.forms import CandidateForm, SearchForm
from finbins_web.search.models import Search
from finbins_web.search.report import build_report_context, create_file_response
from finbins_web.search.services import delete_search, plan_search, train_on_candidate
from finbins_web.search.tasks import start_search

VIEW_PERMISSION, RUN_PERMISSION = "search.view_search", "search.add_search"
_PAGE_SIZE = 20


def list_searches(request: HttpRequest) -> HttpResponse:
    """List the searches. A POST plans a new one."""
    scheme, can_run = Scheme.get_current(), request.user.has_perm(RUN_PERMISSION)
    user = require_permission(request, RUN_PERMISSION) if request.method == "POST" else None
    form = SearchForm(scheme, request.POST or None) if scheme and can_run else None
    if form and form.is_valid():
        try:
            return redirect("search", plan_search(options=form.get_options(), user=user).pk)
        except FinBinsError as error:
            form.add_error(None, str(error))
    rows = Search.objects.select_related("job__created_by").defer("plan", "findings", "figures")
    page = Paginator(rows.order_by("-pk"), _PAGE_SIZE).get_page(request.GET.get("page"))
    return render_page(
        request, "search/searches.html", "Feature searches", form=form, scheme=scheme, page=page
    )


def show_search(request: HttpRequest, search_id: int) -> HttpResponse:
    """Show a search's progress or report. A POST applies the form's `action` to it."""
    search = get_object_or_404(Search.objects.select_related("job", "scheme"), pk=search_id)
    can_run = request.user.has_perm(RUN_PERMISSION)
    if request.method == "POST":
        try:
            return _apply_action(request, search)
        except FinBinsError as error:
            messages.error(request, str(error))
            return redirect(request.path)
    if search.findings:
        context = build_report_context(search) | {"can_train": can_run}
    else:
        context = {
            "search": search,
            "states": search.get_requested_states(),
            "has_no_worker": (
                search.job.is_active and search.job.queue in get_queues_without_workers()
            ),
        }
    return render_page(request, "search/search.html", str(search), can_run=can_run, **context)


def download_file(request: HttpRequest, search_id: int, name: str) -> HttpResponse:
    """Send the result file `name` of a finished search."""
    return create_file_response(get_object_or_404(Search, pk=search_id), name)


def _apply_action(request: HttpRequest, search: Search) -> HttpResponse:
    user = require_permission(request, RUN_PERMISSION)
    match request.POST.get("action"):
        case "start":
            start_search(search=search, user=user)
        case "cancel":
            cancel_job(job=search.job)
        case "resume":
            resume_job(job=search.job)
        case "delete":
            delete_search(search=search)
            return redirect("searches")
        case "train" if (form := CandidateForm(request.POST)).is_valid():
            job = train_on_candidate(search=search, user=user, **form.cleaned_data)
            return redirect("admin:jobs_job_change", job.pk)
        case _:
            raise Http404
    return redirect(request.path)
