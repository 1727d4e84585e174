from django.db import migrations, models

CREATE_TRIGGER = """
    CREATE FUNCTION record_replaced_password() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        INSERT INTO public.local_replacedpassword
        VALUES (sha256(convert_to(OLD.password, 'UTF8'))) ON CONFLICT DO NOTHING;
        RETURN NULL;
    END $$;
    CREATE TRIGGER record_replaced_password AFTER UPDATE ON auth_user
    FOR EACH ROW WHEN (OLD.password <> NEW.password) EXECUTE FUNCTION record_replaced_password();
"""


class Migration(migrations.Migration):
    initial = True
    dependencies = [("auth", "0012_alter_user_first_name_max_length")]
    operations = [
        migrations.CreateModel(
            name="ReplacedPassword",
            fields=[
                (
                    "digest",
                    models.BinaryField(
                        help_text="SHA-256 of the salted hash.", primary_key=True, serialize=False
                    ),
                ),
            ],
            options={"default_permissions": ()},
        ),
        migrations.RunSQL([CREATE_TRIGGER], "DROP FUNCTION record_replaced_password CASCADE"),
    ]
