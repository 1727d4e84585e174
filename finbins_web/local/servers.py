"""An installation's embedded PostgreSQL and Redis, on sockets in private directories.

Every command that uses them holds a shared usage lock. The first command starts them, and the last
stops them; the exclusive startup lock serializes both. A watchdog process, which runs this module,
restarts a server that dies, and stops both if the last command was killed.
"""

import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finbins_web.core.exceptions import FinBinsError
from finbins_web.local.binaries import get_program_path
from finbins_web.local.installation import DATABASE_NAME, Installation
from finbins_web.local.locks import acquire_file_lock, is_file_locked
from finbins_web.local.machine import get_server_account, is_root

_POSTGRES_SETTINGS = {
    "listen_addresses": "",
    "port": 5432,
    "unix_socket_directories": ".",
    "unix_socket_permissions": "0700",
    "max_connections": 300,
    "shared_buffers": "512MB",
    "work_mem": "64MB",
    "maintenance_work_mem": "256MB",
    "max_wal_size": "4GB",
    "random_page_cost": 1.1,
    "jit": "off",
    # Containers give /dev/shm 64 MB, too little for a parallel join.
    "dynamic_shared_memory_type": "sysv" if sys.platform == "linux" else "posix",
    "timezone": "UTC",
    # Statements and the details of errors quote firms' data.
    "log_min_messages": "fatal",
    "log_min_error_statement": "panic",
    "log_error_verbosity": "terse",
    "log_checkpoints": "off",
}
_EPHEMERAL_POSTGRES_SETTINGS = {
    "fsync": "off",
    "synchronous_commit": "off",
    "full_page_writes": "off",
    "wal_level": "minimal",
    "max_wal_senders": 0,
    "wal_init_zero": "off",
}
_REDIS_OPTIONS = [
    *("--port", "0", "--unixsocket", "redis.sock", "--unixsocketperm", "700"),
    *("--save", "", "--loglevel", "warning"),
]
# Every release must use the same lock files, or one could stop the servers under another.
_STARTUP_LOCK_NAME, _USAGE_LOCK_NAME = "gate.lock", "users.lock"
_STOP_TIMEOUT_SECONDS = 120
_PID_WIDTH = 10

_child_processes: list[subprocess.Popen[bytes]] = []  # Kept so that they are reaped.


@dataclass(frozen=True)
class _Daemon:
    """A process that may outlive the command that started it.

    It inherits the lock on its pid file, so it is running exactly while that lock is held. Callers
    must hold the startup lock, so that two do not test and take the pid file's lock at once.
    """

    installation: Installation
    name: str

    @property
    def pid_path(self) -> Path:
        return self.installation.run_directory / f"{self.name}.pid"

    @property
    def log_path(self) -> Path:
        return self.installation.log_directory / f"{self.name}.log"

    def is_running(self) -> bool:
        _child_processes[:] = [process for process in _child_processes if process.poll() is None]
        return is_file_locked(self.pid_path)

    def start_process(self, command: Sequence[str], **popen_options: Any) -> None:
        self.log_path.touch(mode=0o600)
        with acquire_file_lock(self.pid_path) as lock, self.log_path.open("ab") as log:
            # Allocated first, so that a full disk cannot leave a process with no recorded pid.
            os.pwrite(lock.fileno(), b" " * _PID_WIDTH, 0)
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,  # Ctrl-C reaches only the command.
                umask=0o077,
                **popen_options,
            )
            os.pwrite(lock.fileno(), str(process.pid).encode(), 0)
        _child_processes.append(process)

    def stop_process(self, stop_signal: signal.Signals) -> None:
        if not self.is_running():
            return
        pid = int(self.pid_path.read_text())
        with suppress(ProcessLookupError):
            os.kill(pid, stop_signal)
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        while self.is_running() and time.monotonic() < deadline:
            time.sleep(0.01)
        for process in _child_processes:
            if process.pid == pid:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(1)


