"""Draw audits, record their blind answers, and settle them. An audit never changes a code."""

import secrets

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Exists, OuterRef, Q
from django.utils import timezone

from finbins_web.core.exceptions import ConflictError, InvalidInputError
from finbins_web.core.sql import execute_sql
from finbins_web.register.models import Code, Scheme
from finbins_web.register.schemes import get_scheme_index
from finbins_web.review.models import Answer, Audit, Case, Decision
from finbins_web.scoring.state import FIRM_STATE

MAX_SAMPLE_SIZE = 10_000

# Ids follow the random order, so the audits answered so far are a random sample too.
_DRAW_AUDITS_SQL = f"""
    INSERT INTO review_audit (firm_id, scheme_id, automatic_only, coder_count, code_id, source,
                              model_version, suggested_code_id, is_auto_codable)
    SELECT firm.id, %(scheme)s, %(automatic_only)s, %(coder_count)s, firm.code_id,
           CASE WHEN firm.code_id IS NULL THEN '' ELSE firm.code_source END,
           firm.version_id, firm.best_code_id, coalesce(firm.is_auto_codable, false)
    FROM {FIRM_STATE} AS firm
    WHERE NOT firm.ceased
      AND CASE WHEN firm.code_source = 'model' AND firm.code_id IS NOT NULL THEN true
               WHEN %(automatic_only)s THEN false
               ELSE firm.code_id IS NULL OR firm.given_code_id IS NOT NULL END
      AND NOT EXISTS (SELECT FROM review_audit
                      WHERE firm_id = firm.id AND scheme_id = %(scheme)s AND settled_at IS NULL)
    ORDER BY hashint8extended(firm.id, %(seed)s) LIMIT %(count)s
    ON CONFLICT DO NOTHING
"""


def draw_audits(
    *,
    scheme: Scheme,
    count: int,
    coder_count: int = 1,
    automatic_only: bool = False,
    seed: int | None = None,
) -> int:
    """Draw up to `count` trading firms uniformly at random, and return the number drawn.

    Each audit needs `coder_count` answers. `automatic_only` draws among automatic codes alone.
    """
    if not 1 <= count <= MAX_SAMPLE_SIZE:
        raise InvalidInputError(f"count must be between 1 and {MAX_SAMPLE_SIZE:,}, got {count}.")
    if coder_count not in (1, 2):
        raise InvalidInputError(f"coder_count must be 1 or 2, got {coder_count}.")
    parameters = {
        "scheme": scheme.pk,
        "count": count,
        "coder_count": coder_count,
        "automatic_only": automatic_only,
        "seed": secrets.randbits(31) if seed is None else seed,
    }
    return execute_sql(_DRAW_AUDITS_SQL, parameters)


@transaction.atomic
def claim_audit(*, user: User) -> Audit | None:
    """Lease an audit to `user`: the one they have, or the next of a firm that is new to them."""
    firm = OuterRef("firm")
    is_skipped = Q(skipped_by__contains=[user.pk])
    seen_cases = Case.objects.filter(Q(lease_owner=user) | Q(referred_by=user) | is_skipped)
    unanswered = Audit.objects.filter_unanswered().order_by("pk")
    candidates = unanswered.filter_available(user).filter(
        ~is_skipped,
        ~Exists(Decision.objects.filter(firm=firm, created_by=user)),
        ~Exists(seen_cases.filter(firm=firm)),
        scheme=Scheme.get_current(),
    )
    audit = (
        unanswered.filter(lease_owner=user).select_for_update(no_key=True).first()
        or candidates.select_for_update(skip_locked=True, no_key=True).first()
    )
    if not audit:
        return None
    # The owner of the expired lease can now look the firm up, so it must never return to them.
    if audit.lease_owner_id not in (None, user.pk):
        audit.skipped_by.append(audit.lease_owner_id)
    Audit.objects.filter(pk=audit.pk).acquire_lease(user, skipped_by=audit.skipped_by)
    return audit


def renew_audit_lease(*, audit_id: int, user: User) -> bool:
    """Extend the lease on an audit, and return False if `user` is not its owner."""
    return bool(Audit.objects.filter(pk=audit_id, lease_owner=user).acquire_lease(user))


def skip_audit(*, audit_id: int, user: User) -> None:
    """Release an audit, and never offer it to `user` again."""
    Audit.objects.filter(pk=audit_id, lease_owner=user).mark_skipped(user)


@transaction.atomic
def answer_audit(*, audit_id: int, code: Code | None, user: User, reason: str = "") -> Audit:
    """Record a blind answer: a leaf `code`, or None if the firm cannot be coded.

    The last required answer settles the audit, unless two answers differ.
    """
    audit = Audit.objects.select_for_update(no_key=True).get(pk=audit_id)
    if audit.lease_owner_id != user.pk:
        raise ConflictError(
            "You already answered this audit."
            if audit.answers.filter(created_by=user).exists()
            else "This audit is no longer yours: your hold expired and another coder took it."
        )
    _validate_code(audit, code)
    Answer.objects.create(audit=audit, created_by=user, code=code, reason=reason)
    audit.lease_owner = audit.lease_expires_at = None
    audit.skipped_by.append(user.pk)
    code_ids = list(audit.answers.values_list("code", flat=True))
    if len(code_ids) >= audit.coder_count:
        audit.answered_at = timezone.now()
        audit.agreed = len(set(code_ids)) == 1 if len(code_ids) > 1 else None
        if audit.agreed is not False:
            _set_final_code(audit, code)
    audit.save()
    return audit


@transaction.atomic
def settle_audit(*, audit_id: int, code: Code | None, user: User) -> Audit:
    """Resolve two coders' disagreement with `code`, which need not be either's answer."""
    audit = Audit.objects.select_for_update(no_key=True).get(pk=audit_id)
    if audit.settled_at:
        final_code = audit.final_code or "cannot be coded"
        raise ConflictError(f"This audit is already settled: {final_code}.")
    if not audit.answered_at:
        raise ConflictError("This audit still waits for a coder's answer.")
    _validate_code(audit, code)
    audit.settled_by = user
    _set_final_code(audit, code)
    audit.save()
    return audit


def _validate_code(audit: Audit, code: Code | None) -> None:
    if code and (code.scheme_id != audit.scheme_id or code.retired or not code.is_leaf):
        raise InvalidInputError(f"{code} is not a code of the lowest level, which an audit needs.")


def _set_final_code(audit: Audit, code: Code | None) -> None:
    audit.final_code, audit.settled_at = code, timezone.now()
    if not code:
        return
    scheme_index = get_scheme_index(audit.scheme)
    correct_ids = {scheme_index.ids[ancestor] for ancestor in scheme_index.tree.get_path(code.code)}
    audit.is_code_correct = audit.code_id in correct_ids if audit.code_id else None
    audit.is_suggestion_correct = (
        audit.suggested_code_id in correct_ids if audit.suggested_code_id else None
    )
