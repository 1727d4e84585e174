"""Errors in rows, and the formatting of users' text for error messages."""

from collections.abc import Sequence
from dataclasses import dataclass

from finbins_web.core.exceptions import InvalidInputError

MAX_LISTED_ERRORS = 100
_MAX_QUOTED_LENGTH = 60
_MAX_QUOTED_NAMES = 12


class CellParseError(Exception):
    """A cell cannot be parsed. The message is the cause."""


@dataclass(frozen=True)
class RowError:
    line: int
    # The column's header, or empty if the error concerns the whole row.
    column: str
    cause: str

    def __str__(self) -> str:
        column = f", column {self.column}" if self.column else ""
        return f"line {self.line}{column}: {self.cause}"


def build_file_error(file_name: str, errors: Sequence[RowError], advice: str) -> InvalidInputError:
    """Return an exception that lists `errors`, followed by `advice`."""
    lines = [f"{file_name} {error}" for error in errors]
    return InvalidInputError((" " if len(lines) == 1 else "\n").join([*lines, advice]))


def quote_text(text: str) -> str:
    """Return `text` in quotes, truncated, with unprintable characters replaced by spaces."""
    printable = "".join(c if c.isprintable() else " " for c in text[:_MAX_QUOTED_LENGTH])
    return f'"{printable}..."' if len(text) > _MAX_QUOTED_LENGTH else f'"{printable}"'


def quote_names(names: Sequence[str]) -> str:
    """Return the first of `names`, quoted and separated by commas, and a count of the rest."""
    quoted = ", ".join(map(quote_text, names[:_MAX_QUOTED_NAMES]))
    omitted_count = len(names) - _MAX_QUOTED_NAMES
    return f"{quoted} and {omitted_count} more" if omitted_count > 0 else quoted
