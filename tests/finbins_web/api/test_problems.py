import pytest
from django.db import OperationalError

from finbins_web.api import limits, throttling, urls

MANY_FIGURES = dict.fromkeys(range(2000), 1)


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("GET", "/nowhere", None, 404, "no such endpoint"),
        ("POST", "/firms/", None, 404, "slash at the end"),
        ("GET", "/firms?status=flagged", None, 422, "status: this endpoint has no such parameter"),
        ("POST", "/firms", b"", 400, "body is empty"),
        ("POST", "/", None, 404, "no such endpoint"),
        ("GET", "/firms/a%00b", None, 404, "no firm"),
        ("GET", "/jobs/" + "9" * 30, None, 404, "no job"),
        ("DELETE", "/changes", None, 405, "takes GET"),
        ("GET", "/firms?limit=0", None, 422, "limit: "),
        ("GET", "/firms?after=%00", None, 422, "not text"),
        ("POST", "/firms", b'{"firms": [', 400, "not JSON"),
        ("POST", "/firms", b"\xff\xff\xff", 400, "not JSON"),
        ("POST", "/jobs", b"{", 400, "not JSON"),
        ("POST", "/jobs", {"kind": "\ud800"}, 422, "kind: "),
        ("POST", "/firms", b"[" * 100_000, 400, "nested too deeply"),
        ("POST", "/firms", b"[]," * 1_000_001, 413, "objects and lists"),
        ("POST", "/firms", [], 422, "Send an object"),
        ("POST", "/suggestions", {"firms": [{}] * 1001}, 413, "at most 1,000 firms"),
        ("POST", "/firms", {"firms": [{}] * 100_001}, 413, "at most 100,000 firms"),
        ("POST", "/firms", {"firms": [{"figures": dict.fromkeys(range(2001))}]}, 413, "2,000"),
        (
            "POST",
            "/firms",
            {"firms": [{"figures": MANY_FIGURES}] + [{}] * 10_001},
            413,
            "times names",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_request_gets_problem_that_names_its_cause(api, method, path, body, status, cause):
    assert cause in api.send_request(method, path, body, status=status)["detail"]


def test_body_past_size_limit_is_rejected_unread(api):
    length = str(limits.MAX_BODY_BYTES + 1)
    response = api.client.generic("POST", "/api/v1/firms", "{}", CONTENT_LENGTH=length)
    assert (response.status_code, response.json()["title"]) == (413, "Content Too Large")


def test_database_outage_gets_503(api, client, monkeypatch):
    def raise_outage(*_, **__):
        raise OperationalError("connection refused")

    monkeypatch.setattr(throttling, "increment_counter", raise_outage)
    monkeypatch.setattr(urls, "fetch_rows", raise_outage)
    api.get("/firms", status=503)
    assert api.response["Retry-After"] == "5"
    assert client.get("/healthz").status_code == 503
