from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("search", "0001_initial")]
    operations = [
        migrations.RenameField("search", "estimate", "estimated_seconds"),
        migrations.RenameField("search", "behind", "past_stages_seconds"),
        migrations.RenameField("search", "at_hand", "current_stage_seconds"),
        migrations.RenameField("search", "ahead", "future_stages_seconds"),
        migrations.AlterField("search", "estimated_seconds", models.FloatField(default=0)),
        migrations.AlterField("search", "figures", models.JSONField(default=list)),
        migrations.AlterField("search", "sizes", models.JSONField(default=list)),
        migrations.AlterField("search", "plan", models.JSONField(default=list)),
    ]
