"""Parse figures in regional formats, inferring the decimal separator of each column."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from finbins_web.tables.errors import quote_text
from finbins_web.tables.limits import MAX_FIGURE
from finbins_web.tables.parsers.base import MISSING_VALUES, CellParser, ParsedColumn, map_cells

POINT, COMMA = "point", "comma"
_CURRENCY_PATTERN = r"\s*(?:US\$|[£$€¥]|GBP|EUR|USD|CHF)\s*"
# Digits with one mistyped character (12,5O0), or with a multiplier (1.2m).
_MALFORMED_PATTERN = (
    r"^[-(£$€]*(?:\d[\d,. ]*(?:[Ool?*]|[,.]{2})[\d,.Oo]*|\d[\d,.]* ?(?i:k|m|mn|bn|million))\)?$"
)
# This many unambiguous decimal points determine a column's separator.
_DECISIVE_VOTE_MARGIN = 100


class NumberParser(CellParser):
    """Parses figures, and counts the evidence for a column's type and decimal separator."""

    dtype = pl.Float64

    def __init__(self) -> None:
        self.decimal_separator = POINT
        # Malformed cells are the non-numeric ones that nearly are numbers.
        self.numeric_count = self.non_numeric_count = self.malformed_count = 0
        # Cells that are numbers with one decimal separator only.
        self.votes = {POINT: 0, COMMA: 0}
        # Cells whose value depends on the decimal separator.
        self.ambiguous_count = 0
        self.first_ambiguous_cell = ""

    @property
    def vote_margin(self) -> int:
        return self.votes[POINT] - self.votes[COMMA]

    @property
    def is_cast_valid(self) -> bool:
        """Whether the values that `profile_cells` returned hold under `decimal_separator`."""
        return self.decimal_separator == POINT or not (self.votes[POINT] or self.ambiguous_count)

    def profile_cells(self, cells: pl.Series) -> pl.Series | None:
        """Add one batch to the counts. Return its values if a cast to float parses every cell."""
        non_null = cells.drop_nulls()
        values = non_null.cast(pl.Float64, strict=False)
        all_cast = _are_all_valid(values)
        if not all_cast:
            is_valid = (values.abs() <= MAX_FIGURE).fill_null(False)
            self._count_formatted_cells(non_null.filter(~is_valid))
            non_null = non_null.filter(is_valid)
        self.numeric_count += len(non_null)
        if (
            self.vote_margin < self.ambiguous_count + _DECISIVE_VOTE_MARGIN
            and (has_point := non_null.str.contains(".", literal=True)).any()
        ):
            with_point = non_null.filter(has_point)
            ambiguous = with_point.filter(with_point.str.contains(r"^[+-]?[1-9]\d{0,2}\.\d{3}$"))
            self.votes[POINT] += len(with_point) - len(ambiguous)
            self._count_ambiguous_cells(ambiguous, len(ambiguous))
        return _restore_nulls(values, cells) if all_cast else None

    def parse_cells(self, cells: pl.Series) -> ParsedColumn:
        separator = self.decimal_separator
        values = cells.cast(pl.Float64, strict=False)
        may_cast = separator == POINT or cells.dtype != pl.String
        if may_cast and _are_all_valid(values, null_count=cells.null_count()):
            return ParsedColumn(values)
        cells = cells.cast(pl.String)
        is_valid = (values.abs() <= MAX_FIGURE).fill_null(False)
        if separator == COMMA:
            is_valid &= ~cells.str.contains(".", literal=True).fill_null(False)
        parsed = _parse_formatted_cells(cells.filter(~is_valid).drop_nulls().unique())
        values = values.zip_with(is_valid, map_cells(cells, parsed["cell"], parsed[separator]))
        invalid = parsed.filter(~pl.col("is_missing"), pl.col(separator).is_null())
        if invalid.is_empty():
            return ParsedColumn(values)
        other_separator = COMMA if separator == POINT else POINT
        detail = f" with a decimal {separator}, the mark in use here"
        causes = [
            f"{quote_text(cell)} is not a number{'' if other_value is None else detail}."
            for cell, other_value in invalid.select("cell", other_separator).iter_rows()
        ]
        return ParsedColumn(values, map_cells(cells, invalid["cell"], pl.Series(causes)))

    def _count_formatted_cells(self, cells: pl.Series) -> None:
        counts = cells.alias("cell").value_counts()
        parsed = _parse_formatted_cells(counts["cell"]).with_columns(counts["count"])
        parsed = parsed.filter(~pl.col("is_missing"))
        by_point, by_comma = parsed[POINT].is_not_null(), parsed[COMMA].is_not_null()
        is_ambiguous = (parsed[POINT] != parsed[COMMA]).fill_null(False)
        is_malformed = parsed["cell"].str.strip_chars().str.contains(_MALFORMED_PATTERN)

        def count_cells(mask: pl.Series) -> int:
            return int(parsed["count"].filter(mask).sum())

        self.numeric_count += count_cells(by_point | by_comma)
        self.non_numeric_count += count_cells(~by_point & ~by_comma)
        self.malformed_count += count_cells(~by_point & ~by_comma & is_malformed)
        self.votes[POINT] += count_cells(by_point & ~by_comma)
        self.votes[COMMA] += count_cells(by_comma & ~by_point)
        ambiguous = parsed["cell"].filter(is_ambiguous).sort()
        self._count_ambiguous_cells(ambiguous, count_cells(is_ambiguous))

    def _count_ambiguous_cells(self, cells: pl.Series, count: int) -> None:
        self.ambiguous_count += count
        if count and not self.first_ambiguous_cell:
            self.first_ambiguous_cell = cells[0]


