"""Open and close cases to match firms' states, and lease the open ones to coders.

No lease operation waits for a case while it has another locked, so none can deadlock with a
rescoring, which locks many.
"""

from collections.abc import Sequence

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Func, Value
from django.db.models.functions import Now

from finbins_web.core.exceptions import ConflictError
from finbins_web.core.sql import execute_sql, fetch_rows
from finbins_web.register.models import Scheme
from finbins_web.review.models import DECIDE_REFERRED, Case, CaseQuerySet
from finbins_web.review.selectors.cases import (
    QueueFilters,
    get_denial_reason,
    get_queue,
    get_skipped_cases,
)
from finbins_web.review.state import FIRM_REQUIRED_CASE
from finbins_web.scoring.state import FIRM_STATE

_OPEN_CASES = "(SELECT * FROM review_case WHERE scheme_id = %(scheme)s AND closed_at IS NULL)"

# The firms that lack a conflict case. It needs no model, so they are not among the unscored firms.
DISPUTED_FIRMS_SQL = f"""
    SELECT firm.id FROM {FIRM_STATE} AS firm
    WHERE firm.is_disputed AND NOT firm.ceased AND NOT EXISTS (
        SELECT FROM {_OPEN_CASES} AS open_case WHERE firm_id = firm.id AND kind = 'conflict'
    )
"""


def _add_is_suspect(firms: str) -> str:
    """Extend the subquery `firms` with `is_suspect`: not flagged, but more likely wrong than most.

    The partial index `unflagged_suspects` has the same lower bound.
    """
    return f"""(
        SELECT firm.*, NOT firm.is_flagged AND firm.suspicion >= 0.01 AND NOT firm.ceased
                       AND firm.code_source = 'source' AND firm.is_scored AS is_suspect
        FROM {firms} AS firm
    )"""


# Excludes the user's own blind audit, and a code that an audit confirmed on the current data. The
# join on `revision` rejects a firm that was changed between the snapshot and the lock.
_LOCK_TOP_SUSPECT_SQL = f"""
    SELECT firm.id FROM {_add_is_suspect(FIRM_STATE)} AS firm
    JOIN register_firm AS locked_firm
        ON locked_firm.id = firm.id AND locked_firm.revision = firm.revision
    WHERE firm.is_suspect
      AND NOT EXISTS (SELECT FROM {_OPEN_CASES} AS open_case WHERE firm_id = firm.id)
      AND NOT EXISTS (
          SELECT FROM review_audit WHERE firm_id = firm.id AND (
              lease_owner_id = %(user)s
              OR (final_code_id = firm.given_code_id AND settled_at > firm.changed_at)
          )
      )
    ORDER BY firm.suspicion DESC LIMIT 1
    FOR NO KEY UPDATE OF locked_firm SKIP LOCKED
"""

_SYNC_CASES_SQL = f"""
    WITH required AS (
        SELECT firm.id AS firm_id, firm.size, firm.suspicion, firm.distance, firm.description,
               coalesce(firm.code_id, firm.best_code_id) AS code_id,
               coalesce(firm.required_case_kind, CASE
                   WHEN firm.is_suspect AND (%(open_rechecks)s OR EXISTS (
                       SELECT FROM {_OPEN_CASES} AS open_case
                       WHERE firm_id = firm.id AND kind = 'recheck'
                   )) THEN 'recheck'
               END) AS kind
        FROM {_add_is_suspect(FIRM_REQUIRED_CASE)} AS firm
        WHERE firm.id = ANY(%(firm_ids)s::bigint[])
    ),
    closed AS (
        UPDATE review_case SET closed_at = statement_timestamp()
        WHERE scheme_id = %(scheme)s AND closed_at IS NULL
          AND firm_id IN (SELECT firm_id FROM required WHERE kind IS NULL)
    )
    INSERT INTO review_case
        (firm_id, scheme_id, kind, suspicion, size, code_id, description_key, priority)
    SELECT firm_id, %(scheme)s, kind, suspicion, size, code_id,
           hashtextextended(
               nullif(trim(regexp_replace(lower(description), '[[:space:]]+', ' ', 'g')), ''), 0
           ),
           (1 + log(1 + greatest(size, 0))) * CASE kind
               WHEN 'flag' THEN suspicion * (1 + coalesce(distance, 1)) / 2
               WHEN 'conflict' THEN 0.5
               WHEN 'uncoded' THEN 0.3
               WHEN 'anomaly' THEN 0.05
               WHEN 'completion' THEN 0.05
               WHEN 'recheck' THEN 0
           END
    FROM required WHERE kind <> 'unscored'
    ON CONFLICT (firm_id, scheme_id) WHERE closed_at IS NULL DO UPDATE
    SET kind = excluded.kind, suspicion = excluded.suspicion, size = excluded.size,
        code_id = excluded.code_id, description_key = excluded.description_key,
        priority = excluded.priority
"""


