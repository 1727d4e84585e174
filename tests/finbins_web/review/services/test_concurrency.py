"""Many coders and a rescoring at once, each with a separate database connection."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from django.db import connection, transaction

from finbins_web.core.exceptions import ConflictError
from finbins_web.lifecycle.rescoring import rescore_firms
from finbins_web.register.models import CodeChange, Firm
from finbins_web.review.models import Case, Decision
from finbins_web.review.selectors.cases import QueueFilters, count_open_cases, get_counters
from finbins_web.review.services.cases import claim_next_case
from finbins_web.review.services.decisions import decide_case
from finbins_web.review.state import get_firm_states

pytestmark = pytest.mark.django_db(transaction=True)


def close_connection_after(function):
    """Decorate a thread's target, because Django does not close a thread's connection."""

    def call_function(*args, **kwargs):
        try:
            return function(*args, **kwargs)
        finally:
            connection.close()

    return call_function


def test_twenty_coders_during_rescoring_decide_each_case_exactly_once(live_version, create_user):
    # The connection pool of one web process is smaller than this number of threads.
    options = {k: v for k, v in connection.settings_dict["OPTIONS"].items() if k != "pool"}
    scheme, is_finished = live_version.scheme, Event()
    new_firms = Firm.objects.bulk_create(
        Firm(reference=f"new {index}") for index in range(2000 - Case.objects.open().count())
    )
    rescore_firms(scheme=scheme, version=live_version, firm_ids=[firm.pk for firm in new_firms])
    firm_ids = sorted(Case.objects.open().values_list("firm", flat=True))
    assert len(firm_ids) == 2000
    code = scheme.codes.get(code="64191")

    @close_connection_after
    def decide_cases(user):
        connection.settings_dict = connection.settings_dict | {"OPTIONS": options}
        decided = []
        # With filters, no recheck cases follow the queue.
        while case := claim_next_case(user=user, filters=QueueFilters()):
            version_token = get_firm_states(scheme, [case.firm_id])[case.firm_id].version_token
            try:
                decide_case(case_id=case.pk, code=code, user=user, version_token=version_token)
                decided.append((case.firm_id, user.pk))
            except ConflictError as error:
                assert "while you had this page open" in str(error)
        return decided

    @close_connection_after
    def rescore_until_finished():
        round_count = 0
        while not is_finished.wait(0.5):
            batch = firm_ids[round_count % 4 :: 4]
            rescore_firms(scheme=scheme, version=live_version, firm_ids=batch)
            round_count += 1
        return round_count

    coders = [create_user("coder", f"coder{index}") for index in range(20)]
    with ThreadPoolExecutor(21) as executor:
        rescoring = executor.submit(rescore_until_finished)
        try:
            decided = sorted(row for rows in executor.map(decide_cases, coders) for row in rows)
        finally:
            is_finished.set()
    assert rescoring.result() > 1
    assert [firm_id for firm_id, _ in decided] == firm_ids
    assert sorted(Decision.objects.values_list("firm", "created_by")) == decided
    coder_changes = CodeChange.objects.filter(source="coder")
    assert sorted(coder_changes.values_list("firm", "created_by")) == decided
    assert Case.objects.open().count() == count_open_cases(get_counters(scheme)) == 0


def test_claim_next_case_waits_for_case_locked_by_rescoring(review_factory, coder):
    firm = review_factory.create_firm("Acme")
    with ThreadPoolExecutor(1) as executor:
        with transaction.atomic():
            review_factory.score_firm(firm)
            future = executor.submit(close_connection_after(claim_next_case), user=coder)
            with pytest.raises(TimeoutError):
                future.result(0.3)
        assert future.result().firm == firm


def test_recheck_skips_firm_locked_by_another_transaction(review_factory, coder):
    locked_firm = review_factory.create_firm("Locked", suspicion=0.3)
    unlocked_firm = review_factory.create_firm("Unlocked", suspicion=0.2)
    with ThreadPoolExecutor(1) as executor, transaction.atomic():
        review_factory.update_firm(locked_firm, size=5)
        future = executor.submit(close_connection_after(claim_next_case), user=coder)
        assert future.result(30).firm_id == unlocked_firm.pk


def test_concurrent_coders_get_distinct_recheck_cases(review_factory, coder, other_coder):
    firms = [review_factory.create_firm(str(n), suspicion=0.1 + n / 100) for n in range(16)]

    @close_connection_after
    def decide_cases(user):
        while case := claim_next_case(user=user):
            decide_case(case_id=case.pk, code=review_factory.codes["6420"], user=user)

    with ThreadPoolExecutor(2) as executor:
        list(executor.map(decide_cases, [coder, other_coder]))
    assert sorted(Decision.objects.values_list("firm", flat=True)) == [firm.pk for firm in firms]
    assert Case.objects.count() == len(firms)
