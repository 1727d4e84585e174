"""Load users' code lists and indexes of activities into a scheme."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl
from django.db import transaction

from classifier.hierarchy import count_digits
from finbins_web.core.exceptions import InvalidInputError
from finbins_web.core.sql import execute_sql
from finbins_web.register.file_schemas import CODE_HEADER_PATTERN
from finbins_web.register.models import Scheme
from finbins_web.register.schemes.builder import (
    UK_NON_TRADING_CODES,
    UK_SIC_KEY,
    CodeEntry,
    SchemeBuilder,
    build_built_in_scheme,
    check_code_count,
    get_parent_prefix,
    normalize_code,
)
from finbins_web.register.schemes.index import get_code_type
from finbins_web.register.schemes.storage import (
    edit_scheme,
    get_or_create_code_ids,
    increment_revision,
    lock_scheme,
)
from finbins_web.tables.options import ReadOptions
from finbins_web.tables.reader import ImportResult, open_table
from finbins_web.tables.schema import CodeType, Column, FileSchema, TextType

MAX_NOTE_LENGTH = 50_000
_TEXT_FIELDS = ("title", "notes", "includes", "excludes")
_CODE_LIST_SCHEMA = FileSchema(
    [
        Column(
            "code", CodeType(None), ("sic", "sic_code", "nace", "naf"), True, CODE_HEADER_PATTERN
        ),
        Column(
            "title",
            TextType(2000),
            ("description", "name", "label", "heading", "libellé"),
            header_pattern="(sic|nace|naf|code)(2007)?(title|description)",
        ),
        Column("parent", CodeType(None), ("parent_code",)),
        Column("notes", TextType(MAX_NOTE_LENGTH), ("note", "explanatory_notes")),
        Column("includes", TextType(MAX_NOTE_LENGTH), ("inclusions",)),
        Column("excludes", TextType(MAX_NOTE_LENGTH), ("exclusions",)),
    ],
    key=("code",),
)


def load_code_list(
    *, scheme: Scheme, path: Path, name: str, options: ReadOptions, retire_absent: bool = False
) -> ImportResult:
    """Add the codes of the file `path` to `scheme`, and update their texts.

    An empty cell erases nothing. `name` is the file's name in messages. `retire_absent` retires
    the codes that the file lacks, and is for a new edition of the list that defines the scheme.
    """
    with open_table(path, _CODE_LIST_SCHEMA, options, name=name) as table:
        rows = _read_entries(table.iter_batches(), name)
        with edit_scheme(scheme) as edit:
            _check_same_scheme(scheme, edit.builder, rows, name)
            may_reparent = scheme.origin != Scheme.Origin.BUILT_IN
            listed_codes = _merge_rows(edit.builder, rows, may_reparent=may_reparent)
            if retire_absent:
                _retire_absent_codes(edit.builder, listed_codes)
        counts = {"rows": len(rows), "added": edit.added_count, "updated": edit.updated_count}
        return table.build_result(counts)


@transaction.atomic
def load_index(*, scheme: Scheme, path: Path, name: str, options: ReadOptions) -> ImportResult:
    """Add the new phrases of the index of activities at `path` to `scheme`."""
    lock_scheme(scheme)
    activity = Column("activity", TextType(1000), ("text", "phrase", "description"), required=True)
    aliases = ("sic", "sic_code", "uk_sic_2007")
    code = Column("code", get_code_type(scheme), aliases, True, CODE_HEADER_PATTERN)
    row_count = added_count = 0
    with open_table(path, FileSchema([activity, code]), options, name=name) as table:
        for batch in table.iter_batches():
            codes = batch["code"].to_list()
            ids = get_or_create_code_ids(scheme=scheme, codes=codes)
            row_count += batch.height
            added_count += execute_sql(
                "INSERT INTO register_indexphrase (code_id, text)"
                " SELECT * FROM unnest(%(ids)s::int[], %(texts)s::text[]) ON CONFLICT DO NOTHING",
                {"ids": [ids[code] for code in codes], "texts": batch["activity"].to_list()},
            )
        if added_count:
            increment_revision(scheme)
        return table.build_result({"rows": row_count, "added": added_count})


def _read_entries(batches: Iterable[pl.DataFrame], file_name: str) -> list[CodeEntry]:
    roles = {column.role for column in _CODE_LIST_SCHEMA.columns}
    entries: dict[str, CodeEntry] = {}
    for batch in batches:
        check_code_count(len(entries) + batch.height)
        for row in batch.iter_rows(named=True):
            entry = CodeEntry(**{role: row[role] for role in roles if row.get(role)})
            first_entry = entries.setdefault(normalize_code(entry.code), entry)
            if first_entry is not entry:
                raise InvalidInputError(
                    f"{file_name} line {row['line']}: {entry.code} is listed already, as "
                    f"{first_entry.code}. Nothing was imported."
                )
    if not entries:
        raise InvalidInputError(f"{file_name} lists no codes.")
    return list(entries.values())


def _check_same_scheme(
    scheme: Scheme, builder: SchemeBuilder, rows: list[CodeEntry], file_name: str
) -> None:
    """Reject another scheme's list, which would change the meaning of firms' codes."""
    known_count = sum(bool(builder.find_entry(row.code)) for row in rows)
    new_count = len(rows) - known_count
    if scheme.origin == Scheme.Origin.BUILT_IN:
        is_other_scheme = new_count > max(20, len(rows) / 20)
    else:
        is_other_scheme = new_count > 20 and known_count < min(len(rows), len(builder.entries)) / 2
    if is_other_scheme and scheme.origin != Scheme.Origin.OWN:
        raise InvalidInputError(
            f"{file_name} looks like another scheme: {new_count:,} of its {len(rows):,} codes are "
            f"not in {scheme}. To use it as a scheme, give it to --scheme under a file name of its "
            "own."
        )


def _retire_absent_codes(builder: SchemeBuilder, listed_codes: set[str]) -> None:
    """Retire every code except `listed_codes`, their ancestors and the non-trading codes."""
    active_codes: set[str] = set()
    for listed_code in listed_codes:
        code: str | None = listed_code
        while code and code not in active_codes:
            active_codes.add(code)
            code = builder.entries[code].parent
    for entry in builder.entries.values():
        entry.retired = not (entry.code in active_codes or entry.non_trading)


def _merge_rows(
    builder: SchemeBuilder, rows: Sequence[CodeEntry], *, may_reparent: bool
) -> set[str]:
    """Add and update the codes of `rows`, and return them as the scheme displays them."""
    pairs = _match_rows(builder, rows)
    new_entries = [entry for row, entry in pairs if entry is row]
    uk_sic = _detect_uk_sic(rows)
    if uk_sic:
        _set_uk_flags(builder, new_entries, uk_sic)
    declared_parents = {row.code: row.parent for row in rows}
    for entry in new_entries:
        entry.parent = None
    for row, entry in pairs:
        for field in _TEXT_FIELDS:
            setattr(entry, field, getattr(row, field) or getattr(entry, field))
        entry.retired = False
    # In a list that declares any parent, a code without one is a root.
    orphans = [] if any(declared_parents.values()) else list(new_entries)
    for row, entry in pairs:
        if (parent := declared_parents[row.code]) and (may_reparent or entry is row):
            orphans += _set_parent(builder, entry, parent)
    sections = _infer_sections(rows)
    # Missing prefixes are added last, or the tree would depend on the order of the rows.
    for entry in [e for e in orphans if not _attach_to_known_parent(builder, e, uk_sic, sections)]:
        builder.attach_to_prefixes(entry)
    _remove_empty_sections(builder, orphans)
    _mark_padded_codes(builder, new_entries)
    return {entry.code for _, entry in pairs} & builder.entries.keys()


def _match_rows(
    builder: SchemeBuilder, rows: Sequence[CodeEntry]
) -> list[tuple[CodeEntry, CodeEntry]]:
    """Pair each row with its entry in `builder`. The row of a new code is added as its entry."""
    normalized_codes = {normalize_code(row.code) for row in rows}
    pairs = []
    for row in rows:
        existing = builder.find_entry(row.code)
        # A list that has both the scheme's 0111 and 01110 has split that class.
        if existing and normalize_code(row.code) == normalize_code(existing.code) + "0":
            existing = None if normalize_code(existing.code) in normalized_codes else existing
        pairs.append((row, existing or row))
    for row, entry in pairs:
        if entry is row:
            builder.add_entry(row)
    return pairs


def _detect_uk_sic(rows: Sequence[CodeEntry]) -> SchemeBuilder | None:
    """Return UK SIC if nearly all five-digit codes of `rows` belong to it."""
    subclasses = [row.code for row in rows if re.fullmatch(r"\d{5}", normalize_code(row.code))]
    if len(subclasses) < 10:
        return None
    uk_sic = build_built_in_scheme(UK_SIC_KEY)
    match_count = sum(bool(uk_sic.find_entry(code)) for code in subclasses)
    return uk_sic if match_count >= 0.95 * len(subclasses) else None


def _set_uk_flags(
    builder: SchemeBuilder, new_entries: Sequence[CodeEntry], uk_sic: SchemeBuilder
) -> None:
    for entry in new_entries:
        code = normalize_code(entry.code)
        entry.non_trading = code in UK_NON_TRADING_CODES
        is_class = re.fullmatch(r"\d{4}0", code) and not builder.find_entry(code[:4])
        entry.padded = bool(is_class) and not entry.non_trading
    for code in UK_NON_TRADING_CODES:
        if not builder.find_entry(code):
            builder.add_entry(uk_sic.entries[code])


def _set_parent(builder: SchemeBuilder, entry: CodeEntry, parent_code: str) -> list[CodeEntry]:
    """Set the parent of `entry`, adding it if needed. Return the entries that still lack one."""
    parent = builder.find_entry(parent_code)
    if parent is entry and normalize_code(parent_code) != normalize_code(entry.code):
        # Companies House lists 0111 as the parent of 01110, which is the same class.
        return [] if entry.parent else [entry]
    entry.parent = (parent or builder.add_entry(CodeEntry(parent_code))).code
    return [] if parent else [builder.entries[parent_code]]


def _infer_sections(rows: Sequence[CodeEntry]) -> dict[str, str]:
    """Return the lettered section that precedes each code, if the list is ordered that way."""
    sections, section, previous_code = {}, "", ""
    for row in rows:
        if not count_digits(row.code):
            if previous_code and not count_digits(previous_code):
                return {}
            section = row.code if len(row.code) == 1 else ""
        elif section:
            sections[row.code] = section
        previous_code = row.code
    return sections


def _attach_to_known_parent(
    builder: SchemeBuilder, entry: CodeEntry, uk_sic: SchemeBuilder | None, sections: dict[str, str]
) -> bool:
    """Try the parent in UK SIC, the longest listed prefix, then the section. Return if one fits."""
    if uk_sic and (published := uk_sic.find_entry(entry.code)):
        _copy_ancestors(builder, entry, published, uk_sic)
        return True
    prefix = get_parent_prefix(entry.code)
    while prefix and builder.find_entry(prefix) in (None, entry):
        prefix = get_parent_prefix(prefix)
    parent = builder.find_entry(prefix) if prefix else None
    entry.parent = parent.code if parent else sections.get(entry.code)
    return entry.parent is not None


def _copy_ancestors(
    builder: SchemeBuilder, entry: CodeEntry, published: CodeEntry, uk_sic: SchemeBuilder
) -> None:
    entry.title = entry.title or published.title
    while published.parent:
        published = uk_sic.entries[published.parent]
        existing = builder.find_entry(published.code)
        parent = existing or builder.add_entry(replace(published, parent=None))
        entry.parent = parent.code
        if existing:
            return
        entry = parent


def _remove_empty_sections(builder: SchemeBuilder, orphans: Sequence[CodeEntry]) -> None:
    """A lettered section with no children would be mistaken for a code of the lowest level."""
    parents = {entry.parent for entry in builder.entries.values()}
    if any(map(count_digits, builder.entries)):
        for entry in orphans:
            if re.fullmatch("[A-Z]", entry.code) and entry.code not in parents:
                builder.remove_entry(entry)


def _mark_padded_codes(builder: SchemeBuilder, new_entries: Sequence[CodeEntry]) -> None:
    """A class without subclasses may be written with a trailing 0, unless that is another code."""
    parents = {entry.parent for entry in builder.entries.values()}
    max_digit_count = max(map(count_digits, builder.entries))
    for entry in new_entries:
        code = entry.code
        is_class = count_digits(code) == max_digit_count - 1 or re.fullmatch(r"\d\d\.\d\d", code)
        if is_class and code[-1].isdigit() and code not in parents:
            entry.padded = entry.padded or not builder.find_entry(code + "0")
