import pytest
from django.contrib.auth.models import Permission, User
from django.urls import reverse
from fixtures._job_classes import SquaresJob
from playwright.sync_api import expect

from finbins_web.jobs.worker import run_next_chunk


def test_job_page_shows_progress_cancels_and_resumes(
    page, live_server, admin_client, settings, run_jobs
):
    SquaresJob.enqueue({"reject": 0})
    run_jobs()
    job = SquaresJob.enqueue({"count": 4})
    for _ in range(2):
        run_next_chunk("bulk")
    name = settings.SESSION_COOKIE_NAME
    session = {"name": name, "value": admin_client.cookies[name].value, "url": live_server.url}
    page.context.add_cookies([session])

    page.goto(live_server.url + reverse("admin:jobs_job_changelist"))
    expect(page.locator("#result_list")).to_contain_text("Rejected square.")
    expect(page.locator("#result_list")).to_contain_text("Stage 1: 1 of 4")
    page.get_by_role("link", name=str(job)).click()
    page.get_by_role("button", name="Cancel the job").click()
    page.get_by_role("button", name="Resume the job").click()
    expect(page.locator("#job")).to_contain_text("Waiting")
    run_jobs()
    expect(page.locator("#job")).to_contain_text("Done", timeout=20_000)


@pytest.mark.parametrize(("permissions", "expected_status"), [([], 403), (["view_job"], 200)])
def test_cancel_requires_change_permission(db, client, permissions, expected_status):
    job = SquaresJob.enqueue()
    user = User.objects.create(username="reader", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
    client.force_login(user)
    url = reverse("admin:jobs_job_change", args=[job.pk])
    assert client.get(url).status_code == expected_status
    assert client.post(url, {"cancel": ""}).status_code == 403


def test_job_list_query_count_is_constant(admin_client, admin_user, django_assert_max_num_queries):
    for _ in range(30):
        SquaresJob.enqueue(user=admin_user)
    with django_assert_max_num_queries(8):
        assert admin_client.get(reverse("admin:jobs_job_changelist")).status_code == 200
