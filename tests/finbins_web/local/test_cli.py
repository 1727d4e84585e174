"""The `finbins` entry point: help, errors and first-start defaults."""

import secrets
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from django.core.management import get_commands, load_command_class

from finbins_web.core.command_registry import COMMAND_DESCRIPTIONS
from finbins_web.core.commands import FinBinsCommand
from finbins_web.core.exceptions import FinBinsError
from finbins_web.local.installation import Installation
from finbins_web.local.launcher import find_free_port, wait_until_served
from finbins_web.local.management.commands.up import ensure_administrator
from finbins_web.local.supervision import Supervisor


def test_help_lists_commands_and_starts_nothing(finbins):
    command_names = [
        line.split()[0] for line in finbins("--help").stdout.splitlines() if line[:2] == "  "
    ]
    assert command_names[:3] == ["up", "run", "import"]
    assert "--demo" in finbins("up", "--help").stdout
    assert not finbins.home.exists()


def test_registry_lists_exactly_the_commands_of_finbins_apps():
    apps = {name: app for name, app in get_commands().items() if app.startswith("finbins_web.")}
    assert apps.keys() == COMMAND_DESCRIPTIONS.keys()
    for name, app in apps.items():
        assert isinstance(load_command_class(app, name), FinBinsCommand), name


def test_help_does_not_import_django(finbins):
    import_log = finbins("--help", env={"PYTHONPROFILEIMPORTTIME": 1}).stderr
    assert "finbins_web.core.command_registry" in import_log
    assert "django" not in import_log


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        (["trian"], {}, 'There is no command "trian". Did you mean train?'),
        (["up", "absent.csv"], {}, "There is no file absent.csv."),
        (["score"], {"FINBINS_DATABASE_URL": "postgresql:///x"}, "set FINBINS_BROKER_URL"),
        (["score"], {"FINBINS_HOME": "/dev/null/home"}, "Name another directory in FINBINS_HOME."),
    ],
)
def test_invalid_invocation_prints_one_error_line(finbins, arguments, env, message):
    result = finbins(*arguments, env=env, check=False)
    [line] = result.stderr.splitlines()
    assert (result.returncode, message in line) == (1, True)


def test_https_settings_pass_the_deployment_checks(finbins):
    env = {"FINBINS_URL": "https://finbins.example", "FINBINS_SECRET_KEY": secrets.token_hex(32)}
    assert "no issues" in finbins("check", "--deploy", env=env).stdout


def test_find_free_port_rejects_a_port_in_use():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        pytest.raises(FinBinsError, match="in use"),
    ):
        find_free_port("127.0.0.1", server.getsockname()[1])


def test_wait_until_served_fails_on_status_500(tmp_path):
    class FailingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(500)

    with HTTPServer(("127.0.0.1", 0), FailingHandler) as server:
        threading.Thread(target=server.handle_request).start()
        with pytest.raises(FinBinsError, match="did not start. See .*web.log"):
            wait_until_served(*server.server_address, Supervisor(Installation(tmp_path)))


def test_demo_installation_ignores_external_servers(monkeypatch, tmp_path):
    monkeypatch.setenv("FINBINS_HOME", str(tmp_path))
    monkeypatch.setenv("FINBINS_DATABASE_URL", "postgresql:///real")
    monkeypatch.setenv("FINBINS_BROKER_URL", "redis://localhost")
    demo = Installation.from_environment(demo=True)
    assert (demo.directory, demo.external) == (tmp_path / "demo", None)


def test_secret_key_is_stable_and_differs_between_installations(tmp_path):
    first, second = Installation(tmp_path / "one"), Installation(tmp_path / "other")
    assert first.get_secret_key() == first.get_secret_key() != second.get_secret_key()


def test_ensure_administrator_creates_one_with_a_random_password(db):
    administrator, password = ensure_administrator()
    assert administrator.is_superuser and administrator.check_password(password)
    assert ensure_administrator() == (administrator, None)
    administrator.is_active = False
    administrator.save()
    replacement, replacement_password = ensure_administrator()
    assert replacement.username.startswith("admin-") and replacement_password != password
