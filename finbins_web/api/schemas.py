"""Schemas of firms and results, and the completion of the OpenAPI document.

The firm endpoints parse and serialize JSON themselves, for speed; tests check them against these
schemas. A schema's `title` is its public name in OpenAPI, and must not change.
"""

import datetime
from typing import Any, Literal

from ninja.openapi.schema import REF_TEMPLATE, OpenAPISchema
from pydantic import BaseModel, ConfigDict, Field
from pydantic.json_schema import models_json_schema

from finbins_web.api import problems
from finbins_web.api.limits import MAX_BATCH_SIZE, MAX_LOAD_SIZE

_EXAMPLE_FIRM = {
    "firm_id": "49900001234",
    "name": "Harbour Finance Ltd",
    "description": "Lends to small firms against their invoices",
    "period": "2024Q4",
    "figures": {"employees": 12},
}
_EXAMPLE_RETURN = {"firm_id": "49900001234", "period": "2025Q1", "figures": {"loans": 5200}}
_UPDATE_DESCRIPTION = "A field that is omitted, null or empty keeps its stored value."


class FirmUpdateIn(BaseModel, title="Update"):
    model_config = ConfigDict(
        extra="forbid", json_schema_extra={"description": _UPDATE_DESCRIPTION}
    )

    name: str | None = None
    description: str | None = None
    code: str | float | None = Field(None, description="Best sent as text, which keeps its zeros.")
    period: str | int | None = Field(None, description="2019, 2019Q1, 201903 or 2019-03-31.")
    size: float | None = None
    ceased: bool | None = None
    company_number: str | None = None
    address: str | None = None
    postcode: str | None = None
    form_type: str | int | None = None
    categories: dict[str, str | float | bool | None] | None = None
    figures: dict[str, float | str | None] | None = None


class FirmIn(FirmUpdateIn, title="SentFirm"):
    firm_id: str | int


class FirmListIn(BaseModel, title="Firms"):
    firms: list[FirmIn] = Field(max_length=MAX_LOAD_SIZE, examples=[[_EXAMPLE_FIRM]])


class SuggestionRequestIn(BaseModel, title="FirmsToCode"):
    firms: list[FirmIn] = Field(max_length=MAX_BATCH_SIZE, examples=[[_EXAMPLE_FIRM]])


class ReturnIn(BaseModel, title="SentReturn"):
    firm_id: str | int
    period: str | int
    form_type: str | int | None = None
    figures: dict[str, float | str | None]


class ReturnListIn(BaseModel, title="SentReturns"):
    returns: list[ReturnIn] = Field(max_length=MAX_LOAD_SIZE, examples=[[_EXAMPLE_RETURN]])


class FieldErrorOut(BaseModel, title="Cause"):
    field: str
    detail: str


class ProblemOut(BaseModel, title="Problem"):
    """An error, in the format of RFC 9457."""

    type: str
    title: str
    status: int
    detail: str
    errors: list[FieldErrorOut] = []


class SuggestionOut(BaseModel, title="Suggestion"):
    code: str
    title: str
    probability: float


class FirmStateOut(BaseModel):
    firm_id: str
    name: str | None
    code: str | None = Field(description="The code in force.")
    code_title: str | None
    code_source: Literal["source", "coder", "model"] | None
    recorded_code: str | None = Field(description="The last code that a source gave.")
    status: Literal[
        "auto_coded", "needs_coding", "flagged", "unchallenged", "decided", "uncodable", "pending"
    ]
    suggestions: list[SuggestionOut]
    confidence: float | None = Field(description="The best probability minus the second.")
    suspicion: float | None = Field(description="The probability that the code in force is wrong.")
    case: str | None = Field(description="The kind of case that waits for a coder.")
    model_version: int | None
    ceased: bool
    description: str | None
    title_1: str | None
    code_1: str | None
    probability_1: float | None
    code_2: str | None
    probability_2: float | None
    code_3: str | None
    probability_3: float | None
    code_4: str | None
    probability_4: float | None
    code_5: str | None
    probability_5: float | None


