"""Size limits of input files. docs/files.md lists the same values."""

from finbins_web.core.exceptions import InvalidInputError

MB = 1024 * 1024

MAX_FILE_BYTES = 4096 * MB
MAX_UNPACKED_BYTES = 16384 * MB
# A workbook is loaded whole, so memory sets its limits.
MAX_WORKBOOK_BYTES = 1024 * MB
MAX_SHEET_CELLS = 30_000_000
MAX_PARQUET_CELLS = 5_000_000_000
MAX_COLUMNS = 2000
MAX_HEADER_LENGTH = 200
MAX_ROW_LENGTH = 1_000_000
MAX_CATEGORY_LENGTH = 1000
# Models store figures as 32-bit floats, and sum them.
MAX_FIGURE = 1e30


def check_size(subject: str, byte_count: int, max_bytes: int) -> None:
    """Raise if `byte_count` exceeds `max_bytes`. `subject` names the file in the message."""
    if byte_count > max_bytes:
        raise InvalidInputError(
            f"{subject} is over the limit of {max_bytes // MB:,} MB. Split it into parts."
        )


def check_column_count(file_name: str, column_count: int) -> None:
    """Raise if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise InvalidInputError(
            f"{file_name} has {column_count:,} columns. The limit is {MAX_COLUMNS:,}."
        )
