import pytest
from django.utils import timezone

from finbins_web.core.exceptions import ConflictError, FinBinsError, InvalidInputError
from finbins_web.features.selectors import FeatureSelection, read_training_set
from finbins_web.features.services import refresh_features
from finbins_web.register.schemes import get_or_create_scheme
from finbins_web.review.models import Decision
from finbins_web.review.selectors.cases import get_duplicate_cases, get_last_decision
from finbins_web.review.services.cases import claim_next_case, lease_case, sync_cases
from finbins_web.review.services.decisions import recode_firm, undo_decision


@pytest.fixture
def recode(review_factory):
    def recode_with_literal(firm, code, user):
        scheme, code = review_factory.scheme, review_factory.codes[code]
        return recode_firm(firm_id=firm.pk, scheme=scheme, code=code, user=user)

    return recode_with_literal


@pytest.mark.parametrize(
    ("code", "outcome", "error_probability", "status"),
    [
        ("6419", "accepted", 0.3, "decided"),
        ("6420", "kept", 0.9, "decided"),
        ("6530", "overridden", 0.98, "decided"),
        (None, "uncodable", 0.98, "uncodable"),
    ],
)
def test_decide_case_closes_case_and_appends_history(
    review_factory, coder, get_export_row, code, outcome, error_probability, status
):
    firm = review_factory.create_firm("Acme")
    decision = review_factory.decide_firm(firm, code, coder, reason="Rang them")
    assert decision.outcome == outcome
    assert decision.error_probability_at_decision == pytest.approx(error_probability)
    assert review_factory.get_coding(firm) == (code, "coder")
    change = firm.history.latest("pk")
    assert (change.created_by_name, change.reason) == ("first-coder", "Rang them")
    assert change.previous.code == "6420"
    assert get_export_row("Acme")["status"] == status
    assert not firm.cases.open()


def test_decide_case_stores_snapshot_under_released_keys(review_factory, coder):
    decision = review_factory.decide_firm(review_factory.create_firm("Acme"), "6419", coder)
    assert decision.snapshot == {
        "code": "6420",
        "source": "source",
        "coded_by_version": None,
        "recorded": "6420",
        "disputed": False,
        "suspicion": 0.9,
        "raw_suspicion": None,
        "codes": ["6419", "6420", "6411", "6511", "6512"],
        "probabilities": [0.7, 0.15, 0.08, 0.04, 0.02],
    }


def test_decided_code_enters_training_set(review_factory, coder):
    firm = review_factory.create_firm("Acme")
    refresh_features([firm.pk])
    review_factory.decide_firm(firm, "6530", coder)
    assert read_training_set(review_factory.scheme, FeatureSelection({}, [])).codes == ["6530"]


@pytest.mark.parametrize(
    ("make_concurrent_change", "message"),
    [
        (
            lambda factory, firm, user: factory.decide_firm(firm, "6511", user),
            "other-coder already decided.*6511 Life",
        ),
        (lambda factory, firm, user: claim_next_case(user=user), "other-coder is now working"),
        (lambda factory, firm, user: factory.update_firm(firm, size=4), "data changed"),
        (lambda factory, firm, user: factory.assign_code(firm, "6512"), "code changed"),
        (lambda factory, firm, user: factory.score_firm(firm, version_id=999), "rescored"),
        (lambda factory, firm, user: factory.score_firm(firm, 0.1), "lapsed"),
    ],
)
def test_decide_case_rejects_stale_page_and_names_cause(
    review_factory, coder, other_coder, make_concurrent_change, message
):
    firm = review_factory.create_firm("Acme")
    version_token = review_factory.get_version_token(firm)
    make_concurrent_change(review_factory, firm, other_coder)
    with pytest.raises(ConflictError, match=message):
        review_factory.decide_firm(firm, "6419", coder, version_token=version_token)
    assert not coder.decisions.exists()


