"""Endpoints for bank studies, filings and placements."""

import datetime
import math
from typing import Annotated, Any, Literal

import polars as pl
from django.http import HttpRequest, HttpResponse
from ninja import Query, Router
from pydantic import BaseModel, ConfigDict, Field, create_model

from finbins_web.api.admission import retry_on_lock_timeout
from finbins_web.api.auth import Bearer, get_request_token
from finbins_web.api.limits import MAX_FILING_COUNT
from finbins_web.api.problems import ApiError, get_first_or_404
from finbins_web.api.routers.jobs import JobOut, create_job_response
from finbins_web.api.serialization import create_json_response
from finbins_web.banks.importers import BANK_FILE_SCHEMA, normalize_filings
from finbins_web.banks.models import Bank, Study, StudyOptions
from finbins_web.banks.selectors.placements import (
    BankPath,
    PathStep,
    PeerBank,
    compute_percentiles,
    get_inclusion_status,
    get_stored_paths,
    predict_merger_path,
    predict_paths,
)
from finbins_web.banks.selectors.results import build_banks_table, get_study_summary
from finbins_web.banks.services import placements, studies
from finbins_web.features.bank_variables import AMOUNT_COLUMNS
from finbins_web.tables.errors import quote_text
from finbins_web.tables.validation import validate_records

router = Router(tags=["banks"])

_PAGE_SIZE = 1000


