"""Map a file's columns: to a schema's roles by their headers, and to features by their cells."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from itertools import zip_longest
from statistics import median

import polars as pl

from finbins_web.core.exceptions import InvalidInputError
from finbins_web.tables import limits
from finbins_web.tables.errors import quote_names, quote_text
from finbins_web.tables.options import ReadOptions
from finbins_web.tables.parsers.base import MISSING_VALUES, normalize_cell
from finbins_web.tables.parsers.numbers import NumberParser
from finbins_web.tables.parsers.periods import parse_period
from finbins_web.tables.schema import (
    CATEGORY,
    ERROR_HEADER,
    FIGURE,
    IGNORED,
    NO_MATCH,
    PATTERN_MATCH,
    CodeType,
    Column,
    ColumnMapping,
    FileSchema,
    NumberType,
    SampleRows,
    normalize_header,
)

HEADER_SEARCH_ROWS = 100
_LETTER = re.compile(r"[^\W\d_]")
DATE_COLUMN_REASON = "it holds dates"
_IDENTIFIER_HEADER = re.compile(
    r"(^| )(id|uuid|guid|ref|reference|ticker|isin|lei|cik|cusip|sedol|crn|siren|siret|duns|cert"
    r"|url|website|email|e mail|phone|telephone|fax)( (no|number|address))?$"
    r"|^(vat|tax|account|registration|licen[cs]e) (no|number)$"
    r"|^(index|no|nr|(row|line|serial)( no| number)?)$"
)
_DATE_HEADER = re.compile(r"(^| )(year|period|quarter|month|founded|incorporated|timestamp)( |$)")
_URL_OR_EMAIL = re.compile(r"(https?://|www\.)\S+|[^@\s]+@[^@\s]+\.\w+")
# With fewer firms, a true category may have a distinct value for each.
_MIN_FIRMS_FOR_UNIQUENESS = 50
_TEXT_SAMPLE_SIZE, _NUMERIC_SAMPLE_SIZE = 20_000, 300

Row = Sequence[str | None]


def clean_header(cell: str | None) -> str:
    """Return `cell` normalized, without NUL characters, and with single spaces."""
    return " ".join(normalize_cell((cell or "").replace("\0", "")).split())


class HeaderFinder:
    """Recognizes a header row by the roles of `schema` that its cells name."""

    def __init__(self, schema: FileSchema, options: ReadOptions) -> None:
        self._schema = schema
        self._declared_roles = {normalize_header(h): role for role, h in options.columns.items()}
        self._required_roles = {column.role for column in schema.columns if column.required}

    def get_roles(self, row: Row) -> set[str]:
        keys = {normalize_header(c[: limits.MAX_HEADER_LENGTH]) for c in _get_text_cells(row)}
        roles = (self._declared_roles.get(key) or self._schema.get_role(key) for key in keys)
        return set(filter(None, roles))

    def score_row(self, row: Row) -> tuple[int, int]:
        """Return the number of roles that `row` names, and the number of its cells with letters."""
        return len(self.get_roles(row)), len(_get_text_cells(row))

    def has_required_roles(self, row: Row) -> bool:
        roles = self.get_roles(row)
        return bool(roles) and self._required_roles <= roles

    def find_header(self, rows: Sequence[Row]) -> tuple[int, Row]:
        """Return the index of the header's last row, and its cells. The first best score wins."""
        best_index = max(range(len(rows)), key=lambda index: self.score_row(rows[index]))
        for index in (best_index + 1, best_index):
            if 0 < index < len(rows) and (joined := self._join_rows(rows[index - 1], rows[index])):
                return index, joined
        return best_index, rows[best_index]

    def _join_rows(self, upper: Row, lower: Row) -> Row | None:
        """Join two rows into a header if merged cells span them: "Turnover" over "2024", "2025".

        A merged cell has its text in its first row and column. A data row would have a value under
        a required header, where the second row of a header has none.
        """
        pairs = list(zip_longest(upper, lower))
        spanning_roles = self.get_roles([above for above, below in pairs if not below])
        has_groups = any(below and not above for above, below in pairs)
        if not (spanning_roles & self._required_roles and has_groups):
            return None
        joined, group = [], ""
        for above, below in pairs:
            group = above or group
            combined = f"{group} {below}" if below else above
            loses_role = self.get_roles([below]) and not self.get_roles([combined])
            joined.append(below if loses_role else combined)
        return joined if self.get_roles(joined) >= self.get_roles([*upper, *lower]) else None


def _get_text_cells(row: Row) -> list[str]:
    return [cell for cell in row[: limits.MAX_COLUMNS] if cell and _LETTER.search(cell, 0, 20)]


def get_sample_rows(
    headers: Sequence[str], batch: pl.DataFrame, options: ReadOptions
) -> SampleRows:
    """Return the top of `batch`. A column that `options` names is under its role, or omitted."""
    roles = {normalize_header(h): normalize_header(role) for role, h in options.columns.items()}
    omitted = {"", *map(normalize_header, (*options.ignore, *options.categories, ERROR_HEADER))}
    sample = batch.head(2 * HEADER_SEARCH_ROWS)
    return {
        roles.get(key, key): sample[str(index)].to_list()
        for index, key in enumerate(map(normalize_header, headers))
        if key not in omitted
    }


