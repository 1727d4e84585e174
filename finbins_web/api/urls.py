"""The API with its routers and docs, and the URLs /healthz and /metrics."""

from functools import wraps
from typing import Any

from django.contrib import admin
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import URLPattern, include, path, re_path
from django.views.decorators.csrf import csrf_exempt
from ninja import NinjaAPI, Swagger
from ninja.errors import HttpError, ValidationError
from ninja.openapi.schema import OpenAPISchema

from finbins_web.api import schemas
from finbins_web.api.auth import SCOPES, Bearer, View, require_token
from finbins_web.api.metrics import export_metrics
from finbins_web.api.problems import ApiError, handle_exception
from finbins_web.api.routers import banks, changes, codes, firms, jobs, searches
from finbins_web.api.serialization import JsonCodec, create_json_response
from finbins_web.core.sql import fetch_rows

_DESCRIPTION = """Make a token with `finbins token NAME`, and give it under **Authorize**. A program
sends it in the header `Authorization: Bearer TOKEN`. In a list of firms, an invalid one gets the
`status` `error` while the rest go through, so check each result as well as the HTTP status."""


class FinBinsApi(NinjaAPI):
    def get_openapi_schema(self, **options: Any) -> OpenAPISchema:  # type: ignore[override]
        return schemas.complete_openapi_document(super().get_openapi_schema(**options))


def _require_login_or_token(view: View) -> View:
    """Guard the docs: a browser is sent to the admin's login, and a program needs any token."""
    session_view, token_view = admin.site.admin_view(view), require_token(*SCOPES)(view)

    @wraps(view)
    def call_view(request: HttpRequest, **kwargs: Any) -> HttpResponse:
        is_page = not request.path.endswith(".json") and "Authorization" not in request.headers
        uses_session = is_page or admin.site.has_permission(request)
        return (session_view if uses_session else token_view)(request, **kwargs)

    return call_view


def _reject_unknown_parameters(endpoint: View) -> View:
    """Otherwise ?status=flagged would be ignored, and all firms would be taken for flagged ones."""

    @wraps(endpoint)
    def call_endpoint(request: HttpRequest, **kwargs: Any) -> HttpResponse:
        if names := [name for name in request.GET if name not in kwargs]:
            raise ApiError.from_field_errors((names[0], "this endpoint has no such parameter"))
        return endpoint(request, **kwargs)

    return call_endpoint


def _convert_method_errors(view: View) -> View:
    """Replace ninja's plain-text 405, which bypasses the exception handlers, with a problem."""

    @wraps(view)
    def call_view(request: HttpRequest, **kwargs: Any) -> HttpResponse:
        response = view(request, **kwargs)
        if response.status_code != 405:
            return response
        methods = response["Allow"]
        error = ApiError(405, f"This endpoint takes {methods}.", headers={"Allow": methods})
        return error.to_response()

    return call_view


@csrf_exempt
def reject_unknown_path(request: HttpRequest) -> HttpResponse:
    """Return a 404 problem for a path under /api that no endpoint matches."""
    has_trailing_slash = request.path.endswith("/") and request.path.count("/") > 3
    hint = "Leave out the slash at the end." if has_trailing_slash else "/api/v1/docs lists them."
    return ApiError(404, f"There is no such endpoint. {hint}").to_response()


@csrf_exempt
def check_health(request: HttpRequest) -> HttpResponse:
    """Return 200 if this process can store a firm, which needs PostgreSQL but not Redis."""
    try:
        fetch_rows("SELECT 1")
    except Exception as error:
        return handle_exception(request, error)
    return create_json_response({"status": "ok"})


api = FinBinsApi(
    title="FinBins API",
    version="1",
    description=_DESCRIPTION,
    urls_namespace="api",
    auth=Bearer("read"),
    parser=JsonCodec(),
    renderer=JsonCodec(),
    docs=Swagger(settings={"validatorUrl": None, "defaultModelsExpandDepth": 0}),
    docs_decorator=_require_login_or_token,  # type: ignore[arg-type]
)
api.add_decorator(_reject_unknown_parameters)
for exception_class in (Exception, Http404, HttpError, ValidationError):
    api.add_exception_handler(exception_class, handle_exception)
for module in (firms, codes, changes, jobs, banks, searches):
    api.add_router("", module.router)

_patterns, _app_name, _namespace = api.urls
for _pattern in _patterns:
    assert isinstance(_pattern, URLPattern)
    if _pattern.name == "api-root":
        _pattern.callback = reject_unknown_path
    else:
        _pattern.callback = _convert_method_errors(_pattern.callback)

urlpatterns = [
    path("api/v1/", include((_patterns, _app_name), _namespace)),
    re_path(r"^api(?:/|$)", reject_unknown_path),
    path("healthz", check_health),
    path("metrics", export_metrics),
]
