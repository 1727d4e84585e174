from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("monitoring", "0001_initial"), ("lifecycle", "0001_initial")]

    operations = [
        migrations.RunSQL(
            """INSERT INTO lifecycle_retrainingtrigger (scheme_id, created_at)
               SELECT scheme_id, raised_at FROM monitoring_alert ORDER BY id""",
            migrations.RunSQL.noop,
        ),
    ]
