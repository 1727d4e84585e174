"""The API behind the real web server."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import requests
from django.db import transaction

from finbins_web.api.models import Backlog
from finbins_web.core.sql import execute_sql, fetch_rows
from finbins_web.local.launcher import wait_until_served
from finbins_web.register.models import CodeChange, Firm

API_DOCS = Path(__file__).parents[3] / "docs/api.md"


@pytest.fixture
def unreachable_redis(installation):
    socket = Path(urlsplit(installation.broker_url).path)
    renamed_socket = socket.rename(socket.with_suffix(".hidden"))
    yield
    renamed_socket.rename(socket)


def contains_subset(actual, expected):
    if isinstance(expected, dict):
        return all(
            name in actual and contains_subset(actual[name], value)
            for name, value in expected.items()
        )
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(
            map(contains_subset, actual, expected, strict=True)
        )
    return actual == expected


@pytest.mark.skipif(not shutil.which("curl"), reason="The examples need curl.")
def test_documented_examples_return_documented_responses(start_server, api, live_version):
    text = API_DOCS.read_text()
    examples = re.findall(r"```sh\n(curl .*?)```.*?```json\n(.*?)```", text, re.S)
    assert len(examples) == text.count("curl ")
    environment = os.environ | {"FINBINS": start_server(), "TOKEN": api.token, "no_proxy": "*"}
    for command, expected in examples:
        process = subprocess.run(
            command, shell=True, env=environment, capture_output=True, check=True
        )
        assert contains_subset(json.loads(process.stdout), json.loads(expected)), process.stdout
    [program] = re.findall(r"```python\n(.*?)```", text, re.S)
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert "64192 Building societies" in output and "Refused: firm_id" in output


def test_request_to_killed_server_is_stored_atomically(
    start_server, supervisor, api, unreachable_redis
):
    url = start_server()
    firms = [{"firm_id": f"F{index}", "code": "64191"} for index in range(50)]

    def post_firms(firms, key):
        headers = {"Authorization": f"Bearer {api.token}", "Idempotency-Key": key}
        # Chunked, as some clients send it.
        body = iter([json.dumps({"firms": firms}).encode()])
        return requests.post(f"{url}/api/v1/firms", body, headers=headers, timeout=60)

    def kill_server_blocked_on(table):
        with ThreadPoolExecutor(1) as executor, transaction.atomic():
            execute_sql(f"LOCK {table}")
            future = executor.submit(post_firms, firms, "retried")
            while not fetch_rows("SELECT FROM pg_locks WHERE NOT granted"):
                assert not future.done(), future.result().text
                time.sleep(0.02)
            os.killpg(supervisor.processes["web"].pid, signal.SIGKILL)
            assert isinstance(future.exception(), requests.ConnectionError)
        wait_until_served("127.0.0.1", int(url.rpartition(":")[2]), supervisor)

    # The last write before the commit, and then the first read after it.
    kill_server_blocked_on("api_backlog")
    assert not Firm.objects.exists()
    kill_server_blocked_on("review_case")
    assert Firm.objects.count() == len(Backlog.objects.get().firm_ids) == 50

    assert len(post_firms(firms, "retried").json()["results"]) == 50
    assert Firm.objects.count() == CodeChange.objects.count() == 50
    large_load = post_firms([{"firm_id": index} for index in range(1001)], "with Redis down")
    assert (large_load.status_code, Firm.objects.count()) == (202, 1051)
    headers = {"Authorization": f"Bearer {api.token}"}
    job = requests.post(f"{url}/api/v1/jobs", iter([b'{"kind": "score"}']), headers=headers)
    assert job.json()["kind"] == "score"
