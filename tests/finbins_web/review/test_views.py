"""The review pages as plain forms, without JavaScript."""

import re
from html import unescape

import pytest
from django.contrib import admin
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

from finbins_web.core.navigation import MENU
from finbins_web.register.models import (
    Code,
    CodeChange,
    CodeSource,
    Coding,
    Feature,
    Firm,
    SurveyReturn,
)
from finbins_web.register.schemes import get_or_create_scheme
from finbins_web.register.services.codes import assign_codes
from finbins_web.review.models import Audit, Case, Decision
from finbins_web.review.search import index_names
from finbins_web.review.services.audits import draw_audits
from finbins_web.review.services.cases import claim_next_case
from finbins_web.review.views.base import PAGE_SIZE

ALL_GROUPS = {"coder", "supervisor", "analyst", "read-only"}


def submit_form(client, response, **fields):
    """Post the decision form of the page in `response`."""
    version_token = re.search(r'name="version_token" value="(.*?)"', response.text)[1]
    url = f"{response.request['PATH_INFO']}?{response.request['QUERY_STRING']}"
    return client.post(url, {"version_token": version_token} | fields, follow=True)


def test_case_form_keeps_queue_filter_from_case_to_case(review_factory, coder, client):
    first_firm = review_factory.create_firm("First", size=99)
    second_firm = review_factory.create_firm("Second", size=9)
    review_factory.create_firm("Uncoded", None, size=10**9)
    client.force_login(coder)
    response = client.get(reverse("next-case") + "?kind=flag", follow=True)
    case_url = f"/admin/review/case/{first_firm.cases.get().pk}/?kind=flag"
    assert response.redirect_chain == [(case_url, 302)]
    assert "taking deposits" in response.text
    assert "3 open, filter on" in response.text

    response = submit_form(client, response, picked_code="6419")
    response = submit_form(client, response, code="pension", reason="Their site")
    assert '<button name="picked_code" value="6530">' in response.text
    assert 'value="Their site"' in response.text
    response = submit_form(client, response, code="65.30", reason="Their site")
    assert "None is left that matches your filter" in response.text
    assert review_factory.get_coding(first_firm) == ("6419", "coder")
    assert review_factory.get_coding(second_firm) == ("6530", "coder")
    assert "Their site" in client.get(reverse("firm", args=[second_firm.pk])).text


def test_stale_case_form_keeps_input_and_can_be_resubmitted(review_factory, coder, client):
    firm = review_factory.create_firm("Acme")
    client.force_login(coder)
    response = client.get(reverse("next-case"), follow=True)
    review_factory.update_firm(firm, description="New words")
    response = submit_form(client, response, code="6530", reason="Rang <them>")
    assert response.status_code == 409
    for text in ("data changed", "New words", 'value="6530"', 'value="Rang &lt;them&gt;"'):
        assert text in response.text
    submit_form(client, response, code="6530")
    assert "You already decided" in submit_form(client, response, code="6530").text
    assert Decision.objects.count() == 1


def test_closed_case_page_names_decision_and_links_to_recode_form(
    review_factory, coder, other_coder, client
):
    firm = review_factory.create_firm("Acme")
    decision = review_factory.decide_firm(firm, "6419", other_coder)
    client.force_login(coder)
    html = client.get(reverse("case", args=[decision.case_id])).text
    assert "other-coder already decided this case: 6419" in html
    recode_url = reverse("recode", args=[firm.pk])
    assert f'href="{recode_url}?code=&amp;reason="' in html
    submit_form(client, client.get(recode_url), code="6530")
    assert review_factory.get_coding(firm) == ("6530", "coder")


def test_case_page_shows_conflicting_code_and_code_in_predecessor_scheme(
    review_factory, coder, other_coder, client
):
    firm = review_factory.create_firm("Acme")
    review_factory.decide_firm(firm, "6419", other_coder)
    review_factory.assign_code(firm, "6530")
    review_factory.score_firm(firm)
    review_factory.scheme.predecessor = predecessor = get_or_create_scheme("own")
    review_factory.scheme.save()
    old_code = predecessor.codes.create(code="12", title="Old trade", depth=0, is_leaf=True)
    assign_codes({firm.pk: old_code.pk}, scheme=predecessor, source=CodeSource.SOURCE)
    client.force_login(coder)
    html = client.get(reverse("next-case"), follow=True).text
    assert 'value="6419" data-key="k"' in html
    assert 'value="6530" data-key="0"' in html
    assert 'In Own codes: <span class="code">12</span> Old trade' in html


