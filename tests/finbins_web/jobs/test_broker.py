"""Both Redis clients against a real Redis server with a self-signed certificate."""

import os
import socket
import subprocess
import sys

import pytest
from fixtures.command import wait_until

from finbins_web.jobs.broker import get_broker_error
from finbins_web.local.binaries import get_program_path

CONNECT_WORKER = (
    "from workers.app import app; app.connection_for_read().ensure_connection(max_retries=0)"
)


@pytest.fixture(scope="module")
def tls_redis(tmp_path_factory):
    """Yield the port and certificate of a server whose certificate names only localhost."""
    directory = tmp_path_factory.mktemp("tls")
    certificate, key = directory / "certificate.pem", directory / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost"
    subprocess.run(
        [get_program_path("openssl"), *request.split(), "-addext", "subjectAltName=DNS:localhost"]
        + ["-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = f"--bind 127.0.0.1 --port 0 --tls-port {port} --tls-auth-clients no".split()
    options += ["--tls-cert-file", certificate, "--tls-key-file", key, "--save", ""]

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([get_program_path("redis-server"), *options], cwd=directory) as server:
        try:
            wait_until(is_listening)
            yield port, certificate
        finally:
            server.terminate()


@pytest.mark.parametrize(
    ("url", "expected_error"),
    [
        ("rediss://localhost:{port}", "self-signed certificate"),
        ("rediss://127.0.0.1:{port}/0?ssl_ca_certs={certificate}", "IP address mismatch"),
        ("rediss://localhost:{port}/0?ssl_ca_certs={certificate}", None),
        ("rediss://localhost:{port}?ssl_cert_reqs=CERT_REQUIRED&ssl_ca_certs={certificate}", None),
    ],
)
def test_redis_and_celery_clients_verify_certificate(tls_redis, settings, url, expected_error):
    port, certificate = tls_redis
    settings.FINBINS_BROKER_URL = url.format(port=port, certificate=certificate)
    environment = os.environ | {
        "FINBINS_BROKER_URL": settings.FINBINS_BROKER_URL,
        "FINBINS_DATABASE_URL": "postgresql://localhost/unused",
    }
    worker = subprocess.run(
        [sys.executable, "-c", CONNECT_WORKER], env=environment, capture_output=True, text=True
    )
    if expected_error:
        assert expected_error in get_broker_error()
        assert worker.returncode == 1 and expected_error in worker.stderr
    else:
        assert (get_broker_error(), worker.returncode) == (None, 0), worker.stderr
