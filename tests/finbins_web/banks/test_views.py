import polars as pl
from django.conf import settings

from classifier.banks.validity.vote import ClusterCountVote
from finbins_web.banks.models import Move, Study

PAGE_NAMES = ("studies", "find", "moves", "merger")


def test_empty_pages_give_next_step_and_forbid_coders(client, create_user):
    client.force_login(create_user("analyst"))
    hints = ("Import a file", "Run one", "publish it", "Run one")
    for name, hint in zip(PAGE_NAMES, hints, strict=True):
        assert hint in client.get(f"/admin/banks/{name}/").text
    client.force_login(create_user("coder"))
    assert {client.get(f"/admin/banks/{name}/").status_code for name in PAGE_NAMES} == {403}


def test_read_only_user_opens_every_page_and_cannot_post(
    client, create_user, study, django_assert_max_num_queries
):
    client.force_login(create_user("read-only"))
    study_url, move = f"/admin/banks/studies/{study.pk}/", study.moves.first()
    for url in (study_url, *(f"/admin/banks/{name}/" for name in (*PAGE_NAMES, "find/B00001"))):
        with django_assert_max_num_queries(25):
            assert client.get(url).status_code == 200
    assert "Owned by" in client.get("/admin/banks/find/?status=subsidiary&cluster=x&page=y").text
    assert "Several banks match" in client.get("/admin/banks/merger/?first=Bank&second=B00001").text
    assert client.get(f"{study_url}banks.csv").text.count("\n") == 151
    ruling = {"move": move.pk, "to_cluster": move.to_cluster, "cluster": move.to_cluster}
    for url, data in [
        (study_url, {"name-1": "Renamed"}),
        ("/admin/banks/studies/", {"method": "diana"}),
        ("/admin/banks/moves/", ruling),
    ]:
        assert client.post(url, data).status_code == 403


def test_study_page_offers_and_runs_alternative_with_more_published_models(
    client, create_user, import_banks, run_study, filings, run_jobs, monkeypatch
):
    monkeypatch.setattr(ClusterCountVote, "k", 3)
    import_banks(filings)
    study_url = f"/admin/banks/studies/{run_study().pk}/"
    client.force_login(create_user("analyst"))
    assert "So do these 5, which show more" in client.get(study_url).text
    assert "--method consolidated --k 5" in client.get(f"{study_url}report.html").text
    client.post(study_url, {"alternative": ""})
    run_jobs()
    first, second = Study.objects.order_by("pk")
    assert second.summary["clusters"] == first.summary["alternative"]["clusters"]


def test_analyst_runs_renames_and_publishes_study_and_rules_on_moves(
    page, live_server, client, create_user, import_banks, filings, run_jobs
):
    import_banks(filings.with_columns(name="<b>" + pl.col("name")))
    client.force_login(create_user("analyst"))
    cookie = client.cookies[settings.SESSION_COOKIE_NAME]
    page.context.add_cookies([{"name": cookie.key, "value": cookie.value, "url": live_server.url}])
    page.set_default_timeout(120_000)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))

    page.goto(f"{live_server.url}/admin/banks/studies/")
    page.get_by_label("Years").fill("2019-2021")
    page.get_by_label("Clusters").fill("5")
    page.get_by_role("button", name="Run the study").click()
    page.get_by_text("The study is waiting").wait_for()
    run_jobs()
    page.wait_for_function("document.querySelectorAll('[data-figure] .main-svg').length > 20")
    assert page.get_by_role("link", name="<b>").count() == 50
    page.route("**/plotly.min.js", lambda route: route.abort())  # Rendering charts is slow.
    page.route("**/charts.js", lambda route: route.abort())
    page.get_by_text("Rename the business models").click()
    page.locator("#name-1").fill("High street")
    page.get_by_role("button", name="Save the names").click()
    page.get_by_text("The names are saved").wait_for()
    page.get_by_role("button", name="Publish").click()
    page.get_by_text("Published and in use").wait_for()
    assert Study.objects.get_current().get_cluster_names()[1] == "High street"

    page.goto(f"{live_server.url}/admin/banks/moves/")
    page.get_by_role("button", name="Accept").first.click()
    page.get_by_text("is accepted").wait_for()
    page.get_by_text("Override").first.click()
    page.get_by_label("Reason").first.fill("Sold its broker")
    page.get_by_role("button", name="Save the ruling").first.click()
    page.get_by_text("is overridden").wait_for()
    statuses = [move.status for move in Move.objects.order_by("ruled_at")[:2]]
    assert statuses == ["accepted", "overridden"]
    assert not errors
