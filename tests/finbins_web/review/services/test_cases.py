import pytest
from django.utils import timezone

from finbins_web.core.exceptions import ConflictError
from finbins_web.review.models import Case
from finbins_web.review.selectors.cases import QueueFilters
from finbins_web.review.services.audits import claim_audit, draw_audits
from finbins_web.review.services.cases import (
    claim_next_case,
    refer_case,
    skip_case,
    sync_cases,
    unskip_cases,
)
from finbins_web.review.services.decisions import undo_decision


def test_sync_cases_reopens_kept_code_only_for_clearly_worse_new_data(review_factory, coder):
    firm = review_factory.create_firm("Acme", suspicion=0.6)
    review_factory.decide_firm(firm, "6420", coder)
    review_factory.score_firm(firm, 0.99)
    assert not firm.cases.open()
    review_factory.update_firm(firm, description="Now a bank")
    review_factory.score_firm(firm, 0.7)
    assert not firm.cases.open()
    review_factory.score_firm(firm, 0.9)
    assert firm.cases.open().get().kind == "flag"


def test_sync_cases_reopens_uncodable_firm_only_when_auto_codable(review_factory, coder):
    firm = review_factory.create_firm("Acme")
    review_factory.decide_firm(firm, None, coder)
    review_factory.update_firm(firm, description="Things")
    review_factory.score_firm(firm)
    assert not firm.cases.open()
    firm.suggestions.update(is_auto_codable=True)
    sync_cases(scheme=review_factory.scheme, firm_ids=[firm.pk])
    assert firm.cases.open().get().kind == "uncoded"


def test_sync_cases_opens_conflict_only_for_new_source_code(review_factory, coder):
    firm = review_factory.create_firm("Acme")
    review_factory.decide_firm(firm, "6419", coder)
    for source_code, expected_kinds in (("6420", []), ("6511", ["conflict"]), ("6419", [])):
        review_factory.assign_code(firm, source_code)
        review_factory.score_firm(firm)
        assert [case.kind for case in firm.cases.open()] == expected_kinds
        assert review_factory.get_coding(firm) == ("6419", "coder")


def test_sync_cases_opens_completion_for_inner_code(review_factory):
    assert review_factory.create_firm("Acme", "641").cases.open().get().kind == "completion"


def test_claim_next_case_leases_available_case_of_highest_priority(
    review_factory, coder, other_coder, create_user
):
    small_firm = review_factory.create_firm("Small", size=1)
    large_firm = review_factory.create_firm("Large", size=900)
    firms = [claim_next_case(user=user).firm for user in (coder, other_coder, coder)]
    assert firms == [large_firm, small_firm, large_firm]
    assert claim_next_case(user=create_user("coder")) is None


def test_expired_lease_lets_owner_decide_until_case_is_taken(review_factory, coder, other_coder):
    large_firm = review_factory.create_firm("Large", size=900)
    small_firm = review_factory.create_firm("Small", size=1)
    claim_next_case(user=coder)
    review_factory.expire_leases()
    assert claim_next_case(user=other_coder).firm == large_firm
    assert claim_next_case(user=coder).firm == small_firm
    review_factory.expire_leases()
    assert review_factory.decide_firm(small_firm, "6419", coder).outcome == "accepted"


def test_skip_case_hides_case_from_user_until_unskipped(review_factory, coder, other_coder):
    firm = review_factory.create_firm("Acme")
    skip_case(case_id=claim_next_case(user=coder).pk, user=coder)
    assert claim_next_case(user=coder) is None
    skip_case(case_id=claim_next_case(user=other_coder).pk, user=other_coder)
    unskip_cases(user=coder)
    assert claim_next_case(user=other_coder) is None
    assert claim_next_case(user=coder).firm == firm


def test_refer_case_reserves_case_for_supervisors_who_get_it_first(
    review_factory, coder, other_coder, create_user
):
    referred_firm = review_factory.create_firm("Referred", size=1)
    large_firm = review_factory.create_firm("Large", size=900)
    refer_case(case_id=referred_firm.cases.get().pk, user=coder, note="Two activities")
    review_factory.score_firm(referred_firm)
    with pytest.raises(ConflictError, match="referred"):
        review_factory.decide_firm(referred_firm, "6419", other_coder)
    assert claim_next_case(user=create_user("supervisor")).referral_note == "Two activities"
    assert claim_next_case(user=other_coder).firm == large_firm


def test_claim_next_case_opens_rechecks_by_suspicion_when_queue_is_empty(
    review_factory, coder, get_export_row
):
    review_factory.create_firm("Correct", suspicion=0.001)
    review_factory.create_firm("Ceased", suspicion=0.32, ceased=True)
    review_factory.create_firm("Less suspect", suspicion=0.1, size=900)
    review_factory.create_firm("Suspect", suspicion=0.3)
    review_factory.create_firm("Flagged")
    claimed = []
    while case := claim_next_case(user=coder):
        claimed.append((case.firm.name, case.kind, get_export_row(case.firm.name)["status"]))
        assert len(claimed) <= 3
        review_factory.decide_firm(case.firm, "6420", coder)
        assert claim_next_case(user=coder, filters=QueueFilters(kind="flag")) is None
    assert claimed == [
        ("Flagged", "flag", "flagged"),
        ("Suspect", "recheck", "unchallenged"),
        ("Less suspect", "recheck", "unchallenged"),
    ]


def test_recheck_case_supports_skip_undo_and_rescoring(review_factory, coder, other_coder):
    first_firm = review_factory.create_firm("First", suspicion=0.3)
    second_firm = review_factory.create_firm("Second", suspicion=0.2)
    skip_case(case_id=claim_next_case(user=coder).pk, user=coder)
    review_factory.score_firm(first_firm, 0.25)
    firms = [claim_next_case(user=user).firm for user in (coder, other_coder)]
    assert firms == [second_firm, first_firm]
    decision = review_factory.decide_firm(second_firm, "6419", coder)
    assert undo_decision(decision_id=decision.pk, user=coder).kind == "recheck"
    review_factory.score_firm(first_firm, 0.9)
    review_factory.score_firm(second_firm, 0.001)
    assert list(Case.objects.open().values_list("firm", "kind")) == [(first_firm.pk, "flag")]


def test_recheck_excludes_firm_under_audit_or_confirmed_by_audit(review_factory, coder):
    firm = review_factory.create_firm("Acme", suspicion=0.3)
    draw_audits(scheme=review_factory.scheme, count=1)
    claim_audit(user=coder)
    assert claim_next_case(user=coder) is None
    review_factory.answer_next_audit(coder, "6420")
    assert claim_next_case(user=coder) is None
    review_factory.update_firm(firm, changed_at=timezone.now())
    review_factory.score_firm(firm, 0.3)
    assert claim_next_case(user=coder).firm == firm
