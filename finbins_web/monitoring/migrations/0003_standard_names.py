from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("monitoring", "0002_retraining_triggers")]

    operations = [
        migrations.RenameModel("Week", "WeeklyMetrics"),
        migrations.AlterModelOptions(
            "weeklymetrics",
            {"default_permissions": (), "permissions": [("view_week", "Can view week")]},
        ),
        migrations.RenameField("weeklymetrics", "firms", "firm_count"),
        migrations.RenameField("weeklymetrics", "uncoded", "uncoded_count"),
        migrations.RenameField("weeklymetrics", "automatic", "auto_coded_count"),
        migrations.RenameField("weeklymetrics", "judged", "is_tested"),
    ]
