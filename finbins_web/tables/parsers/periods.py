"""Parse years, quarters, months and dates, each as its last day, and booleans."""

import re
from calendar import monthrange
from contextlib import suppress
from datetime import date, timedelta

import polars as pl

from finbins_web.tables.errors import CellParseError, quote_text
from finbins_web.tables.parsers.base import MISSING_VALUES, CellParser, normalize_cell, unwrap_cell

DAY_FIRST, MONTH_FIRST = "day-first", "month-first"
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: month
    for month, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in (3, 4, 9)
}
_TIME = re.compile(r"[t, ]+\d{1,2}:\d\d(:\d\d([.,]\d+)?)? ?([ap]m)? ?(z|utc|gmt|[+-][\d:]{2,5})?$")
_DAY_MONTH_IN_ANY_ORDER = re.compile(r"(\d{1,2})([-/. ])(\d{1,2})\2(\d{4}|\d\d)")
_YEAR, _SHORT_YEAR = r"(?P<year>\d{4})", r"(?P<year>\d{4}|\d\d)"
_DAY, _MONTH_NAME = r"(?P<day>\d{1,2})(?:st|nd|rd|th)?", r"(?P<month>[a-z]{3,9})"
_QUARTER_OR_HALF, _SEPARATOR = r"(?:[qt](?P<quarter>[1-4])|[hs](?P<half>[12]))", r"[-/., ]*"
_FORMATS = [
    re.compile(pattern)
    for pattern in (
        rf"(?:fy ?)?{_YEAR}",
        rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)?",
        rf"{_YEAR}[-/. ](?P<month>\d{{1,2}})[-/. ]{_DAY}",
        # 2019.1 is rejected: it may be January, the first quarter, or what Excel made of 2019.10.
        rf"{_YEAR}(?:[-/ m]|-m|\.(?=\d\d))(?P<month>\d{{1,2}})",
        rf"(?P<month>\d{{1,2}})[-/.]{_YEAR}",
        rf"{_YEAR}{_SEPARATOR}{_QUARTER_OR_HALF}",
        rf"{_QUARTER_OR_HALF}{_SEPARATOR}{_YEAR}",
        rf"(?:{_DAY}{_SEPARATOR})?{_MONTH_NAME}{_SEPARATOR}{_SHORT_YEAR}",
        rf"{_MONTH_NAME}{_SEPARATOR}{_DAY}[-/., ]+{_YEAR}",
        rf"{_YEAR}{_SEPARATOR}{_MONTH_NAME}(?:{_SEPARATOR}{_DAY})?",
    )
]
_TRUE_VALUES = {"1", "1.0", "y", "yes", "t", "true", "x", "ceased", "dissolved", "closed", "dead"}
_FALSE_VALUES = {
    "0",
    "0.0",
    "n",
    "no",
    "f",
    "false",
    "active",
    "live",
    "open",
    "9999-12-31",
    "31/12/9999",
}
# A century has fewer days, so a column has shown its day-month order by then.
_MAX_DISTINCT_CELLS = 50_000


def parse_period(cell: str) -> dict[str, date]:
    """Return the last day of the period `cell`, for each day-month order that can parse it."""
    text = re.sub(r"^(\d+)\.0+$", r"\1", _TIME.sub("", unwrap_cell(cell).lower()))
    text = re.sub(r"^(\d{1,3})[,. ](\d{3})$", r"\1\2", text)  # formatted as an amount: 2,019
    days = {}
    if match := _DAY_MONTH_IN_ANY_ORDER.fullmatch(text):
        first, separator, second, year = match.groups()
        days[DAY_FIRST] = _get_last_day(year, second, first)
        # Locales that put the month first do not separate dates with points.
        days[MONTH_FIRST] = None if separator == "." else _get_last_day(year, first, second)
    elif re.fullmatch(r"[2-6]\d{4}(\.\d{3,})?", text):
        excel_date = date(1899, 12, 30) + timedelta(int(text[:5]))
        days = dict.fromkeys((DAY_FIRST, MONTH_FIRST), excel_date)
    elif match := next(filter(None, (pattern.fullmatch(text) for pattern in _FORMATS)), None):
        days = dict.fromkeys((DAY_FIRST, MONTH_FIRST), _get_last_day(**match.groupdict()))
    return {order: day for order, day in days.items() if day}


def _get_last_day(
    year: str, month: str | None = None, day: str | None = None, quarter: str = "", half: str = ""
) -> date | None:
    full_year = int(year) if len(year) == 4 else 1970 + (int(year) - 70) % 100
    with suppress(ValueError):
        if month:
            last_month = _MONTHS.get(month) or int(month)
        else:
            last_month = int(quarter) * 3 if quarter else int(half or 2) * 6
        if 1800 <= full_year <= 2100:
            return date(
                full_year, last_month, int(day) if day else monthrange(full_year, last_month)[1]
            )
    return None


class PeriodParser(CellParser):
    dtype = pl.Date

    def __init__(self, declared_order: str | None = None) -> None:
        self._declared_order = declared_order
        self._seen_cells: set[str] = set()
        self._votes = {DAY_FIRST: 0, MONTH_FIRST: 0}

    def observe_cells(self, cells: pl.Series) -> None:
        for cell in set(cells.drop_nulls().unique().head(_MAX_DISTINCT_CELLS)) - self._seen_cells:
            if len(self._seen_cells) < _MAX_DISTINCT_CELLS:
                self._seen_cells.add(cell)
                if len(days := parse_period(normalize_cell(cell))) == 1:
                    self._votes[next(iter(days))] += 1

    def _convert_cell(self, cell: str) -> date | None:
        if cell.lower() in MISSING_VALUES:
            return None
        days = parse_period(cell)
        if not days:
            raise CellParseError(
                f"{quote_text(cell)} is not a period. Write 2019, 2019Q1, 201903 or 2019-03-31."
            )
        observed_orders = [order for order, votes in self._votes.items() if votes]
        order = self._declared_order or (observed_orders[0] if len(observed_orders) == 1 else None)
        if order and order not in days:
            raise CellParseError(f"{quote_text(cell)} is not a {order} date.")
        if not order and len(set(days.values())) > 1:
            raise CellParseError(
                f"{quote_text(cell)} may be {days[DAY_FIRST]} or {days[MONTH_FIRST]}. "
                "Write it year first or, for a file, give --dates day-first or month-first."
            )
        return days[order or next(iter(days))]


class BooleanParser(CellParser):
    dtype = pl.Boolean

    def _convert_cell(self, cell: str) -> bool | None:
        word = cell.lower()
        if word in MISSING_VALUES:
            return None
        if word in _TRUE_VALUES or word in _FALSE_VALUES:
            return word in _TRUE_VALUES
        if days := parse_period(cell):
            return min(days.values()) <= date.today()
        raise CellParseError(f"{quote_text(cell)} is not yes, no or a date.")
