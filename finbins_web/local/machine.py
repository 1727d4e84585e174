"""What depends on the machine: the default home, thread limits and the servers' account."""

import os
import pwd
import shutil
import subprocess
from pathlib import Path

from finbins_web.core.exceptions import FinBinsError


def is_root() -> bool:
    return os.geteuid() == 0


def get_default_home() -> Path:
    """Return the data directory that applies when FINBINS_HOME is not set."""
    if is_root():
        return Path("/var/lib/finbins")
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "finbins"


def limit_numeric_threads() -> None:
    """Use one thread, since there is a process for each core. Call it before importing NumPy."""
    for library in ("OMP", "OPENBLAS", "MKL", "NUMBA"):
        os.environ[f"{library}_NUM_THREADS"] = "1"


def get_server_account() -> pwd.struct_passwd | None:
    """Return the account that root's servers run as, creating the default. None for other users.

    PostgreSQL does not run as root. `nobody` is shared with other services, which could then read
    the data.
    """
    if not is_root():
        return None
    name = os.environ.get("FINBINS_SERVER_USER") or "finbins"
    useradd = shutil.which("useradd", path="/usr/sbin:/sbin:/usr/bin")
    if useradd and name == "finbins" and not _find_account(name):
        options = ["--system", "--user-group", "--home-dir=/nonexistent", "--shell=/bin/false"]
        subprocess.run([useradd, *options, name], capture_output=True)
    if not (account := _find_account(name)):
        raise FinBinsError(
            f'PostgreSQL does not run as root, and there is no account "{name}" to run it as. '
            "Name one in FINBINS_SERVER_USER, or run FinBins as an ordinary user."
        )
    return account


def _find_account(name: str) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwnam(name)
    except KeyError:
        return None
