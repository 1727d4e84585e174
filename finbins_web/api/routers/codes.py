"""Endpoints for the codes of the current scheme."""

from django.db.models import Q, QuerySet
from django.http import HttpRequest
from ninja import Query, Router
from pydantic import BaseModel, Field

from finbins_web.api.problems import ApiError
from finbins_web.register.models import Code
from finbins_web.register.schemes import get_scheme_index, select_scheme
from finbins_web.tables.errors import CellParseError, quote_text
from finbins_web.tables.schema import Column
from finbins_web.tables.validation import create_parser

router = Router(tags=["codes"])


class CodeOut(BaseModel, title="Code"):
    code: str
    title: str
    parent: str | None
    depth: int = Field(description="0 at the top of the tree.")
    lowest_level: bool
    non_trading: bool
    retired: bool


class CodeListOut(BaseModel, title="Codes"):
    scheme: str
    codes: list[CodeOut]


class CodeDetailOut(CodeOut, title="CodeInFull"):
    scheme: str
    notes: str
    includes: str
    excludes: str
    children: list[CodeOut]


@router.get("/codes", response=CodeListOut, operation_id="list_codes")
def list_codes(request: HttpRequest, q: str = Query("", max_length=200)) -> CodeListOut:
    """Every code at every level, or those that match each word of `q` by code or by title."""
    scheme = select_scheme(name=None)
    codes = scheme.codes.all()
    for word in q.split():
        codes = codes.filter(Q(code__istartswith=word) | Q(title__icontains=word))
    return CodeListOut(scheme=scheme.key, codes=_serialize_codes(codes))


@router.get("/codes/{path:code}", response=CodeDetailOut, operation_id="read_code")
def read_code(request: HttpRequest, code: str) -> CodeDetailOut:
    """A code, however it is punctuated, with its notes and the codes below it."""
    scheme = select_scheme(name=None)
    try:
        parsed_code = create_parser(
            Column("code", get_scheme_index(scheme).column_type)
        ).parse_cell(code)
    except CellParseError as error:
        raise ApiError(404, str(error)) from None
    if not parsed_code:
        raise ApiError(404, f"{quote_text(code)} is not a code.")
    matches = scheme.codes.filter(code=parsed_code)
    stored_code = matches.get()
    return CodeDetailOut(
        **_serialize_codes(matches)[0].model_dump(),
        scheme=scheme.key,
        notes=stored_code.notes,
        includes=stored_code.includes,
        excludes=stored_code.excludes,
        children=_serialize_codes(stored_code.children.all()),
    )


def _serialize_codes(codes: QuerySet[Code]) -> list[CodeOut]:
    columns = ("code", "title", "parent__code", "depth", "is_leaf", "non_trading", "retired")
    rows = codes.values_list(*columns)
    return [CodeOut(**dict(zip(CodeOut.model_fields, row, strict=True))) for row in rows]
