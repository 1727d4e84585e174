from django.utils import timezone
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from finbins_web.accounts.models import RateLimitCounter
from finbins_web.api.auth import issue_token
from finbins_web.api.models import Token
from finbins_web.api.problems import ApiError
from finbins_web.api.throttling import RateLimiter


def test_token_past_its_rate_is_rejected_until_next_window(api_factory):
    api = api_factory(rate=2)
    api.get("/jobs")
    api.get("/jobs")
    assert "2 requests a minute" in api.get("/jobs", status=429)["detail"]
    assert 1 <= int(api.response["Retry-After"]) <= 60
    RateLimitCounter.objects.update(ends_at=timezone.now())
    api.get("/jobs")


def test_rereading_token_charges_no_unused_requests(api):
    # The token cache's TTL is 0 in tests, as if each request came in a different second.
    for _ in range(8):
        api.get("/jobs")
    assert RateLimitCounter.objects.get().count == 8


def test_rate_limiter_batches_queries_for_busy_token(db, django_assert_max_num_queries):
    issue_token(name="portal")
    token, limiter = Token.objects.get(), RateLimiter()
    with django_assert_max_num_queries(20):
        for _ in range(3000):
            limiter.charge_request(token)


@seed(1)
@settings(
    max_examples=30,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(process_indices=st.lists(st.integers(0, 2), min_size=20, max_size=90))
def test_rate_holds_across_processes_for_any_request_order(db, process_indices):
    RateLimitCounter.objects.all().delete()
    token = Token(pk=1, digest="a", rate=40)
    limiters = [RateLimiter(max_lease_fraction=0.1) for _ in range(3)]
    accepted_count = 0
    for index in process_indices:
        if RateLimitCounter.objects.filter(count__gte=40).exists():
            try:
                limiters[index].charge_request(token)
            except ApiError:
                # The two other processes each hold at most 3 unused requests of a batch of 4.
                assert accepted_count >= 34
                continue
        else:
            limiters[index].charge_request(token)
            assert RateLimitCounter.objects.get().count <= 2 * (accepted_count + 1)
        accepted_count += 1
    assert accepted_count <= 40
