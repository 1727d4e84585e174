"""Stalled uploads and lock waits, behind the real web server with one process."""

import json
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPResponse
from urllib.parse import urlsplit

import pytest
import requests
from django.db import transaction

from finbins_web.api.auth import issue_token
from finbins_web.api.models import Token
from finbins_web.core.sql import execute_sql, fetch_rows
from finbins_web.register.models import Firm

CSRF_TOKEN = "a" * 32
RESPONSE_TIMEOUT = 15  # Seconds. Half of the time for which a stalled request may wait.


@pytest.fixture
def url(start_server):
    return start_server()


@pytest.fixture
def headers(api):
    return {"Authorization": f"Bearer {api.token}"}


@pytest.fixture
def start_upload(url):
    """Send a POST's headers and the start of its body, and return the open socket."""
    with ExitStack() as stack:

        def start_upload(path, headers, body_prefix=b""):
            address = ("127.0.0.1", urlsplit(url).port)
            client = stack.enter_context(socket.create_connection(address, timeout=60))
            lines = [f"POST {path} HTTP/1.1", "Host: 127.0.0.1", *map(": ".join, headers.items())]
            client.sendall("\r\n".join([*lines, "", ""]).encode() + body_prefix)
            return client

        yield start_upload


def read_response(client):
    with HTTPResponse(client) as response:
        response.begin()
        return response.status, response.read().decode()


def assert_server_responds(url, headers):
    options = {"headers": headers, "timeout": RESPONSE_TIMEOUT}
    assert requests.get(f"{url}/healthz", **options).status_code == 200
    assert requests.get(f"{url}/admin/login/", **options).status_code == 200
    assert requests.get(f"{url}/api/v1/firms", **options).status_code == 200
    body = {"firms": [{"firm_id": "unrelated"}]}
    assert requests.post(f"{url}/api/v1/firms", json=body, **options).status_code == 200


def test_stalled_uploads_block_no_other_request_and_time_out(url, headers, start_upload):
    body = b'{"firms": [{"firm_id": "slow"}]}'
    api_headers = headers | {"Content-Length": str(len(body))}
    form_headers = {
        "Cookie": f"csrftoken={CSRF_TOKEN}",
        "Content-Type": "multipart/form-data; boundary=x",
        "Content-Length": "1000000",
    }
    chunked_headers = headers | {"Transfer-Encoding": "chunked"}
    slow = start_upload("/api/v1/firms", api_headers, body[:5])
    stalled = [
        start_upload(*upload)
        for _ in range(20)
        for upload in (
            ("/api/v1/firms", api_headers, body[:5]),
            ("/api/v1/suggestions", chunked_headers, b"1\r\n{\r\n"),
            ("/admin/login/", form_headers, b"--x\r\n"),
        )
    ]
    assert_server_responds(url, headers)

    slow.sendall(body[5:])
    status, content = read_response(slow)
    assert (status, json.loads(content)["results"][0]["firm_id"]) == (200, "slow")
    for client in stalled:
        status, content = read_response(client)
        assert status == 408 and "in 30 seconds" in content
    assert_server_responds(url, headers)  # The clients have not disconnected yet.


def test_large_form_upload_is_read_whole(url):
    # The CSRF check passes only if the last part, which follows 8 MB, is parsed.
    parts = [("file", ("a.csv", bytes(8 * 2**20))), ("csrfmiddlewaretoken", (None, CSRF_TOKEN))]
    response = requests.post(f"{url}/admin/login/", files=parts, cookies={"csrftoken": CSRF_TOKEN})
    assert response.status_code == 200


def test_uploads_past_suspension_limit_are_rejected(url, headers, start_upload):
    stalled = [start_upload("/api/v1/firms", headers | {"Content-Length": "9"}) for _ in range(70)]
    rejected, deadline = [], time.monotonic() + RESPONSE_TIMEOUT
    while len(rejected) < 6 and time.monotonic() < deadline:
        time.sleep(0.1)
        rejected = select.select(stalled, [], [], 0)[0]
    assert [read_response(client)[0] for client in rejected] == [503] * 6
    assert requests.get(f"{url}/healthz", timeout=RESPONSE_TIMEOUT).status_code == 200


