"""Detect a file's format from its signature, and read gzip, Parquet and Excel."""

import gzip
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import fastexcel
import polars as pl

from finbins_web.core.exceptions import InvalidInputError
from finbins_web.tables import limits
from finbins_web.tables.columns import HEADER_SEARCH_ROWS, HeaderFinder, clean_header
from finbins_web.tables.errors import quote_names, quote_text
from finbins_web.tables.formats.base import RawTable, compute_batch_rows
from finbins_web.tables.formats.delimited import open_delimited_file

# What the libraries raise for a truncated or corrupt file.
CORRUPT_FILE_ERRORS = (
    EOFError,
    UnicodeError,
    OSError,
    zlib.error,
    zipfile.BadZipFile,
    fastexcel.FastExcelError,
    pl.exceptions.ComputeError,
    pl.exceptions.InvalidOperationError,
    pl.exceptions.PanicException,
)
_GZIP, _ZIP, _XLS, _PARQUET = b"\x1f\x8b", b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1"


def open_raw_table(
    path: Path, finder: HeaderFinder, sheet: str | None, file_name: str, work_directory: Path
) -> RawTable:
    """Open `path` in any supported format. A gzip file is unpacked into `work_directory`."""
    signature = _read_signature(path, file_name)
    limits.check_size(file_name, path.stat().st_size, limits.MAX_FILE_BYTES)
    if signature.startswith(_GZIP):
        path = _unpack_gzip(path, file_name, work_directory / "unpacked")
        signature = _read_signature(path, file_name)
    if signature in (_ZIP, _XLS):
        return _open_workbook(path, finder, sheet, file_name)
    if sheet:
        raise InvalidInputError(f"--sheet is for Excel files, and {file_name} is not one.")
    if signature == _PARQUET:
        return _open_parquet_file(path, file_name)
    return open_delimited_file(path, finder, file_name)


def _read_signature(path: Path, file_name: str) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(4)
    except OSError as error:
        raise InvalidInputError(f"{file_name} cannot be opened: {error.strerror}.") from None


def _unpack_gzip(path: Path, file_name: str, output_path: Path) -> Path:
    # Real tables compress far less than 200:1, so a decompression bomb is stopped early.
    max_bytes = min(limits.MAX_UNPACKED_BYTES, max(256 * limits.MB, 200 * path.stat().st_size))
    with gzip.open(path) as compressed, output_path.open("wb") as output:
        while block := compressed.read(limits.MB):
            limits.check_size(f"{file_name}, unpacked,", output.tell() + len(block), max_bytes)
            output.write(block)
    return output_path


def _open_parquet_file(path: Path, file_name: str) -> RawTable:
    table = pl.scan_parquet(path, glob=False)
    schema = table.collect_schema()
    limits.check_column_count(file_name, len(schema))
    row_count = table.select(pl.len()).collect().item()
    if row_count * len(schema) > limits.MAX_PARQUET_CELLS:
        raise InvalidInputError(
            f"{file_name} has over {limits.MAX_PARQUET_CELLS:,} cells. Split it into parts."
        )
    unreadable = {
        index: f"it holds values of the type {dtype}"
        for index, dtype in enumerate(schema.dtypes())
        if dtype.is_nested() or dtype in (pl.Binary, pl.Duration)
    }
    text_columns = [
        (pl.lit(None) if index in unreadable else pl.nth(index)).cast(pl.String).alias(str(index))
        for index in range(len(schema))
    ]

    def iter_batches() -> Iterator[pl.DataFrame]:
        batch_rows = compute_batch_rows(len(schema))
        for start in range(0, row_count, batch_rows):
            rows = table.slice(start, batch_rows).select(text_columns).collect()
            yield rows.with_columns(line=pl.int_range(pl.len()) + start + 2)

    return RawTable(list(map(clean_header, schema)), iter_batches, unreadable_columns=unreadable)


