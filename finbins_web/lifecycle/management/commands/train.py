from argparse import ArgumentParser
from typing import Any

from finbins_web.core.commands import FinBinsCommand, Requirements
from finbins_web.features.leakage import force_features
from finbins_web.lifecycle.cli import RESET_CHOICES, add_training_arguments, run_training
from finbins_web.pipeline.cli import add_use_argument, print_register_summary
from finbins_web.tables.options import split_names


class Command(FinBinsCommand):
    requirements = Requirements(workers=True)

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_training_arguments(parser)
        parser.add_argument(
            "--reset",
            nargs="*",
            action="extend",
            choices=list(RESET_CHOICES),
            metavar="OPTION",
            help=f"restore the defaults of these options, or of all: {', '.join(RESET_CHOICES)}",
        )
        add_use_argument(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        force_features(names=split_names(options["use"]))
        run_training(options)
        print_register_summary()
