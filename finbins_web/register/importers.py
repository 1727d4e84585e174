"""The kinds of file that can be imported. `settings.IMPORTER_CLASSES` lists them."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import polars as pl
from django.conf import settings
from django.utils.module_loading import import_string

from finbins_web.core.exceptions import InvalidInputError
from finbins_web.register.file_schemas import (
    COMPANY_NUMBER,
    PERMISSIONS_SCHEMA,
    QUESTIONS_SCHEMA,
    RETURNS_SCHEMA,
    build_firm_schema,
)
from finbins_web.register.models import Coding, Firm, Scheme, SurveyReturn
from finbins_web.register.schemes import get_code_type, get_scheme_index, load_code_list, load_index
from finbins_web.register.services.features import get_feature_kinds, label_features
from finbins_web.register.services.firms import MergeCounts, merge_staged_rows
from finbins_web.register.services.regulator import link_entries, link_staged_firms, merge_entries
from finbins_web.register.services.staging import (
    StagedRows,
    check_ids_against_names,
    derive_references,
    drop_copied_titles,
    drop_unknown_firms,
    restore_leading_zeros,
    stage_rows,
)
from finbins_web.tables.columns import DATE_COLUMN_REASON
from finbins_web.tables.options import ReadOptions
from finbins_web.tables.reader import ImportResult, TableReader, open_table
from finbins_web.tables.schema import ERROR_HEADER, CodeType, FileSchema, normalize_header

_PERIOD_HEADER = re.compile(r"year|quarter|month|period|^fy$|^date$|^as.?(of|at)", re.IGNORECASE)


@dataclass(frozen=True)
class InputFile:
    path: Path
    # The name to use in messages.
    name: str
    options: ReadOptions
    # The scheme of its codes. Never None if the importer `needs_scheme`.
    scheme: Scheme | None

    def open_table(self, schema: FileSchema) -> AbstractContextManager[TableReader]:
        if schema.has_features:
            schema = replace(schema, known_features=get_feature_kinds())
        return open_table(self.path, schema, self.options, name=self.name)


class Importer:
    """One kind of file. List each subclass in `settings.IMPORTER_CLASSES`."""

    # The argument of `finbins import`, which import jobs store.
    kind: ClassVar[str]
    title: ClassVar[str]
    # Whether the file's codes belong to a scheme.
    needs_scheme: ClassVar[bool] = False
    # Whether firms must be scored afterwards.
    changes_firms: ClassVar[bool] = False

    def import_file(self, file: InputFile) -> ImportResult:
        """Read and store `file`. A worker calls it, in one transaction."""
        raise NotImplementedError


def get_importers() -> dict[str, Importer]:
    """Return an instance of each class in `settings.IMPORTER_CLASSES`, by its `kind`."""
    instances: list[Importer] = [import_string(path)() for path in settings.IMPORTER_CLASSES]
    return {importer.kind: importer for importer in instances}


class FirmImporter(Importer):
    kind, title = "firms", "Firms, with or without codes and figures"
    needs_scheme = changes_firms = True

    def import_file(self, file: InputFile) -> ImportResult:
        assert file.scheme
        with file.open_table(build_firm_schema(_get_file_code_type(file.scheme))) as table:
            staged = stage_rows(_iter_firm_batches(table, file), file.scheme)
            # A role's mapping has a reason only if an option declared it.
            declared_roles = {column.role for column in table.columns if column.reason}
            has_ids = "reference" in staged.columns
            notes = [restore_leading_zeros(may_add_firms=True) if has_ids else derive_references()]
            if has_ids and "name" in staged.columns and "firm_id" not in declared_roles:
                check_ids_against_names()
            if "description" not in declared_roles:
                notes.append(drop_copied_titles(staged))
            counts = _merge_file(staged, table, file)
            if counts.new_firms or counts.changed_firms:
                link_staged_firms(counts.rows)
            if "code_id" not in staged.columns and not Coding.objects.exists():
                notes.append(
                    "No column was taken for the code. If one holds it, give --column code=HEADER."
                )
            return table.build_result(counts.to_json(), *notes)


class ReturnImporter(Importer):
    kind, title = "returns", "Survey returns of firms in the register"
    needs_scheme = changes_firms = True

    def import_file(self, file: InputFile) -> ImportResult:
        assert file.scheme
        with file.open_table(RETURNS_SCHEMA) as table:
            staged = stage_rows(table.iter_batches(), file.scheme)
            zeros_note = restore_leading_zeros(may_add_firms=False)
            dropped_count, unknown_firms_note = drop_unknown_firms()
            staged.row_count -= dropped_count
            if not staged.row_count:
                raise InvalidInputError(f"{unknown_firms_note} Nothing was imported.")
            merged = _merge_file(staged, table, file)
            counts = {"rows": merged.rows, "firms": merged.firms, "returns": merged.returns}
            return table.build_result(counts, zeros_note, unknown_firms_note)


class QuestionImporter(Importer):
    kind, title = "questions", "Labels of survey questions"

    def import_file(self, file: InputFile) -> ImportResult:
        with file.open_table(QUESTIONS_SCHEMA) as table:
            rows = pl.concat(table.iter_batches())
            label_features(rows.select("question", "label").rows())
            return table.build_result({"questions": rows.height})


class PermissionImporter(Importer):
    kind, title = "permissions", "The regulator's register and its permissions"
    changes_firms = True

    def import_file(self, file: InputFile) -> ImportResult:
        with file.open_table(PERMISSIONS_SCHEMA) as table:
            # A corrected file of bad rows has only some of its entries' permissions.
            is_partial = any(column.header == ERROR_HEADER for column in table.columns)
            is_complete = not is_partial and any(c.role == "permission" for c in table.columns)
            entry_count = merge_entries(table.iter_batches(), is_complete=is_complete)
            counts = {"entries": entry_count} | link_entries()
            note = "Doubtful links wait for a person under Regulator, Doubtful links."
            return table.build_result(counts, note if counts["doubtful"] else "")


class CodeListImporter(Importer):
    kind, title = "codes", "A code list: titles and notes for the scheme"
    needs_scheme = True

    def import_file(self, file: InputFile) -> ImportResult:
        assert file.scheme
        return load_code_list(
            scheme=file.scheme, path=file.path, name=file.name, options=file.options
        )


class IndexImporter(Importer):
    kind, title = "index", "The scheme's index of activities"
    needs_scheme = True

    def import_file(self, file: InputFile) -> ImportResult:
        assert file.scheme
        return load_index(scheme=file.scheme, path=file.path, name=file.name, options=file.options)


def _get_file_code_type(scheme: Scheme) -> CodeType:
    code_type = get_code_type(scheme)
    if code_type.titles:
        return code_type
    return replace(code_type, previous_codes=get_scheme_index(scheme).leaves)


def _iter_firm_batches(table: TableReader, file: InputFile) -> Iterator[pl.DataFrame]:
    """Return the batches. Ids that are company numbers are copied to that column, for linking."""
    id_column = next((column for column in table.columns if column.role == "firm_id"), None)
    if not id_column or not COMPANY_NUMBER.match_header(normalize_header(id_column.header)):
        return table.iter_batches()
    first_firm = Firm.objects.order_by("pk").first()
    if first_firm and first_firm.reference != first_firm.company_number and not id_column.reason:
        raise InvalidInputError(
            f"{file.name} has no firm_id, and the register does not know its firms by their "
            f'company numbers. Add that column, or give --column "firm_id={id_column.header}" if '
            "these numbers are their ids. Nothing was imported."
        )
    return (batch.with_columns(company_number="firm_id") for batch in table.iter_batches())


def _merge_file(staged: StagedRows, table: TableReader, file: InputFile) -> MergeCounts:
    """Merge `staged`. Raise if a return was revised while a likely period column was ignored."""
    assert file.scheme
    period_header = None
    if "period" not in staged.columns:
        date_headers = [c.header for c in table.columns if c.reason == DATE_COLUMN_REASON]
        period_header = next(filter(_PERIOD_HEADER.search, date_headers), None)
    superseded = SurveyReturn.objects.exclude(superseded_at=None)
    previous_count = superseded.count() if period_header else 0
    counts = merge_staged_rows(staged, scheme=file.scheme, reason=f"Imported from {file.name}")
    if period_header and superseded.count() > previous_count:
        raise InvalidInputError(
            f"{file.name} has no period, so its figures would replace its firms' latest. Give "
            f'--column "period={period_header}" if that is their period, or --ignore '
            f'"{period_header}" if they are corrections. Nothing was imported.'
        )
    return counts
