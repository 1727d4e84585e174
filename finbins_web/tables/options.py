"""Options for reading one file, from a command's arguments or a form's fields."""

import re
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from finbins_web.core.exceptions import InvalidInputError


@dataclass(frozen=True)
class ReadOptions:
    # The header of the column for each role.
    columns: Mapping[str, str] = field(default_factory=dict)
    categories: Sequence[str] = ()
    ignore: Sequence[str] = ()
    sheet: str | None = None
    skip_bad_rows: bool = False
    # These two resolve ambiguous cells, such as 1,234 and 01/02/2019.
    decimal: str | None = None
    dates: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the form in which a queued job stores the options. The keys must not change."""
        return {
            "columns": dict(self.columns),
            "categories": list(self.categories),
            "ignore": list(self.ignore),
            "sheet": self.sheet,
            "skip_bad_rows": self.skip_bad_rows,
            "decimal": self.decimal,
            "dates": self.dates,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            columns=stored["columns"],
            categories=stored["categories"],
            ignore=stored["ignore"],
            sheet=stored["sheet"],
            skip_bad_rows=stored["skip_bad_rows"],
            decimal=stored["decimal"],
            dates=stored["dates"],
        )

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        def add_repeatable_option(option: str, metavar: str, help_text: str) -> None:
            parser.add_argument(
                option, action="append", default=[], metavar=metavar, help=help_text
            )

        add_repeatable_option(
            "--column", "ROLE=HEADER", "take the column with this header for this role"
        )
        add_repeatable_option("--categories", "A,B", "take these columns for categories")
        add_repeatable_option("--ignore", "A,B", "leave these columns out")
        parser.add_argument("--sheet", help="the Excel sheet to read")
        parser.add_argument(
            "--skip-bad-rows",
            action="store_true",
            help="import the good rows and write the bad ones out",
        )
        parser.add_argument(
            "--decimal",
            choices=["point", "comma"],
            help="the decimal mark, where 1,234 or 1.234 could be read either way",
        )
        parser.add_argument(
            "--dates",
            choices=["day-first", "month-first"],
            help="the order of dates, where 01/02/2019 could be read either way",
        )

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Create from a command's parsed arguments, or a form's fields of the same names."""
        columns = {}
        for pair in split_names(options.get("column"), r",(?=[^,=]+=)"):
            role, _, header = (part.strip() for part in pair.partition("="))
            if not role or not header:
                raise InvalidInputError(
                    f'--column takes ROLE=HEADER, such as code=SIC07, not "{pair}".'
                )
            columns[role] = header
        return cls(
            columns=columns,
            categories=split_names(options.get("categories")),
            ignore=split_names(options.get("ignore")),
            sheet=options.get("sheet") or None,
            skip_bad_rows=bool(options.get("skip_bad_rows")),
            decimal=options.get("decimal") or None,
            dates=options.get("dates") or None,
        )


def split_names(value: str | Sequence[str] | None, separator: str = ",") -> list[str]:
    """Split `value`, a form's field or a repeatable option, at the pattern `separator`."""
    lists = [value] if isinstance(value, str) else value or []
    return [name.strip() for names in lists for name in re.split(separator, names) if name.strip()]
