import secrets
import shutil
import sys
from argparse import ArgumentParser
from typing import Any

from django.conf import settings
from django.contrib.auth.models import User

from finbins_web.core.commands import CommandOptions, FinBinsCommand, Requirements, print_lines
from finbins_web.core.exceptions import ConflictError
from finbins_web.core.files import get_existing_file
from finbins_web.jobs.schedules import get_schedules
from finbins_web.local import initial_load, launcher
from finbins_web.local.installation import Installation
from finbins_web.local.locks import try_file_lock
from finbins_web.local.supervision import (
    create_beat_service,
    create_web_service,
    create_worker_service,
)


class Command(FinBinsCommand):
    requirements = Requirements(database=False)  # It selects and starts its installation itself.

    def add_arguments(self, parser: ArgumentParser) -> None:
        launcher.add_address_arguments(parser)
        initial_load.add_arguments(parser)

    def validate_options(self, options: CommandOptions) -> None:
        if options["file"]:
            get_existing_file(options["file"])
        get_schedules()  # An invalid schedule fails here, and not only in beat's log.

    def handle(self, *args: Any, **options: Any) -> None:
        installation = Installation.from_environment(demo=options["demo"])
        installation.create_directories()
        lock_path = installation.run_directory / "up.lock"  # Its content is the running URL.
        if not (lock := try_file_lock(lock_path)):
            raise ConflictError(
                f"FinBins is already running on {installation.directory}, at "
                f"{lock_path.read_text()}. To add a file to it, use: finbins import firms FILE"
            )
        with lock:
            host, port = options["host"], launcher.find_free_port(options["host"], options["port"])
            url = settings.FINBINS_URL or launcher.format_local_url(host, port)
            lock_path.write_text(url)
            workers = [create_worker_service(["quick"]), create_worker_service(["bulk"])]
            with launcher.run_installation(installation, workers) as supervisor:
                supervisor.add(create_web_service(host, port))
                initial_load.load_initial_data(options)
                supervisor.add(create_beat_service())
                launcher.wait_until_served(host, port, supervisor)
                print_lines(_format_startup_message(installation, url, *ensure_administrator()))
                launcher.wait_until_interrupted()


def ensure_administrator() -> tuple[User, str | None]:
    """Return the first active superuser, and their random password if they had to be created."""
    if user := User.objects.filter(is_superuser=True, is_active=True).order_by("pk").first():
        return user, None
    is_name_taken = User.objects.filter(username="admin").exists()
    name = f"admin-{secrets.token_hex(2)}" if is_name_taken else "admin"
    password = secrets.token_urlsafe(12)
    return User.objects.create_superuser(name, password=password), password


def _format_startup_message(
    installation: Installation, url: str, user: User, password: str | None
) -> list[str]:
    command = "finbins" if shutil.which("finbins") else sys.argv[0]  # As after `make demo`.
    if installation.demo:
        command = f"FINBINS_DEMO=1 {command}"
    login_lines = [f"Log in as {user}, with the password that you have."]
    if password:
        login_lines = [f"User: {user}", f"Password: {password}", "The password is shown this once."]
    return [
        f"\nFinBins is running at {url}",
        *login_lines,
        f"To set another: {command} changepassword {user}",
        f"Its directory is {installation.directory}. Ctrl-C stops it.",
    ]
