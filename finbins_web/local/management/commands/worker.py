from argparse import ArgumentParser
from typing import Any

from finbins_web.core.commands import FinBinsCommand, Requirements
from finbins_web.jobs.broker import QUEUES
from finbins_web.local.launcher import run_in_foreground
from finbins_web.local.supervision import create_worker_service


class Command(FinBinsCommand):
    requirements = Requirements(database=False)  # `run_in_foreground` starts the servers.

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--queue", choices=QUEUES, help="serve only this one (default: both)")

    def handle(self, *args: Any, **options: Any) -> None:
        queues = [options["queue"]] if options["queue"] else QUEUES
        workers = [create_worker_service([queue]) for queue in queues]
        run_in_foreground(workers, f"Working on {' and '.join(queues)} jobs.")
