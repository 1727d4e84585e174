"""The one validation of files and API requests: cells in, typed rows and errors out.

Rows that hold no data, such as totals and notes, are dropped first. Internally, errors are a frame
with the columns `line`, `column` and `cause`.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import NoneType
from typing import Any

import polars as pl

from finbins_web.tables.errors import CellParseError, RowError
from finbins_web.tables.limits import MAX_FIGURE
from finbins_web.tables.parsers.base import (
    NOTE_PATTERN,
    TOTAL_PATTERN,
    CategoryParser,
    CellParser,
    ReferenceParser,
    TextParser,
)
from finbins_web.tables.parsers.codes import CodeParser, OwnCodeParser
from finbins_web.tables.parsers.numbers import NumberParser
from finbins_web.tables.parsers.periods import BooleanParser, PeriodParser
from finbins_web.tables.schema import (
    CATEGORY,
    BooleanType,
    CategoryType,
    CodeType,
    Column,
    FileSchema,
    NumberType,
    PeriodType,
    ReferenceType,
    TextType,
)

_VALUE_REQUIRED = "a value is required."
_NO_ERRORS = pl.DataFrame(schema={"line": pl.Int64, "column": pl.String, "cause": pl.String})
_NUMBER_TYPES = frozenset({int, float})
_FOOTNOTE_PATTERN = rf"{NOTE_PATTERN}|^\s*(?:[*†©]|[\[(]\d[\])]|(?i:notes?)\s*$)"
_WORD_PATTERN, _SENTENCE_PATTERN = r"\p{L}{4}", r"\S +\S+ +\S"


@dataclass(frozen=True)
class BoundColumn:
    """A column of cells with its parser."""

    # Its names in the cells, in the typed rows, and in error messages.
    source: str
    name: str
    header: str
    parser: CellParser
    required: bool = False


@dataclass(frozen=True)
class ValidatedRecords:
    """The result of `validate_records`. A row's `line` is its zero-based index in the input."""

    # The valid rows, typed. Of identical rows with one key, only the first.
    rows: pl.DataFrame
    # The valid rows that are missing from `rows` because they repeat an earlier one.
    duplicate_rows: pl.DataFrame
    # In order of `line`. The `column` of a figure or category is its name without the prefix.
    errors: list[RowError]


def create_parser(column: Column, date_order: str | None = None) -> CellParser:
    """Return a parser for `column`. `date_order` is the `--dates` option."""
    match column_type := column.column_type:
        case ReferenceType():
            return ReferenceParser(column_type.max_length, column.required)
        case CategoryType():
            return CategoryParser(column_type.max_length)
        case TextType():
            return TextParser(column_type.max_length)
        case NumberType():
            return NumberParser()
        case PeriodType():
            return PeriodParser(date_order)
        case BooleanType():
            return BooleanParser()
        case CodeType(titles=None):
            return OwnCodeParser(column_type)
        case _:
            return CodeParser(column_type)


