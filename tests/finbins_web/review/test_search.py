import pytest
from django.urls import reverse
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from finbins_web.register.models import Firm
from finbins_web.register.schemes import select_scheme
from finbins_web.review.models import FirmName
from finbins_web.review.search import (
    MAX_UNINDEXED_FIRMS,
    build_firm_search_condition,
    index_names,
    needs_name_indexing,
    parse_code,
    search_codes,
)
from finbins_web.review.tasks import IndexNamesJob


def search_names(text, **kwargs):
    condition = build_firm_search_condition(text, "register_firm.id", **kwargs)
    return {firm.name for firm in Firm.objects.filter(condition)}


def test_search_codes_matches_number_title_phrase_and_typo(review_factory):
    scheme = review_factory.scheme
    review_factory.codes["6512"].phrases.create(text="Pet cover")
    expected_codes = {
        "6419": "6419",
        "64.19": "6419",
        "65": "65",
        "central": "6411",
        "life insurance": "6511",
        "savings bank": "6419",
        "pet": "6512",
        "pnesion funds": "6530",
        "bilding socities": "6419",
        "PREVOYANCE": "6530",
        "annu": "6511",
    }
    assert {
        text: search_codes(scheme, text)[0].code.code for text in expected_codes
    } == expected_codes
    assert search_codes(scheme, "motor")[0].phrase == "motor and travel cover"
    assert search_codes(scheme, "credit card") == []


def test_search_codes_does_not_correct_word_that_scheme_uses(review_factory):
    review_factory.codes["6411"].phrases.create(text="Folding banknotes")
    codes = [match.code.code for match in search_codes(review_factory.scheme, "holding")]
    assert codes[0] == "6420"
    assert "6411" not in codes


def test_search_codes_rebuilds_index_for_new_scheme_revision(review_factory):
    assert search_codes(review_factory.scheme, "banknotes") == []
    review_factory.codes["6411"].phrases.create(text="Banknotes")
    review_factory.scheme.revision += 1
    assert search_codes(review_factory.scheme, "banknotes")[0].code.code == "6411"


def test_parse_code_accepts_padded_code_with_or_without_zero(db):
    scheme = select_scheme(name="uk-sic-2007")
    assert [parse_code(scheme, text).code for text in ("01110", "01.11", " 0111 ")] == ["01110"] * 3


@pytest.mark.parametrize("is_indexed", [False, True])
def test_firm_search_matches_word_prefixes_and_reference(db, run_jobs, is_indexed):
    names = ["Société Générale S.A.", "O'Neill & Sons Ltd", "General Bank", ""]
    Firm.objects.bulk_create(Firm(reference=f"r{n}", name=name) for n, name in enumerate(names))
    if is_indexed:
        IndexNamesJob.enqueue()
        run_jobs()
        assert FirmName.objects.count() == 4
    assert search_names("gener") == {names[0], names[2]}
    assert search_names("GENERALE societe") == {names[0]}
    for text in ("oneill", "sons o’neill", " r1 "):
        assert search_names(text) == {names[1]}
    assert search_names("&") == set()
    Firm.objects.filter(name="General Bank").update(name="Special Bank")
    assert (search_names("gener"), search_names("spec")) == ({names[0]}, {"Special Bank"})
    Firm.objects.create(reference="new", name="Newer Bank")
    Firm.objects.create(reference="bank", name="By reference")
    assert search_names("bank") == {"Special Bank", "Newer Bank", "By reference"}


@pytest.mark.parametrize(
    ("first_id", "filler_count", "limit", "expected_sql"),
    [
        pytest.param(1, 0, None, "coalesce((SELECT words", id="row test"),
        pytest.param(1, 0, 10, "ORDER BY firm_id LIMIT", id="id scan"),
        pytest.param(1, 200, None, "review_name_query(%s)) )", id="word index"),
        # The sampling rate falls with the highest id, so this sample is empty.
        pytest.param(10**15, 0, None, "pairs @>", id="pair index"),
    ],
)
def test_firm_search_strategies_find_same_firms(db, first_id, filler_count, limit, expected_sql):
    names = ["Trust Capital Ltd", "Capstan Truck Co", "Capital Capers", "Old Name"]
    firms = Firm.objects.bulk_create(
        Firm(pk=pk, reference=f"r{pk}", name=name)
        for pk, name in enumerate(names + ["Filler"] * filler_count, first_id)
    )
    index_names(first_id=first_id, last_id=firms[-1].pk)
    Firm.objects.filter(name="Old Name").update(name="Trust Bank")
    assert expected_sql in build_firm_search_condition("capital trust", "id", limit=limit).sql
    for text, expected_names in {
        "capital trust": {names[0]},
        "cap tru": set(names[:2]),
        "ca tr": set(names[:2]),
        "capital capers": {names[2]},
        "bank trust": {"Trust Bank"},
    }.items():
        assert search_names(text, limit=limit) == expected_names, text


def test_needs_name_indexing_for_many_new_firms_or_any_missed_firm(db, run_jobs):
    Firm.objects.bulk_create(Firm(reference=str(n)) for n in range(MAX_UNINDEXED_FIRMS))
    assert not needs_name_indexing()
    Firm.objects.create(reference="one more")
    assert needs_name_indexing()
    IndexNamesJob.enqueue()
    run_jobs()
    assert not needs_name_indexing()
    FirmName.objects.order_by("pk").first().delete()
    assert needs_name_indexing()


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(text=st.text(max_size=220) | st.text("'\\:*&|!()%_ a\0"))
@example(text="a" * 200)
@example(text="a" * 201)
@example(text="\0")
def test_search_pages_reject_only_null_characters_and_overlong_text(
    review_factory, admin_client, text
):
    is_valid = "\0" not in text and len(text.strip()) <= 200
    for url_name, error_status in {"firms": 409, "queue": 400, "code-matches": 409}.items():
        response = admin_client.get(reverse(url_name), {"q": text})
        assert response.status_code == (200 if is_valid else error_status), url_name
        assert ("Name or reference: " in response.text) != is_valid, url_name
