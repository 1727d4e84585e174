from django.db import migrations, models

RENAMED_FIELDS = [
    ("codechange", "at", "created_at"),
    ("codechange", "by", "created_by"),
    ("codechange", "by_name", "created_by_name"),
    ("feature", "left_out", "exclusion_reason"),
    ("regulatorentry", "ruled_at", "decided_at"),
    ("regulatorentry", "ruled_by", "decided_by"),
    ("scheme", "created", "created_at"),
]
GUARDED_TABLES = ["register_codechange", "register_surveyreturn", "register_firm", "register_code"]


class Migration(migrations.Migration):
    dependencies = [("register", "0004_successors")]

    operations = [
        *(migrations.RenameField(*names) for names in RENAMED_FIELDS),
        migrations.RunSQL("""
            ALTER FUNCTION refuse_to_forget RENAME TO reject_row_change;
            CREATE OR REPLACE FUNCTION reject_row_change() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN
                RAISE '% is not allowed on %: its rows are permanent.', TG_OP, TG_TABLE_NAME;
            END $$
        """),
        *(
            migrations.RunSQL(f"ALTER TRIGGER kept_for_ever ON {table} RENAME TO permanent_rows")
            for table in GUARDED_TABLES
        ),
        # Renaming the index spares a rebuild of it.
        migrations.RunSQL(
            "ALTER INDEX one_standing_return_per_period RENAME TO one_current_return_per_period",
            state_operations=[
                migrations.RemoveConstraint("surveyreturn", "one_standing_return_per_period"),
                migrations.AddConstraint(
                    "surveyreturn",
                    models.UniqueConstraint(
                        fields=["firm", "period"],
                        condition=models.Q(superseded_at=None),
                        name="one_current_return_per_period",
                    ),
                ),
            ],
        ),
    ]
