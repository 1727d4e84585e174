from argparse import ArgumentParser
from typing import Any

from finbins_web.core.commands import FinBinsCommand, Requirements
from finbins_web.local import launcher
from finbins_web.local.supervision import create_web_service


class Command(FinBinsCommand):
    requirements = Requirements(database=False)  # `run_in_foreground` starts the servers.

    def add_arguments(self, parser: ArgumentParser) -> None:
        launcher.add_address_arguments(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        host, port = options["host"], launcher.find_free_port(options["host"], options["port"])
        message = f"Serving {launcher.format_local_url(host, port)}"
        launcher.run_in_foreground([create_web_service(host, port)], message)
