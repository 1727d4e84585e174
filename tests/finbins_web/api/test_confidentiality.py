"""Access control. The URLs come from the resolver, so a new one is covered automatically."""

import re
from pathlib import Path

import pytest
from django.urls import URLResolver, get_resolver, resolve
from django.utils.regex_helper import normalize

import finbins_web
from finbins_web.api import urls
from finbins_web.api.auth import revoke_tokens
from finbins_web.api.limits import MAX_BATCH_SIZE
from finbins_web.api.models import Token
from finbins_web.api.tasks import LoadJob
from finbins_web.jobs.models import Job

PUBLIC_STATUSES = {"/": 302, "/healthz": 200, "/admin/login/": 200}
# A URL on another host, in a position where a browser fetches it automatically.
EXTERNAL_ASSET = re.compile(
    r"""(?:\b(?:src|srcset|action|poster)\s*=|<link\b[^>]*\bhref\s*=|url\(|@import|\bfrom|"""
    r"""\b(?:fetch|import|sendBeacon)\()\s*["'`]?(?:https?:)?//[\w-]+\.""",
)


def iter_paths(patterns=None, prefix=""):
    """Yield a path for each URL pattern, with 1 as the value of each parameter."""
    for entry in get_resolver().url_patterns if patterns is None else patterns:
        # An app's page lists the apps in its pattern.
        pattern = re.sub(r"(?<=<app_label>)[^)]+", "auth", entry.pattern.regex.pattern)
        template, names = normalize(pattern)[0]
        path = prefix + template % {name: "auth" if name == "app_label" else 1 for name in names}
        if isinstance(entry, URLResolver):
            yield from iter_paths(entry.url_patterns, path)
        elif entry.callback is not urls.reject_unknown_path:
            resolve(f"/{path}")
            yield f"/{path}"


@pytest.mark.parametrize("caller", ["anonymous", "revoked token", "inactive user", "not staff"])
def test_no_url_is_served_without_login_or_token(caller, client, api, create_user):
    headers = {}
    if caller == "revoked token":
        api.get("/firms")
        revoke_tokens(tokens=Token.objects.all())
        headers["Authorization"] = f"Bearer {api.token}"
    elif caller != "anonymous":
        user = create_user("supervisor")
        client.force_login(user)
        setattr(user, "is_staff" if caller == "not staff" else "is_active", False)
        user.save()
    paths = set(iter_paths())
    assert len(paths) > 100
    for path in paths - {*PUBLIC_STATUSES, "/admin/logout/"}:
        rejection_count = 0
        for method in ("GET", "POST", "PATCH"):
            response = client.generic(method, path, headers=headers)
            redirects_to_login = response.get("Location", "").startswith("/admin/login/")
            rejection_count += redirects_to_login or response.status_code == 401
            assert redirects_to_login or response.status_code in (401, 405), (method, path)
        assert rejection_count, path
    assert {path: client.get(path).status_code for path in PUBLIC_STATUSES} == PUBLIC_STATUSES


def test_token_opens_no_page_and_login_opens_no_endpoint(api, admin_client):
    for path in set(iter_paths()) - {*PUBLIC_STATUSES, "/admin/logout/"}:
        if path.startswith("/admin/"):
            assert api.client.get(path).url.startswith("/admin/login/"), path
        elif path not in ("/api/v1/docs", "/api/v1/openapi.json"):
            assert admin_client.get(path).status_code in (401, 405), path


def test_scopes_allow_only_their_endpoints(api_factory):
    def get_allowed_operations(scope):
        client = api_factory(scope, scopes=[scope]).client
        return {
            f"{method.upper()} {path.removeprefix('/api/v1')}"
            for path, methods in urls.api.get_openapi_schema()["paths"].items()
            for method in methods
            if client.generic(method.upper(), re.sub(r"{\w+}", "1", path)).status_code != 403
        }

    own_jobs = {"GET /jobs", "GET /jobs/{job_id}"}
    assert get_allowed_operations("metrics") == own_jobs
    assert get_allowed_operations("suggest") == {"POST /suggestions", *own_jobs}
    read_only_posts = {"POST /bank-placements", "POST /bank-mergers"}
    assert {
        name for name in get_allowed_operations("read") if not name.startswith("GET")
    } == read_only_posts


def test_write_scope_reads_only_firms_that_its_client_added(api, api_factory):
    api.submit_firms({"firm_id": "other", "name": "Synthetic Secret Ltd", "code": "64191"})
    portal = api_factory("portal", scopes=["write"])
    redacted = {"firm_id": "other", "status": "stored"}
    other, own = portal.submit_firms({"firm_id": "other"}, {"firm_id": "own", "code": "65110"})
    assert (other, own["code"]) == (redacted, "65110")
    assert portal.send_request("PATCH", "/firms/other", {"size": 3}) == redacted
    returns = [{"firm_id": "other", "period": "2025", "figures": {"loans": 1}}]
    assert portal.post("/returns", {"returns": returns})["results"] == [redacted]
    firms = [{"firm_id": "other"}, *({"firm_id": str(index)} for index in range(MAX_BATCH_SIZE))]
    job = portal.post("/firms", {"firms": firms}, status=202)
    assert portal.get(f"/jobs/{job['id']}/results")["results"][0] == redacted


def test_pages_load_no_external_asset_and_csp_forbids_them(admin_client):
    responses = [admin_client.get(path) for path in iter_paths() if "1" not in path[7:]]
    pages = [page for page in responses if page.status_code == 200 and "<html" in page.text]
    assert len(pages) > 20
    for page in pages:
        assert not EXTERNAL_ASSET.findall(page.text), page.request["PATH_INFO"]
        assert re.match(r"default-src 'self'[^.*/]*$", page["Content-Security-Policy"])
    for path in Path(finbins_web.__file__).parent.rglob("*"):
        if path.suffix in (".html", ".css", ".js"):
            assert not EXTERNAL_ASSET.findall(path.read_text()), path


def test_job_error_and_result_text_need_read_scope(api, api_factory):
    job = LoadJob.enqueue({"client": "portal"})
    Job.objects.filter(pk=job.pk).update(
        status="failed",
        error='Line 2, turnover: "Synthetic Secret" is not a number.',
        result={"firms": 3, "notes": ["Synthetic Secret"], "left_out": {"Synthetic Secret": 1}},
    )
    assert "Synthetic Secret" in api.get(f"/jobs/{job.pk}")["error"]
    operator, portal = (
        api_factory("operator", scopes=["jobs"]),
        api_factory("portal", scopes=["write"]),
    )
    for status in (
        portal.get(f"/jobs/{job.pk}"),
        operator.get(f"/jobs/{job.pk}"),
        operator.get("/jobs")["jobs"][0],
        operator.post(f"/jobs/{job.pk}/cancel"),
    ):
        assert "Synthetic Secret" not in str(status) and "scope read" in status["error"]
        assert status["result"] == {"firms": 3}


def test_bank_path_and_peers_need_read_scope(api, api_factory, study):
    body = {"filings": [{"bank_id": "B00001", "year": 2024}]}
    [bank] = api.post("/banks", body)["banks"]
    assert bank["path"] and bank["peers"]
    writer = api_factory("writer", scopes=["write"])
    assert writer.post("/banks", body)["banks"] == [{"bank_id": "B00001", "path": [], "peers": []}]
