"""The workbench in Chromium, operated by keyboard."""

import pytest
from axe_playwright_python.sync_playwright import Axe
from django.conf import settings
from django.test import Client
from django.urls import reverse
from playwright.sync_api import expect

from finbins_web.review.models import Audit, Case, Decision
from finbins_web.review.services.audits import draw_audits

MARKUP = '<img src=x onerror="document.title=1"><b>Bold</b> & Co'


@pytest.fixture
def open_tab(page, live_server):
    """Open `url_name` in a separate browser context for `user`. A script error fails the test."""
    errors = []

    def open_tab(user, url_name="next-case"):
        client = Client()
        client.force_login(user)
        tab = page.context.browser.new_page(viewport=page.viewport_size)
        tab.on("pageerror", lambda error: errors.append(error))
        session = client.cookies[settings.SESSION_COOKIE_NAME]
        cookie = {"name": session.key, "value": session.value, "url": live_server.url}
        tab.context.add_cookies([cookie])
        tab.goto(live_server.url + reverse(url_name))
        return tab

    yield open_tab
    assert not errors


def expect_heading(tab, text):
    expect(tab.locator("#workbench h2").first).to_have_text(text)


def wait_until_ready(tab):
    tab.wait_for_selector("#workbench[data-ready]")


def press_keys(tab, *keys):
    wait_until_ready(tab)
    for key in keys:
        tab.keyboard.press(key)


def pick_code(tab, search_text):
    tab.keyboard.type(search_text)
    tab.keyboard.press("Enter")
    expect(tab.locator(".picked")).to_be_visible()


def create_ranked_firms(review_factory, names):
    """Create flagged firms whose cases are queued in the order of `names`."""
    return [review_factory.create_firm(name, size=1000 - rank) for rank, name in enumerate(names)]


def test_keyboard_shortcuts_decide_sequence_of_cases(review_factory, coder, open_tab):
    firms = create_ranked_firms(review_factory, "ABCDEFG")
    firms += [review_factory.create_firm(name, None, description="Savings bank") for name in "HI"]
    tab = open_tab(coder)
    press_keys(tab, "?")
    expect(tab.get_by_role("dialog", name="Keys")).to_be_in_viewport(ratio=1)
    press_keys(tab, "1", "Escape", "3")
    expect_heading(tab, "B")
    assert tab.url.endswith(reverse("case", args=[firms[1].cases.get().pk]))
    for key, next_name in [("z", "A"), ("1", "B"), ("k", "C")]:
        press_keys(tab, key)
        expect_heading(tab, next_name)

    press_keys(tab, "/")
    pick_code(tab, "retirment")
    tab.keyboard.type("Ask 1 user")
    press_keys(tab, "Enter")
    expect_heading(tab, "D")

    press_keys(tab, "b")
    for active_code, key in [
        ("64", "ArrowDown"),
        ("65", "ArrowRight"),
        ("651", "ArrowLeft"),
        ("65", "ArrowRight"),
        ("651", "Enter"),
        ("6511", "Enter"),
    ]:
        expect(tab.locator(".matches [aria-current]")).to_have_attribute("data-code", active_code)
        press_keys(tab, key)
    expect(tab.locator(".picked")).to_contain_text("Life insurance")
    press_keys(tab, "Enter")

    for name, keys in [("E", "u"), ("F", "s"), ("G", ["n", "x", "Enter", "r"]), ("H", "a1")]:
        expect_heading(tab, name)
        press_keys(tab, *keys)
    expect_heading(tab, "No case is free for you")
    codes = [review_factory.get_coding(firm)[0] for firm in firms]
    assert codes == ["6419", "6420", "6530", "6511", None, "6420", "6420", "6419", "6419"]
    assert firms[2].history.latest("pk").reason == "Ask 1 user"
    assert firms[6].cases.get().referral_note == "x"


