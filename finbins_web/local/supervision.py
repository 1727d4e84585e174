"""Run the web server, workers and beat as child processes that never outlive their parent."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from finbins_web.api.limits import WEB_THREAD_COUNT
from finbins_web.core.exceptions import FinBinsError, InvalidInputError
from finbins_web.jobs.broker import QUEUES, get_queues_without_workers
from finbins_web.local.hosts import get_served_hosts
from finbins_web.local.installation import Installation

# Runs its arguments, and kills their process group when the parent closes their standard input.
_KILL_WITH_PARENT_SCRIPT = (
    "exec 3<&0 </dev/null; (trap '' TERM; read -r _ <&3; kill -KILL 0) & exec \"$@\" 3<&-"
)
_CELERY_ARGUMENTS = ("celery", "--app=workers.app", "--quiet")
_MAX_LOG_BYTES = 10_000_000
_MAX_CRASHES, _CRASH_WINDOW_SECONDS = 3, 60


@dataclass(frozen=True)
class Service:
    """A process that a `Supervisor` keeps running while `should_run` returns True."""

    name: str
    arguments: Sequence[str]  # They follow `python -m`.
    environment: Mapping[str, str] = field(default_factory=dict)
    stop_timeout: float = 0  # Seconds from SIGTERM to SIGKILL. Workers' chunks simply roll back.
    should_run: Callable[[], bool] = lambda: True


def create_worker_service(
    queues: Sequence[str] = QUEUES, *, process_count: int | None = None
) -> Service:
    """Return a Celery worker for `queues`, by default with a `process_count` for this machine."""
    cpu_count = os.process_cpu_count() or 1
    # At least two quick processes, so that a long import does not delay the API's scoring.
    default_count = (
        _read_count("FINBINS_WORKERS", cpu_count) if "bulk" in queues else max(2, cpu_count // 4)
    )
    name = "-".join(["worker", *queues])
    arguments = [*_CELERY_ARGUMENTS, "worker", f"--queues={','.join(queues)}"]
    arguments += [f"--concurrency={process_count or default_count}", f"--hostname={name}@%h"]
    arguments += ["--without-mingle", "--without-gossip", "--without-heartbeat"]
    return Service(name, arguments)


def create_fallback_worker_service() -> Service:
    """Return a command's own worker, which runs only if a queue has no permanent worker."""
    return replace(
        create_worker_service(),
        environment={"FINBINS_FALLBACK_WORKER": "1"},
        should_run=lambda: bool(get_queues_without_workers()),
    )


def create_beat_service() -> Service:
    """Return Celery's scheduler, whose state file is in the run directory."""
    return Service("beat", [*_CELERY_ARGUMENTS, "beat", "--schedule=beat"])


def create_web_service(host: str, port: int) -> Service:
    """Return Granian serving the pages and the API on `host` and `port`."""
    process_count = _read_count("FINBINS_WEB_WORKERS", min(os.process_cpu_count() or 1, 4))
    arguments = ["granian", "--interface=wsgi", f"--host={host}", f"--port={port}", "--no-ws"]
    arguments += [f"--workers={process_count}", f"--blocking-threads={WEB_THREAD_COUNT}"]
    arguments += [f"--backpressure={WEB_THREAD_COUNT}"]
    # At the level "warning", Granian warns about the thread count, though few run at once.
    arguments += ["--respawn-failed-workers", "--log-level=error", "finbins_web.wsgi:application"]
    allowed_hosts = ",".join([os.environ.get("FINBINS_ALLOWED_HOSTS", ""), *get_served_hosts(host)])
    return Service("web", arguments, {"FINBINS_ALLOWED_HOSTS": allowed_hosts}, stop_timeout=3)


def _read_count(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal() or int(text) < 1:
        raise InvalidInputError(f'{variable} must be an integer of 1 or more, got "{text}".')
    return int(text)


class Supervisor:
    """A context manager that restarts services until the block ends, and then stops them.

    Unless `log_to_files`, they write to this process's standard output and error.
    """

    def __init__(self, installation: Installation, *, log_to_files: bool = True) -> None:
        self.installation = installation
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._log_to_files = log_to_files
        self._crash_times: defaultdict[str, list[float]] = defaultdict(list)
        self._failure_message = ""
        self._services: list[Service] = []
        self._lock = threading.Lock()
        self._stop_event = threading.Event()

    def __enter__(self) -> Self:
        self.installation.create_directories()
        # The services' TMPDIR: a killed worker cannot remove its files, which have firms' data.
        self._scratch_directory = tempfile.mkdtemp(
            prefix="scratch-", dir=self.installation.run_directory
        )
        threading.Thread(target=self._watch_services, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        with self._lock:
            for service in reversed(self._services):
                self._stop_service(service)
        shutil.rmtree(self._scratch_directory, ignore_errors=True)
        if self._failure_message:
            raise FinBinsError(self._failure_message)

    def add(self, service: Service) -> None:
        """Supervise `service`, and start it now if it should run."""
        with self._lock:
            self._services.append(service)
            if service.should_run():
                self._start_service(service)

    def get_log_path(self, service_name: str) -> Path:
        return self.installation.log_directory / f"{service_name}.log"

    def _watch_services(self) -> None:
        while not self._stop_event.wait(1):
            with self._lock:
                for service in self._services:
                    process = self.processes.get(service.name)
                    if self._stop_event.is_set() or (process and process.poll() is None):
                        continue
                    self._stop_service(service)
                    if process and process.returncode > 0 and self._log_to_files:
                        self._record_crash(service.name)
                    if not self._failure_message and service.should_run():
                        self._start_service(service)

    def _record_crash(self, name: str) -> None:
        """Interrupt the block after repeated crashes, which only the log file would show."""
        now = time.monotonic()
        self._crash_times[name].append(now)
        recent_times = self._crash_times[name][-_MAX_CRASHES:]
        if len(recent_times) == _MAX_CRASHES and now - recent_times[0] < _CRASH_WINDOW_SECONDS:
            log_text = self.get_log_path(name).read_text(errors="replace")
            last_line = log_text.strip().rpartition("\n")[2]
            self._failure_message = f"The service {name} keeps stopping. Its log ends: {last_line}"
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _start_service(self, service: Service) -> None:
        environment = os.environ | self.installation.get_environment() | dict(service.environment)
        log_path = self.get_log_path(service.name)
        if log_path.exists() and log_path.stat().st_size > _MAX_LOG_BYTES:
            log_path.replace(log_path.with_suffix(".old.log"))
        log_path.touch(mode=0o600)
        with log_path.open("ab") if self._log_to_files else nullcontext() as log:
            self.processes[service.name] = subprocess.Popen(
                ["/bin/sh", "-c", _KILL_WITH_PARENT_SCRIPT, "finbins"]
                + [sys.executable, "-P", "-m", *service.arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self.installation.run_directory,  # A user's workers.py cannot shadow ours here.
                env=environment | {"TMPDIR": self._scratch_directory},
                start_new_session=True,
                umask=0o077,
            )

    def _stop_service(self, service: Service) -> None:
        if not (process := self.processes.pop(service.name, None)):
            return
        with process:
            if service.stop_timeout:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(service.stop_timeout)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