@contextmanager
def run_servers(installation: Installation) -> Iterator[None]:
    """Keep the servers running during the block, starting them if necessary."""
    installation.create_directories()
    startup_lock_path = installation.run_directory / _STARTUP_LOCK_NAME
    usage_lock_path = installation.run_directory / _USAGE_LOCK_NAME
    with acquire_file_lock(startup_lock_path):
        usage_lock = acquire_file_lock(usage_lock_path, fcntl.LOCK_SH)
    try:
        with installation.explain_full_disk():  # Before the cleanup frees any space.
            with acquire_file_lock(startup_lock_path):
                _start_watchdog(installation)
                _start_missing_servers(installation)
                _wait_until_ready(installation)
            yield
    finally:
        with suppress(FileNotFoundError), usage_lock, acquire_file_lock(startup_lock_path):
            usage_lock.close()
            if not is_file_locked(usage_lock_path):
                _stop_servers(installation)
                _Daemon(installation, "watchdog").stop_process(signal.SIGKILL)
                _remove_temporary_files(installation)


def _start_watchdog(installation: Installation) -> None:
    installation.create_directories()  # The last command may have removed `socket_directory`.
    watchdog = _Daemon(installation, "watchdog")
    if not watchdog.is_running():
        command = [sys.executable, "-P", "-m", __name__, str(installation.directory)]
        watchdog.start_process(command + ["ephemeral"] * installation.ephemeral, cwd="/")


def _watch_servers(installation: Installation) -> None:
    servers = [_Daemon(installation, name) for name in ("redis", "postgres")]
    pids: list[int] = []
    try:
        while True:
            with acquire_file_lock(installation.run_directory / _STARTUP_LOCK_NAME):
                if not is_file_locked(installation.run_directory / _USAGE_LOCK_NAME):
                    _stop_servers(installation)
                    _remove_temporary_files(installation)
                    # Under the startup lock, or the next command would rely on this process.
                    _Daemon(installation, "watchdog").pid_path.unlink(missing_ok=True)
                    return
                _start_missing_servers(installation)
                pids = [int(server.pid_path.read_text()) for server in servers]
            time.sleep(0.5)
    except FileNotFoundError:  # The installation was deleted while its servers ran.
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)


def _start_missing_servers(installation: Installation) -> None:
    redis, postgres = _Daemon(installation, "redis"), _Daemon(installation, "postgres")
    if not redis.is_running():
        options = _prepare_server_directory(installation.directory / "redis")
        redis.start_process([get_program_path("redis-server"), *_REDIS_OPTIONS], **options)
    if not postgres.is_running():
        directory = installation.directory / "postgres"
        if not directory.exists():
            _create_cluster(directory, durable=not installation.ephemeral)
        options = _prepare_server_directory(directory)
        # A killed server leaves these, with a pid that another process may have by now.
        for name in ("postmaster.pid", ".s.PGSQL.5432.lock"):
            (directory / name).unlink(missing_ok=True)
        overrides = _EPHEMERAL_POSTGRES_SETTINGS if installation.ephemeral else {}
        command = [get_program_path("postgres"), "-D", _get_accessible_path(directory)]
        command += [f"--{name}={value}" for name, value in (_POSTGRES_SETTINGS | overrides).items()]
        postgres.start_process(command, **options)


def _stop_servers(installation: Installation) -> None:
    _Daemon(installation, "redis").stop_process(signal.SIGKILL)
    # PostgreSQL's immediate and fast shutdown modes.
    stop_signal = signal.SIGQUIT if installation.ephemeral else signal.SIGINT
    _Daemon(installation, "postgres").stop_process(stop_signal)


def _remove_temporary_files(installation: Installation) -> None:
    if installation.socket_directory != installation.directory:
        installation.socket_directory.unlink(missing_ok=True)
    for scratch_directory in installation.run_directory.glob("scratch-*"):
        shutil.rmtree(scratch_directory, ignore_errors=True)
    if installation.ephemeral:
        shutil.rmtree(installation.directory, ignore_errors=True)


