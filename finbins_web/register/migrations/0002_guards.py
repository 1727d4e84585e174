from django.db import migrations

KEPT = {
    "register_codechange": "UPDATE OR DELETE",
    "register_surveyreturn": "DELETE",
    "register_firm": "DELETE",
    "register_code": "DELETE",
}


class Migration(migrations.Migration):
    dependencies = [("register", "0001_initial")]

    operations = [
        migrations.RunSQL("""
            CREATE FUNCTION refuse_to_forget() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN
                RAISE 'A row of % is kept for ever.', TG_TABLE_NAME;
            END $$
        """),
        *(
            migrations.RunSQL(f"""
                CREATE TRIGGER kept_for_ever BEFORE {events} ON {table}
                FOR EACH ROW EXECUTE FUNCTION refuse_to_forget()
            """)
            for table, events in KEPT.items()
        ),
        # Lays objects over one another: the last value of each key wins.
        migrations.RunSQL(
            "CREATE AGGREGATE jsonb_overlay (jsonb) (SFUNC = jsonb_concat, STYPE = jsonb)"
        ),
        # Floats hardly compress, and trying takes longer than writing them.
        migrations.RunSQL("ALTER TABLE register_surveyreturn SET (toast_tuple_target = 8160)"),
    ]