def sync_cases(*, scheme: Scheme, firm_ids: Sequence[int], open_rechecks: bool = False) -> int:
    """Open, update or close the case of each of `firm_ids`, which the caller must have locked.

    With `open_rechecks`, a suspect firm that requires no other case gets a recheck case. Return
    the number of cases that were opened or updated.
    """
    parameters = {"scheme": scheme.pk, "firm_ids": list(firm_ids), "open_rechecks": open_rechecks}
    return execute_sql(_SYNC_CASES_SQL, parameters)


def claim_next_case(*, user: User, filters: QueueFilters | None = None) -> Case | None:
    """Lease the available case of highest priority to `user`, and release their other cases.

    A supervisor gets referred cases first. If no case is available and `filters` is None, open a
    recheck case on the unflagged firm with the highest suspicion.
    """
    scheme = Scheme.get_current()
    if not scheme:
        return None
    candidates = get_queue(scheme, user, filters).filter_decidable(user)
    candidates = candidates.exclude(skipped_by__contains=[user.pk])
    case = None
    if user.has_perm(DECIDE_REFERRED):
        case = _lease_first_case(candidates.filter(referred_at__isnull=False), user)
    case = case or _lease_first_case(candidates, user)
    while not case and not filters and _open_recheck_case(scheme, user):
        case = _lease_first_case(candidates, user)
    _release_other_cases(user, case.pk if case else 0)
    return case


def lease_case(*, case_id: int, user: User) -> bool:
    """Acquire or renew the lease on a case, and return False if `user` may not decide it."""
    is_acquired = bool(_select_decidable_case(case_id, user).acquire_lease(user))
    if is_acquired:
        _release_other_cases(user, case_id)
    return is_acquired


def skip_case(*, case_id: int, user: User) -> None:
    """Release a case, and stop offering it to `user`."""
    _select_decidable_case(case_id, user).mark_skipped(user)


@transaction.atomic
def unskip_cases(*, user: User) -> None:
    """Offer the cases that `user` skipped to them again."""
    unlocked_cases = get_skipped_cases(user).select_for_update(skip_locked=True, no_key=True)
    Case.objects.filter(pk__in=unlocked_cases).update(
        skipped_by=Func("skipped_by", Value(user.pk), function="array_remove")
    )


def refer_case(*, case_id: int, user: User, note: str = "") -> None:
    """Refer a case to the supervisors. Raise `ConflictError` if `user` may not decide it."""
    cases = _select_decidable_case(case_id, user).filter(referred_at=None)
    if not cases.release_lease(referred_at=Now(), referred_by=user, referral_note=note):
        reason = get_denial_reason(Case.objects.get(pk=case_id), user)
        raise ConflictError(reason or "It is already referred.")


def _select_decidable_case(case_id: int, user: User) -> CaseQuerySet:
    return Case.objects.open().filter_decidable(user).filter(pk=case_id)


def _lease_first_case(candidates: CaseQuerySet, user: User) -> Case | None:
    with transaction.atomic():
        if case := candidates.select_for_update(skip_locked=True, no_key=True).first():
            Case.objects.filter(pk=case.pk).acquire_lease(user)
            return case
    # A rescoring may have locked every candidate. Wait for it, rather than report an empty queue.
    while case := candidates.first():
        if candidates.filter(pk=case.pk).acquire_lease(user):
            return case
    return None


@transaction.atomic
def _open_recheck_case(scheme: Scheme, user: User) -> bool:
    """Open a case on the most suspect firm that has none, and return whether there was one."""
    rows = fetch_rows(_LOCK_TOP_SUSPECT_SQL, {"scheme": scheme.pk, "user": user.pk})
    firm_ids = [firm_id for (firm_id,) in rows]
    return bool(firm_ids and sync_cases(scheme=scheme, firm_ids=firm_ids, open_rechecks=True))


@transaction.atomic
def _release_other_cases(user: User, kept_case_id: int) -> None:
    other_cases = Case.objects.filter(lease_owner=user).exclude(pk=kept_case_id)
    unlocked_cases = other_cases.select_for_update(skip_locked=True, no_key=True)
    Case.objects.filter(pk__in=unlocked_cases).release_lease()
