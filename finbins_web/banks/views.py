"""The admin's pages for studies, banks, mergers and moves."""

from typing import Any

from django.contrib import messages
from django.core.paginator import Paginator
from django.db.models import F, FilteredRelation, Q
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect

from classifier.banks.config import INCOME, LABELS, METHOD_LABELS
from finbins_web.banks.forms import BankFilterForm, MergerForm, MoveRulingForm, StudyForm
from finbins_web.banks.models import Bank, InclusionStatus, Move, Placement, Study, StudyOptions
from finbins_web.banks.report import STUDY_FILE_NAMES, build_report_context, render_study_file
from finbins_web.banks.selectors.placements import (
    BankPath,
    compute_percentiles,
    get_inclusion_status,
    get_stored_paths,
    predict_merger_path,
)
from finbins_web.banks.services.placements import record_ruling
from finbins_web.banks.services.studies import (
    discard_study,
    publish_study,
    rename_clusters,
    start_study,
)
from finbins_web.banks.tasks import BankStudyJob
from finbins_web.core.exceptions import ConflictError, FinBinsError, InvalidInputError
from finbins_web.core.views import create_download_response, render_page, require_permission
from finbins_web.jobs.models import Job, JobStatus

_PAGE_SIZE = 50


def list_studies(request: HttpRequest) -> HttpResponse:
    """List the latest studies. A POST starts one."""
    form = StudyForm(request.POST or None)
    if form.is_valid():
        user = require_permission(request, "banks.add_study")
        try:
            job = start_study(options=StudyOptions.from_json(form.cleaned_data), user=user)
            return redirect("bank-study-job", job.pk)
        except FinBinsError as error:
            form.add_error(None, str(error))
    rows: Any = Study.objects.order_by("-pk").values(
        *("pk", "first_year", "last_year", "created_at", "published_at", "created_by__username"),
        *("summary__method", "summary__k", "summary__banks", "options__countries"),
    )
    return render_page(
        request,
        "banks/study_list.html",
        "Bank studies",
        form=form,
        studies=[row | {"method": METHOD_LABELS[row["summary__method"]]} for row in rows[:200]],
        current_study=Study.objects.get_current(),
        active_jobs=Job.objects.active().filter(kind=BankStudyJob.kind),
        has_banks=Bank.objects.exists(),
    )


def show_study_job(request: HttpRequest, job_id: int) -> HttpResponse:
    """Show a study's progress, and redirect to its report once every bank is placed."""
    job = get_object_or_404(Job, pk=job_id, kind=BankStudyJob.kind)
    if job.status == JobStatus.DONE and not job.children.active().exists():
        return redirect("bank-study", (job.result or {})["study"])
    return render_page(request, "banks/study_job.html", "Studying banks", job=job)


def show_study(request: HttpRequest, study_id: int) -> HttpResponse:
    """Show a study's report. A POST publishes, discards, reruns or renames."""
    study = get_object_or_404(Study.objects.defer_artifact(), pk=study_id)
    if request.method == "POST":
        try:
            return _apply_study_action(request, study)
        except FinBinsError as error:
            messages.error(request, str(error))
    country = BankFilterForm(request.GET).get_filters()["country"]
    return render_page(
        request,
        "banks/study_detail.html",
        str(study),
        **build_report_context(study, country and [country]),
        in_admin=True,
        current_study=Study.objects.get_current(),
        file_names=STUDY_FILE_NAMES,
        selected_country=country,
        all_countries=sorted({*Bank.objects.values_list("country", flat=True).distinct()} - {""}),
    )


def _apply_study_action(request: HttpRequest, study: Study) -> HttpResponse:
    user = require_permission(request, "banks.change_study")
    if "discard" in request.POST:
        discard_study(study=study)
        messages.success(request, f"{study} was discarded.")
        return redirect("bank-studies")
    if "alternative" in request.POST and (alternative := study.summary["alternative"]):
        require_permission(request, "banks.add_study")
        changes = {"years": study.period, "method": alternative["method"], "k": alternative["k"]}
        job = start_study(options=StudyOptions.from_json(study.options | changes), user=user)
        return redirect("bank-study-job", job.pk)
    if "publish" in request.POST:
        publish_study(study=study, user=user)
        messages.success(request, f"{study} is published. New filings are placed in it.")
    else:
        names = {
            number: request.POST.get(f"name-{number}", name)
            for number, name in study.get_cluster_names().items()
        }
        rename_clusters(study=study, names=names, user=user)
        messages.success(request, "The names are saved.")
    return redirect("bank-study", study.pk)


def download_study_file(request: HttpRequest, study_id: int, name: str) -> HttpResponse:
    """Send one of `STUDY_FILE_NAMES` as an attachment."""
    if name not in STUDY_FILE_NAMES:
        raise Http404
    study = get_object_or_404(Study.objects.defer_artifact(), pk=study_id)
    return create_download_response(name, render_study_file(study, name))


