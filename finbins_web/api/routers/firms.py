"""Endpoints that suggest codes, and store and read firms and their survey returns."""

from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from ninja import Query, Router

from finbins_web.api import schemas
from finbins_web.api.auth import Bearer, get_request_token
from finbins_web.api.limits import MAX_BATCH_SIZE, MAX_LOAD_SIZE
from finbins_web.api.problems import ApiError, get_first_or_404
from finbins_web.api.results import FirmResult, load_results, redact_results
from finbins_web.api.routers.changes import HistoryOut, serialize_changes
from finbins_web.api.routers.jobs import JobOut, create_job_response
from finbins_web.api.schemas import describe_request_body
from finbins_web.api.serialization import create_json_response, parse_json, read_body
from finbins_web.api.services import RequestFingerprint, submit_batch
from finbins_web.api.suggestions import compute_suggestions
from finbins_web.api.validation import (
    ValidatedBatch,
    get_item_list,
    normalize_reference,
    validate_items,
)
from finbins_web.jobs.models import Job
from finbins_web.register.models import UNDATED, Feature, Firm, Scheme
from finbins_web.register.schemes import get_code_type, select_scheme
from finbins_web.tables.errors import quote_text

router = Router(tags=["firms"])

_WRITE_AUTH = Bearer("write")
_RESULTS_OR_JOB = {200: schemas.ResultListOut, 202: JobOut}
# The columns of `Firm` that a stored firm has in addition to its result.
_EXTRA_FIELDS = [
    name for name in schemas.FirmOut.model_fields if name not in schemas.FirmStateOut.model_fields
]


@router.post(
    "/suggestions",
    auth=Bearer("suggest"),
    response=schemas.ResultListOut,
    openapi_extra=describe_request_body(schemas.SuggestionRequestIn, is_stored=False),
    operation_id="suggest_codes",
)
def suggest_codes(request: HttpRequest) -> HttpResponse:
    """What up to 1,000 firms would get if they were new to the register. Nothing is stored."""
    return create_json_response({"results": compute_suggestions(parse_json(read_body(request)))})


@router.post(
    "/firms",
    auth=_WRITE_AUTH,
    response=_RESULTS_OR_JOB,
    openapi_extra=describe_request_body(schemas.FirmListIn),
    operation_id="submit_firms",
)
def submit_firms(request: HttpRequest) -> HttpResponse:
    """Add or update firms, and code them. More than 1,000 are stored at once and coded by a job."""
    body, scheme = read_body(request), select_scheme(name=None)
    items = get_item_list(parse_json(body), "firms", MAX_LOAD_SIZE)
    batch = validate_items(items, get_code_type(scheme))
    return _submit_and_respond(request, body, batch, scheme)


@router.post(
    "/returns",
    auth=_WRITE_AUTH,
    response=_RESULTS_OR_JOB,
    openapi_extra=describe_request_body(schemas.ReturnListIn),
    operation_id="submit_returns",
)
def submit_returns(request: HttpRequest) -> HttpResponse:
    """Add or revise survey returns, and code their firms again. It adds no firm."""
    body, scheme = read_body(request), select_scheme(name=None)
    items = get_item_list(parse_json(body), "returns", MAX_LOAD_SIZE)
    batch = validate_items(items, get_code_type(scheme), schemas.ReturnIn)
    firms = Firm.objects.filter(reference__in=batch.rows["firm_id"].to_list())
    known_references = set(firms.values_list("reference", flat=True))
    error = ApiError.from_field_errors(("firm_id", "the register has no such firm"))
    batch = batch.reject_items(
        {
            index: error
            for index, firm_id in enumerate(batch.references)
            if firm_id not in known_references
        }
    )
    return _submit_and_respond(request, body, batch, scheme)


@router.get("/firms", response=schemas.FirmListOut, operation_id="list_firms")
def list_firms(
    request: HttpRequest, after: str = "", limit: int = Query(100, ge=1, le=MAX_BATCH_SIZE)
) -> HttpResponse:
    """The register's firms, in order of id."""
    firms = _serialize_firms(Firm.objects.filter(reference__gt=after).order_by("reference")[:limit])
    next_reference = firms[-1]["firm_id"] if len(firms) == limit else None
    return create_json_response({"firms": firms, "next": next_reference})


