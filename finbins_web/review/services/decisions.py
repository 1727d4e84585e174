"""Record and undo coders' decisions. Each of the two appends to the firm's history."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Max, Q
from django.db.models.functions import Now

from finbins_web.core.exceptions import ConflictError, InvalidInputError
from finbins_web.register.models import Code, CodeSource, Scheme
from finbins_web.register.schemes import get_scheme_index
from finbins_web.register.services.codes import assign_codes
from finbins_web.register.services.firms import lock_firms
from finbins_web.review.models import Case, Decision
from finbins_web.review.selectors.audits import is_firm_hidden
from finbins_web.review.selectors.cases import get_denial_reason, get_duplicate_cases
from finbins_web.review.services.cases import sync_cases
from finbins_web.review.state import FirmState, get_firm_states


@transaction.atomic
def decide_case(
    *,
    case_id: int,
    code: Code | None,
    user: User,
    reason: str = "",
    version_token: str | None = None,
    duplicate_tokens: Mapping[int, str] | None = None,
) -> Decision:
    """Close case `case_id` with `code`, or with None if the firm cannot be coded.

    Raise `ConflictError` if `user` may not decide the case, or if the firm no longer has
    `version_token`. `duplicate_tokens` maps the ids of duplicate cases to their firms' version
    tokens; those that are still available and unchanged get the same decision.
    """
    duplicate_tokens = duplicate_tokens or {}
    cases = Case.objects.filter(pk__in=[case_id, *duplicate_tokens])
    lock_firms(list(cases.values_list("firm", flat=True)))
    locked_cases = Case.objects.select_for_update(of=("self",), no_key=True)
    case = locked_cases.select_related("scheme").get(pk=case_id)
    if denial_reason := get_denial_reason(case, user):
        raise ConflictError(denial_reason)
    duplicates = list(
        get_duplicate_cases(case, user)
        .filter(pk__in=duplicate_tokens)
        .select_for_update(no_key=True)
    )
    states = get_firm_states(case.scheme, [case.firm_id, *(other.firm_id for other in duplicates)])
    _validate_decision(states[case.firm_id], case.scheme, code, user, version_token)
    targets = [(states[case.firm_id], case)] + [
        (states[duplicate.firm_id], duplicate)
        for duplicate in duplicates
        if states[duplicate.firm_id].version_token == duplicate_tokens[duplicate.pk]
    ]
    return _save_decisions(targets, case.scheme, code, user, reason)


@transaction.atomic
def recode_firm(
    *,
    firm_id: int,
    scheme: Scheme,
    code: Code | None,
    user: User,
    reason: str = "",
    version_token: str | None = None,
) -> Decision:
    """Decide any firm's code, as `decide_case` does. If the firm has an open case, close it."""
    lock_firms([firm_id])
    if case := Case.objects.open().filter(firm=firm_id, scheme=scheme).first():
        return decide_case(
            case_id=case.pk, code=code, user=user, reason=reason, version_token=version_token
        )
    state = get_firm_states(scheme, [firm_id])[firm_id]
    _validate_decision(state, scheme, code, user, version_token)
    return _save_decisions([(state, None)], scheme, code, user, reason)


@transaction.atomic
def undo_decision(*, decision_id: int, user: User) -> Case | None:
    """Undo a decision of `user`, together with those on its duplicate cases.

    Return the firm's open case, if it now has one. A reopened case is leased to `user`.
    """
    selected = Decision.objects.filter(
        Q(pk=decision_id) | Q(primary_decision=decision_id), created_by=user
    )
    lock_firms(list(selected.values_list("firm", flat=True)))
    decisions = list(selected.select_related("firm", "scheme").order_by("pk"))
    if not decisions:
        raise InvalidInputError("Only the coder who made a decision can undo it.")
    if any(decision.undone_at for decision in decisions):
        raise ConflictError("That decision is already undone.")
    scheme, firm_ids = decisions[0].scheme, [decision.firm_id for decision in decisions]
    _validate_undo(decisions, scheme)
    _restore_codes(decisions, scheme, user)
    selected.update(undone_at=Now())
    open_cases = Case.objects.open().filter(scheme=scheme, firm__in=firm_ids)
    case_ids = [decision.case_id for decision in decisions if decision.case_id]
    closed_cases = Case.objects.filter(pk__in=case_ids).exclude(firm__in=open_cases.values("firm"))
    closed_cases.acquire_lease(user, closed_at=None)
    sync_cases(scheme=scheme, firm_ids=firm_ids)
    return open_cases.filter(firm=firm_ids[0]).first()


def _validate_decision(
    state: FirmState, scheme: Scheme, code: Code | None, user: User, version_token: str | None
) -> None:
    if is_firm_hidden(state.firm_id, user):
        raise ConflictError("You are auditing this firm. Answer the audit first.")
    if version_token is not None and (change := state.describe_change_since(version_token)):
        raise ConflictError(f"{change} while you had this page open. Look again, then decide.")
    if code and code.scheme_id != scheme.pk:
        raise InvalidInputError(f"{code} is not a code of {scheme}.")
    if code and code.retired and code.pk != state.code_id:
        raise InvalidInputError(f"{code} is no longer part of {scheme}.")


