"""File locks. The kernel releases one when its holder dies, so none is ever stale."""

import fcntl
import os
from pathlib import Path
from typing import TextIO


def acquire_file_lock(path: Path, mode: int = fcntl.LOCK_EX) -> TextIO:
    """Wait for the lock on `path`, and return the open file. Closing it releases the lock."""
    file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+")
    try:
        fcntl.flock(file, mode)
    except BaseException:
        file.close()
        raise
    return file


def try_file_lock(path: Path) -> TextIO | None:
    """Acquire the exclusive lock on `path` without waiting, or return None."""
    try:
        return acquire_file_lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return None


def is_file_locked(path: Path) -> bool:
    """Return whether any open file holds a shared or exclusive lock on `path`."""
    if file := try_file_lock(path):
        file.close()
    return file is None
