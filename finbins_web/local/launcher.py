"""Run an installation for the duration of a block, or in the foreground until interrupted."""

import errno
import os
import signal
import socket
import time
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException

from django.conf import settings
from django.db import OperationalError, connection, connections

from finbins_web.core.exceptions import ConflictError, FinBinsError, InvalidInputError
from finbins_web.jobs.broker import get_broker_error
from finbins_web.local.hosts import format_url_host
from finbins_web.local.installation import Installation
from finbins_web.local.schema import migrate_if_needed
from finbins_web.local.servers import run_servers
from finbins_web.local.supervision import Service, Supervisor

_DEFAULT_PORTS = range(8000, 8020)
_WEB_START_TIMEOUT_SECONDS = 180
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@contextmanager
def run_installation(
    installation: Installation,
    workers: Sequence[Service] = (),
    *,
    migrate: bool = True,
    log_to_files: bool = True,
) -> Iterator[Supervisor]:
    """Start the servers and `workers`, and migrate the database. They stop in reverse order."""
    _activate_installation(installation)
    with ExitStack() as stack:
        if not installation.external:
            stack.enter_context(run_servers(installation))
        stack.callback(connections.close_all)
        _connect_to_database()
        if workers and installation.external and (error := get_broker_error()):
            raise FinBinsError(f"The Redis server in FINBINS_BROKER_URL does not answer: {error}")
        supervisor = stack.enter_context(Supervisor(installation, log_to_files=log_to_files))
        for service in workers:  # They load while the database is migrated.
            supervisor.add(service)
        if migrate:
            migrate_if_needed()
        yield supervisor


def _activate_installation(installation: Installation) -> None:
    """Point the settings of this process, and the environment of its children, at it."""
    connections.close_all()
    os.environ.update(installation.get_environment())
    connection.settings_dict.update(installation.get_database_settings())
    settings.FINBINS_HOME = installation.directory
    settings.FINBINS_DEMO = installation.demo
    settings.FINBINS_BROKER_URL = installation.broker_url


def _connect_to_database() -> None:
    try:
        connection.ensure_connection()
    except OperationalError as error:
        cause = str(error).strip().partition("\n")[0]
        raise FinBinsError(f"FinBins cannot reach its database: {cause}") from error


def run_in_foreground(services: Sequence[Service], startup_message: str) -> None:
    """Run `services` until interrupted, with their logs on standard error."""
    with run_installation(Installation.from_environment(), log_to_files=False) as supervisor:
        for service in services:
            supervisor.add(service)
        print(startup_message, flush=True)
        wait_until_interrupted()


def wait_until_interrupted() -> None:
    """Close the database connections, and block until `KeyboardInterrupt`."""
    connections.close_all()
    with suppress(KeyboardInterrupt):
        while True:
            signal.pause()


def add_address_arguments(parser: ArgumentParser) -> None:
    """Add the options `--host` and `--port`."""
    parser.add_argument("--host", default="127.0.0.1", help="default: this machine only")
    parser.add_argument("--port", type=int, help="default: 8000, or the next free one")


def find_free_port(host: str, requested_port: int | None) -> int:
    """Return `requested_port` if it is free, any free port for 0, or by default one from 8000.

    Granian binds with SO_REUSEPORT, and would silently share a port with another Granian.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if requested_port is not None and not 0 <= requested_port < 2**16:
        raise InvalidInputError(f"--port must be between 0 and 65535, got {requested_port}.")
    for port in _DEFAULT_PORTS if requested_port is None else [requested_port]:
        try:
            with socket.create_server((host, port), family=family) as probe:
                return probe.getsockname()[1]
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise FinBinsError(f"FinBins cannot serve on {host}: {error.strerror}.") from error
    raise ConflictError(f"Port {port} is in use. Choose another with --port.")


def format_local_url(host: str, port: int) -> str:
    """Return the URL at which this machine reaches a server that is bound to `host`."""
    return f"http://{format_url_host(_LOOPBACK_BY_WILDCARD.get(host, host))}:{port}/"


def wait_until_served(host: str, port: int, supervisor: Supervisor) -> None:
    """Wait until /healthz responds. Raise on status 500 or a timeout."""
    deadline = time.monotonic() + _WEB_START_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        client = HTTPConnection(_LOOPBACK_BY_WILDCARD.get(host, host), port, timeout=5)
        try:
            client.request("GET", "/healthz")
            if client.getresponse().status == HTTPStatus.INTERNAL_SERVER_ERROR:
                break
            return
        except OSError, HTTPException:
            time.sleep(0.1)
        finally:
            client.close()
    raise FinBinsError(f"The web server did not start. See {supervisor.get_log_path('web')}.")
