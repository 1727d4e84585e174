"""The queue, and the workbench on which a coder decides one case at a time."""

from typing import Any

from django.contrib import messages
from django.db.models import Q
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.utils.http import urlencode
from django.views.decorators.http import require_POST

from finbins_web.core.exceptions import FinBinsError
from finbins_web.core.views import get_request_user, render_page, require_permission
from finbins_web.register.models import Code, Firm, Scheme
from finbins_web.review.forms import DecisionForm, ListQueryForm, QueueFilterForm
from finbins_web.review.models import Case
from finbins_web.review.selectors.cases import (
    MAX_DUPLICATE_CASES,
    count_open_cases,
    get_counters,
    get_denial_reason,
    get_duplicate_cases,
    get_last_decision,
    get_queue,
    get_skipped_cases,
)
from finbins_web.review.selectors.firms import (
    describe_change,
    get_categories,
    get_code_changes,
    get_evidence,
    get_figure_table,
)
from finbins_web.review.services.cases import (
    claim_next_case,
    lease_case,
    refer_case,
    skip_case,
    unskip_cases,
)
from finbins_web.review.services.decisions import decide_case, recode_firm, undo_decision
from finbins_web.review.state import FirmState, get_firm_states
from finbins_web.review.views.base import paginate_rows, render_workbench, require_visible_firm

DECIDE_CASES = "review.add_decision"
_MAX_HISTORY_ROWS = 8


def show_queue(request: HttpRequest) -> HttpResponse:
    """List the open cases that match the filters in the query string."""
    scheme = Scheme.get_current()
    form = QueueFilterForm(request.GET, scheme)
    context: dict[str, Any] = {"form": form, "filter_query": _get_filter_query(request)}
    if not scheme:
        return render_page(request, "review/queue.html", "Queue", **context)
    try:
        cases = get_queue(scheme, get_request_user(request), form.get_filters())
        after_id = ListQueryForm(request.GET).get_cleaned_data()["after"]
    except FinBinsError as error:
        return render_page(request, "review/queue.html", "Queue", 400, error=error, **context)
    if after_id and (last_case := Case.objects.filter(pk=after_id).first()):
        priority = last_case.priority
        cases = cases.filter(Q(priority__lt=priority) | Q(pk__gt=after_id), priority__lte=priority)
    page = paginate_rows(cases.select_related("firm", "lease_owner"))
    states = get_firm_states(scheme, [case.firm_id for case in page.rows])
    code_ids = {
        pk for state in states.values() for pk in (state.code_id, state.alternative_code_id)
    }
    codes: dict[Any, Code] = Code.objects.only("code", "title").in_bulk(code_ids - {None})
    rows = []
    for case in page.rows:
        state = states[case.firm_id]
        rows.append((case, codes.get(state.code_id), codes.get(state.alternative_code_id)))
    context |= {"page": page, "rows": rows, "open_count": count_open_cases(get_counters(scheme))}
    return render_page(request, "review/queue.html", "Queue", **context)


def show_next_case(request: HttpRequest) -> HttpResponse:
    """Lease the next case and redirect to it, or say that none is available."""
    user, scheme = get_request_user(request), Scheme.get_current()
    if request.POST.get("action") == "unskip":
        unskip_cases(user=user)
    has_filters = bool(_get_filter_query(request))
    filters = QueueFilterForm(request.GET, scheme).get_filters() if has_filters else None
    if case := claim_next_case(user=user, filters=filters):
        return _redirect_with_filters(request, "case", case.pk)
    context = _get_status_bar_context(request, scheme) if scheme else {}
    context["skipped_count"] = get_skipped_cases(user).count()
    return render_workbench(request, "review/no_case.html", "Review", scheme, **context)


def show_case(request: HttpRequest, case_id: int) -> HttpResponse:
    """Show a case and lease it if possible. A POST decides, skips or refers it."""
    user, error = get_request_user(request), None
    cases = Case.objects.select_related("firm", "scheme", "lease_owner", "referred_by")
    case = get_object_or_404(cases, pk=case_id)
    require_visible_firm(request, case.firm_id)
    if request.method == "POST":
        require_permission(request, DECIDE_CASES)
        try:
            _apply_case_action(request, case)
        except FinBinsError as action_error:
            error = action_error
        else:
            # Always a redirect, so that a reload does not repeat the POST.
            response = show_next_case(request)
            is_redirect = response.status_code == 302
            return response if is_redirect else _redirect_with_filters(request, "next-case")
    is_editable = user.has_perm(DECIDE_CASES) and lease_case(case_id=case_id, user=user)
    if error or not is_editable:  # The case may have changed since it was read.
        case = cases.get(pk=case_id)
    context: dict[str, Any] = {"case": case, "is_editable": is_editable}
    duplicates = []
    if is_editable:
        duplicate_cases = get_duplicate_cases(case, user).select_related("firm")
        duplicates = list(duplicate_cases[:MAX_DUPLICATE_CASES])
    else:
        context["denial_reason"] = get_denial_reason(case, user)
    return _render_firm(request, "Review", case.firm, case.scheme, duplicates, error, context)


def show_recode_form(request: HttpRequest, firm_id: int) -> HttpResponse:
    """Show the workbench for any firm. A POST decides its code."""
    firm, scheme = _get_visible_firm_and_scheme(request, firm_id)
    error = None
    if request.method == "POST":
        form = DecisionForm(request.POST)
        try:
            data = form.get_cleaned_data()
            recode_firm(
                firm_id=firm_id,
                scheme=scheme,
                code=form.get_code(scheme),
                user=get_request_user(request),
                reason=data["reason"],
                version_token=data["version_token"],
            )
        except FinBinsError as recode_error:
            error = recode_error
        else:
            return redirect("firm", firm_id)
    return _render_firm(request, "Recode", firm, scheme, [], error, {"is_editable": True})