def _open_workbook(
    path: Path, finder: HeaderFinder, requested_sheet: str | None, file_name: str
) -> RawTable:
    limits.check_size(file_name, path.stat().st_size, limits.MAX_WORKBOOK_BYTES)
    if zipfile.is_zipfile(path):
        _check_archive(path, file_name)
    workbook = fastexcel.read_excel(path.read_bytes())
    sheet_name, cells = _select_sheet(workbook, finder, requested_sheet, file_name)
    limits.check_column_count(file_name, cells.width)
    numbers = workbook.load_sheet(sheet_name, header_row=None, skip_rows=0, dtypes="float")
    header_index, header = finder.find_header(cells.head(HEADER_SEARCH_ROWS).rows())
    rows = _restore_precision(cells, numbers.to_polars())
    rows = rows.with_columns(line=pl.int_range(pl.len()) + 1)[header_index + 1 :]
    note = f"The sheet {quote_text(sheet_name)} was read. --sheet names another."
    return RawTable(
        [clean_header(cell) for cell in header],
        lambda: rows.iter_slices(compute_batch_rows(cells.width)),
        notes=[note] if len(workbook.sheet_names) > 1 and not requested_sheet else [],
    )


def _check_archive(path: Path, file_name: str) -> None:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if not any(m.filename.startswith("xl/") or m.filename == "content.xml" for m in members):
            raise InvalidInputError(f"{file_name} is an archive, not a workbook. Unzip it first.")
        unpacked_bytes = sum(member.file_size for member in members)
        limits.check_size(f"{file_name}, unpacked,", unpacked_bytes, limits.MAX_WORKBOOK_BYTES)
        for member in members:
            with archive.open(member) as file:
                last_cell = re.search(rb'<dimension ref="\w+:([A-Z]{1,3})(\d+)"', file.read(4096))
            if not last_cell:
                continue
            # A sheet takes memory for every cell up to its last one, empty or not.
            letters, row_count = last_cell[1], int(last_cell[2])
            column_count = sum((c - 64) * 26**i for i, c in enumerate(reversed(letters)))
            if column_count * row_count > limits.MAX_SHEET_CELLS:
                raise InvalidInputError(
                    f"{file_name} has a sheet that reaches {letters.decode()}{row_count}, over the "
                    f"limit of {limits.MAX_SHEET_CELLS:,} cells. Delete stray cells, or save it as "
                    "CSV."
                )


def _select_sheet(
    workbook: fastexcel.ExcelReader,
    finder: HeaderFinder,
    requested_sheet: str | None,
    file_name: str,
) -> tuple[str, pl.DataFrame]:
    """Return the one sheet with the required headers, or else the one that names most roles."""
    sheet_names = workbook.sheet_names
    if requested_sheet:
        sheet_names = [name for name in sheet_names if name.lower() == requested_sheet.lower()]
        if not sheet_names:
            raise InvalidInputError(
                f"{file_name} has no sheet {quote_text(requested_sheet)}. "
                f"It has {quote_names(workbook.sheet_names)}."
            )
    best_score = -1.0
    best_sheets: dict[str, pl.DataFrame] = {}
    for sheet_name in sheet_names:
        sheet = workbook.load_sheet(sheet_name, header_row=None, skip_rows=0, dtypes="string")
        if sheet.height and (requested_sheet or sheet.visible == "visible"):
            cells = sheet.to_polars()
            _, header = finder.find_header(cells.head(HEADER_SEARCH_ROWS).rows())
            score = math.inf if finder.has_required_roles(header) else len(finder.get_roles(header))
            if score > best_score:
                best_score, best_sheets = score, {}
            if score == best_score:
                best_sheets[sheet_name] = cells
    if not best_sheets:
        raise InvalidInputError(f"{file_name} is empty.")
    if len(best_sheets) > 1:
        raise InvalidInputError(
            f"{file_name} has tables on {quote_names(list(best_sheets))}. Choose one with --sheet."
        )
    return best_sheets.popitem()


def _restore_precision(cells: pl.DataFrame, numbers: pl.DataFrame) -> pl.DataFrame:
    """Give numeric `cells` Excel's 15 digits. As text, fastexcel rounds them to nine decimals."""
    columns = {}
    for index, (text, number) in enumerate(zip(cells, numbers, strict=True)):
        is_rounded = text.cast(pl.Float64, strict=False) != number
        is_rounded = (is_rounded | text.str.contains(r"\.\d{7}")) & number.is_not_null()
        exact = number.round_sig_figs(15).cast(pl.String)
        columns[str(index)] = exact.zip_with(is_rounded.fill_null(False), text)
    return pl.DataFrame(columns)
