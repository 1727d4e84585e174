"""The representation that every file format is read into."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import polars as pl

# The approximate number of cells in a batch, whatever the size of the file.
BATCH_CELLS = 4_000_000
_MAX_BATCH_ROWS = 50_000


@dataclass(frozen=True)
class RawTable:
    """A file's headers, and its cells as text."""

    headers: Sequence[str]
    # Each batch has the columns "0", "1", ..., then "line", and optionally "row_error": the cause
    # of an error in the whole row. Every call yields the same batches.
    iter_batches: Callable[[], Iterator[pl.DataFrame]]
    # None for formats with typed cells: Excel and Parquet.
    delimiter: str | None = None
    # The reason why each of these columns, by index, cannot be read.
    unreadable_columns: Mapping[int, str] = field(default_factory=dict)
    # Messages for the user on how the file was read.
    notes: Sequence[str] = ()


def compute_batch_rows(column_count: int) -> int:
    """Return the number of rows in a batch of a table with `column_count` columns."""
    return min(_MAX_BATCH_ROWS, BATCH_CELLS // max(column_count, 1))


def prefetch_batches(batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yield `batches`, computing each next one in a thread. They must make no database query."""
    remaining = iter(batches)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, remaining, None)
        while (batch := future.result()) is not None:
            future = executor.submit(next, remaining, None)
            yield batch