def test_chunked_body_is_not_read_before_token_check(start_upload):
    headers = {"Authorization": "Bearer unknown", "Transfer-Encoding": "chunked"}
    assert read_response(start_upload("/api/v1/firms", headers))[0] == 401


def test_chunked_body_past_limit_is_rejected(url, headers):
    for path, size, limit in (("firms", 32 * 2**20 + 1, "32 MB"), ("jobs", 3 * 2**20, "2.5 MB")):
        response = requests.post(f"{url}/api/v1/{path}", iter([b" " * size]), headers=headers)
        assert response.status_code == 413 and limit in response.text


def test_requests_waiting_for_lock_block_no_other_request(url, headers, api):
    def rename_firm(index):
        body = {"name": f"Name {index}"}
        return requests.patch(f"{url}/api/v1/firms/{index}", json=body, headers=headers, timeout=60)

    api.submit_firms(*({"firm_id": index} for index in range(20)))
    with ThreadPoolExecutor(20) as executor:
        with transaction.atomic():
            execute_sql("SELECT FROM register_firm FOR NO KEY UPDATE")
            futures = [executor.submit(rename_firm, index) for index in range(20)]
            while not fetch_rows("SELECT FROM pg_locks WHERE NOT granted"):
                assert not futures[0].done(), futures[0].result().text
                time.sleep(0.02)
            assert_server_responds(url, headers)
            assert not any(future.done() for future in futures)
        assert [future.result().status_code for future in futures] == [200] * 20
    assert Firm.objects.filter(name__startswith="Name").count() == 20


def test_retry_after_lock_timeout_adds_new_code_again(url, headers, import_text):
    import_text("firm_id,code\na,6419\n", scheme="own")
    lock_waits = set()
    with ThreadPoolExecutor(1) as executor:
        with transaction.atomic():
            execute_sql("SELECT FROM register_firm FOR NO KEY UPDATE")
            body = {"name": "Renamed", "code": "6511"}
            future = executor.submit(
                requests.patch, f"{url}/api/v1/firms/a", json=body, headers=headers, timeout=60
            )
            while len(lock_waits) < 2:  # By then, the first attempt has been rolled back.
                assert not future.done(), future.result().text
                lock_waits.update(
                    fetch_rows("SELECT virtualtransaction FROM pg_locks WHERE NOT granted")
                )
                time.sleep(0.01)
        assert future.result().json()["code"] == "6511"


def test_pages_waiting_for_lock_block_no_api_request_and_time_out(
    url, headers, admin_client, installation
):
    cookies = {f"finbins-{installation.tag}": admin_client.session.session_key}

    def revoke_token():
        form = {
            "action": "revoke_selected",
            "_selected_action": token_id,
            "csrfmiddlewaretoken": CSRF_TOKEN,
        }
        return requests.post(
            f"{url}/admin/api/token/", form, cookies=cookies | {"csrftoken": CSRF_TOKEN}, timeout=60
        )

    issue_token(name="locked")
    token_id = Token.objects.get(name="locked").pk
    with ThreadPoolExecutor(4) as executor, transaction.atomic():
        execute_sql("SELECT FROM api_token WHERE name = 'locked' FOR UPDATE")
        futures = [executor.submit(revoke_token) for _ in range(4)]
        while len(fetch_rows("SELECT FROM pg_locks WHERE NOT granted")) < 4:
            assert not futures[0].done(), futures[0].result().text
            time.sleep(0.02)
        assert_server_responds(url, headers)
        for response in (future.result() for future in futures):
            assert response.status_code == 503 and "has locked these records" in response.text
