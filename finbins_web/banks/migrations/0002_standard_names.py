from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("banks", "0001_initial")]

    operations = [
        migrations.RenameField("bank", "named_in", "name_year"),
        migrations.RenameField("study", "by", "created_by"),
        migrations.RenameField("study", "frozen", "model_artifact"),
        migrations.RenameField("member", "standing", "status"),
        migrations.RemoveIndex("member", "members_by_row"),
        migrations.RenameField("member", "row", "model_index"),
        migrations.AddIndex(
            "member", models.Index(fields=["study", "model_index"], name="members_by_model_index")
        ),
        migrations.RenameField("move", "left", "from_cluster"),
        migrations.RenameField("move", "entered", "to_cluster"),
    ]
