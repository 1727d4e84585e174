import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from finbins_web.core.commands import FinBinsCommand, Requirements, print_lines
from finbins_web.core.exceptions import FinBinsError
from finbins_web.core.files import get_existing_file
from finbins_web.jobs.progress import wait_for_job
from finbins_web.pipeline.cli import print_register_summary
from finbins_web.pipeline.formatting import describe_preview
from finbins_web.pipeline.scheme_change import prepare_recoding
from finbins_web.pipeline.services import start_recoding
from finbins_web.register.schemes import get_or_create_scheme, load_code_list
from finbins_web.tables.options import ReadOptions


class Command(FinBinsCommand):
    requirements = Requirements(workers=True)

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--to", required=True, metavar="SCHEME", help="such as nace-2.1, or a code list's path"
        )
        parser.add_argument(
            "--table", metavar="FILE", help="a correspondence table, with the columns old and new"
        )
        parser.add_argument(
            "--notes", metavar="FILE", help="a code list with the new scheme's notes, to learn from"
        )
        parser.add_argument("--yes", action="store_true", help="go on without asking")
        ReadOptions.add_arguments(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        name = options["to"]
        new_scheme = get_or_create_scheme(name, Path(name) if Path(name).is_file() else None)
        if options["notes"]:
            notes = get_existing_file(options["notes"])
            load_code_list(scheme=new_scheme, path=notes, name=notes.name, options=ReadOptions())
        table = get_existing_file(options["table"]) if options["table"] else None
        preview = prepare_recoding(
            new_scheme=new_scheme, table=table, options=ReadOptions.from_options(options)
        )
        print_lines(describe_preview(preview))
        if not options["yes"]:
            print("Go on? [y/N] ", end="", flush=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise FinBinsError("No firm was changed. --yes goes on without asking.")
        wait_for_job(start_recoding(new_scheme=new_scheme))
        print_register_summary()
