"""Rename a model and a field. No row is rewritten."""

from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("api", "0003_move_counter")]

    operations = [
        migrations.RenameModel("Receipt", "IdempotencyKey"),
        migrations.RenameField("token", "ending", "suffix"),
    ]
