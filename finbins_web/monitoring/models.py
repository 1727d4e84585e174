"""Weekly metrics of new firms, and alerts."""

import datetime
from typing import Self

from django.conf import settings
from django.contrib.postgres.fields import ArrayField
from django.db import models
from django.db.models import Q

from finbins_web.register.models import Scheme
from finbins_web.scoring.models import ModelVersion


def get_client_title(client: str) -> str:
    """Return the display name of an API client. The empty name represents files."""
    return client or "Files"


def get_week_start(day: datetime.date) -> datetime.date:
    """Return the Monday on or before `day`."""
    return day - datetime.timedelta(days=day.weekday())


class WeeklyMetrics(models.Model):
    """Aggregates over the firms of one client first scored in one week. No firm is identified."""

    scheme = models.ForeignKey(Scheme, models.PROTECT, related_name="+", db_index=False)
    start = models.DateField(help_text="A Monday.")
    client = models.TextField(blank=True, help_text="Empty for files.")
    versions = ArrayField(models.IntegerField(), default=list)
    firm_count = models.BigIntegerField(default=0)
    uncoded_count = models.BigIntegerField(default=0, help_text="Those that came without a code.")
    auto_coded_count = models.BigIntegerField(default=0)
    # Each is a `Moments` tuple: count, sum and sum of squares.
    confidence = ArrayField(models.FloatField(), default=list)
    unknown_words = ArrayField(models.FloatField(), default=list)
    code_counts = models.JSONField(default=dict, help_text="Firms by best suggestion.")
    figure_counts = models.JSONField(default=dict, help_text="For each figure, firms by its size.")
    code_drift = models.FloatField(null=True)
    figure_drift = models.FloatField(null=True)
    drifting_figure = models.TextField(blank=True, default="")
    is_tested = models.BooleanField(
        default=False, help_text="Tested since its last firm was added."
    )

    class Meta:
        default_permissions = ()
        permissions = [("view_week", "Can view week")]
        constraints = [
            models.UniqueConstraint(fields=["scheme", "start", "client"], name="one_row_per_week"),
        ]

    def __str__(self) -> str:
        return f"{get_client_title(self.client)}, week of {self.start}"


class AlertQuerySet(models.QuerySet["Alert"]):
    def open(self) -> Self:
        """Keep undismissed alerts of the current scheme. An error alert closes with its stop."""
        stopped = Q(version__status=ModelVersion.Status.LIVE, version__codes_automatically=False)
        stopped &= Q(version__automatic_since__lt=models.F("raised_at"))
        return self.filter(
            ~Q(measure=Alert.Measure.ERROR) | stopped, dismissed_at=None, scheme__is_current=True
        )


class Alert(models.Model):
    """A detected change, or a breach of the target error. `message` identifies no firm."""

    class Measure(models.TextChoices):
        CONFIDENCE = "confidence", "Confidence fell"
        WORDS = "unknown_words", "Unknown words rose"
        CODES = "codes", "Predicted codes drifted"
        FIGURES = "figures", "Figures drifted"
        RETURNS = "returns", "Survey returns jumped"
        ERROR = "error", "The error target is broken"

    scheme = models.ForeignKey(Scheme, models.PROTECT, related_name="+")
    measure = models.CharField(max_length=20, choices=Measure)
    week = models.DateField()
    client = models.TextField(blank=True)
    version = models.ForeignKey(ModelVersion, models.PROTECT, null=True, related_name="+")
    message = models.TextField()
    raised_at = models.DateTimeField(auto_now_add=True)
    mailed_at = models.DateTimeField(null=True)
    dismissed_at = models.DateTimeField(null=True)
    dismissed_by = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+"
    )

    objects = AlertQuerySet.as_manager()

    class Meta:
        ordering = ["-pk"]

    def __str__(self) -> str:
        return self.get_measure_display()
