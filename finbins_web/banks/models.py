"""Banks, their yearly filings, and studies of their business models."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from django.conf import settings
from django.contrib.postgres.fields import ArrayField
from django.db import models
from django.db.models import Q

from classifier.banks.config import CONFIG_KEYS, StudyConfig
from finbins_web.core.exceptions import InvalidInputError

_MAX_YEAR_COUNT = 20


def _make_amount_field() -> models.FloatField[float | None, float | None]:
    return models.FloatField(null=True)


def _make_user_field() -> Any:
    return models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")


class Bank(models.Model):
    reference = models.CharField(max_length=100, unique=True)
    name = models.TextField()
    country = models.CharField(max_length=100)
    name_year = models.SmallIntegerField()  # The latest filing year that gave a name or country.
    revision = models.PositiveIntegerField(default=1)  # Incremented whenever a filing changes.

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name or self.reference


class Filing(models.Model):
    """A bank's financials for one year. Null means missing, which is not zero."""

    bank = models.ForeignKey(Bank, models.CASCADE, related_name="filings", db_index=False)
    year = models.SmallIntegerField()
    parent_id = models.CharField(max_length=100, null=True)  # Empty: known to have no parent.
    specialised = models.BooleanField(null=True)

    total_assets = _make_amount_field()
    net_loans = _make_amount_field()
    securities = _make_amount_field()
    interbank_assets = _make_amount_field()
    trading_assets = _make_amount_field()
    customer_deposits = _make_amount_field()
    wholesale_debt = _make_amount_field()
    interbank_liabilities = _make_amount_field()
    equity = _make_amount_field()
    net_interest_income = _make_amount_field()
    fee_income = _make_amount_field()
    trading_income = _make_amount_field()
    other_income = _make_amount_field()
    assets_under_management = _make_amount_field()
    credit_card_loans = _make_amount_field()
    other_consumer_loans = _make_amount_field()
    net_income = _make_amount_field()

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["bank", "year"], name="one_filing_a_year")]


class StudyQuerySet(models.QuerySet["Study"]):
    def defer_artifact(self) -> StudyQuerySet:
        return self.defer("model_artifact")

    def get_current(self) -> Study | None:
        """Return the most recently published study, in which new filings are placed."""
        return self.exclude(published_at=None).defer_artifact().order_by("published_at").last()


class Study(models.Model):
    """Created in one transaction. Afterwards only its publication and cluster names change."""

    first_year = models.SmallIntegerField()
    last_year = models.SmallIntegerField()
    countries = ArrayField(models.TextField())  # Those of the banks that it considered.
    options = models.JSONField()  # `StudyOptions.to_json()`
    summary = models.JSONField()
    model_artifact = models.BinaryField()  # `ClusterModel.to_bytes()`
    created_by = _make_user_field()
    created_at = models.DateTimeField(auto_now_add=True)
    published_by = _make_user_field()
    published_at = models.DateTimeField(null=True)

    objects = StudyQuerySet.as_manager()

    class Meta:
        verbose_name_plural = "studies"

    def __str__(self) -> str:
        return f"Bank study {self.pk}, {self.period}"

    @property
    def period(self) -> str:
        return f"{self.first_year}-{self.last_year}" if self.year_count > 1 else str(self.last_year)

    @property
    def year_count(self) -> int:
        return self.last_year - self.first_year + 1

    def get_cluster_names(self) -> dict[int, str]:
        return dict(self.clusters.values_list("number", "name"))


class Cluster(models.Model):
    """A business model. Other tables refer to it by `number`, which is 1 for the largest."""

    study = models.ForeignKey(Study, models.CASCADE, related_name="clusters", db_index=False)
    number = models.SmallIntegerField()
    name = models.CharField(max_length=120)
    renamed_by = _make_user_field()

    class Meta:
        default_permissions = ()
        ordering = ["number"]
        constraints = [
            models.UniqueConstraint(fields=["study", "number"], name="one_cluster_per_number"),
            models.UniqueConstraint(
                fields=["study", "name"],
                name="one_cluster_per_name",
                deferrable=models.Deferrable.DEFERRED,  # So that two clusters can swap names.
            ),
        ]


class InclusionStatus(models.TextChoices):
    """Whether a study clustered a bank, or else the filter that excluded it, in filter order."""

    OTHER_COUNTRY = "other_country", "In another country"
    SUBSIDIARY = "subsidiary", "Subsidiary"
    SPECIALISED = "specialised", "Specialised lender"
    MISSING_DATA = "missing_data", "Missing data"
    OUTLIER = "outlier", "Outlier"
    CLUSTERED = "clustered", "Clustered"


