from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.conf import settings

from finbins_web.core.commands import FinBinsCommand, Requirements
from finbins_web.local.backups import restore_backup
from finbins_web.local.installation import Installation
from finbins_web.register.models import Firm


class Command(FinBinsCommand):
    requirements = Requirements(migrations=False)

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", metavar="FILE", help="a file that `finbins backup` wrote")
        parser.add_argument(
            "--replace", action="store_true", help="discard the data that the installation holds"
        )

    def handle(self, *args: Any, **options: Any) -> None:
        kept_revocations = restore_backup(Path(options["file"]), replace=options["replace"])
        location = (
            "the database" if Installation.from_environment().external else settings.FINBINS_HOME
        )
        self.stdout.write(
            f"Restored {options['file']} into {location}. Firms: {Firm.objects.count():,}."
        )
        for change, names in kept_revocations.items():
            self.stdout.write(f"{change}: {', '.join(names)}.")
        self.stdout.write(
            f"{'Otherwise, users' if kept_revocations else 'Users'}, passwords and API tokens are "
            "as they were when the backup was taken.\n"
            "Start FinBins with: finbins up"
        )
