"""What the review views share: workbench rendering, error pages and keyset pagination."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse

from finbins_web.core.exceptions import ConflictError, FinBinsError
from finbins_web.core.views import get_request_user, render_page
from finbins_web.register.models import Scheme
from finbins_web.review.forms import MAX_SEARCH_LENGTH
from finbins_web.review.search import search_codes
from finbins_web.review.selectors.audits import is_firm_hidden

PAGE_SIZE = 50
# The workbench's script sets this header, and finds it echoed unless it got a login or error page.
_PARTIAL_HEADER = "X-Partial"

type View = Callable[..., HttpResponse]


@dataclass(frozen=True)
class KeysetPage:
    """One page of a list. `next_after` is the id after which the next page starts, if any."""

    rows: list[Any]
    next_after: int | None


def paginate_rows(queryset: QuerySet[Any]) -> KeysetPage:
    """Return the first `PAGE_SIZE` rows of `queryset`, without counting the rest."""
    rows = list(queryset[: PAGE_SIZE + 1])
    return KeysetPage(rows[:PAGE_SIZE], rows[PAGE_SIZE - 1].pk if len(rows) > PAGE_SIZE else None)


def render_workbench(
    request: HttpRequest,
    template: str,
    title: str,
    scheme: Scheme | None,
    error: FinBinsError | None = None,
    **context: Any,
) -> HttpResponse:
    """Render a whole page, or only the fragment that the workbench's script swaps in.

    With `error`, the status is 409. The submitted input is shown again, with its matching codes.
    """
    submitted = request.POST or request.GET
    search_text = submitted.get("code", "")[:MAX_SEARCH_LENGTH]
    matches = search_codes(scheme, search_text) if scheme and search_text else None
    context |= {"scheme": scheme, "error": error, "submitted": submitted, "matches": matches}
    status = 409 if error else 200
    if _PARTIAL_HEADER not in request.headers:
        context["base_template"] = "review/workbench.html"
        return render_page(request, template, title, status, **context)
    context |= {"title": title, "base_template": "review/workbench_partial.html"}
    headers = {_PARTIAL_HEADER: "true"}
    return TemplateResponse(request, template, context, status=status, headers=headers)


def catch_errors(view: View) -> View:
    """Decorate `view` so that a `FinBinsError` which it does not handle becomes an error page."""

    @wraps(view)
    def call_view(request: HttpRequest, **kwargs: Any) -> HttpResponse:
        try:
            return view(request, **kwargs)
        except FinBinsError as error:
            return render_workbench(request, "review/error.html", "Not shown", None, error)

    return call_view


def require_visible_firm(request: HttpRequest, firm_id: int) -> None:
    """Raise `ConflictError` if the request's user is auditing the firm `firm_id`."""
    if is_firm_hidden(firm_id, get_request_user(request)):
        raise ConflictError("You are auditing this firm. It stays hidden until you answer or pass.")
