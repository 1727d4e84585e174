"""Starting and stopping the real command and its servers."""

import re
import signal
import time
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import psutil
import psycopg
import pytest
from fixtures.command import wait_until

from finbins_web.core.exceptions import FinBinsError
from finbins_web.jobs.broker import get_queues_without_workers
from finbins_web.local.installation import Installation
from finbins_web.local.schema import compute_fingerprint
from finbins_web.local.supervision import Service, Supervisor
from finbins_web.register.models import Firm

FIRMS = "firm_id,name,code\n1,Synthetic Bank,64191\n2,Synthetic Insurer,65110\n"


def start_finbins_up(finbins):
    """Return the process of `finbins up` and its startup output, once it serves."""
    launcher, output = finbins.start("up", "--port", 0), ""
    for line in launcher.stdout:
        output += line
        if "Ctrl-C" in line:
            return launcher, output
    raise AssertionError(f"finbins up ended: {output}")


def get_descendants(launcher):
    return psutil.Process(launcher.pid).children(recursive=True)


def is_any_running(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def get_listening_addresses(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            yield from (
                socket.laddr for socket in process.net_connections() if socket.status == "LISTEN"
            )


def fetch_rows(home, sql):
    host = Installation(home).get_database_settings()["HOST"]
    with (
        suppress(psycopg.OperationalError),
        psycopg.connect(host=host, user="finbins") as connection,
    ):
        return connection.execute(sql).fetchall()


def get_daemon_process(home, name):
    return psutil.Process(int((home / "run" / f"{name}.pid").read_text()))


def test_installation_survives_killed_servers_launcher_and_watchdog(finbins, tmp_path):
    # Too long for a socket, and under a directory that the servers' account cannot enter.
    (tmp_path / "private").mkdir(mode=0o700)
    home = finbins.home = tmp_path / "private" / ("a long name, 100% " * 6).strip()
    (tmp_path / "firms.csv").write_text(FIRMS)
    (tmp_path / "workers.py").write_text("raise SystemExit('The user has a workers.py too.')")

    launcher, output = start_finbins_up(finbins)
    url = re.search(r"http://127\.0\.0\.1:\d+/", output)[0]
    assert re.search(r"Password: \S{16}", output)
    assert b"FinBins" in build_opener(ProxyHandler({})).open(url).read()
    paths = [home, *home.glob("*"), *home.glob("*/*")]
    assert not [path for path in paths if path.stat().st_mode & 0o077]
    fingerprint_query = "SELECT obj_description('django_migrations'::regclass, 'pg_class')"
    assert fetch_rows(home, fingerprint_query) == [(compute_fingerprint(),)]

    second = finbins("up", check=False)
    assert (second.returncode, url in second.stderr) == (1, True)

    processes = get_descendants(launcher)
    assert {f"http://{ip}:{port}/" for ip, port in get_listening_addresses(processes)} == {url}
    for name in ("postgres", "redis"):
        get_daemon_process(home, name).kill()
    finbins("import", "firms", "firms.csv")
    assert fetch_rows(home, "SELECT count(*) FROM register_firm") == [(2,)]

    processes += get_descendants(launcher)
    launcher.kill()
    wait_until(lambda: not is_any_running(processes))

    launcher, output = start_finbins_up(finbins)
    assert "Password:" not in output
    processes = get_descendants(launcher)
    get_daemon_process(home, "watchdog").kill()
    launcher.kill()
    launcher.wait()
    # With no watchdog to stop them, the servers are orphans, which the next command adopts.
    finbins("export", "--out", "result.csv")
    assert "Synthetic Insurer" in (tmp_path / "result.csv").read_text()
    wait_until(lambda: not is_any_running(processes))


def test_interrupt_stops_the_servers_only_with_the_last_command(finbins):
    concurrent_commands = [
        finbins.start("user", name, "--group", "coder") for name in ("one", "other")
    ]
    launcher, _ = start_finbins_up(finbins)
    assert [command.wait() for command in concurrent_commands] == [0, 0]
    assert len(fetch_rows(finbins.home, "SELECT FROM auth_user")) == 3

    beat = finbins.start("beat")
    assert "Scheduled" in beat.stdout.readline()
    processes = (
        get_descendants(launcher)
        + get_descendants(beat)
        + [get_daemon_process(finbins.home, "postgres")]
    )
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait() == 0
    assert fetch_rows(finbins.home, "SELECT 1") == [(1,)]
    beat.send_signal(signal.SIGINT)
    assert beat.wait() == 0
    wait_until(lambda: not is_any_running(processes), timeout=5)


def test_killed_run_command_leaves_no_process_or_file(finbins, tmp_path):
    (tmp_path / "firms.csv").write_text(FIRMS)
    (temporary_directory := tmp_path / "temporary").mkdir()
    run = finbins.start("run", "firms.csv", "--out", "out.csv", env={"TMPDIR": temporary_directory})
    wait_until(lambda: list(temporary_directory.glob("*/logs/worker*")))
    processes = get_descendants(run)
    run.kill()
    wait_until(lambda: not is_any_running(processes) and not list(temporary_directory.iterdir()))
    assert not finbins.home.exists()


def test_worker_with_its_own_home_uses_external_servers(
    transactional_db, server_urls, finbins, tmp_path
):
    finbins.start("worker", env=server_urls | {"FINBINS_HOME": tmp_path / "other host"})
    wait_until(lambda: not get_queues_without_workers())
    (tmp_path / "firms.csv").write_text(FIRMS)
    finbins("import", "firms", "firms.csv", env=server_urls)
    assert Firm.objects.count() == 2
    assert not (finbins.home / "postgres").exists()
    assert not list(finbins.home.glob("logs/worker*"))


def test_supervisor_fails_the_block_when_a_service_keeps_crashing(tmp_path):
    previous_handler = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # As `finbins` sets it.
    expected_error = pytest.raises(FinBinsError, match="keeps stopping.*No module named absent")
    with expected_error, Supervisor(Installation(tmp_path)) as supervisor:
        supervisor.add(Service("broken", ["absent"]))
        time.sleep(60)
    signal.signal(signal.SIGINT, previous_handler or signal.SIG_DFL)
