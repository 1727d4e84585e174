"""The model and monitoring pages."""

import datetime

from axe_playwright_python.sync_playwright import Axe
from django.conf import settings
from django.urls import reverse
from playwright.sync_api import expect

from finbins_web.jobs.models import Job
from finbins_web.monitoring.models import Alert, WeeklyMetrics
from finbins_web.monitoring.tasks import MonitorJob
from finbins_web.scoring.models import ModelVersion

PAGES = ("models", "try", "train", "monitoring")


def test_empty_pages_give_next_step_and_deny_coders(client, create_user):
    client.force_login(create_user("analyst"))
    for name, advice in zip(PAGES, ["Train one"] * 2 + ["Import a file"] * 2, strict=True):
        assert advice in client.get(reverse(name)).text
    client.force_login(create_user("coder"))
    assert {client.get(reverse(name)).status_code for name in PAGES} == {403}


def test_version_page_renders_without_evaluation(
    review_factory, train_version, client, create_user
):
    client.force_login(create_user("read-only"))
    assert "in training" in client.get(reverse("model", args=[review_factory.version.pk])).text
    assert "nothing to measure" in client.get(reverse("model", args=[train_version().pk])).text


def test_version_actions_require_permissions(review_factory, client, create_user):
    ModelVersion.objects.update(status="waiting")

    def post_action(action):
        url = reverse("model-action", args=[review_factory.version.pk])
        status = client.post(url, {"action": action}).status_code
        review_factory.version.refresh_from_db()
        return status, review_factory.version.status, review_factory.version.codes_automatically

    client.force_login(create_user("read-only"))
    assert post_action("promote") == (403, "waiting", True)
    client.force_login(create_user("analyst"))
    assert post_action("promote") == (302, "live", True)
    assert post_action("stop") == post_action("withdraw") == (403, "live", True)
    client.force_login(create_user("supervisor"))
    assert post_action("stop") == (302, "live", False)
    assert "Stopped by supervisor" in client.get("/admin/").text
    assert post_action("restart") == (302, "live", True)
    assert post_action("withdraw") == (302, "live", False)


def test_training_form_submits_figures_ratios_and_level(import_text, client, create_user):
    import_text("firm_id,code,loans,assets\n1,64191,5,9\n2,65110,0,7\n")
    client.force_login(create_user("analyst"))
    form = {"target_error": "7", "level": "3", "figures": ["loans"], "ratios": "loans/llamas"}
    assert "neither a figure nor a ratio" in client.post(reverse("train"), form).text
    assert client.post(reverse("train"), form | {"ratios": "loans/assets"}).status_code == 302
    options = Job.objects.get(kind="train").arguments["options"]
    assert options == {"target_error": 0.07, "level": 3, "figures": ["loans", "loans/assets"]}


def test_pages_render_charts_predictions_and_alerts_in_browser(
    page, live_server, live_version, answer_audits, client, create_user, run_jobs
):
    markup = '<img src=x onerror="document.title=1">'
    answer_audits(live_version.scheme, 5, wrong_count=1, automatic_only=False)
    MonitorJob.enqueue()
    run_jobs()
    week = WeeklyMetrics.objects.get()
    week.pk, week.start = None, week.start - datetime.timedelta(weeks=1)
    week.save()
    Alert.objects.create(scheme=week.scheme, measure="codes", week=week.start, message=markup)
    client.force_login(create_user("supervisor"))
    session = client.cookies[settings.SESSION_COOKIE_NAME]
    page.context.add_cookies(
        [{"name": session.key, "value": session.value, "url": live_server.url}]
    )
    errors = []
    page.on("pageerror", lambda error: errors.append(error))

    page.goto(live_server.url + reverse("model", args=[live_version.pk]))
    expect(page.locator("[data-figure] .cartesianlayer")).to_have_count(5, timeout=30_000)
    page.get_by_label("What the firm does").press_sequentially("life assurance")
    expect(page.locator("#prediction:not([aria-busy]) td").first).to_contain_text(
        "65110 Life insurance", timeout=30_000
    )
    expect(page.locator("#prediction")).to_contain_text(
        "K Financial and insurance", ignore_case=True
    )
    expect(page.locator("#prediction .tag").filter(has_text="life")).to_be_visible()
    violations = Axe().run(page, context=".fb").response["violations"]
    assert not [violation["id"] for violation in violations]

    page.goto(live_server.url + reverse("monitoring"))
    expect(page.locator("[data-figure] .cartesianlayer")).to_have_count(6, timeout=30_000)
    expect(page.get_by_role("alert")).to_contain_text(markup)
    expect(page.locator("table").first).to_contain_text("of 5")
    page.get_by_role("button", name="Dismiss").click()
    expect(page.get_by_role("heading", name="Past alerts")).to_be_visible(timeout=30_000)
    assert not errors and not Alert.objects.open().exists()