@pytest.mark.parametrize("group", sorted(ALL_GROUPS))
def test_group_permissions_apply_to_urls_and_menu(review_factory, create_user, client, group):
    firm = review_factory.create_firm("Acme")
    case_url = reverse("case", args=[firm.cases.get().pk])
    draw_audits(scheme=review_factory.scheme, count=1)
    Audit.objects.update(answered_at="2020-01-01T00:00Z")
    deciding_groups = {"coder", "supervisor"}
    groups_by_url = {
        **{reverse(name): ALL_GROUPS for name in ("queue", "firms", "codes", "history")},
        reverse("firm", args=[firm.pk]): ALL_GROUPS,
        case_url: ALL_GROUPS,
        reverse("next-case"): deciding_groups,
        reverse("recode", args=[firm.pk]): deciding_groups,
        reverse("next-audit"): {"coder"},
        reverse("audits"): ALL_GROUPS - {"coder"},
        reverse("settle", args=[Audit.objects.get().pk]): {"supervisor"},
        reverse("admin:auth_user_changelist"): set(),
    }
    anonymous_targets = {client.get(url).url.partition("?")[0] for url in groups_by_url}
    assert anonymous_targets == {reverse("admin:login")}

    client.force_login(create_user(group))
    home_page = client.get(reverse("admin:index")).text
    for url, groups in groups_by_url.items():
        assert client.get(url, follow=True).status_code == (200 if group in groups else 403), url
        assert group in groups or f'href="{url}"' not in home_page, url
    assert Case.objects.get().is_leased == (group in deciding_groups)
    skip_response = client.post(case_url, {"action": "skip"})
    assert skip_response.status_code == (302 if group in deciding_groups else 403)
    draw_response = client.post(reverse("audits"), {"count": 1})
    assert draw_response.status_code == (302 if group == "supervisor" else 403)


def test_admin_site_has_no_form_for_firms_codes_or_history():
    models = [Firm, Code, Coding, CodeChange, SurveyReturn, Case, Decision, Audit]
    assert [model for model in models if admin.site.is_registered(model)] == []


def test_pages_of_empty_register_say_what_to_do_next(admin_client):
    for url_name in ("admin:index", "queue", "next-case", "firms", "codes", "history"):
        content = admin_client.get(reverse(url_name)).text.split('"fb"')[1]
        assert re.search("import|file", content), url_name
    assert admin_client.get(reverse("audits")).status_code == 200


def test_home_page_shows_backlog_automatic_rate_and_flag_precision(review_factory, coder, client):
    for name, code in (("A", "6419"), ("B", "6530"), ("C", "6419"), ("D", "6420"), ("E", None)):
        review_factory.decide_firm(review_factory.create_firm(name), code, coder)
    review_factory.create_firm("Automatic", "6419", source="model")
    review_factory.create_firm("Uncoded", None)
    review_factory.create_firm("Flagged")
    client.force_login(coder)
    html = client.get(reverse("admin:index")).text
    for text in ("2</strong>open", "50%</strong>coded auto", "75%</strong>of the last 4 flags"):
        assert text in html


def test_lists_paginate_every_row_once_with_constant_query_count(review_factory, coder, client):
    def count_queries():
        urls = [reverse(name) for name in ("queue", "next-case", "firms", "history", "admin:index")]
        urls += [
            reverse("case", args=[claim_next_case(user=coder).pk]),
            reverse("firms") + "?q=bank",
        ]
        with CaptureQueriesContext(connection) as queries:
            for url in urls:
                client.get(url)
        return len(queries)

    client.force_login(coder)
    review_factory.create_firm("Bank 0", description="Same")
    count_queries()  # Fills the caches.
    single_firm_query_count = count_queries()
    for index in range(1, PAGE_SIZE + 5):
        review_factory.create_firm(f"Bank {index}", description="Same", size=index % 3)
    assert count_queries() == single_firm_query_count

    index_names(first_id=0, last_id=Firm.objects.order_by("-pk")[1].pk)
    for url in (reverse("queue"), reverse("firms") + "?q=bank", reverse("history")):
        first_page = client.get(url).text
        next_query = unescape(re.search(r'href="([^"]*)">Next page', first_page)[1])
        second_page = client.get(url.split("?")[0] + next_query).text
        names = re.findall(r">(Bank \d+)</a>", first_page + second_page)
        assert len(names) == len(set(names)) == PAGE_SIZE + 5, url