def _save_decisions(
    targets: Sequence[tuple[FirmState, Case | None]],
    scheme: Scheme,
    code: Code | None,
    user: User,
    reason: str,
) -> Decision:
    """Assign `code` to each firm of `targets` and close its case. Return the first decision."""
    code_id = code.pk if code else None
    primary_decision, *duplicate_decisions = [
        Decision(
            case=case,
            kind=case.kind if case else "",
            firm_id=state.firm_id,
            scheme=scheme,
            outcome=_classify_outcome(state, code_id),
            code=code,
            reason=reason,
            created_by=user,
            firm_revision=state.revision,
            error_probability_at_decision=state.get_error_probability(code_id),
            model_version=state.version_id,
            snapshot=_build_snapshot(state, scheme),
        )
        for state, case in targets
    ]
    primary_decision.save()
    for decision in duplicate_decisions:
        decision.primary_decision = primary_decision
    Decision.objects.bulk_create(duplicate_decisions)
    code_ids = {state.firm_id: code_id for state, _ in targets}
    assign_codes(code_ids, scheme=scheme, source=CodeSource.CODER, user=user, reason=reason)
    case_ids = [case.pk for _, case in targets if case]
    Case.objects.filter(pk__in=case_ids).release_lease(closed_at=Now())
    return primary_decision


def _classify_outcome(state: FirmState, code_id: int | None) -> Decision.Outcome:
    if code_id is None:
        return Decision.Outcome.UNCODABLE
    if code_id == state.code_id:
        return Decision.Outcome.KEPT
    if code_id in state.suggested_code_ids:
        return Decision.Outcome.ACCEPTED
    return Decision.Outcome.OVERRIDDEN


def _build_snapshot(state: FirmState, scheme: Scheme) -> dict[str, Any]:
    """Return `Decision.snapshot`, which outlives the suggestion. Its keys are stored names."""
    codes_by_id: Mapping[Any, str] = get_scheme_index(scheme).codes
    return {
        "code": codes_by_id.get(state.code_id),
        "source": state.code_source,
        "coded_by_version": state.coding_version_id,
        "recorded": codes_by_id.get(state.recorded_code_id),
        "disputed": state.is_disputed,
        "suspicion": state.suspicion,
        "raw_suspicion": state.raw_suspicion,
        "codes": [codes_by_id[code_id] for code_id in state.suggested_code_ids],
        "probabilities": state.probabilities,
    }


def _validate_undo(decisions: Sequence[Decision], scheme: Scheme) -> None:
    """Raise `ConflictError` if anything has superseded one of `decisions`."""
    firm_ids = [decision.firm_id for decision in decisions]
    states = get_firm_states(scheme, firm_ids)
    codes_by_id: Mapping[Any, str] = get_scheme_index(scheme).codes
    active_decisions = Decision.objects.filter(scheme=scheme, firm__in=firm_ids, undone_at=None)
    latest_ids = dict(active_decisions.values_list("firm").annotate(Max("pk")))
    for decision in decisions:
        state = states[decision.firm_id]
        if codes_by_id.get(state.recorded_code_id) != decision.snapshot["recorded"]:
            cause = "a source has since sent a new code for"
        elif latest_ids[decision.firm_id] != decision.pk or state.code_id != decision.code_id:
            cause = "someone has since decided the code of"
        elif not scheme.is_current:
            cause = "the register has since moved to another scheme, and with it"
        else:
            continue
        raise ConflictError(f"Cannot undo: {cause} {decision.firm}. Recode it from its page.")


def _restore_codes(decisions: Sequence[Decision], scheme: Scheme, user: User) -> None:
    """Assign each firm the code in its decision's snapshot, unless a withdrawn model gave it."""
    ids_by_code = get_scheme_index(scheme).ids
    withdrawn_ids = set(scheme.versions.exclude(withdrawn_at=None).values_list("pk", flat=True))
    batches: dict[tuple[CodeSource, int | None, bool], dict[int, int | None]] = defaultdict(dict)
    for decision in decisions:
        snapshot = decision.snapshot
        version_id = snapshot["coded_by_version"]
        # A firm that had no code gets the source `model`, so that it can be coded automatically.
        source = CodeSource(snapshot["source"] or CodeSource.MODEL)
        code_id = None if version_id in withdrawn_ids else ids_by_code.get(snapshot["code"])
        batches[source, version_id, snapshot["disputed"]][decision.firm_id] = code_id
    for (source, version_id, is_disputed), code_ids in batches.items():
        assign_codes(
            code_ids,
            scheme=scheme,
            source=source,
            user=user,
            model_version=version_id,
            reason="Decision undone",
            is_undo=True,
            disputed=is_disputed,
        )
