"""Pages for imports, exports, changes of scheme and doubtful links to the regulator's entries."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from django.contrib import messages
from django.core.files.uploadedfile import UploadedFile
from django.db.models import QuerySet
from django.http import FileResponse, HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse

from finbins_web.core.exceptions import FinBinsError
from finbins_web.core.views import get_request_user, render_page
from finbins_web.jobs.models import Job
from finbins_web.lifecycle.services import start_scoring
from finbins_web.pipeline.exporters import write_export
from finbins_web.pipeline.formatting import describe_import
from finbins_web.pipeline.forms import ExportForm, ImportForm, RecodeForm
from finbins_web.pipeline.scheme_change import prepare_recoding
from finbins_web.pipeline.services import start_import, start_recoding
from finbins_web.pipeline.tasks import ImportJob
from finbins_web.register.models import Firm, RegulatorEntry, Scheme
from finbins_web.register.schemes import get_or_create_scheme
from finbins_web.register.services.regulator import decide_link
from finbins_web.tables.models import Upload
from finbins_web.tables.options import ReadOptions, split_names

_MAX_RECENT_IMPORTS = 10
_MAX_ID_DIGITS = 18  # More could overflow a bigint.


def upload_file(request: HttpRequest) -> HttpResponse:
    """Show the import form and the recent imports. A valid POST starts an import."""
    form = ImportForm(request.POST or None, request.FILES or None)
    if form.is_valid():
        data = form.cleaned_data
        try:
            job = start_import(
                kind=data["kind"],
                file=data["file"],
                name=data["file"].name,
                options=ReadOptions.from_options(data),
                scheme=data["code_list"].name if data["code_list"] else data["scheme"],
                code_list=data["code_list"],
                use=split_names(data["use"]),
                follow_up="train",
                user=get_request_user(request),
            )
            return redirect("imported", job.pk)
        except FinBinsError as error:
            form.add_error(None, str(error))
    jobs = Job.objects.filter(kind=ImportJob.kind).order_by("-pk")[:_MAX_RECENT_IMPORTS]
    return render_page(
        request, "pipeline/upload.html", "Import a file", form=form, recent_jobs=jobs
    )


def show_import(request: HttpRequest, job_id: int) -> HttpResponse:
    """Show an import's progress or report. After a failure, offer its form again."""
    job = get_object_or_404(Job, pk=job_id, kind=ImportJob.kind)
    name = job.arguments["name"]
    lines = list(describe_import(name, job.result)) if job.result else []
    form, title = ImportForm.from_job_arguments(job.arguments), f"Import of {name}"
    return render_page(request, "pipeline/imported.html", title, job=job, lines=lines, form=form)


def download_bad_rows(request: HttpRequest, job_id: int) -> HttpResponseBase:
    """Download the rows that an import skipped, each with its cause."""
    job = get_object_or_404(Job, pk=job_id, kind=ImportJob.kind)
    upload = get_object_or_404(Upload, pk=(job.result or {}).get("bad_rows"))
    with upload.write_temporary_file() as path:
        return _stream_temporary_file(path, upload.name)


def export_register(request: HttpRequest) -> HttpResponseBase:
    """Show the export form, or download the file that its query parameters select."""
    form = ExportForm(request.GET or None)
    if form.is_valid():
        data = form.cleaned_data
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / f"register.{data['format']}"
            try:
                write_export(path, scheme=data["scheme"], as_of=data["as_of"], since=data["since"])
                return _stream_temporary_file(path, path.name)
            except FinBinsError as error:
                form.add_error(None, str(error))
    return render_page(request, "pipeline/export.html", "Export", form=form)


def _stream_temporary_file(path: Path, filename: str) -> FileResponse:
    """Open `path` now, so that the response can read it after it has been deleted."""
    return FileResponse(path.open("rb"), as_attachment=True, filename=filename)


def recode_register(request: HttpRequest) -> HttpResponse:
    """Preview a change of scheme, and start it once `confirm` is posted."""
    form, preview = RecodeForm(request.POST or None, request.FILES or None), None
    try:
        if form.is_valid():
            data = form.cleaned_data
            with (
                _write_temporary_file(data["code_list"]) as code_list,
                _write_temporary_file(data["table"]) as table,
            ):
                name = code_list.name if code_list else data["scheme"]
                new_scheme = get_or_create_scheme(name, code_list)
                if "confirm" in request.POST:
                    job = start_recoding(new_scheme=new_scheme, user=get_request_user(request))
                    return redirect("admin:jobs_job_change", job.pk)
                preview = prepare_recoding(new_scheme=new_scheme, table=table)
    except FinBinsError as error:
        form.add_error(None, str(error))
    context: dict[str, Any] = {
        "form": form,
        "preview": preview,
        "current_scheme": Scheme.get_current(),
    }
    return render_page(request, "pipeline/recode.html", "Change the scheme", **context)


@contextmanager
def _write_temporary_file(file: UploadedFile | None) -> Iterator[Path | None]:
    if not file:
        yield None
        return
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / str(file.name)
        with path.open("wb") as output:
            output.writelines(file.chunks())
        yield path


def show_next_link(request: HttpRequest) -> HttpResponse:
    """Redirect to the first doubtful entry whose id exceeds `after`, wrapping around."""
    after = request.GET.get("after", "")
    entries = _get_doubtful_entries()
    later = entries.filter(pk__gt=after[:_MAX_ID_DIGITS]) if after.isdecimal() else entries
    if entry := later.first() or entries.first():
        return redirect("link", entry.pk)
    return render_page(request, "pipeline/link.html", "Doubtful links")


def review_link(request: HttpRequest, entry_id: int) -> HttpResponse:
    """Show an entry's candidate firms. A POST links it to the firm `reference`, or to none."""
    entry = get_object_or_404(RegulatorEntry, pk=entry_id)
    if request.method == "POST":
        user = get_request_user(request)
        reference = request.POST.get("reference", "").replace("\0", "").strip() or None
        try:
            decide_link(entry_id=entry.pk, reference=reference, user=user)
            start_scoring(user=user)
            return redirect(reverse("doubtful-links", query={"after": entry.pk}))
        except FinBinsError as error:
            messages.error(request, str(error))
    firm_ids = [entry.firm_id] if entry.firm_id else entry.candidates
    firms = Firm.objects.in_bulk(firm_ids)
    return render_page(
        request,
        "pipeline/link.html",
        "Which firm is this?",
        entry=entry,
        firms=[firms[firm_id] for firm_id in firm_ids],
        doubtful_count=_get_doubtful_entries().count(),
    )


def _get_doubtful_entries() -> QuerySet[RegulatorEntry]:
    return RegulatorEntry.objects.exclude(candidates=[]).order_by("pk")
