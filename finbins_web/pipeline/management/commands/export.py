from argparse import ArgumentParser
from typing import Any

from finbins_web.core.commands import FinBinsCommand
from finbins_web.pipeline.cli import export_file, get_writable_file


class Command(FinBinsCommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--out", required=True, help="a .csv, .csv.gz, .xlsx or .parquet file")
        parser.add_argument("--scheme", help="a scheme that the register has used")
        parser.add_argument(
            "--as-of", metavar="DATE", help="the register as it stood at the end of this day (UTC)"
        )
        parser.add_argument(
            "--changes-since", metavar="DATE", help="the firms recoded on this day or later"
        )

    def handle(self, *args: Any, **options: Any) -> None:
        export_file(
            get_writable_file(options["out"]),
            scheme=options["scheme"],
            as_of=options["as_of"],
            since=options["changes_since"],
        )
