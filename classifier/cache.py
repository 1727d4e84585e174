"""The cache directory, and the subdirectory for the code compiled from this package's source."""

import fcntl
import hashlib
import os
import shutil
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

_MAX_IDLE_TIME = timedelta(days=14)


def get_cache_directory() -> Path:
    """Return the directory for programs and compiled code. It never holds data.

    Root's is outside its home, so that the servers' account can reach it.
    """
    if configured := os.environ.get("FINBINS_CACHE"):
        return Path(configured).absolute()
    if os.geteuid() == 0:
        return Path("/var/cache/finbins")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "finbins"


def acquire_kernel_directory(compiler_version: str) -> Path:
    """Return the directory for this source's compiled code, locked until the process exits.

    Directories of other versions are deleted once no process has them locked and none has acquired
    them for 14 days. The directory may not exist if the cache is not writable.
    """
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or get_cache_directory()) / "finbins-kernels"
    directory = root.absolute() / f"{_hash_source()}-{compiler_version}"
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        # The descriptor is never closed, since that would release the lock.
        fcntl.flock(os.open(directory, os.O_RDONLY), fcntl.LOCK_SH)
        directory.touch()
        for other in root.iterdir():
            with suppress(OSError):
                _delete_if_unused(other)
    return directory


def _hash_source() -> str:
    package, digest = Path(__file__).parent, hashlib.sha256()
    for path in sorted(package.rglob("[!.]*.py")):
        digest.update(f"\0{path.relative_to(package)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def _delete_if_unused(directory: Path) -> None:
    """Delete an idle `directory`. Raises `BlockingIOError` if a process has it locked."""
    if time.time() - directory.stat().st_mtime < _MAX_IDLE_TIME.total_seconds():
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(directory)
    finally:
        os.close(descriptor)
