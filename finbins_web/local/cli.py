"""The `finbins` entry point: runs a FinBins or Django command with the servers that it needs.

Django is imported only to run a command, so that `finbins --help` is instant.
"""

import os
import signal
import sys
import time
import warnings
from contextlib import AbstractContextManager, nullcontext
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from finbins_web.core.command_registry import COMMAND_DESCRIPTIONS
from finbins_web.core.disk_space import get_disk_full_cause
from finbins_web.core.exceptions import FinBinsError, InvalidInputError

# Django's own commands, which cannot declare `Requirements`.
_COMMANDS_WITHOUT_DATABASE = {
    *("check", "diffsettings", "sendtestemail", "startapp", "startproject"),
    *("makemigrations", "optimizemigration", "squashmigrations"),
    *("collectstatic", "findstatic", "compilemessages", "makemessages", "export_openapi_schema"),
}
_COMMANDS_WITHOUT_MIGRATIONS = {"dbshell", "migrate", "showmigrations", "sqlmigrate"}
_DUPLICATE_SIGNAL_SECONDS = 2


def main() -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "finbins_web.settings"
    _install_signal_handlers()
    # Buffered even under PYTHONUNBUFFERED, so that a write that failed fails again when flushed.
    encoding, errors = sys.stdout.encoding, sys.stdout.errors
    sys.stdout = os.fdopen(1, "w", buffering=1, encoding=encoding, errors=errors, closefd=False)
    sys.unraisablehook = _report_unraisable
    try:
        try:
            _dispatch_arguments(sys.argv[1:])
        finally:
            _flush_standard_output()
    except FinBinsError as error:
        if os.environ.get("FINBINS_DEBUG") == "1":
            raise
        sys.exit(str(error))
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)


def _install_signal_handlers() -> None:
    """Raise `KeyboardInterrupt` on SIGINT, SIGTERM and, except under nohup, SIGHUP."""
    interrupted_at = float("-inf")

    def raise_interrupt(*_: object) -> None:
        nonlocal interrupted_at
        # make and shells forward a signal, and that duplicate would abort the cleanup.
        if time.monotonic() - interrupted_at > _DUPLICATE_SIGNAL_SECONDS:
            interrupted_at = time.monotonic()
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, raise_interrupt)
    signal.signal(signal.SIGTERM, raise_interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, raise_interrupt)


def _report_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
    """Omit the tracebacks of files that fail again on a full disk as they are finalized."""
    if not (unraisable.exc_value and get_disk_full_cause(unraisable.exc_value)):
        sys.__unraisablehook__(unraisable)


def _flush_standard_output() -> None:
    try:
        sys.stdout.flush()
    except OSError as error:
        # Otherwise the interpreter flushes again on exit, and prints that error too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise FinBinsError(f"Standard output cannot be written: {error.strerror}.") from error


def _dispatch_arguments(arguments: list[str]) -> None:
    match arguments:
        case [] | ["help" | "--help" | "-h"]:
            print(_format_help())
        case ["version" | "--version"]:
            from importlib.metadata import version

            print(f"finbins {version('finbins')}")
        case ["help", "--commands"]:
            print("\n".join(sorted(_discover_commands())))
        case ["help", name, *_]:
            _run_command(name, ["--help"])
        case [name, *command_arguments]:
            _run_command(name, command_arguments)


def _format_help() -> str:
    command_lines = [
        f"  {name:<10} {description.partition('. ')[0].rstrip('.')}"
        for name, description in COMMAND_DESCRIPTIONS.items()
    ]
    return "\n".join(
        [
            "usage: finbins COMMAND [OPTIONS]\n",
            "Keeps a business register correctly classified. To try it: finbins up --demo\n",
            *command_lines,
            "\nA command's options: finbins COMMAND --help",
            "Django's own, such as changepassword and dbshell, work too: finbins help --commands",
        ]
    )


def _discover_commands() -> dict[str, str]:
    """Set up Django, and return the app of each command by its name."""
    import django
    from django.core.management import get_commands

    django.setup()
    return get_commands()


def _run_command(name: str, arguments: list[str]) -> None:
    from django.core.management import CommandError, load_command_class
    from django.db import InterfaceError, OperationalError

    from finbins_web.local.installation import Installation

    command_apps = _discover_commands()
    if name not in command_apps:
        matches = get_close_matches(name, command_apps, 1)
        hint = f"Did you mean {matches[0]}?" if matches else "See finbins --help."
        raise InvalidInputError(f'There is no command "{name}". {hint}')
    command: Any = load_command_class(command_apps[name], name)
    command._called_from_command_line = True
    options = vars(command.create_parser("finbins", name).parse_args(arguments))
    try:
        with (
            Installation.from_environment().explain_full_disk(),
            _provide_requirements(name, command, options),
        ):
            command.execute(*options.pop("args", ()), **options)
    except CommandError as error:
        raise FinBinsError(str(error)) from error
    except (OperationalError, InterfaceError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise FinBinsError(f"The database stopped the command: {cause}") from error
    except OSError as error:
        if not error.filename:
            raise
        raise FinBinsError(f"{error.filename}: {error.strerror}.") from error


def _provide_requirements(
    name: str, command: object, options: dict[str, Any]
) -> AbstractContextManager[object]:
    """Validate `options`, and return a context in which the command's `Requirements` are met."""
    from finbins_web.core.commands import FinBinsCommand, Requirements
    from finbins_web.local.binaries import get_program_path
    from finbins_web.local.installation import Installation
    from finbins_web.local.launcher import run_installation
    from finbins_web.local.supervision import create_fallback_worker_service

    if isinstance(command, FinBinsCommand):
        command.validate_options(options)
        requirements = command.get_requirements(options)
    else:
        requirements = Requirements(
            database=name not in _COMMANDS_WITHOUT_DATABASE,
            migrations=name not in _COMMANDS_WITHOUT_MIGRATIONS,
        )
    if not requirements.database:
        warnings.filterwarnings("ignore", "Got an error checking a consistent migration history")
        return nullcontext()
    if name == "dbshell":
        program_directory = Path(get_program_path("psql")).parent
        os.environ["PATH"] = f"{program_directory}{os.pathsep}{os.environ['PATH']}"
    workers = [create_fallback_worker_service()] if requirements.workers else []
    installation = (
        Installation.create_ephemeral()
        if requirements.ephemeral
        else Installation.from_environment()
    )
    return run_installation(installation, workers, migrate=requirements.migrations)
