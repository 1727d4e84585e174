"""Import, export and summary steps that commands share. Each blocks and prints its result."""

import re
import shutil
from argparse import ArgumentParser
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from finbins_web.core.commands import CommandOptions, print_lines
from finbins_web.core.files import get_existing_file, write_atomically
from finbins_web.jobs.progress import wait_for_job
from finbins_web.pipeline.exporters import write_export
from finbins_web.pipeline.formatting import describe_import, describe_register
from finbins_web.pipeline.selectors import require_current_scheme
from finbins_web.pipeline.services import start_import
from finbins_web.pipeline.tasks import FollowUp
from finbins_web.tables.models import Upload
from finbins_web.tables.options import ReadOptions, split_names
from finbins_web.tables.writer import check_destination


def add_import_arguments(parser: ArgumentParser) -> None:
    """Add the options that `import_file` reads."""
    parser.add_argument(
        "--scheme",
        help="uk-sic-2007 (default), nace-2, nace-2.1, naf-2, the path of a code list, or own",
    )
    parser.add_argument("--language", help="the language of descriptions (default: the scheme's)")
    ReadOptions.add_arguments(parser)
    add_use_argument(parser)


def add_use_argument(parser: ArgumentParser) -> None:
    """Add `--use`, which names features to keep even if they leak the code."""
    parser.add_argument(
        "--use",
        action="append",
        metavar="A,B",
        help="learn from these columns even if they look like copies of the code",
    )


def get_writable_file(name: str) -> Path:
    """Return `name` as a path, or raise if a table cannot be written there."""
    check_destination(name)
    return Path(name)


def import_file(
    kind: str,
    name: str,
    options: CommandOptions,
    *,
    follow_up: FollowUp,
    bad_rows_directory: Path = Path(),
) -> None:
    """Import the file `name` with the importer `kind`, and wait for its `follow_up` job.

    `options` are those of `add_import_arguments`. Skipped rows go to `bad_rows_directory`.
    """
    path, scheme = get_existing_file(name), options.get("scheme")
    code_list_path = Path(scheme) if scheme and Path(scheme).is_file() else None
    with (
        path.open("rb") as file,
        code_list_path.open("rb") if code_list_path else nullcontext() as code_list,
    ):
        job = start_import(
            kind=kind,
            file=file,
            name=path.name,
            options=ReadOptions.from_options(options),
            scheme=scheme,
            code_list=code_list,
            language=options.get("language"),
            use=split_names(options.get("use")),
            follow_up=follow_up,
        )
    result: Any = wait_for_job(job).result
    print_lines(describe_import(path.name, result))
    if result["bad_rows"]:
        stem = re.sub(r"(\.\w+)?(\.gz)?$", "", path.name, count=1)
        bad_rows_path = bad_rows_directory / f"{stem}.bad-rows.csv"
        upload = Upload.objects.get(pk=result["bad_rows"])
        with (
            upload.write_temporary_file() as stored_path,
            write_atomically(bad_rows_path) as temporary_path,
        ):
            shutil.copyfile(stored_path, temporary_path)
        print_lines([f"Bad rows were skipped. They are in {bad_rows_path}, each with its cause."])


def print_register_summary() -> None:
    """Print the number of firms with each status in the current scheme."""
    print_lines(describe_register(require_current_scheme()))


def export_file(path: Path, **filters: str | None) -> None:
    """Call `write_export` with `filters`, and report the path."""
    write_export(path, **filters)
    print_lines([f"Wrote {path}."])