def test_repeated_key_or_click_decides_one_case(review_factory, coder, open_tab):
    create_ranked_firms(review_factory, "ABCDE")
    tab = open_tab(coder)
    press_keys(tab, "1", "1", "2")
    expect_heading(tab, "B")
    wait_until_ready(tab)
    for _ in range(12):
        tab.keyboard.down("1")
        tab.wait_for_timeout(80)
    tab.keyboard.up("1")
    expect_heading(tab, "C")
    wait_until_ready(tab)
    tab.evaluate("""async () => {
        for (let index = 0; index < 6; index++) {
            document.querySelector('[data-key="1"]').click();
            await new Promise((resolve) => setTimeout(resolve, 150));
        }
    }""")
    expect_heading(tab, "D")
    assert Decision.objects.count() == 3


def test_expired_lease_passes_to_other_coder_and_keeps_input(
    review_factory, coder, other_coder, open_tab
):
    first_firm, *_ = create_ranked_firms(review_factory, "ABC")
    tab, other_tab = open_tab(coder), open_tab(other_coder)
    expect_heading(tab, "A")
    expect_heading(other_tab, "B")
    review_factory.expire_leases()
    press_keys(other_tab, "1")
    expect_heading(other_tab, "A")
    press_keys(tab, "n", "x", "Escape", "2")
    expect(tab.get_by_role("alert")).to_contain_text("other-coder is now working on this case")
    expect(tab.get_by_label("Reason")).to_have_value("x")
    press_keys(tab, "1", "s")
    expect_heading(tab, "C")
    assert review_factory.get_coding(first_firm) == ("6420", "source")


def test_user_activity_renews_lease(review_factory, coder, open_tab):
    review_factory.create_firm("A")
    tab = open_tab(coder)
    review_factory.expire_leases()
    tab.evaluate("{ const now = performance.now(); performance.now = () => now + 61000; }")
    with tab.expect_response("**/hold/"):
        tab.mouse.move(500, 500)
    assert Case.objects.get().is_leased


def test_blind_audit_hides_codes_and_records_answer(review_factory, coder, open_tab):
    review_factory.create_firm("A", description="Runs a retirement scheme")
    draw_audits(scheme=review_factory.scheme, count=1)
    tab = open_tab(coder, "next-audit")
    expect_heading(tab, "A")
    for hidden_title in ("holding companies", "building societies"):
        assert hidden_title not in tab.content()
    wait_until_ready(tab)
    pick_code(tab, "pension funds")
    press_keys(tab, "Enter")
    expect_heading(tab, "No audit is waiting for you")
    assert Audit.objects.values_list("final_code__code", "is_code_correct").get() == ("6530", False)


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_pages_escape_markup_and_have_no_serious_accessibility_violation(
    review_factory, admin_user, open_tab, live_server, theme
):
    firm = review_factory.create_firm(MARKUP, description=MARKUP * 80, permissions=[MARKUP])
    tab = open_tab(admin_user)
    tab.emulate_media(color_scheme=theme)
    expect_heading(tab, MARKUP)
    last_button_box = tab.get_by_role("button", name="Refer").bounding_box()
    assert last_button_box["y"] + last_button_box["height"] < 640

    review_factory.create_firm(MARKUP, reference="audited", suspicion=0)
    draw_audits(scheme=review_factory.scheme, count=2)
    for url in [
        *map(reverse, ("queue", "firms", "history", "codes", "admin:index", "audits")),
        reverse("next-case") + "?code=bank",
        reverse("firm", args=[firm.pk]),
        reverse("next-audit"),
    ]:
        assert tab.goto(live_server.url + url).ok, url
        assert tab.locator(".fb :is(img, b)").count() == 0, url
        violations = [
            (violation["id"], node["html"])
            for violation in Axe().run(tab).response["violations"]
            if violation["impact"] in ("serious", "critical")
            for node in violation["nodes"]
        ]
        assert violations == [], url
