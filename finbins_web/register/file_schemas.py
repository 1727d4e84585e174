"""The schemas of the register's files: firms, returns, questions and permissions."""

from dataclasses import replace

from finbins_web.tables.schema import (
    BooleanType,
    CategoryType,
    CodeType,
    Column,
    FileSchema,
    NumberType,
    PeriodType,
    ReferenceType,
    SampleRows,
    TextType,
)

MAX_DESCRIPTION_LENGTH = 20_000

# Patterns for common headers, as `normalize_header` returns them.
_FIRM = "(firm|company|business|enterprise|entity|organi[sz]ation|employer)"
_NUMBER = "(no|nr|num|number)"
CODE_HEADER_PATTERN = (
    "(uk|primary|main)?(sic(code)?(2007|07)?|nace(rev)?(2|21)?|naf|ape)(codes?)?(1|[45]digits?)?"
    "|(industry|activity)code|code(naf|ape|nace)|siccodesictext1"
)
_DESCRIPTION = Column(
    "description",
    TextType(MAX_DESCRIPTION_LENGTH),
    ("text",),
    header_pattern=(
        f"({_FIRM}|trade|activity)description|(main|principal|business)?activit(y|ies|é)"
        "|(natureof|descriptionof)(business|activity|activities)"
    ),
)
FIRM_ID = Column(
    "firm_id",
    ReferenceType(),
    ("id", "ruref", "RUReference"),
    required=True,
    header_pattern=f"({_FIRM}|unit|unique|client|customer)?(id|ref|reference){_NUMBER}?|urn",
)
NAME = Column(
    "name",
    TextType(),
    header_pattern=(
        f"({_FIRM}|legal|registered|client|customer)name|(nameof)?{_FIRM}"
        "|raisonsociale|dénomination"
    ),
)
PERIOD = Column("period", PeriodType(), ("IDBRPeriod",))
SIZE = Column(
    "size",
    NumberType(),
    ("FTEempt", "employees"),
    header_pattern=f"{_NUMBER}(of)?(employees|staff)|headcount|effectif",
)
FORM_TYPE = Column("form_type", TextType(100), ("FormType",))
COMPANY_NUMBER = Column(
    "company_number",
    ReferenceType(),
    header_pattern=f"(company|companieshouse|registered|(company)?reg(istration)?){_NUMBER}|crn|siren",
)
_CEASED = Column(
    "ceased", BooleanType(), header_pattern="(date)?(ceased|dissolved|dissolution)(date)?"
)
_LINKING_COLUMNS = (
    COMPANY_NUMBER,
    Column("address", TextType(), header_pattern="(reg|registered)?(address)+(1|line1)?"),
    Column("postcode", TextType(), header_pattern="((reg|registered)address)?post(al)?code"),
)

_RESULT_HEADERS = (
    "confidence",
    "suspicion",
    "case",
    "model_version",
    "code_title",
    "coded_at",
    "coded_by",
    "previous_code",
    "reason",
    *(f"{field}_{rank}" for field in ("code", "probability", "title") for rank in range(1, 6)),
)
# Any of these identifies an export, even one from which columns have been deleted.
_EXPORT_HEADER_SETS = (
    {"codesource", "recordedcode"},
    {"codesource", "codedat"},
    {"code1", "probability1"},
    {"confidence", "suspicion"},
)
_EXPORT_VALUES = {
    "codesource": {"source", "coder", "model"},
    "status": {"auto_coded", "needs_coding", "unchallenged", "uncodable"},
}
_SURVEY_METADATA_HEADERS = dict.fromkeys(
    (
        "FormStatus",
        "CellSelection",
        "ReceiptDate",
        "CurrentSIC",
        "InquiryIDBRCode",
        "DataSource",
        "KeyContributor",
        "Instance",
        "Update",
    ),
    "it describes the survey, not the firm",
)


def build_firm_schema(code_type: CodeType) -> FileSchema:
    """Return the schema of a file of firms whose codes are of `code_type`."""
    code = Column("code", code_type, ("sic", "frosic2007"), header_pattern=CODE_HEADER_PATTERN)
    return FileSchema(
        [FIRM_ID, NAME, _DESCRIPTION, code, PERIOD, SIZE, _CEASED, *_LINKING_COLUMNS, FORM_TYPE],
        key=("firm_id", "period"),
        has_features=True,
        ignored_headers=_SURVEY_METADATA_HEADERS,
        adapter=_adapt_firm_schema,
    )