def map_headers(
    headers: Sequence[str], schema: FileSchema, options: ReadOptions, file_name: str
) -> dict[int, ColumnMapping]:
    """Return, by column index, the mappings that `headers` and `options` determine.

    The remaining columns are possible features, whose type must be inferred from their cells.
    """
    mappings: dict[int, ColumnMapping] = {}

    def apply_option(option: str, header: str, role: str) -> None:
        for index in _find_columns(headers, header, option, file_name):
            mapping = ColumnMapping(headers[index], role, f"by {option}")
            if mappings.setdefault(index, mapping).role != role:
                raise InvalidInputError(
                    f"The column {quote_text(header)} is named for two purposes. Keep one."
                )

    roles = {normalize_header(column.role): column.role for column in schema.columns}
    for role, header in options.columns.items():
        if normalize_header(role) not in roles:
            raise InvalidInputError(
                f"--column: {quote_text(role)} is not a role. Use {', '.join(roles.values())}."
            )
        apply_option("--column", header, roles[normalize_header(role)])
    for header in options.ignore:
        apply_option("--ignore", header, IGNORED)
    for header in options.categories:
        apply_option("--categories", header, CATEGORY if schema.has_features else IGNORED)
    for column in schema.columns:
        if not _map_role(column, headers, mappings, schema, file_name) and column.required:
            raise InvalidInputError(
                f"{file_name} has no column for {column.role}. Give it that header, or name it "
                f"with --column {column.role}=HEADER. Its columns are {quote_names(headers)}."
            )
    for index, header in enumerate(headers):
        if index not in mappings and (reason := _get_reason_to_ignore(header, schema)):
            mappings[index] = ColumnMapping(header, IGNORED, reason)
    _validate_headers(
        [h for i, h in enumerate(headers) if i not in mappings or mappings[i].role != IGNORED],
        file_name,
    )
    return mappings


def find_known_feature(header: str, schema: FileSchema) -> ColumnMapping | None:
    """Return the feature of an earlier file that `header` names, in that file's letter case."""
    kinds, name = schema.known_features, header
    if name not in kinds:
        name = next((known for known in kinds if known.lower() == header.lower()), "")
    return ColumnMapping(name, kinds[name]) if kinds.get(name) in (FIGURE, CATEGORY) else None


def _find_columns(headers: Sequence[str], requested: str, option: str, file_name: str) -> list[int]:
    for normalize in (clean_header, normalize_header):
        if indices := [i for i, h in enumerate(headers) if normalize(h) == normalize(requested)]:
            return indices
    if similar := get_close_matches(requested, headers, n=1):
        hint = f"Did you mean {quote_text(similar[0])}?"
    else:
        hint = f"It has {quote_names(headers)}."
    raise InvalidInputError(f"{option}: {file_name} has no column {quote_text(requested)}. {hint}")


def _map_role(
    column: Column,
    headers: Sequence[str],
    mappings: dict[int, ColumnMapping],
    schema: FileSchema,
    file_name: str,
) -> bool:
    """Add the best header for `column` to `mappings`, unless an option has. Return if mapped."""
    role = column.role
    scores = {}
    for index, header in enumerate(headers):
        score = NO_MATCH if index in mappings else column.match_header(normalize_header(header))
        # A header that matches only the pattern remains the feature that it was in earlier files.
        if score > PATTERN_MATCH or (score and not find_known_feature(header, schema)):
            scores[index] = score
    best_score = max(scores.values(), default=NO_MATCH)
    declared = [index for index, mapping in mappings.items() if mapping.role == role]
    indices = declared or [index for index, score in scores.items() if score == best_score]
    if not indices:
        return False
    is_critical = column.required or isinstance(column.column_type, CodeType)
    if len(indices) > 1 and (declared or is_critical or best_score != PATTERN_MATCH):
        raise InvalidInputError(
            f"{file_name} has more than one column that could be {role}: "
            f"{quote_names([headers[index] for index in indices])}. "
            f"Rename or remove one, or choose with --column {role}=HEADER."
        )
    selected = mappings.setdefault(indices[0], ColumnMapping(headers[indices[0]], role))
    # A second measure of size is still a figure; a second id or code is only a copy.
    if not isinstance(column.column_type, NumberType):
        reason = f"{role} is read from {selected.header}"
        for index, score in scores.items():
            if score > PATTERN_MATCH:
                mappings.setdefault(index, ColumnMapping(headers[index], IGNORED, reason))
    return True


def _get_reason_to_ignore(header: str, schema: FileSchema) -> str | None:
    key = normalize_header(header)
    if not header or header.startswith("Unnamed: "):
        return "it has no header"
    if key == normalize_header(ERROR_HEADER):
        return "it holds the causes of bad rows"
    for ignored_header, reason in schema.ignored_headers.items():
        if normalize_header(ignored_header) == key:
            return reason
    return None if schema.has_features else "it has no role in this kind of file"


