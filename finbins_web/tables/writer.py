"""Write tables that open correctly in Excel and can be imported again unchanged."""

import codecs
import gzip
import io
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import polars as pl
import xlsxwriter

from finbins_web.core.exceptions import InvalidInputError
from finbins_web.core.files import write_atomically
from finbins_web.tables.errors import MAX_LISTED_ERRORS, RowError
from finbins_web.tables.schema import ERROR_HEADER

MAX_EXCEL_ROWS = 1_048_576
MAX_EXCEL_CELL_LENGTH = 32_767
# The start of a formula. Leading apostrophes match too, so that escaping is reversible.
_FORMULA_PATTERN = r"'*[=+\-@\t\r]"

Frames = Iterable[pl.DataFrame]


def escape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Prefix an apostrophe to each text cell that a spreadsheet would evaluate as a formula."""
    frame = frame.with_columns(pl.col(pl.Categorical, pl.Enum).cast(pl.String))
    text = pl.col(pl.String)
    # A negative number is not a formula, and must remain a number in a file of bad rows.
    is_formula = text.str.contains(f"^{_FORMULA_PATTERN}") & ~text.str.contains(r"^-[\d.,]*$")
    return frame.with_columns(pl.when(is_formula).then("'" + text).otherwise(text).name.keep())


def unescape_formulas(cells: pl.Series) -> pl.Series:
    """Remove the apostrophes that `escape_formulas` added."""
    if not cells.drop_nulls().str.starts_with("'").any():
        return cells
    return cells.str.replace(f"^'({_FORMULA_PATTERN})", "$1")


def to_csv_bytes(frame: pl.DataFrame) -> bytes:
    """Return `frame` as the content of a CSV file."""
    return _add_bom(b"".join(_iter_csv_chunks([frame])))


def _add_bom(content: bytes) -> bytes:
    """Prefix a byte-order mark to the UTF-8 `content`, unless it is ASCII.

    Without it, Excel silently garbles accents. With it, some programs misname the first column.
    """
    return content if content.isascii() else codecs.BOM_UTF8 + content


class BadRowWriter:
    """Writes a file's bad rows to `path`, as they were and with a column of error messages.

    Memory holds only their `count` and the first `errors`.
    """

    def __init__(self, path: Path, headers: Sequence[str], delimiter: str | None) -> None:
        self.count = 0
        self.errors: list[RowError] = []
        self._path = path
        # The input's delimiter is kept, since it affects which decimal separator is inferred.
        self._delimiter = delimiter or ","
        self._headers = {str(i): h for i, h in enumerate(headers) if h != ERROR_HEADER}
        self._headers["message"] = ERROR_HEADER

    def add_rows(self, cells: pl.DataFrame, errors: pl.DataFrame) -> None:
        """Append the rows of the batch `cells` whose `line` is in `errors`."""
        errors = errors.sort("line", maintain_order=True)
        listed = errors.head(MAX_LISTED_ERRORS - len(self.errors))
        self.errors += (RowError(*error) for error in listed.iter_rows())
        column = pl.when(pl.col("column") != "").then(", column " + pl.col("column"))
        message = pl.format("line {}{}: {}", "line", column.otherwise(pl.lit("")), "cause")
        messages = errors.group_by("line").agg(message=message.str.join(" "))
        rows = cells.join(messages, on="line", maintain_order="left").select(list(self._headers))
        if not self.count:
            self._append_csv(pl.DataFrame({key: [h or None] for key, h in self._headers.items()}))
        self._append_csv(rows)
        self.count += rows.height

    def read_content(self) -> bytes | None:
        return _add_bom(self._path.read_bytes()) if self.count else None

    def _append_csv(self, rows: pl.DataFrame) -> None:
        with self._path.open("ab") as file:
            escape_formulas(rows).write_csv(file, include_header=False, separator=self._delimiter)


def _iter_csv_chunks(frames: Frames) -> Iterator[bytes]:
    for index, frame in enumerate(frames):
        buffer = io.BytesIO()
        if index == 0:
            header = escape_formulas(pl.DataFrame([frame.columns], orient="row"))
            header.write_csv(buffer, include_header=False)
        escape_formulas(frame).write_csv(
            buffer, include_header=False, datetime_format="%Y-%m-%d %H:%M:%S"
        )
        yield buffer.getvalue()


def check_destination(path: Path | str) -> None:
    """Raise if `write_table` would reject `path`. Call it before a long computation."""
    path = Path(path)
    if path.is_dir():
        raise InvalidInputError(
            f"{path} is a directory. Name a file, such as {path / 'firms.csv'}."
        )
    if not path.parent.is_dir():
        raise InvalidInputError(f"{path} cannot be written: there is no directory {path.parent}.")
    if path.exists() and not path.is_file():
        raise InvalidInputError(f"{path} is not a regular file.")
    _get_writer(path)


def write_table(frames: Frames, path: Path | str) -> None:
    """Write `frames` to `path` atomically, with mode 0600, in the format of its suffix."""
    check_destination(path)
    with write_atomically(Path(path)) as temporary_path:
        _get_writer(Path(path))(frames, temporary_path)


def _get_writer(path: Path) -> Callable[[Frames, Path], None]:
    writers = {
        ".csv": _write_csv,
        ".csv.gz": _write_gzip,
        ".xlsx": _write_excel,
        ".parquet": _write_parquet,
    }
    for suffix, write in writers.items():
        if path.name.lower().endswith(suffix):
            return write
    raise InvalidInputError(f"{path.name} must end in one of {', '.join(writers)}.")


def _write_csv(frames: Frames, path: Path) -> None:
    """Write the byte-order mark as `_add_bom` does, without holding the file in memory."""
    all_ascii = True
    with path.open("wb") as file:
        for chunk in _iter_csv_chunks(frames):
            file.write(chunk)
            all_ascii = all_ascii and chunk.isascii()
    if not all_ascii:
        with path.rename(path.with_name("without_bom")).open("rb") as body, path.open("wb") as file:
            file.write(codecs.BOM_UTF8)
            shutil.copyfileobj(body, file)


def _write_gzip(frames: Frames, path: Path) -> None:
    with path.open("wb") as file, gzip.GzipFile("", "wb", 3, file, mtime=0) as compressed:
        compressed.writelines(_iter_csv_chunks(frames))


def _write_parquet(frames: Frames, path: Path) -> None:
    part_paths = []
    for index, frame in enumerate(frames):
        part_paths.append(path.with_name(f"{index}.arrow"))
        frame.write_ipc(part_paths[-1])
    tables = [pl.scan_ipc(part, glob=False) for part in part_paths] or [pl.LazyFrame()]
    pl.concat(tables, how="vertical_relaxed").sink_parquet(path)


def _write_excel(frames: Frames, path: Path) -> None:
    options = {
        "constant_memory": True,
        "tmpdir": path.parent,
        "use_zip64": True,
        "remove_timezone": True,
        "default_date_format": "yyyy-mm-dd",
    }
    with xlsxwriter.Workbook(path, options) as workbook:
        sheet, row_index = workbook.add_worksheet(), 0
        # Text cells stay text when someone types a code into them.
        text_format = workbook.add_format({"num_format": "@"})
        sheet.add_write_handler(
            str, lambda _, row, column, cell, *__: sheet.write_string(row, column, cell)
        )
        sheet.freeze_panes(1, 0)
        for frame in frames:
            if row_index == 0:
                for column_index, dtype in enumerate(frame.dtypes):
                    sheet.set_column(
                        column_index, column_index, 16, text_format if dtype == pl.String else None
                    )
                sheet.write_row(0, 0, frame.columns)
            _check_excel_limits(frame, row_index)
            floats = pl.col(pl.Float32, pl.Float64)
            for cells in frame.with_columns(pl.when(floats.is_finite()).then(floats)).iter_rows():
                row_index += 1
                sheet.write_row(row_index, 0, cells)


def _check_excel_limits(frame: pl.DataFrame, previous_row_count: int) -> None:
    if previous_row_count + frame.height >= MAX_EXCEL_ROWS:
        raise InvalidInputError(
            f"Excel holds {MAX_EXCEL_ROWS - 1:,} rows at most. Write .csv or .parquet."
        )
    for column in frame.select(pl.col(pl.String)):
        if (column.str.len_chars() > MAX_EXCEL_CELL_LENGTH).any():
            raise InvalidInputError(
                f"{column.name} has text too long for Excel. Write .csv or .parquet."
            )