def infer_decimal_separators(
    parsers: Sequence[NumberParser], delimiter: str | None, declared: str | None
) -> NumberParser | None:
    """Set each parser's `decimal_separator`. Return a parser that stays ambiguous, if any.

    `delimiter` is the CSV file's, and `declared` is the `--decimal` option. A column with enough
    votes follows them. The others follow the whole file, so that one mistyped cell (12,50 among
    1,200 and 3,400) cannot change the values of the rest.
    """
    decided = [p for p in parsers if abs(p.vote_margin) > max(1, p.ambiguous_count)]
    file_margin = sum(parser.vote_margin for parser in parsers)
    if declared:
        default = declared
    elif delimiter is None:
        default = POINT
    elif file_margin < (0 if delimiter == ";" else -1):
        default = COMMA
    else:
        default = POINT if file_margin > 0 or delimiter == "," else ""
    for parser in decided:
        parser.decimal_separator = POINT if parser.vote_margin > 0 else COMMA
    is_mixed = not declared and any(parser.decimal_separator != default for parser in decided)
    for parser in parsers:
        if parser in decided:
            continue
        if parser.ambiguous_count and (is_mixed or not default):
            return parser
        parser.decimal_separator = default or (COMMA if parser.vote_margin < 0 else POINT)
    return None


def _are_all_valid(values: pl.Series, null_count: int = 0) -> bool:
    # The sum detects a NaN, which `min` and `max` skip.
    aggregates: list = [values.sum(), values.min() or 0, values.max() or 0]
    return values.null_count() == null_count and all(abs(x) <= MAX_FIGURE for x in aggregates)


def _restore_nulls(values: pl.Series, cells: pl.Series) -> pl.Series:
    """Scatter `values` to the non-null `cells`: several times faster than casting the nulls too."""
    if not cells.has_nulls():
        return values
    scattered = np.full(len(cells), np.nan)
    scattered[np.flatnonzero(cells.is_not_null().to_numpy())] = values.to_numpy()
    return pl.Series(cells.name, scattered, nan_to_null=True)


def _build_value_expression(thousands: str, decimal: str) -> pl.Expr:
    integer = rf"\d*|[1-9]\d{{0,2}}(?:[ '’{thousands}]\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}}"
    pattern = rf"^[+-]?(?:{integer})(?:[{decimal}]\d*)?(?:[eE][+-]?\d+)?$"
    number = pl.col("number")
    digits = number.str.replace_many([" ", "'", "’", thousands, decimal], ["", "", "", "", "."])
    value = digits.cast(pl.Float64, strict=False)
    value = pl.when("is_percent").then((value / 100).round_sig_figs(15)).otherwise(value)
    return pl.when(number.str.contains(pattern) & (value.abs() <= MAX_FIGURE)).then(value)


def _parse_formatted_cells(cells: pl.Series) -> pl.DataFrame:
    """Return the columns `cell`, `is_missing`, and the value under `point` and under `comma`."""
    text, number = pl.col("text"), pl.col("number")
    is_missing = number.str.to_lowercase().is_in(list(MISSING_VALUES))
    return (
        cells.alias("cell")
        .to_frame()
        .lazy()
        # Superscripts are footnote marks, which NFKC would convert to digits.
        .with_columns(text=pl.col("cell").str.replace_many(list("¹²³⁴⁵⁶⁷⁸⁹⁰"), ["?"]))
        .with_columns(text=text.str.normalize("NFKC").str.strip_chars())
        .with_columns(number=text.str.replace_all(_CURRENCY_PATTERN, ""))
        .with_columns(
            is_missing=is_missing & ((number != "") | (text == "")),
            is_percent=number.str.ends_with("%"),
            number=number.str.strip_suffix("%")
            .str.replace_many(["−", "–"], ["-"])
            .str.strip_chars()
            .str.replace(r"^(?:\( *(.*?) *\)|(.*\d)-|- +(.*))$", "-${1}${2}${3}"),
        )
        .select(
            "cell",
            "is_missing",
            point=_build_value_expression(",", "."),
            comma=_build_value_expression(".", ","),
        )
        .collect()
    )
