"""Download PostgreSQL and Redis from conda-forge, once for each user of the machine."""

import os
import subprocess
import sys
from pathlib import Path

from classifier.cache import get_cache_directory
from finbins_web.core.exceptions import FinBinsError
from finbins_web.local.locks import acquire_file_lock

# A data directory opens only under the major version that created it.
POSTGRES_VERSION = 18
_PACKAGES = [f"postgresql {POSTGRES_VERSION}.*", "redis-server 8.*"]
_MARKER_NAME = "complete"


def get_program_path(name: str) -> str:
    """Return the path of the PostgreSQL or Redis program `name`, downloading them if necessary."""
    prefix = get_cache_directory() / f"servers-{POSTGRES_VERSION}"
    if not (prefix / _MARKER_NAME).exists():
        _download_programs(prefix)
    return str(prefix / "bin" / name)


def _download_programs(prefix: Path) -> None:
    try:
        prefix.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FinBinsError(
            f"FinBins cannot store its programs in {prefix.parent}: {error.strerror}. "
            "Name another directory in FINBINS_CACHE."
        ) from error
    for directory in (prefix, prefix.parent):  # The servers' account must be able to read them.
        directory.chmod(directory.stat().st_mode | 0o055)
    with acquire_file_lock(prefix.with_suffix(".lock")):
        if (prefix / _MARKER_NAME).exists():
            return
        print("Fetching PostgreSQL and Redis (55 MB, once).", file=sys.stderr)
        # In a subprocess, for its umask and because rattler leaves threads running.
        command = [sys.executable, "-P", "-m", __name__, str(prefix)]
        result = subprocess.run(command, umask=0o022, capture_output=True, text=True)
        if not (prefix / _MARKER_NAME).exists():
            cause = result.stderr.strip().rpartition("\n")[2]
            raise FinBinsError(
                f"PostgreSQL and Redis could not be fetched: {cause}\nCheck the network, name a "
                "mirror of conda-forge in FINBINS_CONDA_CHANNEL, or use your own servers with "
                "FINBINS_DATABASE_URL and FINBINS_BROKER_URL."
            )


async def _install_packages(prefix: Path) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    download_directory = prefix.with_name("downloads")
    records = await solve(
        [os.environ.get("FINBINS_CONDA_CHANNEL") or "conda-forge"],
        _PACKAGES,
        gateway=Gateway(cache_dir=download_directory / "index"),
        virtual_packages=VirtualPackage.detect(),
    )
    await install(records, prefix, cache_dir=download_directory, show_progress=False)
    (prefix / _MARKER_NAME).touch()


if __name__ == "__main__":
    import asyncio

    asyncio.run(_install_packages(Path(sys.argv[1])))
