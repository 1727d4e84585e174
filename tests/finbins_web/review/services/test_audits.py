import pytest
from django.urls import reverse

from finbins_web.core.exceptions import ConflictError, InvalidInputError
from finbins_web.review.models import Audit
from finbins_web.review.selectors.audits import Proportion, get_audit_accuracy, get_coder_agreement
from finbins_web.review.services.audits import (
    answer_audit,
    claim_audit,
    draw_audits,
    settle_audit,
    skip_audit,
)
from finbins_web.review.services.cases import claim_next_case, skip_case


def test_draw_audits_samples_uniformly(review_factory):
    firms = [review_factory.create_firm(str(n), suspicion=n / 10, size=10**n) for n in range(8)]
    drawn_ids = []
    for seed in range(200):
        draw_audits(scheme=review_factory.scheme, count=2, seed=seed)
        drawn_ids += Audit.objects.values_list("firm", flat=True)
        Audit.objects.all().delete()
    assert all(25 < drawn_ids.count(firm.pk) < 75 for firm in firms)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"count": 0}, "count must be between 1 and 10,000, got 0"),
        ({"count": 10_001}, "got 10001"),
        ({"count": 1, "coder_count": 3}, "coder_count must be 1 or 2, got 3"),
    ],
)
def test_draw_audits_rejects_invalid_arguments(review_factory, arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        draw_audits(scheme=review_factory.scheme, **arguments)


def test_double_coded_audit_is_settled_by_agreement_or_by_supervisor(
    review_factory, coder, other_coder, create_user, client
):
    review_factory.create_firm("A")
    review_factory.create_firm("B")
    draw_audits(scheme=review_factory.scheme, count=2, coder_count=2)
    assert not review_factory.answer_next_audit(coder, "6419").settled_at
    review_factory.answer_next_audit(coder, "6419")
    assert claim_audit(user=coder) is None
    assert review_factory.answer_next_audit(other_coder, "6419").settled_at
    disputed_audit = review_factory.answer_next_audit(other_coder, "6511")
    assert get_coder_agreement(Audit.objects.all()) == Proportion(1, 2)
    assert get_audit_accuracy(Audit.objects.all())["register"].total == 1

    supervisor = create_user("supervisor")
    client.force_login(supervisor)
    audits_page = client.get(reverse("audits")).text
    assert "Disagreements to settle: 1" in audits_page
    assert "Life insurance" in audits_page
    assert "other-coder" in client.get(reverse("settle", args=[disputed_audit.pk])).text
    client.post(reverse("settle", args=[disputed_audit.pk]), {"code": "6420"})
    assert get_audit_accuracy(Audit.objects.all())["register"] == Proportion(1, 2)
    with pytest.raises(ConflictError, match="already settled"):
        settle_audit(audit_id=disputed_audit.pk, code=None, user=supervisor)


def test_answer_audit_rejects_inner_code(review_factory, coder):
    review_factory.create_firm("Acme")
    draw_audits(scheme=review_factory.scheme, count=1)
    with pytest.raises(InvalidInputError, match="lowest level"):
        review_factory.answer_next_audit(coder, "641")


def test_claim_audit_excludes_firms_that_user_may_have_seen(review_factory, coder, other_coder):
    review_factory.decide_firm(review_factory.create_firm("Decided"), "6419", coder)
    skip_case(case_id=review_factory.create_firm("Skipped").cases.get().pk, user=coder)
    review_factory.create_firm("Leased")
    claim_next_case(user=coder)
    unseen_firms = {review_factory.create_firm(name, suspicion=0) for name in "AB"}
    draw_audits(scheme=review_factory.scheme, count=9)

    skipped_audit = claim_audit(user=coder)
    skip_audit(audit_id=skipped_audit.pk, user=coder)
    expired_audit = claim_audit(user=coder)
    assert {skipped_audit.firm, expired_audit.firm} == unseen_firms

    review_factory.expire_leases()
    while audit := claim_audit(user=other_coder):
        skip_audit(audit_id=audit.pk, user=other_coder)
    assert claim_audit(user=coder) is None
    with pytest.raises(ConflictError, match="no longer yours"):
        answer_audit(audit_id=expired_audit.pk, code=None, user=coder)
