import pytest

from finbins_web.local.launcher import find_free_port, wait_until_served
from finbins_web.local.supervision import create_web_service


@pytest.fixture
def start_server(supervisor, monkeypatch):
    """Start the web server, and return its URL."""

    def start_server():
        monkeypatch.setenv("FINBINS_WEB_WORKERS", "1")
        port = find_free_port("127.0.0.1", 0)
        supervisor.add(create_web_service("127.0.0.1", port))
        wait_until_served("127.0.0.1", port, supervisor)
        return f"http://127.0.0.1:{port}"

    return start_server
