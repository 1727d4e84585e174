"""The contexts of the home page's panels. Their cost does not grow with the register."""

from typing import Any

from django.http import HttpRequest

from finbins_web.jobs.models import Job
from finbins_web.register.models import Scheme
from finbins_web.review.models import Case
from finbins_web.review.selectors.audits import Proportion, get_audit_summary
from finbins_web.review.selectors.cases import (
    QUEUE_KINDS,
    count_open_cases,
    get_counters,
    get_flag_precision,
)

_MAX_LISTED_JOBS = 8


def get_work_panel_context(request: HttpRequest) -> dict[str, Any]:
    """Return the backlog, automatic coding rate, flag precision and audit summary."""
    scheme = Scheme.get_current()
    if not scheme:
        return {}
    counters = get_counters(scheme)
    cases = Case.objects.open().filter(scheme=scheme).order_by("opened_at")
    # The firms that arrived without a code.
    uncoded_count = counters["automatic"] + counters["by_coder"] + counters[Case.Kind.UNCODED]
    return {
        "scheme": scheme,
        "open_count": count_open_cases(counters),
        "kinds": [(kind, title, counters[kind]) for kind, title in QUEUE_KINDS if counters[kind]],
        "oldest_opened_at": cases.values_list("opened_at", flat=True).first(),
        "automatic_rate": Proportion(counters["automatic"], uncoded_count),
        "flag_precision": get_flag_precision(scheme),
        "audit_summary": get_audit_summary(scheme),
    }


def get_jobs_panel_context(request: HttpRequest) -> dict[str, Any]:
    """Return the oldest active jobs."""
    jobs = Job.objects.active().defer("arguments", "result").order_by("pk")
    return {"jobs": jobs[:_MAX_LISTED_JOBS]}