class ClusterAssignment(models.Model):
    """A bank's variables and cluster in a study. `cluster` is null if it has none."""

    # No foreign key constraints: COPY writes tens of thousands of these rows, and neither banks
    # nor studies can be deleted meanwhile.
    study = models.ForeignKey(Study, models.CASCADE, db_index=False, db_constraint=False)
    bank = models.ForeignKey(Bank, models.CASCADE, db_index=False, db_constraint=False)
    cluster = models.SmallIntegerField(null=True)
    runner_up = models.SmallIntegerField(null=True)
    confidence = models.FloatField(null=True)
    far = models.BooleanField(null=True)
    variables = ArrayField(models.FloatField(null=True))

    class Meta:
        abstract = True


class Member(ClusterAssignment):
    """A bank at the time of a study, whether or not the study clustered it."""

    status = models.CharField(max_length=20, choices=InclusionStatus)
    reason = models.TextField()
    total_assets = models.FloatField(null=True)
    lof = models.FloatField(null=True)
    model_index = models.IntegerField(null=True)  # As `ClusterModel.find_peers` returns it.
    # The remaining fields are null unless the bank was clustered.
    scores = ArrayField(models.FloatField(), null=True)
    diana = models.SmallIntegerField(null=True)
    ward = models.SmallIntegerField(null=True)

    class Meta:
        default_permissions = ()
        default_related_name = "members"
        constraints = [models.UniqueConstraint(fields=["study", "bank"], name="one_member_a_bank")]
        indexes = [models.Index(fields=["study", "model_index"], name="members_by_model_index")]


class Placement(ClusterAssignment):
    """A bank's cluster in one year, from its filings up to that year or from a ruling."""

    year = models.SmallIntegerField()
    years_filed = models.SmallIntegerField()
    placed_in = models.SmallIntegerField(null=True)  # The predicted cluster, before any ruling.
    # A subsidiary or specialised lender is placed, but excluded from totals and moves.
    set_aside = models.CharField(max_length=20, choices=InclusionStatus, blank=True)

    class Meta:
        default_permissions = ()
        default_related_name = "placements"
        constraints = [
            models.UniqueConstraint(fields=["study", "bank", "year"], name="one_placement_a_year")
        ]


class PlacedRevision(models.Model):
    """The revision of a bank from which its placements in a study were computed."""

    study = models.ForeignKey(Study, models.CASCADE, related_name="+", db_index=False)
    bank = models.ForeignKey(Bank, models.CASCADE, related_name="+", db_index=False)
    revision = models.PositiveIntegerField()

    class Meta:
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(fields=["study", "bank"], name="one_placed_revision")
        ]


class Move(models.Model):
    """A confident change of business model, which an analyst accepts or overrides."""

    study = models.ForeignKey(Study, models.CASCADE, related_name="moves", db_index=False)
    bank = models.ForeignKey(Bank, models.CASCADE, related_name="moves")
    year = models.SmallIntegerField()
    from_cluster = models.SmallIntegerField()
    to_cluster = models.SmallIntegerField()
    confidence = models.FloatField()
    ruling = models.SmallIntegerField(null=True)  # The cluster that the analyst chose.
    reason = models.TextField(db_default="")
    ruled_by = _make_user_field()
    ruled_at = models.DateTimeField(null=True)

    class Meta:
        default_permissions = ("change",)
        constraints = [
            models.UniqueConstraint(fields=["study", "bank", "year"], name="one_move_a_year"),
            models.CheckConstraint(
                condition=Q(ruling=None, ruled_at=None)
                | Q(ruling__isnull=False, ruled_at__isnull=False),
                name="a_ruling_has_a_time",
            ),
        ]

    @property
    def status(self) -> str:
        if self.ruling is None:
            return "waiting"
        return "accepted" if self.ruling == self.to_cluster else "overridden"


@dataclass(frozen=True)
class StudyOptions:
    """A study's options, validated once for the command, the admin and the API."""

    years: str | None  # Such as "2016-2018". None selects the latest three.
    countries: list[str]  # Empty selects all.
    config: StudyConfig

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Validate stored, command-line, form or API `values`. None or "" selects a default."""
        values = {key: value for key, value in values.items() if value not in (None, "")}
        try:
            config = CONFIG_KEYS.from_dict(CONFIG_KEYS.to_dict(StudyConfig()) | values)
        except ValueError as error:
            raise InvalidInputError(str(error)) from error
        countries = values.get("countries", [])
        countries = countries.split(",") if isinstance(countries, str) else countries
        countries = sorted({country.strip().upper() for country in countries} - {""})
        options = cls(values.get("years"), countries, config)
        options.parse_years()
        return options

    def to_json(self) -> dict[str, Any]:
        """Return the options as jobs and studies store them."""
        return {"years": self.years, "countries": self.countries} | CONFIG_KEYS.to_dict(self.config)

    def parse_years(self) -> range | None:
        if self.years is None:
            return None
        match = re.fullmatch(r"(\d{4})(?:\s*(?:[-–—:]|to)\s*(\d{4}))?", self.years.strip())
        years = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 1 <= len(years) <= _MAX_YEAR_COUNT:
            raise InvalidInputError(
                f"The years must be a range of up to {_MAX_YEAR_COUNT} years, such as 2016-2018, "
                f'got "{self.years}".'
            )
        return years
