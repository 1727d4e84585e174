"""Read a user's file as batches of validated rows.

A cell's value can depend on its whole column, so reading has two passes. The first profiles the
columns and spills the batches to a private directory. The second validates them from there.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl

from finbins_web.core.exceptions import InvalidInputError
from finbins_web.tables.columns import (
    ColumnProfile,
    HeaderFinder,
    find_known_feature,
    get_sample_rows,
    map_headers,
)
from finbins_web.tables.errors import RowError, build_file_error, quote_text
from finbins_web.tables.formats.base import RawTable, prefetch_batches
from finbins_web.tables.formats.binary import CORRUPT_FILE_ERRORS, open_raw_table
from finbins_web.tables.options import ReadOptions
from finbins_web.tables.parsers.base import CellParser
from finbins_web.tables.parsers.codes import CodeParser
from finbins_web.tables.parsers.numbers import NumberParser, infer_decimal_separators
from finbins_web.tables.schema import CATEGORY, FIGURE, IGNORED, CodeType, ColumnMapping, FileSchema
from finbins_web.tables.validation import (
    BoundColumn,
    FooterFilter,
    create_parser,
    drop_blank_and_header_rows,
    drop_lines,
    find_duplicates,
    validate_cells,
)
from finbins_web.tables.writer import BadRowWriter

# Validation of a file that will be rejected anyway stops after this many bad rows.
_MAX_BAD_ROWS = 10_000
# This many distinct unknown codes, if they fill most rows, indicate the wrong scheme.
_WRONG_SCHEME_CODE_COUNT = 5


@dataclass(frozen=True)
class ImportResult:
    counts: dict[str, int]
    columns: list[ColumnMapping]
    # A CSV file of the skipped rows, if there are any.
    bad_rows: bytes | None
    notes: list[str]

    def to_json(self, *, bad_rows_upload_id: int | None) -> dict[str, Any]:
        """Return the result as an import job stores it. The keys must not change."""
        return {
            "counts": self.counts,
            "columns": [
                {"header": column.header, "role": column.role, "why": column.reason}
                for column in self.columns
            ],
            "bad_rows": bad_rows_upload_id,
            "notes": self.notes,
        }


@contextmanager
def open_table(
    path: Path | str,
    schema: FileSchema,
    options: ReadOptions | None = None,
    name: str | None = None,
) -> Iterator[TableReader]:
    """Open and profile the file at `path`. `name` replaces its name in error messages."""
    path, options = Path(path), options or ReadOptions()
    name = name or path.name
    with TemporaryDirectory(prefix="finbins-table-") as directory:
        try:
            finder = HeaderFinder(schema, options)
            raw_table = open_raw_table(path, finder, options.sheet, name, Path(directory))
            reader = TableReader(raw_table, schema, options, name, Path(directory))
        except CORRUPT_FILE_ERRORS as error:
            cause = str(error).partition("\n")[0][:200]
            raise InvalidInputError(
                f"{name} cannot be read ({cause}). It may be damaged, cut short or locked."
            ) from error
        yield reader


class TableReader:
    """An open file. `columns` has the mapping of each column; `iter_batches` fills `bad_rows`."""

    def __init__(
        self,
        raw_table: RawTable,
        schema: FileSchema,
        options: ReadOptions,
        file_name: str,
        work_directory: Path,
    ) -> None:
        self._raw_table, self._options = raw_table, options
        self._file_name, self._work_directory = file_name, work_directory
        self._exported_code_parsers: dict[CodeType, CellParser] = {}
        self._spill_paths: list[Path] = []
        headers = raw_table.headers
        self.bad_rows = BadRowWriter(work_directory / "bad_rows.csv", headers, raw_table.delimiter)

        if not any(headers):
            raise InvalidInputError(f"{file_name} is empty.")
        batches = self._iter_non_blank_batches()
        first_batch = next(batches, None)
        if schema.adapter and first_batch is not None:
            schema = schema.adapter(schema, get_sample_rows(headers, first_batch, options))
        self._schema = schema
        mappings = self._map_columns()
        bound = {i: self._bind_column(i, m) for i, m in mappings.items() if m.role != IGNORED}
        profiles = {i: ColumnProfile(h) for i, h in enumerate(headers) if i not in mappings}
        if first_batch is None:
            raise InvalidInputError(f"{file_name} has a header and no rows.")
        with_role = {i: c for c in schema.columns for i, m in mappings.items() if m.role == c.role}
        self._footer_filter = FooterFilter(with_role, len(headers), first_batch)
        cells = prefetch_batches(self._iter_text_batches(chain([first_batch], batches)))
        non_empty = self._profile_batches(cells, list(bound.values()), profiles)
        if not self._spill_paths:
            raise InvalidInputError(f"{file_name} has a header and no rows.")
        for i, profile in profiles.items():
            mappings[i] = mapping = ColumnMapping(headers[i], *profile.infer_role())
            if mapping.role == FIGURE:
                bound[i] = BoundColumn(str(i), mapping.name, headers[i], profile.parser)
            elif mapping.role == CATEGORY:
                bound[i] = self._bind_column(i, mapping)
        self.columns = [mappings[i] for i in sorted(mappings) if headers[i] or str(i) in non_empty]
        self._bound_columns = [bound[i] for i in sorted(bound)]
        self._set_decimal_separators()

    def iter_batches(self) -> Iterator[pl.DataFrame]:
        """Yield the valid rows, typed, with their `line`. Call it only once.

        Bad rows raise `InvalidInputError` at the end, unless the options say to skip them.
        """
        parsers = [c.parser for c in self._bound_columns if isinstance(c.parser, CodeParser)]
        unknown_count = max((parser.count_unknown_codes() for parser in parsers), default=0)
        should_skip = self._options.skip_bad_rows and unknown_count < _WRONG_SCHEME_CODE_COUNT
        duplicates, text = self._find_duplicates(), _BatchCursor(self._iter_text_batches())
        valid_count = 0
        for batch_index, (rows, errors) in enumerate(self._validate_batches(text)):
            if duplicates is not None:
                in_batch = duplicates.filter(pl.col("line").is_in(rows["line"].implode()))
                rows, errors = drop_lines(rows, in_batch), errors.vstack(in_batch.drop_nulls())
            if errors.height:
                self.bad_rows.add_rows(text.get_batch(batch_index), errors)
            if rows.height and (should_skip or not self.bad_rows.count):
                valid_count += rows.height
                yield rows
            if not should_skip and self.bad_rows.count > _MAX_BAD_ROWS:
                break
        if self.bad_rows.count and not (should_skip and valid_count):
            raise self._build_error(most_codes_unknown=unknown_count > 0)

    def build_result(self, counts: dict[str, int], *notes: str) -> ImportResult:
        """Return the result, after `iter_batches` has ended. Empty `notes` are omitted."""
        all_notes = [*self._raw_table.notes, *filter(None, notes)]
        if lines := sorted(self._footer_filter.dropped_lines):
            numbers = ", ".join(map(str, lines[:10])) + " and others" * (len(lines) > 10)
            noun = "lines" if len(lines) > 1 else "line"
            all_notes.append(f"Totals and notes were skipped: {noun} {numbers}.")
        return ImportResult(counts, self.columns, self.bad_rows.read_content(), all_notes)

    def _map_columns(self) -> dict[int, ColumnMapping]:
        """Return, by column index, the mappings that are known before profiling."""
        headers = self._raw_table.headers
        mappings = map_headers(headers, self._schema, self._options, self._file_name)
        for index, reason in self._raw_table.unreadable_columns.items():
            mappings[index] = ColumnMapping(headers[index], IGNORED, reason)
        for index, header in enumerate(headers):
            if index not in mappings and (feature := find_known_feature(header, self._schema)):
                mappings[index] = feature
        return mappings

    def _bind_column(self, index: int, mapping: ColumnMapping) -> BoundColumn:
        column = self._schema.get_column(mapping.role)
        parser = create_parser(column, self._options.dates)
        if isinstance(column.column_type, CodeType) and column.column_type.is_exported:
            # One spreadsheet has saved all of an export's code columns, so they share statistics.
            parser = self._exported_code_parsers.setdefault(column.column_type, parser)
        header = self._raw_table.headers[index]
        return BoundColumn(str(index), mapping.name, header, parser, column.required)

    def _iter_non_blank_batches(self) -> Iterator[pl.DataFrame]:
        for batch in self._raw_table.iter_batches():
            if (batch := drop_blank_and_header_rows(batch, self._raw_table.headers)).height:
                yield batch

    def _iter_text_batches(
        self, batches: Iterable[pl.DataFrame] | None = None
    ) -> Iterator[pl.DataFrame]:
        """Yield `batches`, or else the file's from its start, without totals and notes."""
        filtered = map(self._footer_filter.filter_batch, batches or self._iter_non_blank_batches())
        return (batch for batch in filtered if batch.height)

    def _profile_batches(
        self,
        batches: Iterable[pl.DataFrame],
        columns: list[BoundColumn],
        profiles: dict[int, ColumnProfile],
    ) -> set[str]:
        """Collect each column's statistics, and spill `batches`. Return the non-empty columns."""
        id_column = next((c.source for c in columns if c.name in self._schema.key[:1]), "line")
        non_empty: set[str] = set()
        for batch in batches:
            cells = batch.to_dict()
            non_empty |= {source for source, series in cells.items() if series.count()}
            # Columns that a cast has parsed are spilled as floats, so that they are parsed once.
            floats = {
                str(index): profile.profile_cells(cells[str(index)], cells[id_column])
                for index, profile in profiles.items()
            }
            for column in columns:
                if isinstance(column.parser, NumberParser):
                    floats[column.source] = column.parser.profile_cells(cells[column.source])
                else:
                    floats[column.source] = None
                    column.parser.observe_cells(cells[column.source])
            floats |= {source: None for source in ("line", "row_error") if source in cells}
            spilled = {source: cells[source] if v is None else v for source, v in floats.items()}
            self._spill_paths.append(self._work_directory / f"{len(self._spill_paths)}.arrow")
            pl.DataFrame(spilled).write_ipc(self._spill_paths[-1])
        return non_empty

    def _set_decimal_separators(self) -> None:
        columns = {c.parser: c for c in self._bound_columns if isinstance(c.parser, NumberParser)}
        delimiter, declared = self._raw_table.delimiter, self._options.decimal
        if ambiguous := infer_decimal_separators(list(columns), delimiter, declared):
            column, cell = columns[ambiguous], ambiguous.first_ambiguous_cell
            matches = (
                b["line"].filter(b[column.source] == cell) for b in self._iter_text_batches()
            )
            line = next(lines[0] for lines in matches if len(lines))
            cause = (
                f"{quote_text(cell)} may have a decimal mark or a thousands separator, and the "
                "file's other figures do not say which."
            )
            advice = "Give --decimal point or --decimal comma. Nothing was imported."
            raise build_file_error(self._file_name, [RowError(line, column.header, cause)], advice)

    def _validate_batches(self, text: _BatchCursor) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        for batch_index, path in enumerate(self._spill_paths):
            cells = pl.read_ipc(path)
            dtypes = cells.schema
            wrongly_cast = [
                column.source
                for column in self._bound_columns
                if dtypes[column.source] != pl.String
                and not (isinstance(column.parser, NumberParser) and column.parser.is_cast_valid)
            ]
            if wrongly_cast:
                cells = cells.with_columns(text.get_batch(batch_index)[wrongly_cast])
            yield validate_cells(cells, self._bound_columns)

    def _find_duplicates(self) -> pl.DataFrame | None:
        """Run `find_duplicates` on the rows with colliding keys. Memory holds one hash a row."""
        by_name = {column.name: column for column in self._bound_columns}
        if not (key := self._schema.get_key_roles(by_name)):
            return None
        key_columns = [by_name[role] for role in key]
        hashes = []
        for path in self._spill_paths:
            cells = pl.read_ipc(path, columns=[column.source for column in key_columns])
            values = {c.name: c.parser.parse_cells(cells[c.source]).values for c in key_columns}
            hashes.append(pl.DataFrame(values).hash_rows().to_numpy())
        ordered = np.sort(np.concatenate(hashes))
        collisions = pl.Series(np.unique(ordered[1:][ordered[1:] == ordered[:-1]]))
        if collisions.is_empty():
            return None
        paths = [path.with_suffix(".duplicates") for path in self._spill_paths]
        batches = self._validate_batches(_BatchCursor(self._iter_text_batches()))
        for path, (rows, _) in zip(paths, batches, strict=True):
            rows.filter(rows[key].hash_rows().is_in(collisions.implode())).write_ipc(path)
        headers = {name: column.header for name, column in by_name.items()}
        return find_duplicates(pl.scan_ipc(paths), key, headers)

    def _build_error(self, *, most_codes_unknown: bool) -> InvalidInputError:
        errors, bad_count, advice = self.bad_rows.errors, self.bad_rows.count, []
        # In the wrong scheme, every line would have the same error.
        listed = errors[:_WRONG_SCHEME_CODE_COUNT] if most_codes_unknown else errors
        if bad_count > len({error.line for error in listed}):
            at_least = "At least " * (bad_count > _MAX_BAD_ROWS)
            advice.append(f"{at_least}{bad_count:,} rows are bad; these are the first.")
        if most_codes_unknown:
            advice.append(
                "Most of the file's codes are unknown. If they belong to another scheme, name it "
                "with --scheme: a built-in one, the path of a code list, or own."
            )
        error_counts = Counter(error.column for error in errors if "not a number" in error.cause)
        figures = [c.header for c in self._bound_columns if c.name.startswith(f"{FIGURE}:")]
        if header := next((header for header in figures if error_counts[header] > 1), None):
            advice.append(f"If {header} is not a figure, name it in --categories or --ignore.")
        names = [column.name for column in self._bound_columns]
        absent = [role for role in self._schema.key if role not in names]
        if absent and any("disagrees with line" in error.cause for error in errors):
            advice.append(f"If the rows differ by {absent[0]}, give --column {absent[0]}=HEADER.")
        advice.append("Nothing was imported.")
        if not (most_codes_unknown or self._options.skip_bad_rows):
            advice.append("Correct the file, or import its good rows with --skip-bad-rows.")
        return build_file_error(self._file_name, listed, " ".join(advice))


class _BatchCursor:
    """Forward-only access to lazy `batches` by index, so that only those needed are parsed."""

    def __init__(self, batches: Iterable[pl.DataFrame]) -> None:
        self._indexed_batches = enumerate(batches)
        self._index, self._batch = -1, pl.DataFrame()

    def get_batch(self, index: int) -> pl.DataFrame:
        while self._index < index:
            self._index, self._batch = next(self._indexed_batches)
        return self._batch
