"""The base class of cell parsers, and the parsers of text, categories and references."""

import re
import unicodedata
from typing import Any, NamedTuple

import polars as pl

from finbins_web.tables.errors import CellParseError, quote_text

_DASHES_AND_DOTS = ("", "-", "--", "–", "—", ".", "..", "...", "…", ":")
_NULL_WORDS = ("n/a", "n.a.", "n.a", "na", "<na>", "nan", "nat", "null", "none", r"\n")
_EXCEL_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
MISSING_VALUES = frozenset({*_DASHES_AND_DOTS, *_NULL_WORDS, *_EXCEL_ERRORS, "[x]", "[c]", "[z]"})
TOTAL_PATTERN = r"^\s*(?i:(?:grand |sub-?)?totals?)\s*(?:\(.*\))?:?\s*$"
NOTE_PATTERN = r"^\s*(?i:sources?|notes?):"
# Up to this many cells, as in most API requests, a loop is faster than vectorized operations.
_MAX_LOOPED_CELLS = 32


class ParsedColumn(NamedTuple):
    values: pl.Series
    # For each cell, the cause of its error or null. None if there is no error.
    causes: pl.Series | None = None


class CellParser:
    """Parses one column. `observe_cells` may be given all its cells before any is parsed."""

    dtype: type[pl.DataType] = pl.String
    # Matches only cells that `parse_cell` would return unchanged.
    unchanged_pattern: str | None = None
    max_length = 200

    def observe_cells(self, cells: pl.Series) -> None:
        """Collect column statistics from one batch."""

    def parse_cells(self, cells: pl.Series) -> ParsedColumn:
        """Parse one batch. In a large one, each distinct cell is parsed once."""
        if len(cells) <= _MAX_LOOPED_CELLS:
            values, causes = self._parse_list(cells.to_list())
            return ParsedColumn(values, causes if causes.count() else None)
        unparsed = cells
        if self.unchanged_pattern:
            cells = cells.str.strip_chars(" ")
            is_too_long = cells.str.len_bytes() > self.max_length
            unparsed = cells.filter(~cells.str.contains(self.unchanged_pattern) | is_too_long)
            if unparsed.is_empty():
                return ParsedColumn(cells)
        distinct = unparsed.drop_nulls().unique()
        values, causes = self._parse_list(distinct.to_list())
        if self.unchanged_pattern:
            values = cells.replace(distinct, values)
        else:
            values = map_cells(cells, distinct, values)
        return ParsedColumn(values, map_cells(cells, distinct, causes) if causes.count() else None)

    def parse_cell(self, cell: str) -> Any:
        """Return the value of one raw cell, or None. Raises `CellParseError`.

        Figures can be parsed only by `parse_cells`.
        """
        cell = normalize_cell(cell)
        if "\0" in cell:
            raise CellParseError(f"{quote_text(cell)} holds a NUL character. Remove it.")
        if len(cell) > self.max_length:
            raise CellParseError(
                f"{quote_text(cell)} has {len(cell):,} characters. "
                f"The limit is {self.max_length:,}."
            )
        return self._convert_cell(cell) if cell else None

    def _convert_cell(self, cell: str) -> Any:
        """Return the value of a normalized, non-empty cell. Raises `CellParseError`."""
        return cell

    def _parse_list(self, cells: list[str | None]) -> tuple[pl.Series, pl.Series]:
        results = [self._try_parse_cell(cell) if cell else (None, None) for cell in cells]
        return (
            pl.Series([value for value, _ in results], dtype=self.dtype),
            pl.Series([cause for _, cause in results], dtype=pl.String),
        )

    def _try_parse_cell(self, cell: str) -> tuple[Any, str | None]:
        try:
            return self.parse_cell(cell), None
        except CellParseError as error:
            return None, str(error)


def map_cells(cells: pl.Series, keys: pl.Series, values: pl.Series) -> pl.Series:
    """Replace each cell that is in `keys` by its element of `values`, and the others by null."""
    if keys.is_empty():
        return values.clear(len(cells))
    return cells.replace_strict(keys, values, default=None, return_dtype=values.dtype)


def normalize_cell(cell: str) -> str:
    """Normalize line ends and accents (NFC), and strip surrounding whitespace."""
    cell = cell.replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", cell).strip().strip("\u200b\ufeff").strip()


def unwrap_cell(cell: str) -> str:
    """Convert digits to ASCII (NFKC), and remove the ="0123" that protects zeros from Excel."""
    cell = unicodedata.normalize("NFKC", cell)
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


class TextParser(CellParser):
    unchanged_pattern = r"^[!-~¡-ɏ](?:[\n -~¡-ɏ‐-‧€]*[!-~¡-ɏ])?$"

    def __init__(self, max_length: int) -> None:
        self.max_length = max_length

    def _convert_cell(self, cell: str) -> str:
        return cell.replace("\u00a0", " ")


class CategoryParser(CellParser):
    def __init__(self, max_length: int) -> None:
        self.max_length = max_length

    def _convert_cell(self, cell: str) -> str:
        # A data frame writes the integers of a column with missing values as 2.0.
        return cell[:-2] if cell.endswith(".0") and cell[:-2].isdigit() else " ".join(cell.split())


class ReferenceParser(CellParser):
    unchanged_pattern = r"^[A-Za-z_/-]*[0-9][0-9A-Za-z_/-]*$"
    # An integer as a spreadsheet or a data frame may format it: 1,750 or 1750.0.
    _INTEGER_PATTERN = r"^(?:[0-9]+|[0-9]{1,3}(?:[,\u00a0\u202f][0-9]{3})+)(?:\.00?)?$"

    def __init__(self, max_length: int, required: bool) -> None:
        self.max_length, self._required = max_length, required
        self._all_integers: bool | None = None

    def observe_cells(self, cells: pl.Series) -> None:
        if self._all_integers is not False:
            cells = cells.str.strip_chars()
            non_integers = cells.filter(~cells.str.contains(self._INTEGER_PATTERN))
            self._all_integers = non_integers.str.to_lowercase().is_in(list(MISSING_VALUES)).all()

    def _convert_cell(self, cell: str) -> str | None:
        cell = unwrap_cell(cell)
        # NA and NAN may be a firm's ticker, and so its id.
        if cell.lower() in MISSING_VALUES and not (self._required and cell.isalpha()):
            return None
        if re.fullmatch(r"\d([.,]\d+)?[eE]\+\d+", cell):
            raise CellParseError(
                f"{quote_text(cell)} is a reference that a spreadsheet has rounded, and its digits "
                "are lost. Save the column as text from the original."
            )
        if re.match(f"{TOTAL_PATTERN}|{NOTE_PATTERN}", cell):
            raise CellParseError(
                f"{quote_text(cell)} marks totals or a note, not data. Remove the row."
            )
        return re.sub(r"[, ]|\..*", "", cell) if self._all_integers else cell
