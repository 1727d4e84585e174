"""Parse codes as people write them, and as spreadsheets corrupt them.

Excel converts a code to a number and drops its zeros: 01610 becomes 1610, which is also the class
16.10. So a cell has up to two kinds of interpretation, as written and with a zero restored, and the
digit counts of the column's other codes select between them.
"""

import re
from collections import Counter
from functools import cached_property, lru_cache
from typing import NamedTuple

import polars as pl

from finbins_web.tables.errors import CellParseError, quote_text
from finbins_web.tables.parsers.base import MISSING_VALUES, CellParser, normalize_cell, unwrap_cell
from finbins_web.tables.schema import CodeType

_CODE_WITH_TITLE = re.compile(
    r"([A-Z]?[\d./ ]*\d[A-Z]?\b|[A-Z](?= *[-–—:]))[-–—:( ]+[^\W\d]{2}.*", re.DOTALL
)
_FLOAT = re.compile(r"(\d{3,})[.,]0+")
_LONG_CODE = re.compile(r"\d[\d.]{3,}")
_MAX_DISTINCT_CELLS = 50_000
# Companies House writes "None Supplied".
_MISSING_CODES = MISSING_VALUES | {
    *("?", "none supplied", "not known", "not coded", "uncoded", "unknown", "tbc")
}


class _Interpretation(NamedTuple):
    code: str
    digit_count: int
    # "leading", "trailing", or empty if the cell is taken as written.
    restored_zero: str


def _strip_punctuation(code: str) -> str:
    return re.sub(r"[\W_]", "", code.upper())


@lru_cache(maxsize=8)
def _index_spellings(code_type: CodeType) -> dict[str, list[str]]:
    """Return the codes that each spelling without punctuation may denote."""
    exact: dict[str, list[str]] = {}
    for code in code_type.titles or ():
        exact.setdefault(_strip_punctuation(code), []).append(code)
    longer = {_strip_punctuation(code) + "0": [code] for code in code_type.padded}
    shorter = {_strip_punctuation(code).removesuffix("0"): [code] for code in code_type.padded}
    return shorter | longer | exact


class OwnCodeParser(CellParser):
    """Accepts any code as written, unless earlier files show that it has lost a zero."""

    def __init__(self, code_type: CodeType) -> None:
        self.max_length, self._previous_codes = code_type.max_length, code_type.previous_codes
        self._previous_lengths = {len(code) for code in code_type.previous_codes}
        self._all_floats: bool | None = None
        self._has_intact_zeros = False

    def observe_cells(self, cells: pl.Series) -> None:
        cells = cells.unique().str.strip_chars().str.to_lowercase()
        if self._all_floats is not False:
            is_missing = cells.is_in(list(_MISSING_CODES))
            self._all_floats = (cells.str.contains(r"^\d+\.0$") | is_missing).all()
        self._has_intact_zeros |= cells.str.contains(r"^(0\d[\d.]*|\d+\.\d+0)$").any()

    def _convert_cell(self, cell: str) -> str | None:
        cell = unwrap_cell(cell)
        if cell.lower() in _MISSING_CODES:
            return None
        if self._all_floats or re.fullmatch(r"\d{4,}\.0", cell):
            cell = cell.removesuffix(".0")
        if self._has_intact_zeros or len(cell) in self._previous_lengths:
            return cell
        restored = [f"0{cell}", *([f"{cell}0", f"0{cell}0"] if "." in cell else [])]
        return next((code for code in restored if code in self._previous_codes), cell)