# An id may contain slashes, so the longer paths come first. If an id ends in such a suffix, its
# path returns that firm.
@router.get("/firms/{path:firm_id}/history", response=HistoryOut, operation_id="read_history")
def read_history(request: HttpRequest, firm_id: str) -> Any:
    """Every change of a firm's code, oldest first."""
    if firms := _serialize_firms(_filter_by_reference(f"{firm_id}/history")):
        return create_json_response(firms[0])
    return {"history": serialize_changes(_get_firm(firm_id).history.order_by("id"))}


@router.get(
    "/firms/{path:firm_id}/returns", response=schemas.ReturnListOut, operation_id="read_returns"
)
def read_returns(request: HttpRequest, firm_id: str) -> Any:
    """A firm's current survey returns, oldest first."""
    if firms := _serialize_firms(_filter_by_reference(f"{firm_id}/returns")):
        return create_json_response(firms[0])
    current_returns = _get_firm(firm_id).returns.filter(superseded_at=None).order_by("period")
    figure_ids = {
        figure_id for survey_return in current_returns for figure_id in survey_return.figure_ids
    }
    names = dict(Feature.objects.filter(pk__in=figure_ids).values_list("pk", "name"))
    returns = [
        {
            "period": None if survey_return.period == UNDATED else survey_return.period,
            "form_type": survey_return.form or None,
            "figures": dict(
                zip(map(names.get, survey_return.figure_ids), survey_return.amounts, strict=True)
            ),
            "received_at": survey_return.received_at,
        }
        for survey_return in current_returns
    ]
    return {"returns": returns}


@router.get("/firms/{path:firm_id}", response=schemas.FirmOut, operation_id="read_firm")
def read_firm(request: HttpRequest, firm_id: str) -> HttpResponse:
    """A firm, with its code and suggestions."""
    if not (firms := _serialize_firms(_filter_by_reference(firm_id))):
        raise ApiError(404, f"There is no firm {quote_text(firm_id)}.")
    return create_json_response(firms[0])


@router.patch(
    "/firms/{path:firm_id}",
    auth=_WRITE_AUTH,
    response=schemas.ResultOut | schemas.RedactedResultOut,
    openapi_extra=describe_request_body(schemas.FirmUpdateIn),
    operation_id="update_firm",
)
def update_firm(request: HttpRequest, firm_id: str) -> HttpResponse:
    """Change some of a stored firm's fields, and code it again."""
    body, scheme = read_body(request), select_scheme(name=None)
    update, reference = parse_json(body), _get_firm(firm_id).reference
    if type(update) is not dict:
        raise ApiError.from_field_errors(("", "Send the fields to change, as an object"))
    if str(update.get("firm_id", reference)) != reference:
        raise ApiError.from_field_errors(("firm_id", "a firm's id cannot be changed"))
    batch = validate_items([update | {"firm_id": reference}], get_code_type(scheme))
    if batch.errors:
        raise batch.errors[0]
    results = submit_batch(
        batch=batch, scheme=scheme, fingerprint=RequestFingerprint.from_request(request, body)
    )
    assert isinstance(results, list)
    return create_json_response(redact_results(get_request_token(request), results)[0])


def _submit_and_respond(
    request: HttpRequest, body: bytes, batch: ValidatedBatch, scheme: Scheme
) -> HttpResponse:
    fingerprint = RequestFingerprint.from_request(request, body)
    outcome = submit_batch(batch=batch, scheme=scheme, fingerprint=fingerprint)
    if isinstance(outcome, Job):
        return create_job_response(request, outcome)
    return create_json_response({"results": redact_results(get_request_token(request), outcome)})


def _filter_by_reference(firm_id: str) -> QuerySet[Firm]:
    return Firm.objects.filter(reference=normalize_reference(firm_id))


def _get_firm(firm_id: str) -> Firm:
    return get_first_or_404(
        _filter_by_reference(firm_id).only("reference"), f"firm {quote_text(firm_id)}"
    )


def _serialize_firms(firms: QuerySet[Firm]) -> list[FirmResult]:
    fields_by_reference = {
        firm.pop("reference"): firm for firm in firms.values("reference", *_EXTRA_FIELDS)
    }
    results = (
        load_results(select_scheme(name=None), list(fields_by_reference))
        if fields_by_reference
        else {}
    )
    return [
        results[reference]
        | {name: None if value == "" else value for name, value in fields.items()}
        for reference, fields in fields_by_reference.items()
    ]
