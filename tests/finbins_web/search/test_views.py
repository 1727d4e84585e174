"""Searches in the admin and the API."""

from playwright.sync_api import expect

from finbins_web.jobs.models import Job
from finbins_web.register.models import Feature
from finbins_web.search.models import Search


def test_analyst_plans_starts_and_trains_on_a_search_in_the_browser(
    live_server, page, searchable_register, create_user, run_jobs, tmp_path
):
    label = "Fees <img src=x onerror=alert(1)>"
    Feature.objects.filter(name="fees").update(label=label)
    create_user("analyst")
    page.goto(f"{live_server.url}/admin/searches/")
    page.fill("[name=username]", "analyst")
    page.fill("[name=password]", "analyst")
    page.keyboard.press("Enter")
    page.get_by_label("5 digits").check()
    for checkbox in page.locator("[name=configurations]:not([value=rf])").all():
        checkbox.uncheck()
    page.get_by_role("button", name="Estimate the time").click()
    expect(page.locator("#search")).to_contain_text("Planning")
    run_jobs()
    expect(page.locator("#search")).to_contain_text("Estimate, on one core", timeout=30_000)
    assert not Search.objects.get().started
    page.get_by_role("button", name="Start the search").click()
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#search")).to_contain_text("Waiting")
    run_jobs()
    expect(page.get_by_role("cell", name=label, exact=True)).to_be_visible(timeout=30_000)
    with page.expect_download() as download:
        page.get_by_role("link", name="report.html").click()
    download.value.save_as(tmp_path / "report.html")
    page.get_by_role("button", name="Train a model on rf number 1").first.click()
    page.wait_for_url("**/jobs/job/**")
    options = Job.objects.get(kind="train").arguments["options"]
    assert (options["level"], options["figures"][1]) == (5, "fees")

    page, requested_urls = page.context.browser.new_page(), []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator(".js-plotly-plot")).to_have_count(2)
    expect(page.locator(".legendtext", has_text="64191 Banks")).to_be_visible()
    assert len(requested_urls) == 1 and page.locator("main img, main form").count() == 0
    page.close()


def test_search_pages_enforce_permissions(client, searchable_register, create_user):
    client.force_login(create_user("read-only"))
    assert b"An analyst can start one" in client.get("/admin/searches/").content
    assert client.post("/admin/searches/", {"configurations": "f"}).status_code == 403
    client.force_login(create_user("coder"))
    assert client.get("/admin/searches/").status_code == 403


def test_api_plans_starts_and_reads_a_search(api, api_factory, searchable_register, run_jobs):
    assert (
        "no configuration" in api.post("/searches", {"configurations": ["x"]}, status=422)["detail"]
    )
    body = {"levels": [3], "configurations": ["ff"], "start": False}
    api_factory("reader", scopes=["read"]).post("/searches", body, status=403)
    path = f"/searches/{api.post('/searches', body, status=202)['id']}"
    api.post(f"{path}/start", status=422)
    run_jobs()
    planned = api.get(path)
    assert (planned["status"], planned["plan"][0]["candidates"]) == ("planned", 28)
    assert planned["estimated_seconds"] > 0
    api.get(f"{path}/files/summary.json", status=404)
    api.post(f"{path}/start", status=202)
    assert api.post(f"{path}/cancel")["status"] == "cancelled"
    assert api.post(f"{path}/start", status=202)["status"] == "waiting"
    run_jobs()
    finished = api.get(path)
    assert (finished["status"], finished["progress"]) == ("done", 1)
    assert finished["summary"] == api.get(f"{path}/files/summary.json")
    assert "fees" in finished["summary"]["searches"][0]["best"]
    assert [item["id"] for item in api.get("/searches")["searches"]] == [finished["id"]]
    winner = {"level": 3, "configuration": "ff"}
    assert api.post(f"{path}/train", winner, status=202)["kind"] == "train"
