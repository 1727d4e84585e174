import pytest
from django.core.management import call_command
from django.db import connection

from finbins_web.core.sql import execute_sql, fetch_rows
from finbins_web.review.models import Case, Decision
from finbins_web.review.selectors.cases import get_counters
from finbins_web.review.services.cases import claim_next_case


# Migrating backwards recreates the content types of the current models.
@pytest.mark.filterwarnings("ignore:Could not rename content type")
def test_standard_names_migration_keeps_rows_and_counter_triggers(review_factory, coder):
    review_factory.decide_firm(review_factory.create_firm("Decided"), "6419", coder)
    review_factory.create_firm("Leased")
    claim_next_case(user=coder)
    rows_before = list(Case.objects.values()), list(Decision.objects.values())
    connection.check_constraints()  # ALTER TABLE refuses a table with deferred checks pending.

    call_command("migrate", "review", "0002", verbosity=0)
    execute_sql("UPDATE review_case SET kind = 'anomaly' WHERE held_by_id IS NOT NULL")
    anomaly_count = fetch_rows("SELECT sum(count) FROM review_tally WHERE label = 'anomaly'")
    assert anomaly_count == [(1,)]
    execute_sql("UPDATE review_case SET kind = 'flag' WHERE held_by_id IS NOT NULL")
    call_command("migrate", "review", verbosity=0)

    assert (list(Case.objects.values()), list(Decision.objects.values())) == rows_before
    review_factory.create_firm("Added after the migration")
    assert +get_counters(review_factory.scheme) == {"flag": 2}