def validate_cells(
    cells: pl.DataFrame, columns: Sequence[BoundColumn]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Parse `columns` of the batch `cells`. Return the valid rows, and the others' errors."""
    lines = cells["line"]
    typed_columns, column_errors = [lines], []
    for column in columns:
        values, causes = column.parser.parse_cells(cells[column.source])
        typed_columns.append(values.alias(column.name))
        if column.required and values.has_nulls():
            if_empty = pl.when(values.is_null()).then(pl.lit(_VALUE_REQUIRED))
            causes = pl.select(pl.coalesce(causes, if_empty)).to_series()
        if causes is not None:
            column_errors.append(_build_errors(lines, column.header, causes))
    errors = pl.concat(column_errors) if column_errors else _NO_ERRORS
    if "row_error" in cells:
        # The cells of a ragged row are in the wrong columns, so their own errors are misleading.
        row_errors = _build_errors(lines, "", cells["row_error"])
        errors = pl.concat([drop_lines(errors, row_errors), row_errors])
    return drop_lines(pl.DataFrame(typed_columns), errors), errors


def find_duplicates(
    rows: pl.LazyFrame, key: Sequence[str], headers: Mapping[str, str], row_noun: str = "line"
) -> pl.DataFrame:
    """Return the lines to drop because they share `key`, as a frame of errors.

    A row that is identical to an earlier one has a null `column` and `cause`. All rows of a
    conflict are errors, so that the result does not depend on their order. `rows` is sorted by
    `line`. Messages use `headers`, by column name, and call a row `row_noun`.
    """
    line = pl.col("line")
    value_names = [name for name in rows.collect_schema() if name not in (*key, "line")]
    categories = [name for name in value_names if name.startswith(f"{CATEGORY}:")]
    rows = rows.with_columns(pl.selectors.by_name(categories).str.to_lowercase())
    groups = (
        rows.select(*key, line, digest=pl.struct(value_names).hash() if value_names else pl.lit(0))
        .filter(pl.col(key[0]).is_not_null())
        .with_columns(
            first_line=line.min().over(key),
            differs=pl.col("digest") != pl.col("digest").first().over(key),
        )
        .with_columns(
            differing_line=line.filter("differs").min().over(key), column=pl.lit(None, pl.String)
        )
        .collect()
    )
    identical = groups.filter(pl.col("differing_line").is_null(), line != pl.col("first_line"))
    conflicts = groups.filter(pl.col("differing_line").is_not_null()).with_columns(
        other_line=pl.when("differs").then("first_line").otherwise("differing_line")
    )
    for name in value_names:
        if not conflicts["column"].has_nulls():
            break
        cells = rows.select(line, name).collect()
        values, other_values = (
            cells[name].gather(cells["line"].search_sorted(conflicts[side]))
            for side in ("line", "other_line")
        )
        header = pl.when(values.ne_missing(other_values)).then(pl.lit(headers[name]))
        conflicts = conflicts.with_columns(column=pl.coalesce("column", header))
    key_labels = [pl.lit(f"{headers[role]} ") + pl.col(role).cast(pl.String) for role in key]
    cause = pl.format(
        f"it disagrees with {row_noun} {{}}, which is also for {{}}.",
        "other_line",
        pl.concat_str(key_labels, separator=" and ", ignore_nulls=True),
    )
    return pl.concat(
        [
            identical.select(line, "column", cause=pl.lit(None, pl.String)),
            conflicts.select(line, "column", cause=cause),
        ]
    )


def validate_records(
    columns: Mapping[str, Sequence[Any]],
    schema: FileSchema,
    row_count: int,
    prior_errors: Sequence[RowError] = (),
) -> ValidatedRecords:
    """Parse and validate `row_count` records, given as columns of JSON values.

    `columns` is keyed by a role of `schema`, "figure:NAME" or "category:NAME", and None stands for
    an absent value. Rows with `prior_errors`, which the caller found, are rejected too.
    """
    errors = list(prior_errors)
    required = {column.role: [None] * row_count for column in schema.columns if column.required}
    cells, bound_columns, figures = [pl.Series("line", range(row_count), pl.Int64)], [], []
    for name, values in {**required, **columns}.items():
        role, _, feature_name = name.partition(":")
        column, header = schema.get_column(role), feature_name or role
        types = set(map(type, values)) - {NoneType}
        is_optional_number = isinstance(column.column_type, NumberType) and not column.required
        if is_optional_number and _are_figures(values, types):
            figures.append(pl.Series(name, values, pl.Float64))
        else:
            cells.append(_to_cells(values, types, column, header, errors).alias(name))
            parser = create_parser(column)
            bound_columns.append(BoundColumn(name, name, header, parser, column.required))

    rows, cell_errors = validate_cells(pl.DataFrame(cells), bound_columns)
    if figures:
        all_valid = rows.height == row_count
        rows = rows.hstack(figures if all_valid else pl.DataFrame(figures)[rows["line"]])
    if rejected_lines := {error.line for error in errors}:
        rows = rows.filter(~pl.col("line").is_in(rejected_lines))
    # A value that could not be converted to text is absent from `cells`, but was not omitted.
    errors += (
        RowError(line, header, cause)
        for line, header, cause in cell_errors.iter_rows()
        if not (cause == _VALUE_REQUIRED and line in rejected_lines)
    )
    duplicate_rows = rows.head(0)
    key = schema.get_key_roles(rows.columns)
    if key and rows.height > 1 and rows[key[0]].n_unique() < rows.height:
        headers = {name: name.split(":", 1)[-1] for name in rows.columns}
        duplicates = find_duplicates(rows.lazy(), key, headers, row_noun="entry")
        errors += (RowError(*error) for error in duplicates.drop_nulls().iter_rows())
        duplicate_rows = rows.join(duplicates.filter(pl.col("cause").is_null()), "line", "semi")
        rows = drop_lines(rows, duplicates)
    return ValidatedRecords(rows, duplicate_rows, sorted(errors, key=lambda error: error.line))


def _build_errors(lines: pl.Series, header: str, causes: pl.Series) -> pl.DataFrame:
    errors = pl.DataFrame({"line": lines, "cause": causes}).drop_nulls()
    return errors.select("line", column=pl.lit(header), cause="cause")


def _are_figures(values: Sequence[Any], types: set[type]) -> bool:
    """Return whether `values` are numbers within the limit, which need no parsing."""
    with suppress(OverflowError):
        return types <= _NUMBER_TYPES and sum(map(abs, filter(None, values))) <= MAX_FIGURE
    return False


def _to_cells(
    values: Sequence[Any], types: set[type], column: Column, header: str, errors: list[RowError]
) -> pl.Series:
    """Return `values` as a file's text cells. One that has no such form is added to `errors`."""
    if types <= {str}:
        with suppress(UnicodeEncodeError):
            "".join(filter(None, values)).encode()
            return pl.Series(values, dtype=pl.String)
    cells: list[str | None] = [None] * len(values)
    for index, value in enumerate(values):
        try:
            cells[index] = None if value is None else _to_text(value, column)
        except CellParseError as error:
            errors.append(RowError(index, header, str(error)))
    if isinstance(column.column_type, CodeType):
        # A JSON number has lost its zeros just as in a spreadsheet: 1610 may have been 01610.
        indices = [index for index, value in enumerate(values) if type(value) in _NUMBER_TYPES]
        numbers, parser = (
            pl.Series([cells[i] for i in indices], dtype=pl.String),
            create_parser(column),
        )
        parser.observe_cells(numbers)
        codes, causes = parser.parse_cells(numbers)
        for index, code in zip(indices, codes, strict=True):
            cells[index] = code
        if causes is not None:
            errors += (RowError(i, header, c) for i, c in zip(indices, causes, strict=True) if c)
    return pl.Series(cells, dtype=pl.String)


def _to_text(value: Any, column: Column) -> str | None:
    """Return a JSON value as a file would hold it. Raises `CellParseError`."""
    if type(value) is str:
        if not value.isascii() and value.encode(errors="ignore").decode() != value:
            raise CellParseError("it holds half of a surrogate pair, which is not text")
        return value
    if type(value) is bool:
        if not isinstance(column.column_type, BooleanType | CategoryType):
            raise CellParseError("give text or a number, not true or false")
        return str(value).lower()
    if type(value) not in _NUMBER_TYPES:
        raise CellParseError("give text or a number, not a list or an object")
    if type(value) is float and value.is_integer():
        if abs(value) < 2**53:
            return str(int(value))
        if isinstance(column.column_type, ReferenceType):
            raise CellParseError(f"{value} has lost digits. Send it as a string")
    # A data frame writes a missing value as NaN.
    return str(value) if value == value else None


def drop_blank_and_header_rows(batch: pl.DataFrame, headers: Sequence[str]) -> pl.DataFrame:
    """Return `batch` without empty rows, horizontal rules and repeats of `headers`."""

    def equals_header(index: int) -> pl.Expr:
        return pl.col(str(index)).fill_null("").str.strip_chars(" \ufeff") == headers[index]

    columns = batch.get_columns()[: len(headers)]
    # The column with the fewest nulls prefilters the rows whose other cells must be tested.
    densest = min((i for i, h in enumerate(headers) if h), key=lambda i: columns[i].null_count())
    prefilter = _is_blank(densest) | equals_header(densest)
    is_candidate = columns[densest].to_frame().select(prefilter).to_series()
    if not is_candidate.any():
        return batch
    indices = range(len(headers))
    has_no_data = pl.all_horizontal(map(_is_blank, indices))
    if len(headers) > 1:
        has_no_data |= pl.all_horizontal(map(equals_header, indices))
    return drop_lines(batch, batch.filter(is_candidate).filter(has_no_data))


class FooterFilter:
    """Drops rows of totals and notes, which it recognizes by the first required column.

    A row of totals has "Total" and otherwise only amounts, so a firm of that name is kept.
    """

    def __init__(
        self, columns: dict[int, Column], column_count: int, first_batch: pl.DataFrame
    ) -> None:
        """`columns` are those that have a role, by index."""
        self.dropped_lines: set[int] = set()
        self._column_count = column_count
        self._label_indices = [
            i for i, column in columns.items() if not isinstance(column.column_type, NumberType)
        ]
        self._key_index = key = next((i for i, column in columns.items() if column.required), None)
        self._note_pattern = _FOOTNOTE_PATTERN
        if key is not None and isinstance(columns[key].column_type, ReferenceType):
            # Words indicate a note only if the references do not contain words themselves.
            references = first_batch[str(key)].head(1000).drop_nulls()
            if references.str.contains(_WORD_PATTERN).sum() <= len(references) / 10:
                self._note_pattern += f"|{_WORD_PATTERN}"
            elif references.str.strip_chars().str.contains(" ").sum() <= len(references) / 2:
                self._note_pattern += f"|{_SENTENCE_PATTERN}"

    def filter_batch(self, batch: pl.DataFrame) -> pl.DataFrame:
        key = self._key_index
        if key is None or self._column_count == 1:
            return batch
        prefilter = rf"^\s*$|{TOTAL_PATTERN}|{self._note_pattern}"
        is_candidate = batch[str(key)].str.contains(prefilter).fill_null(True)
        if not is_candidate.any():
            return batch
        indices, labels = range(self._column_count), self._label_indices
        is_total = pl.any_horizontal(_match_column(i, TOTAL_PATTERN) for i in indices)
        is_total &= pl.all_horizontal(
            _is_blank(i) | _match_column(i, TOTAL_PATTERN) for i in labels
        )
        has_one_cell = pl.sum_horizontal(~_is_blank(i) for i in indices) == 1
        has_footnote = pl.any_horizontal(_match_column(i, _FOOTNOTE_PATTERN) for i in indices)
        is_note = _match_column(key, NOTE_PATTERN) | (
            has_one_cell & (has_footnote | _match_column(key, self._note_pattern))
        )
        # Units under the header, or formulas that were filled down past the last firm.
        has_amount = pl.any_horizontal(_match_column(i, "[1-9]") for i in indices)
        is_filler = pl.all_horizontal(map(_is_blank, labels)) & ~has_amount
        dropped = batch.filter(is_candidate).filter(is_total | is_note | is_filler)
        self.dropped_lines.update(dropped["line"])
        return drop_lines(batch, dropped)


def drop_lines(rows: pl.DataFrame, excluded: pl.DataFrame) -> pl.DataFrame:
    """Return the `rows` whose `line` is not in `excluded`."""
    if excluded.is_empty():
        return rows
    return rows.filter(~rows["line"].is_in(excluded["line"].implode()))


def _match_column(index: int, pattern: str) -> pl.Expr:
    return pl.col(str(index)).str.contains(pattern).fill_null(False)


def _is_blank(index: int) -> pl.Expr:
    return pl.col(str(index)).str.contains(r"^\s*(?:[-=]{3,}\s*)?$").fill_null(True)
