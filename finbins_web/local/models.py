from django.db import models


class ReplacedPassword(models.Model):
    """A password that a user no longer has, recorded by a trigger on `auth_user`.

    It tells a restore which of two passwords is the later one: see revocations.sql.
    """

    digest = models.BinaryField(primary_key=True, help_text="SHA-256 of the salted hash.")

    class Meta:
        default_permissions = ()
