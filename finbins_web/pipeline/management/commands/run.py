from argparse import ArgumentParser
from typing import Any

from finbins_web.core.commands import CommandOptions, FinBinsCommand, Requirements
from finbins_web.core.exceptions import InvalidInputError
from finbins_web.core.files import get_existing_file
from finbins_web.lifecycle.cli import add_training_arguments, run_training
from finbins_web.pipeline.cli import (
    add_import_arguments,
    export_file,
    get_writable_file,
    import_file,
    print_register_summary,
)


class Command(FinBinsCommand):
    requirements = Requirements(workers=True, ephemeral=True)

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", metavar="FILE", help="CSV, TSV, Excel or Parquet")
        parser.add_argument("--out", required=True, help="a .csv, .csv.gz, .xlsx or .parquet file")
        add_import_arguments(parser)
        add_training_arguments(parser)

    def validate_options(self, options: CommandOptions) -> None:
        input_path = get_existing_file(options["file"])
        output_path = get_writable_file(options["out"])
        if output_path.exists() and output_path.samefile(input_path):
            raise InvalidInputError(f"--out would overwrite {input_path}. Name another file.")

    def handle(self, *args: Any, **options: Any) -> None:
        output_path = get_writable_file(options["out"])
        import_file(
            "firms", options["file"], options, follow_up=None, bad_rows_directory=output_path.parent
        )
        run_training(options)
        print_register_summary()
        export_file(output_path)
