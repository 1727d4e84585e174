"""Move the rate limit counters to the accounts app."""

from django.db import migrations

MOVE_ROWS = """
    WITH moved AS (DELETE FROM {source} RETURNING key, count, ends_at)
    INSERT INTO {target} (key, count, ends_at) SELECT * FROM moved
"""


class Migration(migrations.Migration):
    dependencies = [("api", "0002_token_form_id"), ("accounts", "0001_initial")]

    operations = [
        migrations.RunSQL(
            MOVE_ROWS.format(source="api_counter", target="accounts_ratelimitcounter"),
            MOVE_ROWS.format(source="accounts_ratelimitcounter", target="api_counter"),
        ),
        migrations.DeleteModel("Counter"),
    ]