def _validate_headers(headers: Sequence[str], file_name: str) -> None:
    counts = Counter(header.lower() for header in headers)
    for header in headers:
        if counts[header.lower()] > 1:
            raise InvalidInputError(
                f"{file_name} has two columns headed {quote_text(header)}. Rename or remove one."
            )
        if len(header) > limits.MAX_HEADER_LENGTH:
            raise InvalidInputError(
                f"{file_name}: the header {quote_text(header)} has {len(header):,} characters. "
                f"The limit is {limits.MAX_HEADER_LENGTH}."
            )


class ColumnProfile:
    """Statistics and a sample of a column that may be a feature."""

    def __init__(self, header: str) -> None:
        self.header, self.parser = header, NumberParser()
        self._sample_firm_ids: list[str | None] = []
        self._sample_cells: list[str] = []

    def profile_cells(self, cells: pl.Series, firm_ids: pl.Series) -> pl.Series | None:
        """Add one batch. Return its values if a cast to float parses every cell."""
        values = self.parser.profile_cells(cells)
        is_text = self.parser.non_numeric_count > self.parser.numeric_count
        sample_size = _TEXT_SAMPLE_SIZE if is_text else _NUMERIC_SAMPLE_SIZE
        if (capacity := sample_size - len(self._sample_cells)) > 0:
            has_value = cells.is_not_null()
            self._sample_firm_ids += firm_ids.filter(has_value).head(capacity).to_list()
            self._sample_cells += cells.filter(has_value).head(capacity).to_list()
        return values

    def infer_role(self) -> tuple[str, str]:
        """Return FIGURE, CATEGORY or IGNORED, and the reason to report, which may be empty."""
        if not self.parser.numeric_count + self.parser.non_numeric_count:
            return IGNORED, "it is empty"
        header_words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", self.header)).lower()
        if _IDENTIFIER_HEADER.search(header_words) or self.header == "#":
            return IGNORED, "its header names an identifier"
        cells = [c for c in map(str.strip, self._sample_cells) if c.lower() not in MISSING_VALUES]
        firm_count, distinct_count = len(set(self._sample_firm_ids)), len(set(cells))
        is_numeric = self._is_numeric(cells)
        if _is_date_column(cells, header_words, is_numeric):
            return IGNORED, DATE_COLUMN_REASON
        has_id_suffix = re.search(r"(no|nr|num|number|key|id|ref)$", header_words)
        if has_id_suffix and _is_fixed_width(cells) and distinct_count >= max(10, 0.9 * firm_count):
            return IGNORED, "it gives each firm its own number, as an identifier does"
        # Numbers such as 041 and 051 are labels.
        if is_numeric and not (_is_fixed_width(cells) and any(cell[0] == "0" for cell in cells)):
            return FIGURE, ""
        if re.fullmatch(r"(comment|remark|note)s?", header_words):
            return IGNORED, "it holds remarks"
        if _is_mostly_true(cells, _URL_OR_EMAIL.fullmatch):
            return IGNORED, "it holds web or e-mail addresses"
        if cells and median(map(len, cells)) > 150:
            return IGNORED, "it is free text, which --column can name as the description"
        if firm_count >= _MIN_FIRMS_FOR_UNIQUENESS and distinct_count >= 0.9 * firm_count:
            return IGNORED, "nearly every firm has its own value, as with an identifier"
        return CATEGORY, "its numbers have leading zeros" if is_numeric else ""

    def _is_numeric(self, cells: list[str]) -> bool:
        """Return whether the column's non-numeric cells, if any, are errors among figures."""
        numeric_count = self.parser.numeric_count + self.parser.malformed_count
        text_count = self.parser.non_numeric_count - self.parser.malformed_count
        if text_count > numeric_count:
            return False
        if text_count <= max(1, numeric_count // 50):
            return True
        # Grades such as 1, 2, 3 and X repeat. Figures do not.
        distinct = {cell for cell in cells if re.fullmatch(r"[^A-Za-z]*\d[^A-Za-z]*", cell)}
        return len(distinct) > min(len(cells) / 2, 30)


def _is_mostly_true(cells: list[str], predicate: Callable[[str], object]) -> bool:
    sample = cells[:100]
    return bool(sample) and sum(bool(predicate(cell)) for cell in sample) >= 0.8 * len(sample)


def _is_date_column(cells: list[str], header_words: str, is_numeric: bool) -> bool:
    """Numeric cells count as dates only if the header or their length also suggests it."""
    if not is_numeric or "date" in header_words.split():
        return _is_mostly_true(cells, parse_period)
    lengths = (4, 6, 8) if _DATE_HEADER.search(header_words) else (8,) if len(cells) >= 20 else ()
    return _is_mostly_true(cells, lambda cell: len(cell) in lengths and parse_period(cell))


def _is_fixed_width(cells: list[str]) -> bool:
    return all(cell.isdigit() and len(cell) == len(cells[0]) > 1 for cell in cells)
