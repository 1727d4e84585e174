"""Schemes and codes, firms and their returns, codings, and the regulator's entries."""

import datetime
from typing import Any

from django.conf import settings
from django.contrib.postgres.fields import ArrayField
from django.db import models
from django.db.models import Q
from django.db.models.functions import Now


def unconstrained_foreign_key(to: Any, related_name: str = "+", **options: Any) -> Any:
    """Return a foreign key with no constraint and no index, for tables with a row per firm.

    PostgreSQL checks foreign keys a row at a time, which would double the time of an import.
    Triggers forbid deleting firms and codes, so the reference cannot dangle.
    """
    return models.ForeignKey(
        to,
        models.DO_NOTHING,
        related_name=related_name,
        db_constraint=False,
        db_index=False,
        **options,
    )


class Scheme(models.Model):
    """A classification, such as UK SIC 2007. A code means nothing outside its scheme."""

    class Origin(models.TextChoices):
        BUILT_IN = "built_in", "Built in"
        CODE_LIST = "code_list", "A code list"
        OWN = "own", "The register's own codes"

    key = models.CharField(max_length=200)
    name = models.CharField(max_length=200)
    origin = models.CharField(max_length=10, choices=Origin)
    language = models.CharField(max_length=20, default="english")
    is_current = models.BooleanField("in use", default=False)
    # Set when the register moves here from another scheme.
    predecessor = models.ForeignKey("self", models.PROTECT, null=True, blank=True, related_name="+")
    adopted_at = models.DateTimeField(null=True, blank=True)
    # Incremented by every change to the codes or the index, so that processes can cache them.
    revision = models.PositiveIntegerField(default=0)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["key"], name="one_scheme_per_key"),
            models.UniqueConstraint(
                fields=["is_current"], condition=Q(is_current=True), name="one_current_scheme"
            ),
        ]

    def __str__(self) -> str:
        return self.name

    @classmethod
    def get_current(cls) -> Scheme | None:
        """Return the register's scheme, or None before the first import."""
        return cls.objects.filter(is_current=True).first()


class Code(models.Model):
    """One node of a scheme's tree. Codes are retired, never deleted: history refers to them."""

    id = models.AutoField(primary_key=True)
    scheme = models.ForeignKey(Scheme, models.PROTECT, related_name="codes")
    code = models.CharField(max_length=40, db_collation="C")
    title = models.TextField()
    parent = models.ForeignKey(
        "self", models.PROTECT, null=True, blank=True, related_name="children"
    )
    depth = models.PositiveSmallIntegerField(help_text="0 at the top of the tree.")
    is_leaf = models.BooleanField("lowest level")
    padded = models.BooleanField(
        default=False, help_text="A class without subclasses: 0111 and 01110 are both this code."
    )
    non_trading = models.BooleanField(default=False)
    retired = models.BooleanField(default=False)
    notes = models.TextField(blank=True, default="")
    includes = models.TextField(blank=True, default="")
    excludes = models.TextField(blank=True, default="")

    class Meta:
        ordering = ["code"]
        constraints = [
            models.UniqueConstraint(fields=["scheme", "code"], name="one_code_per_scheme"),
        ]

    def __str__(self) -> str:
        return f"{self.code} {self.title}".strip()


class IndexPhrase(models.Model):
    """An entry of a scheme's alphabetical index of activities."""

    code = models.ForeignKey(Code, models.PROTECT, related_name="phrases")
    text = models.CharField(max_length=1000)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["code", "text"], name="one_phrase_per_code"),
        ]

    def __str__(self) -> str:
        return self.text


class Successor(models.Model):
    """A pair of a correspondence table: a firm with the `old` code may take the `new` one."""

    old = models.ForeignKey(Code, models.PROTECT, related_name="successors", db_index=False)
    new = models.ForeignKey(Code, models.PROTECT, related_name="+", db_index=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["old", "new"], name="one_row_per_pair")]

    def __str__(self) -> str:
        return f"{self.old.code} to {self.new.code}"


# The period of undated figures. Any real period is later.
UNDATED = datetime.date.min


class Firm(models.Model):
    reference = models.CharField(max_length=200, db_collation="C")
    name = models.TextField(blank=True, db_default="")
    description = models.TextField(blank=True, db_default="")
    categories = models.JSONField(blank=True, db_default={})
    permissions = ArrayField(models.TextField(), blank=True, db_default=[])
    size = models.FloatField(null=True, blank=True)
    ceased = models.BooleanField(db_default=False)
    company_number = models.TextField(blank=True, db_default="")
    address = models.TextField(blank=True, db_default="")
    postcode = models.TextField(blank=True, db_default="")
    period = models.DateField(
        null=True, blank=True, help_text="The latest period that gave a name, description or code."
    )
    client = models.TextField(
        blank=True, db_default="", help_text="The API client that sent it; empty for a file."
    )
    # Incremented by every change of the firm's data. Features and suggestions record their input's.
    revision = models.PositiveIntegerField(db_default=1)
    created_at = models.DateTimeField(db_default=Now())
    changed_at = models.DateTimeField(db_default=Now())

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["reference"], name="one_firm_per_reference"),
        ]
        permissions = [("import_files", "Can import files"), ("export_firms", "Can export firms")]

    def __str__(self) -> str:
        return self.name or self.reference


