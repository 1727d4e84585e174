"""Blind audits for coders, and their sampling and settlement for supervisors."""

from typing import Any

from django.contrib import messages
from django.db.models import Exists, OuterRef, Prefetch
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.http import require_POST

from finbins_web.core.exceptions import FinBinsError
from finbins_web.core.views import get_request_user, render_page, require_permission
from finbins_web.register.models import Coding, Scheme
from finbins_web.review.forms import AuditSampleForm, DecisionForm, ListQueryForm
from finbins_web.review.models import Answer, Audit
from finbins_web.review.selectors.audits import get_audit_summary, get_hidden_firms
from finbins_web.review.selectors.firms import get_categories, get_figure_table
from finbins_web.review.services.audits import (
    answer_audit,
    claim_audit,
    draw_audits,
    renew_audit_lease,
    settle_audit,
    skip_audit,
)
from finbins_web.review.views.base import paginate_rows, render_workbench

MANAGE_AUDITS = "review.change_audit"


def show_next_audit(request: HttpRequest) -> HttpResponse:
    """Lease the next audit and redirect to it, or say that none is available."""
    if audit := claim_audit(user=get_request_user(request)):
        return redirect("audit", audit.pk)
    return render_workbench(request, "review/no_audit.html", "Blind audit", None)


def show_audit(request: HttpRequest, audit_id: int) -> HttpResponse:
    """Show an audit to the coder who leased it. A POST answers or skips it."""
    user, error = get_request_user(request), None
    audit = get_object_or_404(Audit.objects.select_related("firm", "scheme"), pk=audit_id)
    if request.method == "POST":
        form = DecisionForm(request.POST)
        try:
            data = form.get_cleaned_data()
            if data["action"] == "skip":
                skip_audit(audit_id=audit_id, user=user)
            else:
                code = form.get_code(audit.scheme)
                answer_audit(audit_id=audit_id, code=code, user=user, reason=data["reason"])
                messages.info(request, f"Answered {code or 'uncodable'} for {audit.firm}.")
            return redirect("next-audit")
        except FinBinsError as answer_error:
            error = answer_error
    is_editable = renew_audit_lease(audit_id=audit_id, user=user)
    # Coders must not browse the sample, because they could look its firms up beforehand.
    if not is_editable and user.pk not in audit.skipped_by:
        return redirect("next-audit")
    return _render_audit(request, "Blind audit", audit, error, is_editable=is_editable)


@require_POST
def renew_lease(request: HttpRequest, audit_id: int) -> HttpResponse:
    """Respond with 204, or with 409 if the audit is no longer leased to the user."""
    is_renewed = renew_audit_lease(audit_id=audit_id, user=get_request_user(request))
    return HttpResponse(status=204 if is_renewed else 409)


def show_settlement_form(request: HttpRequest, audit_id: int) -> HttpResponse:
    """Show an audit with its answers. A POST settles it."""
    audits = Audit.objects.filter(answered_at__isnull=False).select_related("firm", "scheme")
    audit, error = get_object_or_404(audits, pk=audit_id), None
    if request.method == "POST":
        try:
            code = DecisionForm(request.POST).get_code(audit.scheme)
            settle_audit(audit_id=audit_id, code=code, user=get_request_user(request))
            return redirect("audits")
        except FinBinsError as settle_error:
            error = settle_error
            audit.refresh_from_db()
    answers = audit.answers.select_related("code", "created_by").order_by("pk")
    return _render_audit(
        request, "Settle an audit", audit, error, answers=answers, is_editable=not audit.settled_at
    )


def list_audits(request: HttpRequest) -> HttpResponse:
    """Show the audited accuracy, the disagreements and the wrong codes. A POST draws a sample."""
    scheme, form = Scheme.get_current(), AuditSampleForm(request.POST or None)
    if form.is_bound:
        require_permission(request, MANAGE_AUDITS)
    if scheme and form.is_valid():
        count = draw_audits(
            scheme=scheme,
            count=form.cleaned_data["count"],
            coder_count=2 if form.cleaned_data["two_coders"] else 1,
            automatic_only=form.cleaned_data["automatic_only"],
        )
        messages.success(request, f"Firms drawn: {count:,}. Coders find them under Blind audit.")
        return redirect("audits")
    audits = (
        Audit.objects.filter(scheme=scheme)
        .exclude(firm__in=get_hidden_firms(get_request_user(request)))
        .select_related("firm", "code", "final_code")
    )
    answers = Answer.objects.select_related("code", "created_by").order_by("pk")
    disputed_audits = audits.filter_disputed().prefetch_related(Prefetch("answers", answers))
    is_corrected = Exists(Coding.objects.filter(firm=OuterRef("firm"), code=OuterRef("final_code")))
    failed_audits = audits.filter(is_code_correct=False).annotate(is_corrected=is_corrected)
    if after_id := ListQueryForm(request.GET).get_cleaned_data()["after"]:
        failed_audits = failed_audits.filter(pk__lt=after_id)
    return render_page(
        request,
        "review/audits.html",
        "Audits",
        form=form,
        summary=get_audit_summary(scheme),
        disputed_audits=paginate_rows(disputed_audits.order_by("pk")).rows,
        page=paginate_rows(failed_audits.order_by("-pk")),
    )


def _render_audit(
    request: HttpRequest, title: str, audit: Audit, error: FinBinsError | None, **context: Any
) -> HttpResponse:
    """The template receives the firm's own data but not `audit`, so it has no code to leak."""
    context |= {
        "audit_id": audit.pk,
        "firm": audit.firm,
        "categories": get_categories(audit.firm, blind=True),
        "figures": get_figure_table(audit.firm, blind=True),
    }
    return render_workbench(request, "review/audit.html", title, audit.scheme, error, **context)
