"""The schema of a kind of file: its columns' roles, types and accepted headers."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from finbins_web.tables.limits import MAX_CATEGORY_LENGTH

FIGURE = "figure"
CATEGORY = "category"
IGNORED = "ignored"
# The column of error messages in a file of bad rows. It is ignored when that file is imported.
ERROR_HEADER = "import_problem"

# The scores of `Column.match_header`.
NO_MATCH, PATTERN_MATCH, ALIAS_MATCH, ROLE_MATCH = range(4)


@dataclass(frozen=True)
class ReferenceType:
    """An identifier, parsed as text so that it keeps its leading zeros and all its digits."""

    max_length: int = 100


@dataclass(frozen=True)
class TextType:
    max_length: int = 1000


@dataclass(frozen=True)
class CategoryType(TextType):
    """A categorical value. Whitespace and whole numbers are normalized."""


@dataclass(frozen=True)
class NumberType:
    """A figure, parsed as a float."""


@dataclass(frozen=True)
class PeriodType:
    """A year, quarter, month or day, parsed as its last day."""


@dataclass(frozen=True)
class BooleanType:
    """Yes or no. A date means yes unless it is in the future."""


@dataclass(frozen=True, eq=False)
class CodeType:
    """A code of a scheme, parsed to the form that the scheme displays.

    Reuse an instance while the scheme is unchanged: its spellings are indexed on first use.
    """

    # The title of each code, at every level. None accepts any code as written.
    titles: Mapping[str, str] | None
    # Codes that may be written with one trailing 0 more or less.
    padded: frozenset[str] = frozenset()
    scheme_name: str = "the scheme"
    max_length: int = 40
    # Whether FinBins wrote the codes, as displayed. Then 1610 is 01610 rather than 16100.
    is_exported: bool = False
    # Without `titles`: the codes of earlier files, which show the zeros that this file has lost.
    previous_codes: frozenset[str] = frozenset()


ColumnType = ReferenceType | TextType | NumberType | PeriodType | BooleanType | CodeType
# The cells of a file's first rows, by normalized header.
SampleRows = Mapping[str, Sequence[str | None]]


@dataclass(frozen=True)
class Column:
    role: str
    column_type: ColumnType
    aliases: Sequence[str] = ()
    # Whether the file must have this column, and each row a value in it.
    required: bool = False
    # A regular expression for other normalized headers. The role and aliases take precedence.
    header_pattern: str | None = None

    def match_header(self, normalized_header: str) -> int:
        """Return how well the header names this column, from `NO_MATCH` to `ROLE_MATCH`."""
        if normalized_header in self.normalized_names:
            return ROLE_MATCH if normalized_header == self.normalized_names[0] else ALIAS_MATCH
        if self.header_pattern and re.fullmatch(self.header_pattern, normalized_header):
            return PATTERN_MATCH
        return NO_MATCH

    @cached_property
    def normalized_names(self) -> list[str]:
        return [normalize_header(name) for name in (self.role, *self.aliases)]


_FEATURE_COLUMNS = {
    FIGURE: Column(FIGURE, NumberType()),
    CATEGORY: Column(CATEGORY, CategoryType(MAX_CATEGORY_LENGTH)),
}


@dataclass(frozen=True)
class FileSchema:
    """One kind of file."""

    columns: Sequence[Column]
    # The roles of the unique key. It is not checked in a file that lacks the first of them.
    key: Sequence[str] = ()
    # Whether columns without a role are figures and categories. Otherwise they are ignored.
    has_features: bool = False
    # Headers that are never features, each with the reason to report.
    ignored_headers: Mapping[str, str] = field(default_factory=dict)
    # FIGURE or CATEGORY for each feature of earlier files: a short file is too small a sample.
    known_features: Mapping[str, str] = field(default_factory=dict)
    # Returns the schema for one file, given a sample of its rows.
    adapter: Callable[[FileSchema, SampleRows], FileSchema] | None = None

    def get_column(self, role: str) -> Column:
        """Return the column of `role`, which may also be FIGURE or CATEGORY."""
        return self._columns_by_role[role]

    def get_key_roles(self, roles: Container[str]) -> list[str]:
        """Return the part of `key` that is among `roles`, or nothing if its first role is not."""
        if not self.key or self.key[0] not in roles:
            return []
        return [role for role in self.key if role in roles]

    def get_role(self, normalized_header: str) -> str | None:
        match = self._role_pattern.fullmatch(normalized_header)
        return match and self.columns[int(str(match.lastgroup)[1:])].role

    @cached_property
    def _columns_by_role(self) -> dict[str, Column]:
        return _FEATURE_COLUMNS | {column.role: column for column in self.columns}

    @cached_property
    def _role_pattern(self) -> re.Pattern[str]:
        patterns = (
            "|".join(filter(None, [*column.normalized_names, column.header_pattern]))
            for column in self.columns
        )
        return re.compile("|".join(f"(?P<c{i}>{pattern})" for i, pattern in enumerate(patterns)))


@dataclass(frozen=True)
class ColumnMapping:
    """What a file's column is read as: a role of the schema, FIGURE, CATEGORY or IGNORED."""

    header: str
    role: str
    reason: str = ""

    @property
    def name(self) -> str:
        """The column's name in the validated rows."""
        return f"{self.role}:{self.header}" if self.role in (FIGURE, CATEGORY) else self.role


def normalize_header(header: str) -> str:
    """Return `header` without letter case, whitespace and punctuation."""
    return re.sub(r"[\W_]+", "", header.casefold())
