"""Tokens, and the API's state between requests. Only tokens have an admin page."""

from typing import Any

from django.contrib.postgres.fields import ArrayField
from django.db import models
from django.db.models import Q
from django.db.models.functions import Now

from finbins_web.jobs.models import Job


class Token(models.Model):
    """A client's credential, stored as a hash. Tokens may share a `name`, to allow rotation."""

    name = models.CharField("client", max_length=100, help_text="Shown in each code's history.")
    digest = models.CharField(max_length=64, editable=False)
    suffix = models.CharField(max_length=4, editable=False)
    scopes = ArrayField(models.TextField())
    rate = models.PositiveIntegerField("requests a minute", default=300_000)
    # Unique, so that resubmitting the admin's form cannot create a second token.
    form_id = models.UUIDField(null=True, unique=True, editable=False)
    created_at = models.DateTimeField("created", auto_now_add=True)
    last_used_at = models.DateTimeField("last used", null=True, blank=True)
    revoked_at = models.DateTimeField("revoked", null=True, blank=True)

    class Meta:
        verbose_name = "API token"
        constraints = [
            models.UniqueConstraint(fields=["digest"], name="one_token_per_digest"),
            models.CheckConstraint(
                condition=Q(rate__gte=1),
                name="a_token_may_be_used",
                violation_error_message="Allow at least one request a minute.",
            ),
        ]

    def __str__(self) -> str:
        return f"{self.name} (...{self.suffix})"


class IdempotencyKey(models.Model):
    """A key that a client has used, with the digest of the request that it was used for."""

    client = models.TextField()
    key = models.TextField()
    digest = models.CharField(max_length=64)
    job = models.ForeignKey(Job, models.SET_NULL, null=True, related_name="+")
    created_at = models.DateTimeField(db_default=Now(), db_index=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["client", "key"], name="one_receipt_per_key"),
        ]


class Backlog(models.Model):
    """Firms that a request has stored. The transaction that scores them deletes the row."""

    firm_ids = ArrayField(models.BigIntegerField())
    job = models.ForeignKey(Job, models.SET_NULL, null=True, related_name="+")
    created_at = models.DateTimeField(db_default=Now())


class ResultPage(models.Model):
    """The `results.Annotations` of up to 1,000 items of a large load, in request order."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="+")
    number = models.PositiveIntegerField()
    entries = models.JSONField()
    created_at = models.DateTimeField(db_default=Now())

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["job", "number"], name="one_page_per_number"),
        ]


class FeedSpan(models.Model):
    """An inclusive range of `CodeChange` ids. The feed returns the spans in primary key order."""

    first = models.BigIntegerField(unique=True)
    last = models.BigIntegerField()


class IdRangesField(models.TextField):
    """A PostgreSQL multirange, which only raw SQL reads."""

    def db_type(self, connection: Any) -> str:
        return "int8multirange"


class FeedGaps(models.Model):
    """A single row with the `CodeChange` ids that are in no `FeedSpan`."""

    ids = IdRangesField()
