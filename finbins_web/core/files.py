"""Input and output files of commands. An output file is written completely or not at all."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from django.db import DatabaseError

from finbins_web.core.commands import CommandOptions, print_lines
from finbins_web.core.disk_space import DiskFullError, get_disk_full_cause
from finbins_web.core.exceptions import FinBinsError, InvalidInputError


def get_existing_file(name: str) -> Path:
    """Return the path `name`, which must be a regular file."""
    path = Path(name)
    if not path.is_file():
        message = f"{name} is a directory." if path.is_dir() else f"There is no file {name}."
        raise InvalidInputError(message)
    return path


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` with mode 0600 if the block succeeds.

    The temporary path is in a private directory beside `path`, where the block may create other
    files. The directory is always deleted.
    """
    target_path = path.resolve()
    try:
        with TemporaryDirectory(prefix=".finbins-", dir=target_path.parent) as directory:
            temporary_path = Path(directory) / "output"
            yield temporary_path
            temporary_path.chmod(0o600)
            temporary_path.replace(target_path)
    except DiskFullError:
        raise
    except Exception as error:  # Polars and XlsxWriter wrap an OSError in their own types.
        if not isinstance(error, DatabaseError) and (cause := get_disk_full_cause(error)):
            raise DiskFullError(
                f"{path} cannot be written: {cause}. Free some space, or write it to another disk."
            ) from error
        if isinstance(error, OSError):
            raise FinBinsError(f"{path} cannot be written: {error.strerror or error}.") from error
        raise


def prepare_output_directory(options: CommandOptions, file_names: Sequence[str]) -> Path:
    """Create the directory `--out`, and check that `file_names` can be written in it.

    Call it before long work. None of the files may be the command's input, `options["file"]`.
    """
    if not options["out"]:
        raise InvalidInputError("Name a directory for the results: --out DIR")
    output_directory = Path(options["out"])
    if output_directory.exists() and not output_directory.is_dir():
        raise InvalidInputError(f"{output_directory} is a file. --out takes a directory.")
    output_directory.mkdir(parents=True, exist_ok=True)
    for path in (output_directory / name for name in file_names):
        if options["file"] and path.exists() and path.samefile(options["file"]):
            raise InvalidInputError(f"--out would overwrite {path}. Name another directory.")
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise InvalidInputError(
                f"{path} cannot be written: it is read-only or not a regular file."
            )
    if not os.access(output_directory, os.W_OK):
        raise InvalidInputError(
            f"{output_directory} cannot be written: the directory is read-only."
        )
    return output_directory


def write_output_files(
    output_directory: Path, file_names: Sequence[str], render_file: Callable[[str], bytes]
) -> None:
    """Write `render_file(name)` for each of `file_names`, the first of which is the report.

    No file is renamed into place until all are written, so a failure leaves earlier results whole.
    """
    with ExitStack() as stack:
        for name in file_names:
            content = render_file(name)
            stack.enter_context(write_atomically(output_directory / name)).write_bytes(content)
    names, report_path = ", ".join(file_names), output_directory / file_names[0]
    print_lines([f"Wrote {names} to {output_directory}. Open {report_path} in a browser."])
