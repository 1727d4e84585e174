import schemathesis
from django.core import signals
from django.core.handlers.wsgi import WSGIHandler
from django.db import close_old_connections, transaction
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis.specs.openapi import checks

CHECKS = [
    schemathesis.checks.not_a_server_error,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


def test_schemathesis_finds_no_server_error_or_undocumented_response(api, live_version, request):
    # As Django's test client does, keep the test's transaction open from request to request.
    for signal in (signals.request_started, signals.request_finished):
        signal.disconnect(close_old_connections)
        request.addfinalizer(lambda signal=signal: signal.connect(close_old_connections))
    headers = {"Authorization": f"Bearer {api.token}"}
    schema = schemathesis.openapi.from_wsgi("/api/v1/openapi.json", WSGIHandler(), headers=headers)
    statuses = set()
    for operation in schema.get_all_operations():
        for mode in schemathesis.GenerationMode:

            @seed(1)
            @settings(
                max_examples=5,
                deadline=None,
                database=None,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            )
            @given(case=operation.ok().as_strategy(generation_mode=mode))
            def check_operation(case):
                with transaction.atomic():
                    response = case.call_and_validate(headers=headers, checks=CHECKS)
                    transaction.set_rollback(True)
                statuses.add(response.status_code)

            check_operation()
    assert {200, 202, 404, 422} <= statuses


def test_docs_page_loads_in_browser_without_external_requests(page, live_server, create_user):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    create_user("analyst")
    page.goto(f"{live_server.url}/api/v1/docs")
    page.fill("[name=username]", "analyst")
    page.fill("[name=password]", "analyst")
    page.keyboard.press("Enter")
    page.click("[data-path='/api/v1/suggestions']")
    page.get_by_text("Harbour Finance Ltd").wait_for()
    assert all(url.startswith((live_server.url, "data:")) for url in requested_urls)