def show_evidence(request: HttpRequest, firm_id: int) -> HttpResponse:
    """Render the slow part of a case's page, which its script fetches after the rest."""
    firm, scheme = _get_visible_firm_and_scheme(request, firm_id)
    state = get_firm_states(scheme, [firm_id])[firm_id]
    user, selected_code = get_request_user(request), request.GET.get("against")
    return render_workbench(
        request,
        "review/evidence.html",
        f"Evidence on {firm}",
        None,
        firm=firm,
        evidence=get_evidence(firm, scheme, state, user, selected_code),
        figures=get_figure_table(firm),
    )


@require_POST
def submit_undo(request: HttpRequest, decision_id: int) -> HttpResponse:
    """Undo one of the user's decisions, and redirect to where they can decide again."""
    user = get_request_user(request)
    decision = get_object_or_404(user.decisions, pk=decision_id)
    try:
        case = undo_decision(decision_id=decision_id, user=user)
    except FinBinsError as error:
        messages.error(request, str(error))
        return _redirect_with_filters(request, "next-case")
    messages.info(request, "Undone. Decide again.")
    if case:
        return _redirect_with_filters(request, "case", case.pk)
    return redirect("recode", decision.firm_id)


@require_POST
def renew_lease(request: HttpRequest, case_id: int) -> HttpResponse:
    """Respond with 204, or with 409 if the case was taken or closed."""
    is_renewed = lease_case(case_id=case_id, user=get_request_user(request))
    return HttpResponse(status=204 if is_renewed else 409)


def _get_filter_query(request: HttpRequest) -> str:
    """Return the queue's filters as a query string, which every link to another case keeps."""
    names = QueueFilterForm.base_fields
    parameters = {name: request.GET[name] for name in names if request.GET.get(name)}
    return f"?{urlencode(parameters)}" if parameters else ""


def _redirect_with_filters(request: HttpRequest, url_name: str, *args: int) -> HttpResponse:
    return redirect(reverse(url_name, args=args) + _get_filter_query(request))


def _get_visible_firm_and_scheme(request: HttpRequest, firm_id: int) -> tuple[Firm, Scheme]:
    firm, scheme = get_object_or_404(Firm, pk=firm_id), Scheme.get_current()
    if not scheme:
        raise Http404
    require_visible_firm(request, firm_id)
    return firm, scheme


def _apply_case_action(request: HttpRequest, case: Case) -> None:
    user, form = get_request_user(request), DecisionForm(request.POST)
    data = form.get_cleaned_data()
    if data["action"] == "skip":
        skip_case(case_id=case.pk, user=user)
        messages.info(request, "Skipped.")
    elif data["action"] == "refer":
        refer_case(case_id=case.pk, user=user, note=data["reason"])
        messages.info(request, f"Referred {case.firm} to a supervisor.")
    else:
        tokens = form.get_duplicate_tokens()
        decision = decide_case(
            case_id=case.pk,
            code=form.get_code(case.scheme),
            user=user,
            reason=data["reason"],
            version_token=data["version_token"],
            duplicate_tokens=tokens,
        )
        if tokens and (stale_count := len(tokens) - decision.duplicate_decisions.count()):
            message = f"{stale_count} of the others had changed or been taken: left out."
            messages.warning(request, message)


def _render_firm(
    request: HttpRequest,
    title: str,
    firm: Firm,
    scheme: Scheme,
    duplicates: list[Case],
    error: FinBinsError | None,
    context: dict[str, Any],
) -> HttpResponse:
    states = get_firm_states(scheme, [firm.pk, *(case.firm_id for case in duplicates)])
    predecessor_codings = firm.codings.filter(scheme=scheme.predecessor_id).select_related("code")
    changes = get_code_changes().filter(firm=firm)[:_MAX_HISTORY_ROWS]
    context |= _get_status_bar_context(request, scheme) | _get_code_context(states[firm.pk])
    context |= {
        "firm": firm,
        "state": states[firm.pk],
        "categories": get_categories(firm),
        "predecessor_coding": predecessor_codings.first(),
        "history": [describe_change(change) for change in changes],
        "duplicates": duplicates,
        "duplicate_tokens": " ".join(
            f"{case.pk}={states[case.firm_id].version_token}" for case in duplicates
        ),
    }
    return render_workbench(request, "review/case.html", title, scheme, error, **context)


def _get_status_bar_context(request: HttpRequest, scheme: Scheme) -> dict[str, Any]:
    return {
        "last_decision": get_last_decision(get_request_user(request)),
        "open_count": count_open_cases(get_counters(scheme)),
        "filter_query": _get_filter_query(request),
    }


def _get_code_context(state: FirmState) -> dict[str, Any]:
    conflicting_id = state.recorded_code_id if state.is_disputed else None
    code_ids = [pk for pk in (state.code_id, conflicting_id, *state.suggested_code_ids) if pk]
    codes: dict[Any, Code] = Code.objects.select_related("parent").in_bulk(code_ids)
    suggested_codes = [codes[pk] for pk in state.suggested_code_ids]
    return {
        "current_code": codes.get(state.code_id),
        "conflicting_code": codes.get(conflicting_id),
        "alternative_code": codes.get(state.alternative_code_id),
        "suggestions": list(zip(suggested_codes, state.probabilities, strict=True)),
        "codes_with_notes": [
            codes[pk]
            for pk in dict.fromkeys(code_ids)
            if codes[pk].notes or codes[pk].includes or codes[pk].excludes
        ],
    }