def test_pages_hide_code_suggestions_and_other_answer_from_auditor(
    review_factory, coder, other_coder, client
):
    Feature.objects.create(
        kind="category", name="old", key="old", exclusion_reason="Leaks the code"
    )
    firm = review_factory.create_firm(
        "Acme", description="Takes deposits", categories={"old": "6420"}
    )
    duplicate_firm = review_factory.create_firm("Duplicate", description="Takes deposits")
    draw_audits(scheme=review_factory.scheme, count=9, coder_count=2)
    Audit.objects.filter(firm=duplicate_firm).delete()
    audit = review_factory.answer_next_audit(other_coder, "6530")
    client.force_login(coder)
    assert "Pension" not in client.get(reverse("firm", args=[firm.pk])).text

    html = client.get(reverse("next-audit"), follow=True).text
    assert "Takes deposits" in html
    assert not [
        code for code in review_factory.codes.values() if code.is_leaf and code.title in html
    ]
    assert "6420" not in html

    review_factory.expire_leases()
    case_url = reverse("case", args=[firm.cases.get().pk])
    urls = {
        *(reverse(name, args=[firm.pk]) for name in ("firm", "evidence", "recode")),
        *(reverse(item.url_name) for items in MENU.values() for item in items),
        case_url,
        reverse("admin:index"),
        reverse("firms") + "?q=Acme",
        reverse("firms") + "?code=6420",
        reverse("settle", args=[audit.pk]),
    }
    for url in urls - {reverse("next-audit")}:
        assert "Acme" not in client.get(url, follow=True).text.replace('value="Acme"', ""), url
    assert "You are auditing this firm" in client.post(case_url, {"picked_code": "6419"}).text
    review_factory.answer_next_audit(coder, "6419")
    assert "holding companies" in client.get(reverse("firm", args=[firm.pk])).text


def test_pages_show_model_evidence_and_predictions_except_to_auditor(live_version, coder, client):
    for feature in Feature.objects.filter(kind="figure"):
        Feature.objects.filter(pk=feature.pk).update(label=f"Label of {feature.name}")
    client.force_login(coder)
    cases = Case.objects.open().filter(kind="flag", firm__returns__isnull=False).distinct()
    responses = [client.get(reverse("evidence", args=[case.firm_id])) for case in cases[:5]]
    response = next(r for r in responses if "Label of" in r.context["evidence"].summary)
    evidence, evidence_url = response.context["evidence"], response.request["PATH_INFO"]
    figure_label = evidence.figures[0][0]
    assert figure_label.startswith("Label of")
    # The firm's value, and the median of at least one of the two codes.
    figure_row = response.text.partition(f"<td>{figure_label}</td>")[2].partition("</tr>")[0]
    assert len(re.findall(r">-?\d[^<]*<", figure_row)) >= 2
    assert evidence.levels[0][0].depth == 0
    similar_firm, similar_code, _ = evidence.similar_firms[0]
    assert similar_code.title in unescape(response.text)
    next_code = evidence.next_codes[0]
    next_evidence = client.get(evidence_url, {"against": next_code.code}).context["evidence"]
    assert next_evidence.suggested_code == next_code

    auto_coded = Firm.objects.filter(codings__source="model", codings__code__isnull=False).first()
    timeline = unescape(client.get(reverse("firm", args=[auto_coded.pk])).text)
    assert f"Suggested {auto_coded.codings.get().code} (" in timeline

    search_url = reverse("code-matches") + "?q=pawnbroker"
    assert "64921" in client.get(search_url).text

    # An auditor must not learn a firm's code from the similar firms or a search.
    similar_firm_url = reverse("firm", args=[similar_firm.pk])
    assert similar_firm_url in response.text
    Audit.objects.create(firm=similar_firm, scheme=live_version.scheme, lease_owner=coder)
    blind_html = client.get(evidence_url).text
    assert similar_firm_url not in blind_html
    assert "64921" not in client.get(search_url).text
