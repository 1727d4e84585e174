from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("scoring", "0001_initial")]

    operations = [
        migrations.RenameModel("ModelPart", "ModelArtifact"),
        migrations.AlterModelOptions("modelartifact", {"default_permissions": ()}),
        migrations.RenameModel("KeptSuggestion", "SuggestionSnapshot"),
        migrations.RenameField("modelversion", "firms", "firm_count"),
        migrations.RenameField("modelversion", "left_out", "exclusion_reasons"),
        migrations.RenameField("modelversion", "by", "created_by"),
        migrations.RenameField("modelversion", "flag_curve", "flag_calibration"),
        migrations.RenameField("modelversion", "last_change", "last_code_change_id"),
        migrations.RenameField("modelversion", "stop_lasts", "is_stop_persistent"),
        migrations.RenameField("modelversion", "awaits_splits", "has_pending_splits"),
        migrations.RenameField("suggestion", "judged", "evaluated_code"),
        migrations.RenameField("suggestion", "sure", "is_auto_codable"),
        migrations.RenameField("firstscoring", "sure", "is_auto_codable"),
        migrations.AlterField(
            model_name="modelartifact",
            name="version",
            field=models.ForeignKey(
                on_delete=models.CASCADE, related_name="artifacts", to="scoring.modelversion"
            ),
        ),
        migrations.AlterField(
            model_name="modelversion",
            name="flag_calibration",
            field=models.JSONField(default=dict, help_text="Fitted to coders' decisions on flags."),
        ),
        migrations.AlterField(
            model_name="modelversion",
            name="last_code_change_id",
            field=models.BigIntegerField(default=0, help_text="The largest id at as_of."),
        ),
        migrations.AlterField(
            model_name="modelversion",
            name="options",
            field=models.JSONField(default=dict, help_text="The training options."),
        ),
        migrations.AlterField(
            model_name="modelversion",
            name="settings",
            field=models.JSONField(default=dict, help_text="Options and tuned hyperparameters."),
        ),
        migrations.AlterField(
            model_name="suggestion",
            name="distance",
            field=models.FloatField(
                help_text="In the scheme, to the best other code: 0 to 1.", null=True
            ),
        ),
        migrations.AlterField(
            model_name="suggestion",
            name="evaluated_code",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                help_text="The code that suspicion refers to.",
                null=True,
                on_delete=models.DO_NOTHING,
                related_name="+",
                to="register.code",
            ),
        ),
        migrations.AlterField(
            model_name="suggestion",
            name="is_auto_codable",
            field=models.BooleanField(help_text="Confidence reaches the threshold."),
        ),
        migrations.AlterField(
            model_name="suggestionsnapshot",
            name="firm",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=models.DO_NOTHING,
                related_name="suggestion_snapshots",
                to="register.firm",
            ),
        ),
    ]
