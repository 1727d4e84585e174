"""Create a virtual environment of the Python version in `.python-version`.

Usage: create_venv.py DIRECTORY

It runs on any Python 3, so it uses no recent syntax. If no interpreter of the required version is
on the PATH, it installs one from conda-forge in `.python/`.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VERSION = (ROOT / ".python-version").read_text().strip()
CONDA_PREFIX = ROOT / ".python"

# Free-threaded builds have no wheels for our dependencies, and Debian packages ensurepip apart.
_PROBE = f"""
import ensurepip, sys, sysconfig
assert sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
assert "%d.%d" % sys.version_info[:2] == "{VERSION}"
"""
_INSTALL = """
import asyncio, sys
from rattler import Gateway, VirtualPackage, install, solve

async def install_python(channel, spec, prefix, cache):
    gateway = Gateway(cache_dir=cache + "/index")
    packages = VirtualPackage.detect()
    records = await solve([channel], [spec], gateway=gateway, virtual_packages=packages)
    await install(records, prefix, cache_dir=cache, show_progress=False)

asyncio.run(install_python(*sys.argv[1:]))
"""


def is_supported(interpreter: Path) -> bool:
    """Run `interpreter` to check its version, since a pyenv shim may exist and yet fail."""
    if not os.access(interpreter, os.X_OK):
        return False
    return subprocess.run([interpreter, "-I", "-c", _PROBE], capture_output=True).returncode == 0


def find_interpreter() -> "Path | None":
    """Return the first supported interpreter: this one, one on the PATH, or a downloaded one."""
    directories = [*os.get_exec_path(), str(CONDA_PREFIX / "bin")]
    candidates = [Path(directory, f"python{VERSION}") for directory in directories]
    return next(filter(is_supported, [Path(sys.executable), *candidates]), None)


def download_interpreter() -> Path:
    """Install Python in `CONDA_PREFIX` with py-rattler, and return the interpreter's path."""
    print(f"Python {VERSION} was not found. Fetching it from conda-forge, once.", file=sys.stderr)
    channel = os.environ.get("FINBINS_CONDA_CHANNEL") or "conda-forge"
    spec = f"python {VERSION}.* *_cp{VERSION.replace('.', '')}"
    with tempfile.TemporaryDirectory() as directory:
        python = Path(directory, "bin", "python")
        run_command(sys.executable, "-m", "venv", directory)
        run_command(python, "-m", "pip", "install", "--quiet", "py-rattler")
        run_command(python, "-c", _INSTALL, channel, spec, CONDA_PREFIX, Path(directory, "cache"))
    return CONDA_PREFIX / "bin" / f"python{VERSION}"


def run_command(*arguments: "str | Path") -> None:
    """Run a command, and exit with its last lines of output and the remedy if it fails."""
    result = subprocess.run(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        cause = "\n".join(result.stdout.strip().splitlines()[-8:])
        sys.exit(
            f"{cause}\n\nCould not set up Python {VERSION}, which FinBins requires. Check the "
            "network, name a mirror of conda-forge in FINBINS_CONDA_CHANNEL, or install Python "
            f"{VERSION} and run: make PYTHON=/path/to/python{VERSION}"
        )


def main() -> None:
    directory = Path(sys.argv[1])
    if is_supported(directory / "bin" / "python"):
        run_command(directory / "bin" / "python", "-m", "ensurepip")
        return
    interpreter = find_interpreter() or download_interpreter()
    # Replace an environment of another version, but never delete any other directory.
    options = ["--clear"] if (directory / "pyvenv.cfg").exists() else []
    run_command(interpreter, "-m", "venv", *options, directory)


if __name__ == "__main__":
    main()
