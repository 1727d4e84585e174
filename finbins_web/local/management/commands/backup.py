from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from finbins_web.core.commands import FinBinsCommand, Requirements
from finbins_web.local.backups import create_backup


class Command(FinBinsCommand):
    # A backup before an upgrade must have the unmigrated data.
    requirements = Requirements(migrations=False)

    def add_arguments(self, parser: ArgumentParser) -> None:
        destination = parser.add_mutually_exclusive_group(required=True)
        destination.add_argument("file", nargs="?", metavar="FILE", help="such as register.backup")
        destination.add_argument("--out", metavar="FILE", help="the same as FILE")

    def handle(self, *args: Any, **options: Any) -> None:
        path = Path(options["file"] or options["out"])
        create_backup(path)
        self.stdout.write(f"Wrote {path} ({path.stat().st_size / 1e6:,.1f} MB).")