def _adapt_firm_schema(schema: FileSchema, sample: SampleRows) -> FileSchema:
    if _is_export(sample):
        return _add_export_columns(schema)
    if (adapted := _use_company_number_as_id(schema, sample)) is not schema:
        return adapted
    if _is_text_list(schema, sample):
        return replace(schema, columns=[replace(FIRM_ID, required=False), *schema.columns[1:]])
    return schema


def _adapt_returns_schema(schema: FileSchema, sample: SampleRows) -> FileSchema:
    firm_schema = build_firm_schema(CodeType(None))
    firm_headers = [h for h in sample if firm_schema.get_role(h) not in (None, SIZE.role)]
    ignored = _SURVEY_METADATA_HEADERS | dict.fromkeys(
        firm_headers, "it belongs in a file of firms"
    )
    return _use_company_number_as_id(replace(schema, ignored_headers=ignored), sample)


def _is_export(sample: SampleRows) -> bool:
    return any(headers <= sample.keys() for headers in _EXPORT_HEADER_SETS) or any(
        values & {cell.strip().lower() for cell in sample.get(header, ()) if cell}
        for header, values in _EXPORT_VALUES.items()
    )


def _add_export_columns(schema: FileSchema) -> FileSchema:
    """Only in an export are `status`, `code_1` and similar columns results, not the user's data."""
    columns = {column.role: column for column in schema.columns}
    code_type = columns["code"].column_type
    assert isinstance(code_type, CodeType)
    code_type = replace(code_type, is_exported=True)
    columns["code"] = replace(columns["code"], column_type=code_type)
    columns |= {role: Column(role, code_type) for role in ("recorded_code", "code_1")}
    columns |= {role: Column(role, TextType()) for role in ("code_source", "status")}
    ignored = _SURVEY_METADATA_HEADERS | dict.fromkeys(
        _RESULT_HEADERS, "it is a result from FinBins"
    )
    return replace(schema, columns=list(columns.values()), ignored_headers=ignored)


def _use_company_number_as_id(schema: FileSchema, sample: SampleRows) -> FileSchema:
    """In a file with no other id, a nearly complete column of company numbers is the id."""
    headers = [header for header in sample if COMPANY_NUMBER.match_header(header)]
    if len(headers) != 1 or any(map(FIRM_ID.match_header, sample)):
        return schema
    cells = sample[headers[0]]
    empty_count = sum(not cell for cell in cells)
    # The sample still includes totals and notes.
    if empty_count >= len(cells) / 2 or empty_count > max(3, len(cells) / 5):
        return schema
    return replace(schema, columns=[replace(FIRM_ID, aliases=headers), *schema.columns[1:]])


def _is_text_list(schema: FileSchema, sample: SampleRows) -> bool:
    """Return whether only text identifies the firms. Any column of distinct cells may be an id."""
    roles = {schema.get_role(header) for header in sample}
    other_columns = [cells for header, cells in sample.items() if not schema.get_role(header)]
    return (
        bool(roles & {"name", "description"})
        and not roles & {"firm_id", "period"}
        and not any(len(set(filter(None, cells))) > 0.9 * len(cells) for cells in other_columns)
    )


RETURNS_SCHEMA = FileSchema(
    [FIRM_ID, PERIOD, SIZE, FORM_TYPE],
    key=("firm_id", "period"),
    has_features=True,
    adapter=_adapt_returns_schema,
)
QUESTIONS_SCHEMA = FileSchema(
    [
        Column("question", TextType(200), ("figure", "name", "id", "code"), required=True),
        Column("label", TextType(), ("text", "description", "title"), required=True),
    ],
    key=("question",),
)
PERMISSIONS_SCHEMA = FileSchema(
    [
        Column("regulator_id", ReferenceType(), ("FRN", "firmId"), required=True),
        NAME,
        *_LINKING_COLUMNS,
        Column("permission", CategoryType()),
    ],
)