def _prepare_server_directory(directory: Path) -> dict[str, Any]:
    """Create `directory` for the servers' account, and return `Popen` options to run in it.

    The server's environment is minimal, so that it has none of FinBins's secrets.
    """
    directory.mkdir(mode=0o700, exist_ok=True)
    options: dict[str, Any] = {"cwd": directory, "env": {"PATH": os.defpath, "LC_ALL": "C"}}
    if account := get_server_account():
        options |= {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
        # Recursively, since the account has another uid on another machine or in a container.
        if directory.stat().st_uid != account.pw_uid:
            for path in (*directory.rglob("*"), directory):
                os.lchown(path, account.pw_uid, account.pw_gid)
    return options


def _get_accessible_path(directory: Path) -> str:
    """Return a path by which a server that starts in `directory` can open it.

    Root's directory may be under one that the servers' account cannot enter, such as /root. The
    server changes to it before it drops privileges, and /proc/self/cwd bypasses the parents.
    """
    return "/proc/self/cwd" if is_root() and sys.platform == "linux" else str(directory)


def _create_cluster(directory: Path, *, durable: bool) -> None:
    """Run initdb under a temporary name, so that an interruption leaves no partial cluster."""
    temporary_directory = directory.with_name("postgres.new")
    shutil.rmtree(temporary_directory, ignore_errors=True)
    command = [get_program_path("initdb"), "-D", _get_accessible_path(temporary_directory)]
    command += ["--username=finbins", "--auth=trust", "--encoding=UTF8", "--locale=C"]
    command += ["--locale-provider=builtin", "--builtin-locale=C.UTF-8", "--set=timezone=UTC"]
    command += [] if durable else ["--no-sync"]
    try:
        options = _prepare_server_directory(temporary_directory)
        subprocess.run(command, check=True, capture_output=True, text=True, **options)
    except PermissionError as error:
        raise FinBinsError(
            f"The servers' account may not run {command[0]}. "
            "Name a directory that all users can read in FINBINS_CACHE."
        ) from error
    except subprocess.CalledProcessError as error:
        raise FinBinsError(f"The database could not be created: {error.stderr.strip()}") from error
    temporary_directory.rename(directory)


def _wait_until_ready(installation: Installation) -> None:
    """Wait with no timeout, since PostgreSQL may be recovering from a crash."""
    restarts_left = 2  # A server that seemed to be running may have been shutting down.
    for name, is_ready in (("redis", _is_redis_ready), ("postgres", _try_creating_database)):
        server = _Daemon(installation, name)
        while not is_ready(installation):
            if not server.is_running():
                if not restarts_left:
                    log_text = server.log_path.read_text(errors="replace")
                    last_line = log_text.strip().rpartition("\n")[2]
                    raise FinBinsError(f"The {name} server did not start: {last_line}")
                restarts_left -= 1
                _start_missing_servers(installation)
            time.sleep(0.02)


def _is_redis_ready(installation: Installation) -> bool:
    with socket.socket(socket.AF_UNIX) as client:
        return client.connect_ex(str(installation.socket_directory / "redis/redis.sock")) == 0


def _try_creating_database(installation: Installation) -> bool:
    """Create the database if it is missing. Return False if PostgreSQL is not ready."""
    import psycopg  # Imported here to keep the watchdog process small.

    host = installation.get_database_settings()["HOST"]
    try:
        connection = psycopg.connect(
            host=host, port=5432, user="finbins", dbname="postgres", autocommit=True
        )
    except psycopg.OperationalError:
        return False
    with connection:
        query = "SELECT FROM pg_database WHERE datname = %s"
        if not connection.execute(query, [DATABASE_NAME]).rowcount:
            connection.execute(f"CREATE DATABASE {DATABASE_NAME}")
    return True


if __name__ == "__main__":
    _watch_servers(Installation(Path(sys.argv[1]), ephemeral="ephemeral" in sys.argv[2:]))
