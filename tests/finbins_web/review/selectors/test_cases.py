import random
from collections import Counter

import pytest

from finbins_web.register.models import Coding
from finbins_web.review.models import Case
from finbins_web.review.selectors.cases import (
    QueueFilters,
    get_counters,
    get_duplicate_cases,
    get_last_decision,
    get_queue,
)
from finbins_web.review.services.cases import claim_next_case, refer_case
from finbins_web.review.services.decisions import undo_decision


@pytest.mark.parametrize(
    ("filters", "expected_names"),
    [
        (QueueFilters(), ["Big Life", "Mid Holdings", "New Bank"]),
        (QueueFilters(kind="uncoded"), ["New Bank"]),
        (QueueFilters(division="65"), ["Big Life"]),
        (QueueFilters(min_size=50), ["Big Life", "Mid Holdings"]),
        (QueueFilters(min_suspicion=0.8), ["Big Life"]),
        (QueueFilters(search_text="hold mid"), ["Mid Holdings"]),
        (QueueFilters(search_text="R-7"), ["New Bank"]),
    ],
)
def test_filters_apply_to_queue_and_next_case(review_factory, coder, filters, expected_names):
    review_factory.create_firm("New Bank", None, reference="R-7")
    review_factory.create_firm("Mid Holdings", size=50, suspicion=0.6)
    review_factory.create_firm("Big Life", "6511", size=500)
    cases = get_queue(review_factory.scheme, coder, filters)
    assert [case.firm.name for case in cases] == expected_names
    assert claim_next_case(user=coder, filters=filters).firm.name == expected_names[0]


def test_get_duplicate_cases_ignores_firms_without_description(review_factory, coder):
    firm = review_factory.create_firm("A")
    review_factory.create_firm("B")
    assert not get_duplicate_cases(firm.cases.get(), coder)


@pytest.mark.parametrize("seed", range(3))
def test_get_counters_equals_recount_after_random_operations(review_factory, coder, seed):
    rng = random.Random(seed)
    codings = [("6420", "source"), ("6419", "model"), (None, "model")] * 4
    firms = [
        review_factory.create_firm(str(index), code, source=source)
        for index, (code, source) in enumerate(codings)
    ]
    for _ in range(30):
        operation = rng.choice(["decide", "refer", "undo", "rescore", "rescore"])
        firm, case = rng.choice(firms), claim_next_case(user=coder)
        if operation == "decide" and case:
            review_factory.decide_firm(case.firm, rng.choice(["6419", "6420", None]), coder)
        elif operation == "refer" and case:
            refer_case(case_id=case.pk, user=coder)
        elif operation == "undo" and (decision := get_last_decision(coder)):
            undo_decision(decision_id=decision.pk, user=coder)
        else:
            review_factory.update_firm(firm, ceased=rng.random() < 0.2)
            review_factory.score_firm(firm, rng.random())
    expected = Counter(
        "referred" if case.referred_at else case.kind for case in Case.objects.open()
    )
    expected["automatic"] = Coding.objects.filter(source="model", code__isnull=False).count()
    expected["by_coder"] = Coding.objects.filter(source="coder", recorded=None).count()
    assert get_counters(review_factory.scheme) == expected
