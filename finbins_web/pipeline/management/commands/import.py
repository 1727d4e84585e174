from argparse import ArgumentParser
from typing import Any

from finbins_web.core.commands import FinBinsCommand, Requirements, print_lines
from finbins_web.pipeline.cli import add_import_arguments, import_file
from finbins_web.register.importers import get_importers
from finbins_web.register.models import Scheme
from finbins_web.scoring.models import ModelVersion


class Command(FinBinsCommand):
    requirements = Requirements(workers=True)

    def add_arguments(self, parser: ArgumentParser) -> None:
        kinds = sorted(get_importers())
        parser.add_argument("kind", choices=kinds, metavar="KIND", help=", ".join(kinds))
        parser.add_argument("file", metavar="FILE", help="CSV, TSV, Excel or Parquet")
        add_import_arguments(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        import_file(options["kind"], options["file"], options, follow_up="score")
        if options["kind"] == "firms" and not ModelVersion.get_live(Scheme.get_current()):
            print_lines(["There is no model yet. Next: finbins train"])
