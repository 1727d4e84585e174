"""The queue of open cases, its counters, and recent decisions. No query scans the register."""

import datetime
from collections import Counter
from dataclasses import dataclass

from django.contrib.auth.models import User
from django.db.models import Exists, F, OuterRef, Sum
from django.db.models.functions import Now

from finbins_web.register.models import Scheme
from finbins_web.register.schemes import get_scheme_index
from finbins_web.review.models import DECIDE_REFERRED, Case, CaseQuerySet, Decision, ShardedCounter
from finbins_web.review.search import build_firm_search_condition
from finbins_web.review.selectors.audits import Proportion, get_hidden_firms
from finbins_web.scoring.models import Suggestion

REFERRED = "referred"
QUEUE_KINDS = [*Case.Kind.choices, (REFERRED, "Referred to a supervisor")]
MAX_DUPLICATE_CASES = 200
_FLAG_PRECISION_SAMPLE_SIZE = 500
# Pages offer to undo the decisions of this working day. Older ones are corrected by recoding.
_UNDO_WINDOW = datetime.timedelta(hours=12)


@dataclass(frozen=True)
class QueueFilters:
    """Conditions on cases, of which an empty one matches all. `kind` is in `QUEUE_KINDS`."""

    kind: str = ""
    division: str = ""
    min_size: float | None = None
    min_suspicion: float | None = None
    search_text: str = ""


def get_queue(scheme: Scheme, user: User, filters: QueueFilters | None = None) -> CaseQuerySet:
    """Return the open cases that match `filters` and that `user` may see, by falling priority."""
    filters = filters or QueueFilters()
    cases = Case.objects.open().filter(scheme=scheme).exclude(firm__in=get_hidden_firms(user))
    if filters.kind == REFERRED:
        cases = cases.filter(referred_at__isnull=False)
    elif filters.kind:
        cases = cases.filter(kind=filters.kind)
    if filters.division:
        divisions = get_scheme_index(scheme).divisions
        cases = cases.filter(code__in=[pk for pk in divisions if divisions[pk] == filters.division])
    if filters.min_size is not None:
        cases = cases.filter(size__gte=filters.min_size)
    if filters.min_suspicion is not None:
        cases = cases.filter(suspicion__gte=filters.min_suspicion)
    if filters.search_text:
        cases = cases.filter(
            build_firm_search_condition(filters.search_text, "review_case.firm_id")
        )
    return cases.order_by("-priority", "id")


def get_duplicate_cases(case: Case, user: User) -> CaseQuerySet:
    """Return the other available cases with the description, kind and code in force of `case`."""
    cases = get_queue(case.scheme, user).filter_available(user).exclude(pk=case.pk)
    if case.kind != Case.Kind.UNCODED:
        cases = cases.filter(code=case.code_id)
    # `description_key` dates from the last scoring, so it is stale if the firm has changed since.
    current_suggestions = Suggestion.objects.filter(
        firm=OuterRef("firm"), scheme=case.scheme_id, firm_revision=F("firm__revision")
    )
    return cases.filter(
        Exists(current_suggestions),
        description_key=case.description_key or 0,
        kind=case.kind,
        referred_at=None,
    )


def get_skipped_cases(user: User) -> CaseQuerySet:
    """Return the open cases that `user` skipped."""
    return Case.objects.open().filter(skipped_by__contains=[user.pk])


def get_denial_reason(case: Case, user: User) -> str | None:
    """Return a message that says why `user` may not decide `case`, or None if they may."""
    if case.closed_at:
        decision = case.decisions.filter(undone_at=None).select_related("created_by", "code").last()
        if not decision:
            return "This case has lapsed: after a change or a rescoring it needs no decision."
        author = "You" if decision.created_by == user else decision.created_by
        return f"{author} already decided this case: {decision.code or 'cannot be coded'}."
    if case.is_leased and case.lease_owner != user:
        return f"{case.lease_owner} is now working on this case."
    if case.referred_at and not user.has_perm(DECIDE_REFERRED):
        return "This case is referred to a supervisor."
    return None


def get_counters(scheme: Scheme) -> Counter[str]:
    """Return the value of each `ShardedCounter` of `scheme`, by label."""
    shards = ShardedCounter.objects.filter(scheme=scheme)
    return Counter(dict(shards.values_list("label").annotate(Sum("count"))))


def count_open_cases(counters: Counter[str]) -> int:
    """Return the number of open cases in the result of `get_counters`."""
    return sum(counters[kind] for kind, _ in QUEUE_KINDS)


def get_flag_precision(scheme: Scheme) -> Proportion:
    """Of the latest flags that were decided with a code, return the proportion that changed it."""
    decisions = (
        Decision.objects.filter(scheme=scheme, kind=Case.Kind.FLAG, undone_at=None)
        .exclude(outcome=Decision.Outcome.UNCODABLE)
        .order_by("-pk")
    )
    outcomes = list(decisions.values_list("outcome", flat=True)[:_FLAG_PRECISION_SAMPLE_SIZE])
    return Proportion(len(outcomes) - outcomes.count(Decision.Outcome.KEPT), len(outcomes))


def get_last_decision(user: User) -> Decision | None:
    """Return the decision of `user` that the undo button would revert, if there is one."""
    decisions = user.decisions.filter(
        undone_at=None, primary_decision=None, created_at__gt=Now() - _UNDO_WINDOW
    )
    return decisions.select_related("firm", "code").order_by("-created_at").first()
