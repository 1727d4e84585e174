"""Recognize a full disk behind an error, and name the directory and the remedy."""

import errno
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from finbins_web.core.exceptions import FinBinsError

# PostgreSQL crashes when it cannot allocate a 16 MiB WAL segment, and its clients see only that.
MIN_FREE_BYTES = 32 * 2**20
# PostgreSQL, Polars, child processes and failed jobs give the C library's text but no errno.
_DISK_FULL_TEXTS = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))


class DiskFullError(FinBinsError):
    """A disk, a quota or a file size limit is exhausted. The message names the location."""


def get_disk_full_cause(error: BaseException) -> str | None:
    """Return the operating system's text if `error` or one that caused it reports a full disk."""
    for text in _DISK_FULL_TEXTS:
        if text in str(error):
            return text
    cause = error.__cause__ or error.__context__
    return get_disk_full_cause(cause) if cause else None


@contextmanager
def explain_full_disk(
    directories: Mapping[str, Path], *, remote_database: bool = False
) -> Iterator[None]:
    """Convert an exception of the block to `DiskFullError` if a disk is, or was, full.

    `directories` has the directories that the block writes to, by the variable that sets each. The
    message names those with the least free space, since a rollback may have freed some again.
    """
    try:
        yield
    except DiskFullError, BrokenPipeError:
        raise
    except Exception as error:
        free_bytes = {name: _get_free_bytes(path) for name, path in directories.items()}
        min_free_bytes = min(free_bytes.values())
        if min_free_bytes >= MIN_FREE_BYTES and not get_disk_full_cause(error):
            raise
        locations = [
            f"for {directories[name]} ({name}, {free / 1e6:,.0f} MB free)"
            for name, free in free_bytes.items()
            if free < min_free_bytes + MIN_FREE_BYTES
        ]
        if remote_database and min_free_bytes >= MIN_FREE_BYTES:
            locations.insert(0, "on the server of FINBINS_DATABASE_URL")
        first_line = str(error).strip().partition("\n")[0]
        raise DiskFullError(
            f"{first_line}\nThere is not enough disk space {' or '.join(locations)}. "
            "Free some space or use a larger disk, and run the command again."
        ) from error


def _get_free_bytes(path: Path) -> int:
    """Return the free space for `path`, which need not exist."""
    directory = next(parent for parent in (path, *path.parents) if parent.is_dir())
    return shutil.disk_usage(directory).free
