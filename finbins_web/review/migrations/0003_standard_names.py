"""Rename fields, indexes and the counter table. No row is rewritten and no index is rebuilt."""

from django.contrib.postgres.fields import ArrayField
from django.db import migrations, models
from django.db.models import Q

LEASE_FIELDS = {
    "held_by": "lease_owner",
    "held_until": "lease_expires_at",
    "passed_by": "skipped_by",
}
AUTHOR_FIELDS = {"by": "created_by", "at": "created_at"}
RENAMED_FIELDS = {
    "case": LEASE_FIELDS | {"stake": "priority"},
    "audit": LEASE_FIELDS
    | {
        "coders": "coder_count",
        "suggested": "suggested_code",
        "sure": "is_auto_codable",
        "code_right": "is_code_correct",
        "suggestion_right": "is_suggestion_correct",
    },
    "answer": AUTHOR_FIELDS,
    "decision": AUTHOR_FIELDS
    | {
        "together_with": "primary_decision",
        "doubt": "error_probability_at_decision",
        "shown": "snapshot",
    },
}
RENAMED_INDEXES = [
    ("case", "the_queue", "open_cases_by_priority"),
    ("case", "twin_cases", "duplicate_cases"),
    ("case", "held_cases", "leased_cases"),
    ("audit", "held_audits", "leased_audits"),
    ("shardedcounter", "rows_of_a_count", "counter_shards"),
]

IS_OPEN, IS_LEASED = Q(closed_at=None), Q(lease_owner__isnull=False)
# PostgreSQL's indexes follow a renamed column, but Django's record of them does not.
INDEXES_ON_RENAMED_FIELDS = [
    ("case", "open_cases_by_priority", ["scheme", "-priority", "id"], IS_OPEN),
    ("case", "queue_of_a_kind", ["scheme", "kind", "-priority", "id"], IS_OPEN),
    (
        "case",
        "referred_queue",
        ["scheme", "-priority", "id"],
        IS_OPEN & Q(referred_at__isnull=False),
    ),
    (
        "case",
        "duplicate_cases",
        ["description_key", "-priority", "id"],
        IS_OPEN & Q(description_key__isnull=False),
    ),
    ("case", "leased_cases", ["lease_owner"], IS_LEASED),
    ("audit", "leased_audits", ["lease_owner"], IS_LEASED),
    ("decision", "decisions_of_a_coder", ["created_by", "created_at"], None),
]


def build_counter_rename_sql(old: tuple[str, str], new: tuple[str, str]) -> str:
    """Return SQL that replaces a (table, function) pair of names in the counting functions.

    Function bodies are stored as text, so they do not follow a renamed table or function.
    """
    return f"""
        DO $do$
        DECLARE definition text;
        BEGIN
            ALTER FUNCTION {old[1]} RENAME TO {new[1]};
            FOR definition IN
                SELECT pg_get_functiondef(oid) FROM pg_proc
                WHERE pronamespace = current_schema()::regnamespace
                  AND prosrc ~ '{old[0]}|{old[1]}'
            LOOP
                definition := replace(definition, '{old[0]}', '{new[0]}');
                EXECUTE replace(definition, '{old[1]}', '{new[1]}');
            END LOOP;
        END $do$
    """


OLD_COUNTER = ("review_tally", "review_add_to_tally")
NEW_COUNTER = ("review_shardedcounter", "review_increment_counter")


class Migration(migrations.Migration):
    dependencies = [("review", "0002_counts_and_names")]

    operations = [
        # In each direction, the functions are redefined after their table has been renamed.
        migrations.RunSQL([], [build_counter_rename_sql(NEW_COUNTER, OLD_COUNTER)]),
        migrations.RenameModel("Tally", "ShardedCounter"),
        migrations.RunSQL([build_counter_rename_sql(OLD_COUNTER, NEW_COUNTER)], []),
        *(
            migrations.RenameIndex(model, new_name=new_name, old_name=old_name)
            for model, old_name, new_name in RENAMED_INDEXES
        ),
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RemoveConstraint("answer", "one_answer_per_coder"),
                *(
                    migrations.RemoveIndex(model, name)
                    for model, name, _, _ in INDEXES_ON_RENAMED_FIELDS
                ),
            ]
        ),
        *(
            migrations.RenameField(model, old_name, new_name)
            for model, fields in RENAMED_FIELDS.items()
            for old_name, new_name in fields.items()
        ),
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AddConstraint(
                    "answer",
                    models.UniqueConstraint(
                        fields=["audit", "created_by"], name="one_answer_per_coder"
                    ),
                ),
                *(
                    migrations.AddIndex(
                        model, models.Index(fields=fields, condition=condition, name=name)
                    )
                    for model, name, fields, condition in INDEXES_ON_RENAMED_FIELDS
                ),
            ]
        ),
        # These change only help texts and a reverse accessor.
        migrations.AlterField(
            model_name="audit",
            name="coder_count",
            field=models.PositiveSmallIntegerField(
                default=1, help_text="The number of answers required."
            ),
        ),
        migrations.AlterField(
            model_name="audit",
            name="is_auto_codable",
            field=models.BooleanField(
                default=False, help_text="The suggestion passed the automatic coding threshold."
            ),
        ),
        migrations.AlterField(
            model_name="audit",
            name="skipped_by",
            field=ArrayField(
                base_field=models.IntegerField(),
                blank=True,
                db_default=[],
                help_text="Ids of the users to whom it is not offered again.",
            ),
        ),
        migrations.AlterField(
            model_name="case",
            name="code",
            field=models.ForeignKey(
                blank=True,
                db_constraint=False,
                db_index=False,
                help_text="The code in force, or else the best suggestion.",
                null=True,
                on_delete=models.DO_NOTHING,
                related_name="+",
                to="register.code",
            ),
        ),
        migrations.AlterField(
            model_name="case",
            name="priority",
            field=models.FloatField(
                help_text="Suspicion, weighted by size and by the distance to the suggested code."
            ),
        ),
        migrations.AlterField(
            model_name="case",
            name="skipped_by",
            field=ArrayField(
                base_field=models.IntegerField(),
                blank=True,
                db_default=[],
                help_text="Ids of the users to whom it is not offered again.",
            ),
        ),
        migrations.AlterField(
            model_name="decision",
            name="error_probability_at_decision",
            field=models.FloatField(
                help_text="The probability, as shown to the coder, that the chosen code is wrong."
            ),
        ),
        migrations.AlterField(
            model_name="decision",
            name="primary_decision",
            field=models.ForeignKey(
                blank=True,
                help_text="The decision on a duplicate case with which this one was made.",
                null=True,
                on_delete=models.PROTECT,
                related_name="duplicate_decisions",
                to="review.decision",
            ),
        ),
        migrations.AlterField(
            model_name="firmname",
            name="pairs",
            field=ArrayField(
                base_field=models.IntegerField(), help_text="A hash of each pair of word prefixes."
            ),
        ),
    ]
