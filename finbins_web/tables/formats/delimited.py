"""Read delimited text in blocks. Polars parses well-formed blocks, and `csv` the others."""

import csv
import io
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import polars as pl
from charset_normalizer import from_bytes
from numpy.typing import NDArray

from finbins_web.core.exceptions import InvalidInputError
from finbins_web.tables import limits
from finbins_web.tables.columns import HEADER_SEARCH_ROWS, HeaderFinder, clean_header
from finbins_web.tables.formats.base import BATCH_CELLS, RawTable
from finbins_web.tables.writer import unescape_formulas

# In characters.
BLOCK_SIZE = 8 * limits.MB
DELIMITERS = ",;\t|"
# In order of preference. Given all encodings, the detector mistakes a few £ for Ł.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_QUOTE, _NEWLINE = ord('"'), ord("\n")

csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_LENGTH))


def open_delimited_file(path: Path, finder: HeaderFinder, file_name: str) -> RawTable:
    """Detect the encoding, delimiter and header of `path`. Its rows are read lazily."""
    file = _DelimitedFile(path, finder, file_name)
    return RawTable(file.headers, file.iter_batches, file.delimiter)


def _detect_encoding(path: Path, file_name: str) -> str:
    """Return the encoding of the first line that is not ASCII, wherever in the file it is."""
    with path.open("rb") as file:
        while (block := file.read(limits.MB) + file.readline(limits.MB)).isascii():
            if not block:
                return "utf_8"
    line = next(line for line in block.split(b"\n") if not line.isascii())
    sample = line.ljust(len(line) + len(line) % 2)
    matches = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=np.inf)
    candidates = {encoding for match in matches for encoding in match.could_be_from_charset}
    for encoding in _ENCODINGS:
        if encoding in candidates:
            return encoding
    raise _build_encoding_error(file_name)


def _build_encoding_error(file_name: str) -> InvalidInputError:
    return InvalidInputError(
        f"{file_name} is not text in UTF-8, Windows-1252 or UTF-16 with a byte-order mark, nor an "
        "Excel or Parquet file. Save it as CSV UTF-8."
    )