class Feature(models.Model):
    """A figure or a category. `name` has the spelling of its first import."""

    class Kind(models.TextChoices):
        FIGURE = "figure"
        CATEGORY = "category"

    id = models.AutoField(primary_key=True)
    kind = models.CharField(max_length=10, choices=Kind)
    name = models.CharField(max_length=200)
    key = models.TextField(editable=False, help_text="The name without letter case.")
    label = models.TextField(blank=True, default="")
    exclusion_reason = models.TextField(
        "left out because", blank=True, default="", help_text="Why models do not learn from it."
    )
    always_use = models.BooleanField(
        default=False, help_text="Learn from it even if it looks like a copy of the code."
    )

    class Meta:
        ordering = ["name"]
        constraints = [models.UniqueConstraint(fields=["kind", "key"], name="one_feature_per_name")]

    def __str__(self) -> str:
        return self.label or self.name

    @property
    def is_used(self) -> bool:
        return self.always_use or not self.exclusion_reason


class SurveyReturn(models.Model):
    """A firm's figures for one period. A revision supersedes a return and does not erase it.

    Most questions go unanswered, so only the answers are stored: `amounts[i]` is the figure whose
    Feature has the id `figure_ids[i]`, in order of id.
    """

    firm = unconstrained_foreign_key(Firm, "returns")
    period = models.DateField(help_text="The period's last day.")
    form = models.TextField(blank=True, db_default="")
    figure_ids = ArrayField(models.IntegerField())
    amounts = ArrayField(models.FloatField())
    received_at = models.DateTimeField(db_default=Now())
    superseded_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["firm", "period"],
                condition=Q(superseded_at=None),
                name="one_current_return_per_period",
            ),
        ]
        indexes = [
            models.Index(
                fields=["firm"], condition=Q(superseded_at__isnull=False), name="superseded_returns"
            ),
        ]

    def __str__(self) -> str:
        return "Undated return" if self.period == UNDATED else f"Return for {self.period}"


class CodeSource(models.TextChoices):
    SOURCE = "source", "A file or API client"
    CODER = "coder", "A coder"
    MODEL = "model", "A model"


class Coding(models.Model):
    """A firm's current code in a scheme. Only `assign_codes` writes it.

    A firm that never had a code has no row. A row from a coder with no code means that the firm
    cannot be coded.
    """

    pk = models.CompositePrimaryKey("firm_id", "scheme_id")
    firm = unconstrained_foreign_key(Firm, "codings")
    scheme = unconstrained_foreign_key(Scheme)
    code = unconstrained_foreign_key(Code, null=True, blank=True)
    source = models.CharField(max_length=6, choices=CodeSource)
    previous = unconstrained_foreign_key(Code, null=True, blank=True)
    recorded = unconstrained_foreign_key(
        Code, null=True, blank=True, help_text="The last code from a source."
    )
    disputed = models.BooleanField(
        db_default=False, help_text="A source has since sent a code against the coder's decision."
    )
    model_version = models.IntegerField(null=True, blank=True)

    class Meta:
        indexes = [
            models.Index(fields=["firm"], condition=Q(disputed=True), name="disputed_codings"),
        ]

    def __str__(self) -> str:
        return str(self.code or "No code")


class CodeChange(models.Model):
    """An entry of a firm's code history. A trigger rejects updates and deletions."""

    firm = unconstrained_foreign_key(Firm, "history")
    scheme = unconstrained_foreign_key(Scheme)
    code = unconstrained_foreign_key(Code, null=True, blank=True)
    previous = unconstrained_foreign_key(Code, null=True, blank=True)
    source = models.CharField(max_length=6, choices=CodeSource)
    created_by = unconstrained_foreign_key(settings.AUTH_USER_MODEL, null=True, blank=True)
    # A copy of the username, so that the entry outlives the account.
    created_by_name = models.TextField(blank=True, db_default="")
    model_version = models.IntegerField(null=True, blank=True)
    reason = models.TextField(blank=True, db_default="")
    created_at = models.DateTimeField()

    class Meta:
        indexes = [
            models.Index(fields=["firm", "id"], name="history_of_a_firm"),
        ]

    def __str__(self) -> str:
        return f"{self.previous or 'No code'} to {self.code or 'no code'}"


class RegulatorEntry(models.Model):
    """A regulated body with its permissions. It shares no key with its `firm`, so it is linked."""

    regulator_id = models.CharField(max_length=200, db_collation="C")
    name = models.TextField()
    address = models.TextField()
    postcode = models.TextField()
    company_number = models.TextField()
    permissions = ArrayField(models.TextField())

    firm = unconstrained_foreign_key(Firm, "regulator_entries", null=True, blank=True)
    candidates = ArrayField(
        models.BigIntegerField(), db_default=[], help_text="Firms that it may be, best first."
    )
    # Automatic linking never overrides a user's decision, whether for a firm or for none.
    decided_at = models.DateTimeField(null=True, blank=True)
    decided_by = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.PROTECT, null=True, blank=True, related_name="+"
    )

    class Meta:
        verbose_name_plural = "regulator entries"
        constraints = [
            models.UniqueConstraint(fields=["regulator_id"], name="one_entry_per_regulator_id"),
        ]
        indexes = [
            models.Index(fields=["firm"], name="entries_of_a_firm"),
            models.Index(fields=["id"], condition=~Q(candidates=[]), name="doubtful_links"),
        ]

    def __str__(self) -> str:
        return self.name
