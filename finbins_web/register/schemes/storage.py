"""The only writer of a scheme's codes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields

from django.db import transaction

from finbins_web.core.sql import fetch_rows
from finbins_web.register.models import Code, Scheme
from finbins_web.register.schemes.builder import CodeEntry, SchemeBuilder, compute_depths
from finbins_web.register.schemes.index import get_scheme_index

_ENTRY_FIELDS = [field.name for field in fields(CodeEntry) if field.name != "parent"]
_STORED_FIELDS = [*_ENTRY_FIELDS, "parent_id", "depth", "is_leaf"]


@dataclass
class SchemeEdit:
    """The codes to edit. The counts are set when the `edit_scheme` block ends."""

    builder: SchemeBuilder
    added_count: int = 0
    updated_count: int = 0


@contextmanager
def edit_scheme(scheme: Scheme) -> Iterator[SchemeEdit]:
    """Lock `scheme` and yield its codes, then store the changes. No code is ever deleted."""
    with transaction.atomic():
        lock_scheme(scheme)
        rows = {row["id"]: row for row in scheme.codes.values("id", *_STORED_FIELDS)}
        edit = SchemeEdit(SchemeBuilder())
        for row in rows.values():
            parent = rows[row["parent_id"]]["code"] if row["parent_id"] else None
            values = {name: row[name] for name in _ENTRY_FIELDS}
            edit.builder.add_entry(CodeEntry(parent=parent, **values))
        yield edit
        _store_changes(scheme, edit, {row["code"]: row for row in rows.values()})
        if edit.added_count or edit.updated_count:
            increment_revision(scheme)


def get_or_create_code_ids(*, scheme: Scheme, codes: Iterable[str]) -> dict[str, int]:
    """Return the id of each of the validated `codes`.

    The scheme `own` first adds the new ones, with their prefixes as ancestors. There, 6419 and
    64.19 are one code, which is displayed as it was first seen.
    """
    displayed = {code: code for code in codes}
    is_own = scheme.origin == Scheme.Origin.OWN
    if is_own:
        # After a rollback, the object may hold a revision whose cached codes were never committed.
        scheme.refresh_from_db(fields=["revision"])
    if is_own and displayed.keys() - get_scheme_index(scheme).ids.keys():
        with edit_scheme(scheme) as edit:
            # Shortest first, so that a code keeps its spelling, not that of a longer one's prefix.
            for code in sorted(displayed, key=lambda code: (len(code), code)):
                entry = edit.builder.find_entry(code)
                if entry is None:
                    entry = edit.builder.add_entry(CodeEntry(code))
                    edit.builder.attach_to_prefixes(entry)
                displayed[code] = entry.code
    ids = get_scheme_index(scheme).ids
    return {code: ids[displayed_code] for code, displayed_code in displayed.items()}


def lock_scheme(scheme: Scheme) -> None:
    """Lock the scheme's row until the transaction ends, and refresh `scheme.revision`."""
    locked = Scheme.objects.select_for_update(no_key=True)
    scheme.revision = locked.values_list("revision", flat=True).get(pk=scheme.pk)


def increment_revision(scheme: Scheme) -> None:
    """Invalidate every process's cache of `scheme`."""
    # From a sequence: after a rollback, `revision + 1` would identify two sets of codes, and a
    # process that had cached the first would keep using it.
    [(scheme.revision,)] = fetch_rows(
        "UPDATE register_scheme SET revision = nextval(pg_get_serial_sequence(%(table)s, 'id'))"
        " WHERE id = %(id)s RETURNING revision",
        {"table": Code._meta.db_table, "id": scheme.pk},
    )


def _store_changes(scheme: Scheme, edit: SchemeEdit, stored_rows: dict[str, dict]) -> None:
    """Upsert the changed entries level by level, so that each parent has an id."""
    entries = edit.builder.entries
    parents = {entry.parent for entry in entries.values() if not entry.retired}
    levels = defaultdict(list)
    for code, depth in compute_depths(entries).items():
        levels[depth].append(entries[code])
    ids = {code: row["id"] for code, row in stored_rows.items()}
    for depth in sorted(levels):
        changed = []
        for entry in levels[depth]:
            row = {name: getattr(entry, name) for name in _ENTRY_FIELDS} | {
                "parent_id": ids[entry.parent] if entry.parent else None,
                "depth": depth,
                "is_leaf": entry.code not in parents,
            }
            stored_row = stored_rows.get(entry.code)
            if stored_row is None or not row.items() <= stored_row.items():
                changed.append(Code(scheme=scheme, **row))
                edit.added_count += stored_row is None
                edit.updated_count += stored_row is not None
        Code.objects.bulk_create(
            changed,
            batch_size=2000,
            update_conflicts=True,
            unique_fields=["scheme", "code"],
            update_fields=[name for name in _STORED_FIELDS if name != "code"],
        )
        ids |= {code.code: code.pk for code in changed}