class _DelimitedFile:
    def __init__(self, path: Path, finder: HeaderFinder, file_name: str) -> None:
        self._path, self._file_name = path, file_name
        self._encoding = _detect_encoding(path, file_name)
        with self._open_text() as text:
            lines = io.StringIO(text.read(limits.MAX_ROW_LENGTH)).readlines()
        if not "".join(lines).strip():
            raise InvalidInputError(f"{file_name} is empty.")
        samples = {
            delimiter: _read_first_rows(lines, delimiter)
            for delimiter in DELIMITERS
            if delimiter == "," or any(delimiter in line for line in lines[:HEADER_SEARCH_ROWS])
        }
        self.delimiter = max(samples, key=lambda d: max(finder.score_row(r) for _, r in samples[d]))
        rows = [row for _, row in samples[self.delimiter]]
        header_index, header_cells = finder.find_header(rows)
        self._header_end_line = samples[self.delimiter][header_index][0]
        header = [cell or "" for cell in header_cells]
        if "\0" in "".join(header):
            raise _build_encoding_error(file_name)
        limits.check_column_count(file_name, len(header))
        unescaped = unescape_formulas(pl.Series(header, dtype=pl.String))
        self.headers = [clean_header(cell) for cell in unescaped]
        self._valid_widths = _infer_valid_widths(self.headers, rows[header_index + 1 :])

    def iter_batches(self) -> Iterator[pl.DataFrame]:
        with self._open_text() as text:
            line = self._header_end_line + 1
            for _ in range(self._header_end_line):
                self._encode_block(self._read_line(text), 1)
            while block := self._read_block(text):
                data = np.frombuffer(encoded := self._encode_block(block, line), np.uint8)
                newlines = np.flatnonzero(data == _NEWLINE)
                row_ends = self._find_row_ends(data, newlines)
                if row_ends is None:
                    line = yield from self._parse_irregular_block(block, text, line)
                    continue
                batch = pl.read_csv(
                    encoded,
                    has_header=False,
                    separator=self.delimiter,
                    schema=self._build_schema(),
                    truncate_ragged_lines=True,
                    missing_columns="insert",
                    extra_columns="ignore",
                    raise_if_empty=False,
                )
                lines = pl.Series("line", line + np.append(0, row_ends[:-1] + 1))
                before_apostrophes = data[np.flatnonzero(data == ord("'")) - 1]
                if np.isin(before_apostrophes, [ord(self.delimiter), _NEWLINE, _QUOTE]).any():
                    batch = _unescape_batch(batch)
                yield batch.hstack([lines])
                line += len(newlines)

    def _open_text(self) -> TextIO:
        encoding = "utf_8_sig" if self._encoding == "utf_8" else self._encoding
        # Undecodable bytes are preserved, so that the error can name their line.
        return self._path.open(encoding=encoding, errors="surrogateescape")

    def _build_schema(self, **extra_columns: type[pl.DataType]) -> pl.Schema:
        return pl.Schema({str(i): pl.String for i in range(len(self.headers))} | extra_columns)

    def _read_line(self, text: TextIO) -> str:
        line = text.readline(limits.MAX_ROW_LENGTH + 1)
        if len(line) > limits.MAX_ROW_LENGTH:
            raise InvalidInputError(
                f"{self._file_name} has a line of over {limits.MAX_ROW_LENGTH:,} characters."
            )
        return line

    def _read_block(self, text: TextIO) -> str:
        """Read the next whole lines, up to the end of a row if the quotes are balanced."""
        parts = [text.read(BLOCK_SIZE), self._read_line(text)]
        quote_count = parts[1].count('"') + (parts[0].count('"') if '"' in parts[0] else 0)
        remaining_length = limits.MAX_ROW_LENGTH
        while quote_count % 2 and parts[-1] and remaining_length > 0:
            parts.append(self._read_line(text))
            quote_count += parts[-1].count('"')
            remaining_length -= len(parts[-1])
        block = "".join(parts)
        return block if block.endswith("\n") or not block else block + "\n"

    def _encode_block(self, block: str, first_line: int) -> bytes:
        try:
            return block.encode()
        except UnicodeEncodeError as error:
            line = first_line + block.count("\n", 0, error.start)
            raise InvalidInputError(
                f"{self._file_name} line {line} is in another encoding than the lines above it. "
                "Save the whole file as CSV UTF-8."
            ) from None

    def _find_row_ends(self, data: NDArray, newlines: NDArray) -> NDArray | None:
        """Return the indices into `newlines` that end a row, for the UTF-8 bytes `data`.

        Return None unless all quotes are well formed and all rows have the header's width.
        """
        quotes = np.flatnonzero(data == _QUOTE)
        opening, closing = quotes[::2], quotes[1::2]
        boundaries = [ord(self.delimiter), _NEWLINE, _QUOTE]
        if (
            len(quotes) % 2
            or not np.isin(data[np.append(opening - 1, closing + 1)], boundaries).all()
        ):
            return None
        row_ends = np.flatnonzero(np.searchsorted(quotes, newlines) % 2 == 0)
        end_offsets = newlines[row_ends]
        delimiter_counts = _count_preceding(
            data == ord(self.delimiter), np.append(end_offsets, quotes)
        )
        before_ends, before_quotes = np.split(delimiter_counts, [len(end_offsets)])
        in_quotes = np.append(0, np.cumsum(before_quotes[1::2] - before_quotes[::2]))
        unquoted_counts = before_ends - in_quotes[np.searchsorted(closing, end_offsets)]
        widths = np.diff(unquoted_counts, prepend=0) + 1
        is_empty = np.diff(end_offsets, prepend=-1) == 1
        is_regular = ((widths == len(self.headers)) | is_empty).all()
        # Each empty line would become a row of nulls.
        return row_ends if is_regular and is_empty.sum() * len(self.headers) < BATCH_CELLS else None

    def _parse_irregular_block(
        self, block: str, text: TextIO, line: int
    ) -> Generator[pl.DataFrame, None, int]:
        """Parse `block` row by row, reading `text` to its last row's end. Return the next line."""
        end_line = line + block.count("\n")
        row_lines: list[str] = []

        def iter_lines() -> Iterator[str]:
            for content in chain(io.StringIO(block), iter(lambda: self._read_line(text), "")):
                row_lines.append(content)
                yield content

        reader, rows = _create_csv_reader(iter_lines(), self.delimiter), []
        while line < end_line:
            try:
                row = next(reader)
                if len(row_lines) > 1 or "\n" in "".join(row[-1:]):
                    self._encode_block("".join(row_lines), line)
                    # An unclosed quote consumes the following rows, up to the next quote.
                    trimmed = (re.sub(r'" +(?=[,;\t|\n])', '"', content) for content in row_lines)
                    next(_create_csv_reader(trimmed, self.delimiter, strict=True))
            except csv.Error:
                raise InvalidInputError(
                    f'{self._file_name} line {line}: a quote (") opens a cell and does not close '
                    "it."
                ) from None
            if "".join(row).strip():
                rows.append([*self._resize_row(row), line])
            line += len(row_lines)
            row_lines.clear()
            is_full = len(rows) * (len(self.headers) + 4) > BATCH_CELLS // 4
            if rows and (line >= end_line or is_full):
                schema = self._build_schema(row_error=pl.String, line=pl.Int64)
                batch = pl.DataFrame(rows, schema, orient="row")
                cells = _unescape_batch(batch.drop("row_error", "line"))
                yield cells.hstack(batch["line", "row_error"])
                rows = []
        return line

    def _resize_row(self, row: list[str]) -> list[str | None]:
        """Return `row` at the header's width, followed by the cause of its error or None."""
        width, cause = len(self.headers), None
        if len(row) not in self._valid_widths or "".join(row[width:]).strip():
            cause = f"the row has {len(row)} cell{'s' * (len(row) > 1)} and the header has {width}."
            if len(row) > width:
                cause += f" Put quotes around text that holds {self.delimiter!r}."
                row = [*row[: width - 1], self.delimiter.join(row[width - 1 :])]
        return [*(cell or None for cell in row[:width]), *[None] * (width - len(row)), cause]