class StrictSchema(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


class StudyIn(StrictSchema, title="NewStudy"):
    years: str | None = Field(
        None, examples=["2016-2018"], description="Default: the latest three."
    )
    countries: list[str] = Field([], max_length=300)
    method: Literal["diana", "ward", "consolidated"] = "diana"
    k: int | None = Field(None, description="Default: by the vote.")
    components: int | None = None
    outlier_share: float | None = None
    drop_correlated: float | None = None


class StudyOut(BaseModel, title="StudyInBrief"):
    study: int
    first_year: int
    last_year: int
    created_at: datetime.datetime
    published_at: datetime.datetime | None


class StudyListOut(BaseModel, title="Studies"):
    studies: list[StudyOut]
    in_use: int | None


class BaseFilingIn(StrictSchema):
    bank_id: str
    year: int = Field(ge=1800, le=2100)
    name: str | None = None
    country: str | None = None
    parent_id: str | None = Field(None, description="Empty text says that it has no parent.")
    specialised: bool | None = None


_AMOUNT_FIELDS: dict[str, Any] = dict.fromkeys(AMOUNT_COLUMNS, (float | None, None))
FilingIn: Any = create_model(
    "FilingIn", __base__=BaseFilingIn, __cls_kwargs__={"title": "Filing"}, **_AMOUNT_FIELDS
)


class FilingListIn(StrictSchema, title="Filings"):
    filings: Annotated[list[FilingIn], Field(min_length=1, max_length=MAX_FILING_COUNT)]


class MergerIn(StrictSchema, title="Merger"):
    bank_ids: tuple[str, str]


class BankPathOut(BaseModel, title="Placed"):
    bank_id: str | None
    path: list[PathStep] = Field(description="A placement for each year filed, the latest last.")
    peers: list[PeerBank] = Field(description="The study's nearest banks, in the latest year.")

    @classmethod
    def from_path(cls, bank_id: str | None, path: BankPath, **fields: Any) -> Any:
        return cls(bank_id=bank_id, path=path.steps, peers=path.peers, **fields)


class PlacementsOut(BaseModel, title="Placements"):
    study: int | None
    banks: list[BankPathOut]


class BankOut(BankPathOut, title="BankInFull"):
    study: int
    name: str
    country: str
    status: str = Field(description="clustered, outlier, new, or why else it was left out.")
    reason: str
    percentiles: dict[str, float | None] = Field(description="In its model, in the latest year.")


def _get_study(study_id: int | None) -> Study:
    if study_id is not None:
        return get_first_or_404(
            Study.objects.defer_artifact().filter(pk=study_id), f"bank study {study_id}"
        )
    if not (study := Study.objects.get_current()):
        raise ApiError(409, "No bank study is published. Publish one, or name one with ?study=.")
    return study


def _get_bank(reference: str) -> Bank:
    return get_first_or_404(
        Bank.objects.filter(reference=reference), f"bank {quote_text(reference)}"
    )


def _validate_filings(body: FilingListIn) -> pl.DataFrame:
    """Validate filings by the rules for files. One invalid filing rejects the request."""
    filings = [filing.model_dump() for filing in body.filings]
    columns = {name: [filing[name] for filing in filings] for name in FilingIn.model_fields}
    records = validate_records(columns, BANK_FILE_SCHEMA, len(filings))
    if records.errors:
        raise ApiError.from_field_errors(
            *((f"filings.{error.line}.{error.column}", error.cause) for error in records.errors)
        )
    lines_without_parent_id = [
        index for index, parent_id in enumerate(columns["parent_id"]) if parent_id is None
    ]
    # Null leaves the stored parent unchanged, and normalization turns it into "no parent".
    return normalize_filings(records.rows).with_columns(
        pl.when(~pl.col("line").is_in(lines_without_parent_id)).then("parent_id")
    )


@router.get("/bank-studies", response=StudyListOut, operation_id="list_studies")
def list_studies(request: HttpRequest) -> Any:
    """Studies, newest first, and the id of the one in use."""
    fields = ("first_year", "last_year", "created_at", "published_at")
    rows = Study.objects.order_by("-pk").values("pk", *fields)
    current_study = Study.objects.get_current()
    return {
        "studies": [{"study": row["pk"], **row} for row in rows],
        "in_use": current_study and current_study.pk,
    }


@router.post(
    "/bank-studies", auth=Bearer("jobs"), response={202: JobOut}, operation_id="start_study"
)
def start_study(request: HttpRequest, options: StudyIn) -> HttpResponse:
    """Run a study on the stored filings. The job's result gives its id."""
    return create_job_response(
        request, studies.start_study(options=StudyOptions.from_json(options.model_dump()))
    )


@router.get("/bank-studies/{int:study_id}", response=dict[str, Any], operation_id="read_study")
def read_study(request: HttpRequest, study_id: int) -> HttpResponse:
    """The same as summary.json."""
    return create_json_response(get_study_summary(_get_study(study_id)))


@router.get(
    "/bank-studies/{int:study_id}/banks", response=dict[str, Any], operation_id="list_banks"
)
def list_banks(
    request: HttpRequest, study_id: int, page: int = Query(1, ge=1, le=1_000_000)
) -> HttpResponse:
    """The rows of banks.csv, 1,000 to a page."""
    study = _get_study(study_id)
    members = study.members.order_by("bank__reference")[(page - 1) * _PAGE_SIZE : page * _PAGE_SIZE]
    page_count = math.ceil(study.members.count() / _PAGE_SIZE)
    rows = build_banks_table(study, members).to_dicts()
    return create_json_response({"banks": rows, "page": page, "pages": page_count})


@router.post(
    "/bank-studies/{int:study_id}/publish",
    auth=Bearer("jobs"),
    response={202: JobOut},
    operation_id="publish_study",
)
def publish_study(request: HttpRequest, study_id: int) -> HttpResponse:
    """Place new filings in this study from now on. The job places those already stored."""
    return create_job_response(request, studies.publish_study(study=_get_study(study_id)))


@router.post("/banks", auth=Bearer("write"), response=PlacementsOut, operation_id="submit_filings")
def submit_filings(request: HttpRequest, body: FilingListIn) -> PlacementsOut:
    """Store filings, and place their banks in the published study if there is one.

    Without the scope `read`, each bank's `path` and `peers` are empty.
    """
    rows = _validate_filings(body)
    retry_on_lock_timeout(lambda: placements.store_and_place_filings(filings=rows))
    references, study = rows["bank_id"].unique(maintain_order=True), Study.objects.get_current()
    # A path holds ratios from filings that others stored, and peers name other banks.
    if study and "read" in get_request_token(request).scopes:
        banks = Bank.objects.in_bulk(references.to_list(), field_name="reference")
        bank_paths = get_stored_paths(study, [banks[reference] for reference in references])
    else:
        bank_paths = [BankPath([], [])] * len(references)
    return PlacementsOut(
        study=study.pk if study else None,
        banks=list(map(BankPathOut.from_path, references, bank_paths, strict=True)),
    )


@router.get("/banks/{path:bank_id}", response=BankOut, operation_id="read_bank")
def read_bank(request: HttpRequest, bank_id: str, study: int | None = None) -> BankOut:
    """A bank's path, peers and percentiles, by default in the published study."""
    bank, selected_study = _get_bank(bank_id), _get_study(study)
    [path] = get_stored_paths(selected_study, [bank])
    return BankOut.from_path(
        bank.reference,
        path,
        study=selected_study.pk,
        name=bank.name,
        country=bank.country,
        **get_inclusion_status(selected_study, bank),
        percentiles=compute_percentiles(selected_study, path.latest) if path.latest else {},
    )


@router.post("/bank-placements", response=PlacementsOut, operation_id="place_filings")
def place_filings(
    request: HttpRequest, body: FilingListIn, study: int | None = None
) -> PlacementsOut:
    """Place banks by these filings alone, and store nothing."""
    selected_study = _get_study(study)
    bank_paths = predict_paths(selected_study, _validate_filings(body))
    return PlacementsOut(
        study=selected_study.pk, banks=[BankPathOut.from_path(*item) for item in bank_paths.items()]
    )


@router.post("/bank-mergers", response=PlacementsOut, operation_id="place_merger")
def place_merger(request: HttpRequest, merger: MergerIn, study: int | None = None) -> PlacementsOut:
    """Place two stored banks as if they were one, and store nothing."""
    selected_study = _get_study(study)
    path = predict_merger_path(selected_study, *map(_get_bank, merger.bank_ids))
    return PlacementsOut(study=selected_study.pk, banks=[BankPathOut.from_path(None, path)])
