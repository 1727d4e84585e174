import psycopg
import pytest
from django.db import connection, transaction

from finbins_web.core.locks import AdvisoryLock, acquire_transaction_lock, hold_session_lock


@pytest.fixture
def is_available(transactional_db):
    """Return whether another connection could take the advisory lock `name` now."""
    with psycopg.connect(**connection.get_connection_params(), autocommit=True) as other:

        def is_available(name, shared=False):
            query = f"SELECT pg_try_advisory_xact_lock{'_shared' * shared}(hashtext(%s))"
            return other.execute(query, [name]).fetchone()[0]

        yield is_available


@pytest.mark.parametrize("shared", [False, True])
def test_transaction_lock_is_held_until_commit(is_available, shared):
    with transaction.atomic():
        acquire_transaction_lock(AdvisoryLock.SCHEME_CHANGE, shared=shared)
        assert not is_available("recoding")
        assert is_available("recoding", shared=True) == shared
    assert is_available("recoding")


def test_transaction_lock_is_separate_for_each_scope(is_available):
    with transaction.atomic():
        acquire_transaction_lock(AdvisoryLock.API_LOAD, scope="1")
        assert (is_available("api load1"), is_available("api load2")) == (False, True)


def test_session_lock_is_released_after_an_exception(is_available):
    with pytest.raises(ZeroDivisionError), hold_session_lock(AdvisoryLock.MIGRATIONS):
        assert not is_available("migrations")
        raise ZeroDivisionError
    assert is_available("migrations")
