"""Read-only pages of the register: its firms, its history and its codes."""

from typing import Any

from django.db.models import Exists, OuterRef
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.template.response import TemplateResponse

from finbins_web.core.views import get_request_user, render_page
from finbins_web.register.models import Coding, Firm, Scheme
from finbins_web.review.forms import ListQueryForm
from finbins_web.review.models import Case
from finbins_web.review.search import (
    CodeMatch,
    build_firm_search_condition,
    get_subtree_ids,
    parse_code,
    search_codes,
)
from finbins_web.review.selectors.audits import get_hidden_firms
from finbins_web.review.selectors.cases import get_last_decision
from finbins_web.review.selectors.firms import (
    describe_change,
    get_categories,
    get_code_changes,
    get_figure_table,
    get_timeline,
)
from finbins_web.review.views.base import PAGE_SIZE, paginate_rows, require_visible_firm
from finbins_web.scoring.models import ModelVersion


def list_firms(request: HttpRequest) -> HttpResponse:
    """List the firms that match the search text `q` and lie under `code`."""
    query, scheme = ListQueryForm(request.GET).get_cleaned_data(), Scheme.get_current()
    text, after_id = query["q"], query["after"] or 0
    codings = Coding.objects.filter(scheme=scheme)
    visible_firms = Firm.objects.exclude(pk__in=get_hidden_firms(get_request_user(request)))
    firms = visible_firms.filter(pk__gt=after_id)
    code = parse_code(scheme, query["code"]) if scheme and query["code"] else None
    if code:
        subtree_codings = codings.filter(firm=OuterRef("pk"), code__in=get_subtree_ids(code))
        firms = firms.filter(Exists(subtree_codings))
    if text:
        # One more row for the next page's link, and one in case an audit hides a firm.
        limit = None if code else PAGE_SIZE + 2
        firms = firms.filter(
            build_firm_search_condition(text, "register_firm.id", after_id=after_id, limit=limit)
        )
    page = paginate_rows(firms.order_by("pk"))
    exact_matches = list(visible_firms.filter(reference=text)) if text and not after_id else []
    listed_firms = list(dict.fromkeys([*exact_matches, *page.rows]))
    listed_codings = codings.filter(firm__in=listed_firms).select_related("code")
    codings_by_firm = {coding.firm_id: coding for coding in listed_codings}
    rows = [(firm, codings_by_firm.get(firm.pk)) for firm in listed_firms]
    return render_page(
        request, "review/firms.html", "Firms", rows=rows, page=page, query=query, code=code
    )


def show_firm(request: HttpRequest, firm_id: int) -> HttpResponse:
    """Show a firm's data, its code in each scheme, and its timeline."""
    firm = get_object_or_404(Firm, pk=firm_id)
    require_visible_firm(request, firm_id)
    codings = firm.codings.select_related("scheme", "code", "recorded")
    last_decision = get_last_decision(get_request_user(request))
    return render_page(
        request,
        "review/firm.html",
        "Firm",
        firm=firm,
        codings=codings.order_by("-scheme__is_current"),
        case=Case.objects.open().filter(firm=firm, scheme__is_current=True).first(),
        last_decision=last_decision if last_decision and last_decision.firm_id == firm_id else None,
        categories=get_categories(firm),
        figures=get_figure_table(firm),
        timeline=get_timeline(firm),
    )


def list_code_changes(request: HttpRequest) -> HttpResponse:
    """List the register's history, newest first."""
    hidden_firms = get_hidden_firms(get_request_user(request))
    changes = get_code_changes().exclude(firm__in=hidden_firms).select_related("firm")
    if after_id := ListQueryForm(request.GET).get_cleaned_data()["after"]:
        changes = changes.filter(pk__lt=after_id)
    page = paginate_rows(changes)
    rows = [(change.firm, describe_change(change)) for change in page.rows]
    return render_page(request, "review/history.html", "History", page=page, rows=rows)


def list_codes(request: HttpRequest) -> HttpResponse:
    """Search or browse the current scheme."""
    return render_page(request, "review/codes.html", "Codes", **_get_code_list_context(request))


def list_code_matches(request: HttpRequest) -> HttpResponse:
    """Render the result of `list_codes` as the fragment under the workbench's search box."""
    context = _get_code_list_context(request)
    return TemplateResponse(request, "review/parts/code_matches.html", context)


def _get_code_list_context(request: HttpRequest) -> dict[str, Any]:
    """Select the codes that match `q`, or else the children of `code`, or else the top level."""
    query, scheme = ListQueryForm(request.GET).get_cleaned_data(), Scheme.get_current()
    if not scheme:
        return {}
    if text := query["q"]:
        # An auditor could search for the firm's description, and so learn the model's prediction.
        is_auditing = get_hidden_firms(get_request_user(request)).exists()
        version = None if is_auditing else ModelVersion.get_live(scheme)
        return {"scheme": scheme, "q": text, "matches": search_codes(scheme, text, version)}
    path = [parse_code(scheme, query["code"])] if query["code"] else []
    while path and path[0].parent:
        path.insert(0, path[0].parent)
    parent = path[-1] if path else None
    children = scheme.codes.filter(parent=parent, retired=False)
    matches = [CodeMatch(code) for code in sorted(children, key=lambda code: code.non_trading)]
    return {"scheme": scheme, "parent": parent, "path": path, "matches": matches}
