"""The base class of FinBins's commands."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from django.core.management import BaseCommand, CommandParser

from finbins_web.core.command_registry import COMMAND_DESCRIPTIONS

CommandOptions = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Requirements:
    """What `finbins` starts before it runs a command."""

    database: bool = True  # If false, nothing is started and the other fields are ignored.
    migrations: bool = True  # Apply pending migrations.
    workers: bool = False  # Start workers, unless the installation has some running.
    ephemeral: bool = False  # Use a new installation, and delete it afterwards.


class FinBinsCommand(BaseCommand):
    """A command that is listed in `COMMAND_DESCRIPTIONS` and declares its `requirements`."""

    requirements = Requirements()
    requires_system_checks: list[str] = []  # The checks import every view, and the tests run them.
    suppressed_base_arguments = {
        *("--version", "--verbosity", "--settings", "--pythonpath"),
        *("--traceback", "--no-color", "--force-color"),
    }

    def validate_options(self, options: CommandOptions) -> None:
        """Raise for invalid `options`. `finbins` calls this before it starts any server.

        It must be idempotent and must not use the database.
        """

    def get_requirements(self, options: CommandOptions) -> Requirements:
        """Return `requirements`. Override this where they depend on `options`."""
        return self.requirements

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        self.help = COMMAND_DESCRIPTIONS[subcommand]
        return super().create_parser(prog_name, subcommand, **kwargs)

    def execute(self, *args: Any, **options: Any) -> str | None:
        self.validate_options(options)  # For `call_command`, which bypasses `finbins`.
        return super().execute(*args, **options)


def print_lines(lines: Iterable[str]) -> None:
    """Print `lines` and flush, so that they precede the progress bars on standard error."""
    print("\n".join(lines), flush=True)