class CodeParser(CellParser):
    """Accepts the codes of one scheme."""

    max_length = 1000

    def __init__(self, code_type: CodeType) -> None:
        self._code_type, self._titles = code_type, code_type.titles or {}
        self._spellings = _index_spellings(code_type)
        # Stays empty for JSON strings, which no spreadsheet has corrupted.
        self._cell_counts: Counter[str] = Counter()

    def observe_cells(self, cells: pl.Series) -> None:
        for cell, count in cells.drop_nulls().alias("cell").value_counts().iter_rows():
            if len(self._cell_counts) >= _MAX_DISTINCT_CELLS:
                return
            if (cell := normalize_cell(cell)).lower() not in _MISSING_CODES:
                self._cell_counts[cell[: self.max_length]] += count

    def count_unknown_codes(self) -> int:
        """Return the number of distinct unknown codes if they fill most rows, and otherwise 0."""
        counts = [n for cell, n in self._cell_counts.items() if not self._interpret_cell(cell)]
        return len(counts) if 2 * sum(counts) > self._cell_counts.total() else 0

    def _convert_cell(self, cell: str) -> str | None:
        if cell.lower() in _MISSING_CODES and cell not in self._titles:
            return None
        candidates = self._interpret_cell(cell)
        if self._code_type.is_exported:
            displayed = [c for c in candidates if c.digit_count == len(_strip_punctuation(c.code))]
            candidates = displayed or candidates
        as_written = [candidate for candidate in candidates if not candidate.restored_zero]
        if as_written and not self._cell_counts:
            candidates = as_written
        if any(candidate.restored_zero for candidate in candidates):
            candidates = self._filter_by_column(cell, candidates, as_written)
        codes = list(dict.fromkeys(candidate.code for candidate in candidates))
        if not codes:
            raise CellParseError(self._explain_unknown_code(cell))
        if len(codes) > 1:
            raise CellParseError(
                f"{quote_text(cell)} may be {' or '.join(map(self._format_code, codes))}, and the "
                "column's other codes do not say which. Save the codes as text, with all their "
                "digits."
            )
        return codes[0]

    def _filter_by_column(
        self, cell: str, candidates: list[_Interpretation], as_written: list[_Interpretation]
    ) -> list[_Interpretation]:
        """Return the `candidates` that are consistent with the column's other codes."""
        digit_counts = self._get_digit_counts(restored=False)
        if as_written:
            digit_counts |= self._get_digit_counts(restored=True)
        consistent = [c for c in candidates if not digit_counts or c.digit_count in digit_counts]
        if not as_written:
            return consistent
        # Excel drops all such zeros or none, so one intact zero shows that it dropped none.
        plausible = [c for c in consistent if c.restored_zero not in self._intact_zeros]
        if cell in self._titles or any(not c.restored_zero for c in consistent):
            consistent = plausible
        elif consistent != plausible:
            consistent = as_written + consistent
        # 64.2 and 64.20 cover the same firms, so an ambiguity between them is not an error.
        if len(consistent) > 1 and all(c.restored_zero != "leading" for c in consistent):
            return as_written
        return consistent or as_written

    @cached_property
    def _unambiguous_formats(self) -> set[tuple[int, bool]]:
        """For cells with one interpretation: its digit count, and whether it restores a zero."""
        return {
            (candidates[0].digit_count, bool(candidates[0].restored_zero))
            for candidates in map(self._interpret_cell, self._cell_counts)
            if len(candidates) == 1
        }

    def _get_digit_counts(self, *, restored: bool) -> set[int]:
        return {count for count, has_zero in self._unambiguous_formats if has_zero == restored}

    @cached_property
    def _intact_zeros(self) -> set[str]:
        patterns = {"leading": r"0\d+([.,]\d+)?", "trailing": r"\d+[.,]\d+0"}
        return {
            position
            for position, pattern in patterns.items()
            if any(re.fullmatch(pattern, cell) for cell in self._cell_counts)
        }

    @cached_property
    def _has_dotted_codes(self) -> bool:
        return any(re.fullmatch(r"\d+[.,]\d\d", cell) for cell in self._cell_counts)

    def _interpret_cell(self, cell: str) -> list[_Interpretation]:
        text = cell if cell in self._titles else unwrap_cell(cell).upper()
        match = _CODE_WITH_TITLE.fullmatch(text) or _FLOAT.fullmatch(text)
        if match and text not in self._titles:
            further_codes = _LONG_CODE.findall(text, match.end(1))
            if any(map(self._find_codes, further_codes)):
                return []
            text = match[1].strip()
        spellings = [(text, "")]
        if match := re.fullmatch(r"([1-9]\d*)(?:[.,](\d+))?", text):
            integer, fraction = match[1], match[2] or ""
            if len(integer) == 1 and fraction and text not in self._titles:
                spellings = []  # 1.61 is never 16.1
            if len(integer) == 1 or not fraction:
                spellings.append((f"0{text}", "leading"))
            if len(integer) <= 2 and len(fraction) == 1:
                spellings.append((f"{integer:0>2}.{fraction}0", "trailing"))
            if len(integer) == 2 and not fraction and self._has_dotted_codes:
                spellings.append((f"{integer}.00", "trailing"))
            if fraction == "0" and _strip_punctuation(text) not in self._spellings:
                spellings.append((integer, ""))
        return [
            _Interpretation(code, len(_strip_punctuation(spelling)), restored_zero)
            for spelling, restored_zero in spellings
            for code in self._find_codes(spelling)
        ]

    def _find_codes(self, spelling: str) -> list[str]:
        if spelling in self._titles:
            return [spelling]
        # A sign or a comparison operator is not punctuation.
        if spelling.startswith(("-", "<", ">")):
            return []
        return self._spellings.get(_strip_punctuation(spelling), [])

    def _format_code(self, code: str) -> str:
        return f"{code} ({self._titles[code]})" if self._titles[code] else code

    def _explain_unknown_code(self, cell: str) -> str:
        cause = f"{quote_text(cell)} is not a code in {self._code_type.scheme_name}."
        if candidates := self._interpret_cell(cell):
            return f"{cause} If it has lost a zero, write {self._format_code(candidates[0].code)}."
        if len(_LONG_CODE.findall(cell)) > 1:
            return f"{cause} Give one code, that of the main activity."
        prefix = _strip_punctuation(cell)[:-1]
        siblings = [c for digit in range(10) for c in self._spellings.get(f"{prefix}{digit}", ())]
        if len(prefix) < 2 or not siblings:
            return cause
        labels = map(self._format_code, siblings) if len(siblings) < 5 else siblings
        return f"{cause} The nearest are {', '.join(labels)}."
