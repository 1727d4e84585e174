import pytest
from django.db.models import F

from finbins_web.review.models import Audit, Case
from finbins_web.review.selectors.audits import (
    Proportion,
    get_audit_accuracy,
    get_grouped_audit_accuracy,
)
from finbins_web.review.services.audits import claim_audit, draw_audits


def test_audits_measure_accuracy_and_change_no_code(review_factory, coder):
    create_firm, scheme = review_factory.create_firm, review_factory.scheme
    true_codes = {
        create_firm("Correct", "6420", suspicion=0.1): "6420",
        create_firm("Coarse", "641", suspicion=0.1): "6419",
        create_firm("Wrong", "6511", suspicion=0.1): "6419",
        create_firm("Automatic", "6419", source="model"): "6530",
        create_firm("Uncoded", None): "6419",
        create_firm("Uncodable", "6420", suspicion=0.1): None,
    }
    create_firm("Ceased", ceased=True)
    codings_before = [review_factory.get_coding(firm) for firm in true_codes]
    case_count_before = Case.objects.count()

    assert draw_audits(scheme=scheme, count=50) == 6
    assert draw_audits(scheme=scheme, count=50) == 0
    while audit := claim_audit(user=coder):
        review_factory.answer_next_audit(coder, true_codes[audit.firm])
    assert draw_audits(scheme=scheme, count=50, automatic_only=True) == 1
    review_factory.answer_next_audit(coder, "6419")

    expected = {
        "register": Proportion(2, 4),
        "automatic": Proportion(1, 2),
        "model": Proportion(3, 5),
    }
    assert get_audit_accuracy(Audit.objects.all()) == expected
    assert get_grouped_audit_accuracy(Audit.objects.all(), F("coder_count")) == {1: expected}
    assert [review_factory.get_coding(firm) for firm in true_codes] == codings_before
    assert Case.objects.count() == case_count_before


@pytest.mark.parametrize(
    ("success_count", "total", "expected"),
    [(0, 5, (0, 0.4345)), (5, 5, (0.5655, 1)), (45, 50, (0.7864, 0.9565)), (0, 0, (0, 1))],
)
def test_proportion_interval_is_wilson_interval(success_count, total, expected):
    assert Proportion(success_count, total).interval == pytest.approx(expected, abs=1e-4)