def _infer_valid_widths(headers: list[str], rows: list[list[str]]) -> set[int]:
    """Return the cell counts that a row may have, given the first `rows` below the header.

    A delimiter may end the header, or every row. If it ends just one row, its cells have shifted.
    """
    named_width = max((index + 1 for index, header in enumerate(headers) if header), default=0)
    counts = Counter(len(row) for row in rows if row and not "".join(row[named_width:]).strip())
    return {len(headers), named_width} | {
        width
        for width, count in counts.items()
        if width >= named_width and count > 1 and 2 * count > counts.total()
    }


def _create_csv_reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _read_first_rows(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """Return the first rows, each after the number of the line on which it ends."""
    reader = _create_csv_reader(lines, delimiter)
    return [(reader.line_num, row) for row in islice(reader, HEADER_SEARCH_ROWS)]


def _unescape_batch(batch: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([unescape_formulas(column) for column in batch.get_columns()])


def _count_preceding(mask: NDArray[np.bool_], offsets: NDArray) -> NDArray[np.int64]:
    """Return the number of true elements of `mask` before each of `offsets`, by 64-bit popcount."""
    packed = np.packbits(mask, bitorder="little")
    words = np.append(packed, np.zeros(-len(packed) % 8, np.uint8)).view("<u8")
    word_indices, bit_indices = offsets >> 6, (offsets & 63).astype(np.uint64)
    cumulative_counts = np.cumsum(np.bitwise_count(words), dtype=np.int64)
    return cumulative_counts[word_indices] - np.bitwise_count(words[word_indices] >> bit_indices)