def list_banks(request: HttpRequest) -> HttpResponse:
    """List banks by size, with their cluster in the study and in their latest year."""
    study, filters = _get_selected_study(request), BankFilterForm(request.GET).get_filters()
    member = FilteredRelation("members", condition=Q(members__study=study.pk if study else 0))
    banks: Any = Bank.objects.annotate(member=member)
    if text := filters["q"]:
        banks = banks.filter(Q(name__icontains=text) | Q(reference=text))
    if status := filters["status"]:
        banks = banks.filter(member__status=None if status == "new" else status)
    if filters["cluster"]:
        banks = banks.filter(member__cluster=filters["cluster"])
    member_fields = ("status", "reason", "cluster", "total_assets")
    banks = banks.order_by(F("member__total_assets").desc(nulls_last=True), "reference").values(
        "pk",
        "reference",
        "name",
        "country",
        **{name: F(f"member__{name}") for name in member_fields},
    )
    page = Paginator(banks, _PAGE_SIZE).get_page(request.GET.get("page"))
    placements = Placement.objects.filter(study=study, bank__in=[row["pk"] for row in page])
    latest_placements = {placement.bank_id: placement for placement in placements.order_by("year")}
    cluster_names: dict[Any, str] = study.get_cluster_names() if study else {}
    for row in page:
        row["latest"] = placement = latest_placements.get(row["pk"])
        row["business_model"] = cluster_names.get(row["cluster"])
        row["latest_model"] = placement and cluster_names.get(placement.cluster)
    return render_page(
        request,
        "banks/bank_list.html",
        "Banks",
        study=study,
        page=page,
        filters=filters,
        cluster_names=cluster_names,
        status_choices=[*InclusionStatus.choices, ("new", "New")],
    )


def show_bank(request: HttpRequest, reference: str) -> HttpResponse:
    """Show a bank's path, peers, percentiles and moves."""
    bank, study = get_object_or_404(Bank, reference=reference), _get_selected_study(request)
    context: dict[str, Any] = {"bank": bank, "study": study}
    if study:
        context |= _build_path_context(request, study, get_stored_paths(study, [bank])[0])
        moves = bank.moves.filter(Q(study=study) | Q(ruled_at__isnull=False))
        context["inclusion"] = get_inclusion_status(study, bank)
        context["moves"] = _attach_cluster_names(moves)
    return render_page(request, "banks/bank_detail.html", str(bank), **context)


def show_merger(request: HttpRequest) -> HttpResponse:
    """Show the path of two banks as if they had merged, and store nothing."""
    study = _get_selected_study(request)
    form = MergerForm(request.GET if "second" in request.GET else None, initial=request.GET.dict())
    context: dict[str, Any] = {"study": study, "form": form}
    if study and form.is_valid():
        banks = list(form.cleaned_data.values())
        try:
            context |= _build_path_context(request, study, predict_merger_path(study, *banks))
            context["separate_paths"] = list(
                zip(banks, get_stored_paths(study, banks), strict=True)
            )
        except FinBinsError as error:
            form.add_error(None, str(error))
    return render_page(request, "banks/merger.html", "What-if merger", **context)


def list_moves(request: HttpRequest) -> HttpResponse:
    """List the current study's pending moves, or with `?ruled` all rulings. A POST rules on one."""
    study = Study.objects.get_current()
    if request.method == "POST":
        try:
            move = _submit_ruling(request, study)
            messages.success(request, f"The move of {move.bank} in {move.year} is {move.status}.")
        except FinBinsError as error:
            messages.error(request, str(error))
        return redirect(request.get_full_path())
    shows_rulings = "ruled" in request.GET
    moves = Move.objects.filter(study=study, ruling=None).order_by("-year", "-confidence", "pk")
    if shows_rulings:
        moves = Move.objects.exclude(ruling=None).order_by("-ruled_at")
    page = Paginator(moves, _PAGE_SIZE).get_page(request.GET.get("page"))
    return render_page(
        request,
        "banks/move_list.html",
        "Moves between business models",
        study=study,
        page=page,
        moves=_attach_cluster_names(page.object_list),
        cluster_names=study.get_cluster_names() if study else {},
        shows_rulings=shows_rulings,
    )


def _submit_ruling(request: HttpRequest, study: Study | None) -> Move:
    user, form = require_permission(request, "banks.change_move"), MoveRulingForm(request.POST)
    if not form.is_valid():
        raise InvalidInputError(
            "Choose a business model, and keep the reason under 2,000 characters."
        )
    data = form.cleaned_data
    move = Move.objects.filter(study=study, pk=data["move"], to_cluster=data["to_cluster"]).first()
    if not move:
        raise ConflictError("The filings or the study have changed, and this move no longer holds.")
    return record_ruling(move=move, cluster=data["cluster"], reason=data["reason"], user=user)


def _get_selected_study(request: HttpRequest) -> Study | None:
    """Return the study in `?study=`, or else the current study, or else the latest draft."""
    studies = Study.objects.defer_artifact()
    if study_id := BankFilterForm(request.GET).get_filters()["study"]:
        return get_object_or_404(studies, pk=study_id)
    return studies.get_current() or studies.order_by("pk").last()


def _attach_cluster_names(queryset: Any) -> list[Any]:
    """Return the moves, each with `from_name`, `to_name` and `ruling_name`."""
    moves = list(queryset.select_related("bank", "ruled_by"))
    studies = Study.objects.filter(pk__in={move.study_id for move in moves}).only("pk")
    names_by_study = {study.pk: study.get_cluster_names() for study in studies}
    for move in moves:
        move.from_name, move.to_name, move.ruling_name = map(
            names_by_study[move.study_id].get, (move.from_cluster, move.to_cluster, move.ruling)
        )
    return moves


def _build_path_context(request: HttpRequest, study: Study, path: BankPath) -> dict[str, Any]:
    """Describe the step of `path` in `?year=`, by default the latest."""
    year = BankFilterForm(request.GET).get_filters()["year"]
    step = next((step for step in path.steps if step.year == year), path.latest)
    if not step:
        return {"path": path}
    percentiles = compute_percentiles(study, step)
    medians = study.summary["clusters"][step.cluster - 1]["medians"] if step.cluster else {}
    variables = [
        {
            "label": label,
            "denominator": "income" if name in INCOME else "assets",
            "percentile": percentiles[name],
            "value": step.variables[name],
            "median": medians.get(name),
        }
        for name, label in LABELS.items()
    ]
    missing_labels = [LABELS[name] for name in step.missing]
    return {"path": path, "step": step, "variables": variables, "missing_labels": missing_labels}