class ResultOut(FirmStateOut, title="Result"):
    unknown_figures: list[str] = Field(description="Names sent that the model does not use.")
    unknown_categories: list[str]


class RejectedItemOut(BaseModel, title="Refused"):
    """An item that was rejected. It does not affect the other items of its request."""

    firm_id: str | None
    status: Literal["error"]
    error: ProblemOut


class RedactedResultOut(BaseModel, title="Withheld"):
    """A firm that was stored, and that a token without the scope `read` may not see."""

    firm_id: str
    status: Literal["stored"]


class ResultListOut(BaseModel, title="Results"):
    results: list[ResultOut | RejectedItemOut | RedactedResultOut]


class ResultPageOut(ResultListOut, title="PageOfResults"):
    page: int
    pages: int


class FirmOut(FirmStateOut, title="StoredFirm"):
    period: datetime.date | None
    size: float | None
    categories: dict[str, str]
    company_number: str | None
    address: str | None
    postcode: str | None


class FirmListOut(BaseModel, title="StoredFirms"):
    firms: list[FirmOut]
    next: str | None = Field(description="Give this as `after` for the next page.")


class ReturnOut(BaseModel, title="StoredReturn"):
    period: datetime.date | None
    form_type: str | None
    figures: dict[str, float]
    received_at: datetime.datetime


class ReturnListOut(BaseModel, title="StoredReturns"):
    returns: list[ReturnOut]


def describe_request_body(schema: type[BaseModel], *, is_stored: bool = True) -> dict[str, Any]:
    """Return `openapi_extra` for an endpoint that parses its own body, to validate each item.

    If `is_stored`, the endpoint also takes an Idempotency-Key.
    """
    content = {"application/json": {"schema": _build_schema_reference(schema)}}
    idempotency_key = {
        "in": "header",
        "name": "Idempotency-Key",
        "schema": {"type": "string"},
        "description": "A request that repeats a key gets the current results, and stores nothing.",
    }
    return {
        "requestBody": {"content": content, "required": True},
        "parameters": [idempotency_key] if is_stored else [],
    }


def complete_openapi_document(document: OpenAPISchema) -> OpenAPISchema:
    """Add what ninja cannot infer: the schemas of `describe_request_body`, and error responses."""
    extra_schemas = (FirmUpdateIn, FirmListIn, SuggestionRequestIn, ReturnListIn, ProblemOut)
    _, definitions = models_json_schema(
        [(schema, "validation") for schema in extra_schemas], ref_template=REF_TEMPLATE
    )
    document["components"]["schemas"] |= definitions["$defs"]
    content = {problems.MEDIA_TYPE: {"schema": _build_schema_reference(ProblemOut)}}
    for methods in document["paths"].values():
        for operation in methods.values():
            operation["responses"]["default"] = {"description": "An error", "content": content}
    _rename_components(document)
    return document


def _rename_components(document: OpenAPISchema) -> None:
    """Key each component by its explicit `title`. Pydantic keys it by the Python class name."""
    components = document["components"]["schemas"]
    document["components"]["schemas"] = {schema["title"]: schema for schema in components.values()}
    references = {
        REF_TEMPLATE.format(model=class_name): REF_TEMPLATE.format(model=schema["title"])
        for class_name, schema in components.items()
    }

    def replace_references(node: Any) -> Any:
        if isinstance(node, dict):
            return {
                key: references[value] if key == "$ref" else replace_references(value)
                for key, value in node.items()
            }
        return list(map(replace_references, node)) if isinstance(node, list) else node

    document.update(replace_references(document))


def _build_schema_reference(model: type[BaseModel]) -> dict[str, str]:
    return {"$ref": REF_TEMPLATE.format(model=model.__name__)}
