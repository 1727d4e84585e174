"""Convert a request's JSON items to columns, and validate them by the rules for files.

This module handles only what a file does not have: the JSON structure, and feature names that
differ from item to item. `tables.validation` validates the values.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import chain, filterfalse
from typing import Any, Self

import polars as pl
from pydantic import BaseModel

from finbins_web.api.limits import MAX_CELL_COUNT
from finbins_web.api.problems import ApiError, sanitize_text
from finbins_web.api.schemas import FirmIn
from finbins_web.register.file_schemas import FIRM_ID, SIZE, build_firm_schema
from finbins_web.register.services.features import MAX_FEATURE_NAME_LENGTH, normalize_feature_name
from finbins_web.scoring.models import ModelVersion
from finbins_web.tables.columns import clean_header
from finbins_web.tables.errors import CellParseError, RowError, quote_text
from finbins_web.tables.limits import MAX_COLUMNS
from finbins_web.tables.schema import CATEGORY, FIGURE, CodeType, FileSchema, normalize_header
from finbins_web.tables.validation import create_parser, validate_records

FEATURE_FIELDS = {"figures": FIGURE, "categories": CATEGORY}

# The feature names that a model was trained on, by `normalize_feature_name` of their columns.
type ModelFeatures = Mapping[str, str]

_FIRM_FILE_SCHEMA = build_firm_schema(CodeType(None))
_NON_FEATURE_KEYS = set(map(normalize_header, _FIRM_FILE_SCHEMA.ignored_headers))


@dataclass(frozen=True)
class ValidatedBatch:
    """The items of one request. An invalid item does not affect the others."""

    items: list[Any]
    # For each item, its `firm_id` as the register stores it, or as it was sent if it is invalid.
    references: list[str | None]
    # By index in `items`.
    errors: dict[int, ApiError]
    # The valid rows, with the columns of a firm file. `line` is the index in `items`.
    rows: pl.DataFrame
    feature_names: FeatureNameMap

    def reject_items(self, errors: Mapping[int, ApiError]) -> Self:
        """Return a copy without the items at the keys of `errors`. An earlier error is kept."""
        rows = self.rows.filter(~pl.col("line").is_in(list(errors)))
        return replace(self, errors={**errors, **self.errors}, rows=rows)


class FeatureNameMap:
    """Maps the feature names in a request to columns, as a file's headers are mapped.

    A column is "figure:NAME" or "category:NAME", with the request's first spelling of NAME.
    """

    def __init__(self) -> None:
        self.keys_by_column: dict[str, str] = {}
        self._columns_by_key: dict[str, str] = {}
        # By field and name: the column ("" for no feature), and its match score as firm size.
        self._matches: dict[str, dict[str, tuple[str, int]]] = defaultdict(dict)

    def map_to_columns(self, field: str, item: dict[str, Any]) -> dict[str, Any]:
        """Return the values of the object `item[field]` by column. Raises `CellParseError`."""
        if type(item[field]) is not dict:
            raise CellParseError("give an object of names and values")
        matches = self._matches[field]
        values: dict[str, Any] = {}
        size_column = ""
        best_size_score = SIZE.match_header(SIZE.role) if item.get(SIZE.role) is not None else 0
        for name, value in item[field].items():
            column, size_score = matches.get(name) or self._add_name(field, name)
            if not column or value is None:
                continue
            if column in values:
                raise CellParseError(f"{quote_text(name)} is given twice, in two spellings")
            values[column] = value
            if size_score > best_size_score:
                size_column, best_size_score = column, size_score
        # As in a file, a second measure of size remains an ordinary figure.
        if size_column:
            values[SIZE.role] = values.pop(size_column)
        return values

    def find_unknown_names(self, field: str, model_features: ModelFeatures | None) -> set[str]:
        """Return the names in `field` that the model does not use (with None: that none can)."""
        return {
            name
            for name, (column, size_score) in self._matches[field].items()
            if not column
            or not (
                size_score
                or model_features is None
                or self.keys_by_column[column] in model_features
            )
        }

    def _add_name(self, field: str, name: str) -> tuple[str, int]:
        if len(self._matches[field]) == MAX_COLUMNS:
            raise ApiError(413, f"A request holds at most {MAX_COLUMNS:,} names of {field}.")
        if len(name) > MAX_FEATURE_NAME_LENGTH:
            raise CellParseError(
                f"the name {quote_text(name)} has more than {MAX_FEATURE_NAME_LENGTH} characters"
            )
        column, key, size_score = _parse_feature_name(FEATURE_FIELDS[field], name)
        column = self._columns_by_key.setdefault(key, column)
        self.keys_by_column[column] = key
        self._matches[field][name] = column, size_score
        return column, size_score


@lru_cache(maxsize=2 * MAX_COLUMNS)
def _parse_feature_name(kind: str, name: str) -> tuple[str, str, int]:
    """Return the column, the feature key and the match score as firm size of `name`."""
    if not clean_header(name) or sanitize_text(name) != name:
        raise CellParseError(
            f"the name {quote_text(name)} is empty, or holds a character that is not text"
        )
    header = normalize_header(name)
    size_score = SIZE.match_header(header) if kind == FIGURE else 0
    if not size_score and (_FIRM_FILE_SCHEMA.get_role(header) or header in _NON_FEATURE_KEYS):
        return "", "", 0
    column = f"{kind}:{clean_header(name)}"
    return column, normalize_feature_name(column), size_score


def get_model_features(version: ModelVersion) -> ModelFeatures:
    """Return the names of the figures and categories that `version` was trained on."""
    return {
        normalize_feature_name(f"{kind}:{name}"): name
        for kind, names in ((FIGURE, version.figures), (CATEGORY, version.categories))
        for name in names
    }


def get_item_list(body: Any, key: str, max_count: int) -> list[Any]:
    """Return the list `body[key]`. Raises a 422 if there is none, and a 413 past `max_count`."""
    if type(body) is not dict or type(body.get(key)) is not list:
        raise ApiError.from_field_errors((key, f'Send an object with a list: {{"{key}": [...]}}'))
    if len(body[key]) > max_count:
        raise ApiError(413, f"A request holds at most {max_count:,} {key}. Send them in parts.")
    return body[key]


def validate_items(
    items: list[Any], code_type: CodeType, schema: type[BaseModel] = FirmIn
) -> ValidatedBatch:
    """Validate firms or returns. `schema` gives the allowed and the required fields of an item."""
    feature_names = FeatureNameMap()
    columns, structure_errors = _transpose_items(items, schema, feature_names)
    records = validate_records(
        columns, _get_file_schema(code_type, schema), len(items), structure_errors
    )

    references = records.rows["firm_id"].to_list()
    causes: dict[int, list[tuple[str, str]]] = defaultdict(list)
    for error in records.errors:
        causes[error.line].append((error.column, error.cause))
    if len(references) < len(items):
        references = list(map(_get_raw_reference, items))
        for rows in (records.rows, records.duplicate_rows):
            for index, reference in rows.select("line", "firm_id").iter_rows():
                references[index] = reference
    errors = {
        index: ApiError.from_field_errors(*item_causes) for index, item_causes in causes.items()
    }
    return ValidatedBatch(items, references, errors, records.rows, feature_names)


def normalize_reference(firm_id: str) -> str | None:
    """Return `firm_id` as the register would store it, or None if it is invalid."""
    try:
        return create_parser(FIRM_ID).parse_cell(firm_id)
    except CellParseError:
        return None


def _transpose_items(
    items: list[Any], schema: type[BaseModel], feature_names: FeatureNameMap
) -> tuple[dict[str, list[Any]], list[RowError]]:
    """Return the values of `items` by column, with None for gaps, and their structural errors."""

    def create_column() -> list[Any]:
        if (len(columns) + 1) * len(items) > MAX_CELL_COUNT:
            limit = f"{MAX_CELL_COUNT:,} firms times names of figures and categories"
            raise ApiError(413, f"A request holds at most {limit}. Send it in parts.")
        return [None] * len(items)

    objects, errors = _validate_fields(items, schema)
    columns: dict[str, list[Any]] = defaultdict(create_column)
    fields = dict.fromkeys(chain.from_iterable(objects))
    for field in filterfalse(FEATURE_FIELDS.get, fields):
        columns[field] = [item.get(field) for item in objects]
    for field in filter(FEATURE_FIELDS.get, fields):
        for index, item in enumerate(objects):
            if item.get(field) is None:
                continue
            try:
                for column, value in feature_names.map_to_columns(field, item).items():
                    columns[column][index] = value
            except CellParseError as error:
                errors.append(RowError(index, field, str(error)))
    return columns, errors


def _validate_fields(
    items: list[Any], schema: type[BaseModel]
) -> tuple[list[dict[str, Any]], list[RowError]]:
    """Return `items` with `{}` for each whose fields do not fit `schema`, and the errors."""
    allowed_fields = frozenset(schema.model_fields)
    # `validate_records` checks the other required fields.
    required_features = _get_required_fields(schema) & FEATURE_FIELDS.keys()
    objects, errors = list(items), []
    for index, item in enumerate(items):
        if type(item) is not dict:
            field, cause = "", "A firm is a JSON object"
        elif not allowed_fields.issuperset(item):
            field = next(name for name in item if name not in allowed_fields)
            cause = f"it is not one of {', '.join(schema.model_fields)}"
        elif required_features and not all(map(item.get, required_features)):
            field, cause = min(filterfalse(item.get, required_features)), "a value is required"
        else:
            continue
        objects[index] = {}
        errors.append(RowError(index, field, cause))
    return objects, errors


@cache
def _get_required_fields(schema: type[BaseModel]) -> frozenset[str]:
    return frozenset(name for name, field in schema.model_fields.items() if field.is_required())


@lru_cache(maxsize=8)
def _get_file_schema(code_type: CodeType, schema: type[BaseModel]) -> FileSchema:
    file_schema, required_fields = build_firm_schema(code_type), _get_required_fields(schema)
    columns = [
        replace(column, required=column.role in required_fields) for column in file_schema.columns
    ]
    return replace(file_schema, columns=columns)


def _get_raw_reference(item: Any) -> str | None:
    firm_id = item.get("firm_id") if type(item) is dict else None
    return sanitize_text(str(firm_id)) if type(firm_id) in (str, int) else None