def test_decide_case_applies_to_duplicates_unless_leased_or_changed(
    review_factory, coder, other_coder
):
    firms = firm, duplicate_firm, leased_firm, changed_firm = [
        review_factory.create_firm(name, None, description=description)
        for name, description in zip("ABCD", ["Bank", " bank ", "BANK", "bank"], strict=True)
    ]
    review_factory.create_firm("Other description", None, description="Banking")
    review_factory.create_firm("Other kind", "6420", description="Bank")
    tokens = {
        case.pk: review_factory.get_version_token(case.firm)
        for case in get_duplicate_cases(firm.cases.get(), coder)
    }
    assert len(tokens) == 3
    lease_case(case_id=leased_firm.cases.get().pk, user=other_coder)
    review_factory.update_firm(changed_firm, size=9)

    decision = review_factory.decide_firm(firm, "6419", coder, duplicate_tokens=tokens)
    assert [firm.history.count() for firm in firms] == [1, 1, 0, 0]
    undo_decision(decision_id=decision.pk, user=coder)
    assert duplicate_firm.cases.open().exists()
    assert review_factory.get_coding(duplicate_firm) == (None, "model")


def test_recode_firm_accepts_any_firm_but_only_codes_of_its_scheme(review_factory, coder, recode):
    unflagged_firm = review_factory.create_firm("Unflagged", suspicion=0.01)
    flagged_firm = review_factory.create_firm("Flagged")
    for firm in (unflagged_firm, flagged_firm):
        recode(firm, "6530", coder)
        assert review_factory.get_coding(firm) == ("6530", "coder")
    assert not flagged_firm.cases.open()
    foreign_code = get_or_create_scheme("own").codes.create(code="1", depth=0, is_leaf=True)
    with pytest.raises(InvalidInputError, match="not a code of"):
        recode_firm(
            firm_id=unflagged_firm.pk, scheme=review_factory.scheme, code=foreign_code, user=coder
        )


@pytest.mark.parametrize(
    ("code", "source"), [("6420", "source"), ("6419", "model"), (None, "model")]
)
def test_undo_decision_restores_code_and_source_and_keeps_history(
    review_factory, coder, get_export_row, recode, code, source
):
    firm = review_factory.create_firm("Acme", code, source=source)
    row_before, change_count_before = get_export_row("Acme"), firm.history.count()
    recode(firm, "6530", coder)
    case = undo_decision(decision_id=get_last_decision(coder).pk, user=coder)
    assert get_export_row("Acme") == row_before
    assert firm.history.count() == change_count_before + 2
    assert case == firm.cases.first()
    assert get_last_decision(coder) is None


def test_undo_decision_reopens_conflict(review_factory, coder, other_coder):
    firm = review_factory.create_firm("Acme")
    review_factory.decide_firm(firm, "6419", other_coder)
    review_factory.assign_code(firm, "6511")
    sync_cases(scheme=review_factory.scheme, firm_ids=[firm.pk])
    decision = review_factory.decide_firm(firm, "6511", coder)
    assert undo_decision(decision_id=decision.pk, user=coder).kind == "conflict"
    assert review_factory.get_coding(firm) == ("6419", "coder")


def test_undo_decision_does_not_restore_code_of_withdrawn_model(review_factory, coder, recode):
    firm = review_factory.create_firm("Acme", "6419", source="model")
    decision = recode(firm, "6530", coder)
    review_factory.scheme.versions.update(withdrawn_at=timezone.now())
    assert undo_decision(decision_id=decision.pk, user=coder).kind == "uncoded"
    assert review_factory.get_coding(firm) == (None, "model")


def test_undo_decision_rejects_superseded_foreign_or_undone_decision(
    review_factory, coder, other_coder, recode
):
    disputed, superseded, current = (
        review_factory.decide_firm(review_factory.create_firm(name), "6419", coder)
        for name in "ABC"
    )
    review_factory.assign_code(disputed.firm, "6511")
    recode(superseded.firm, "6419", other_coder)
    for decision, user, message in [
        (disputed, coder, "a source has since"),
        (superseded, coder, "someone has since"),
        (current, other_coder, "Only the coder"),
    ]:
        with pytest.raises(FinBinsError, match=message):
            undo_decision(decision_id=decision.pk, user=user)
    assert not Decision.objects.exclude(undone_at=None)
    undo_decision(decision_id=current.pk, user=coder)
    with pytest.raises(ConflictError, match="already undone"):
        undo_decision(decision_id=current.pk, user=coder)
