import polars as pl
import pytest
from django.urls import reverse

from finbins_web.core.exceptions import FinBinsError
from finbins_web.demo.synthetic import generate_register
from finbins_web.features.leakage import get_usable_features
from finbins_web.register.models import Feature, Firm, RegulatorEntry, SurveyReturn

FIRMS = """ruref,name,frosic2007,FTEempt,address,postcode
001,Harbour Lending Limited,64921,4,1 High Street,AB1 2CD
002,Kestrel Fund 1 LP,64301,2,1 High Street,AB1 2CD
"""
PERMISSIONS = """regulator_id|name|address|postcode|permission
10|HARBOUR LENDING LTD|1 High St|AB1 2CD|Consumer credit
10|HARBOUR LENDING LTD|1 High St|AB1 2CD|Debt collecting
11|Kestrel Fund 1|7 Far Road|XY7 8QQ|Managing a fund
12|Kestrel Fund 2 LP|1 High Street|AB1 2CD|Managing a fund
"""


def get_permissions():
    return dict(Firm.objects.values_list("reference", "permissions"))


def test_returns_of_unknown_firms_are_reported(import_text):
    import_text(FIRMS)
    returns = "RUReference|IDBRPeriod|FormType|CurrentSIC|q1000\n001|201903|1|64921|5\n"
    result = import_text(returns + "999|201903|1|64921|6\n", "returns")
    assert "999 (line 3)" in result["notes"][0]
    assert (SurveyReturn.objects.count(), Firm.objects.count()) == (1, 2)
    assert [feature.name for feature in Feature.objects.all()] == ["q1000"]
    with pytest.raises(FinBinsError, match="unknown firms"):
        import_text(returns.replace("001", "003"), "returns")


def test_questions_are_labelled_before_or_after_their_returns(import_text):
    import_text(FIRMS)
    import_text("question,label\nQ1000,Total assets\n", "questions")
    import_text("RUReference|IDBRPeriod|q1000|q1012\n001|201903|5|3\n", "returns")
    import_text("question,label\n1012,Loans\n", "questions")
    assert [str(feature) for feature in Feature.objects.order_by("key")] == [
        "Total assets",
        "Loans",
    ]


def test_certain_links_copy_permissions_and_doubtful_ones_wait(import_text):
    import_text(FIRMS)
    counts = import_text(PERMISSIONS, "permissions")["counts"]
    assert counts == {"entries": 3, "linked": 1, "doubtful": 1, "with_no_firm": 1}
    assert get_permissions() == {"001": ["Consumer credit", "Debt collecting"], "002": []}

    revisions = list(Firm.objects.order_by("pk").values_list("revision"))
    import_text(PERMISSIONS, "permissions")
    assert list(Firm.objects.order_by("pk").values_list("revision")) == revisions


def test_firms_imported_later_are_linked(import_text):
    import_text(PERMISSIONS, "permissions")
    import_text(FIRMS)
    assert get_permissions()["001"] == ["Consumer credit", "Debt collecting"]


@pytest.mark.parametrize(("reference", "expected"), [("002", ["Managing a fund"]), ("", [])])
def test_link_decision_survives_reimport(import_text, client, create_user, reference, expected):
    import_text(FIRMS)
    import_text(PERMISSIONS, "permissions")
    client.force_login(create_user("coder"))
    page = client.get(reverse("doubtful-links"), follow=True)
    assert b"Kestrel Fund 1 LP" in page.content
    response = client.post(page.redirect_chain[-1][0], {"reference": reference}, follow=True)
    assert b"No link is in doubt" in response.content

    import_text(PERMISSIONS, "permissions")
    assert get_permissions()["002"] == expected
    assert not RegulatorEntry.objects.exclude(candidates=[]).exists()


def test_question_on_only_some_forms_is_excluded(import_text):
    register = generate_register(firm_count=800, seed=2, question_count=40)
    import_text(register.register.write_csv())
    excluded = import_text(register.returns.write_csv(separator="|"), "returns")["left_out"]
    answered = (
        register.returns.group_by("FormType").agg(pl.col("^q.*$").count() > 0).drop("FormType")
    )
    on_every_form = {column.name for column in answered if column.all()}
    assert excluded
    assert not on_every_form & set(excluded)
    assert on_every_form <= set(get_usable_features().figures.values())
