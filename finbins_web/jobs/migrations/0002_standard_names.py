from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("jobs", "0001_initial")]

    operations = [
        migrations.RemoveConstraint("job", "one_job_per_tick"),
        migrations.RenameField("job", "tick", "schedule_key"),
        migrations.RenameField("job", "by", "created_by"),
        migrations.RenameField("job", "served_at", "last_leased_at"),
        migrations.RenameField("job", "paced_at", "eta_baseline_at"),
        migrations.RenameField("job", "paced_chunks", "eta_baseline_chunks"),
        migrations.AddConstraint(
            "job",
            models.UniqueConstraint(
                fields=("kind", "schedule_key"), name="one_job_per_schedule_key"
            ),
        ),
        migrations.AddField("chunk", "error_count", models.PositiveSmallIntegerField(default=0)),
    ]
