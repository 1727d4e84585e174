"""Cases and decisions, blind audits and their answers, and two tables that keep pages fast."""

import datetime
from typing import Self

from django.conf import settings
from django.contrib.auth.models import User
from django.contrib.postgres.fields import ArrayField
from django.contrib.postgres.indexes import GinIndex
from django.contrib.postgres.search import SearchVectorField
from django.db import models
from django.db.models import Func, Q, Value
from django.db.models.functions import Now
from django.utils import timezone

from finbins_web.register.models import Code, CodeSource, Firm, Scheme, unconstrained_foreign_key

# An open page renews its lease for as long as its user presses keys or moves the mouse.
LEASE_DURATION = datetime.timedelta(minutes=10)
DECIDE_REFERRED = "review.decide_referred"
_IS_OPEN = Q(closed_at=None)


class LeaseMixin(models.Model):
    """A unit of work that is leased to one user at a time."""

    lease_owner = unconstrained_foreign_key(settings.AUTH_USER_MODEL, null=True, blank=True)
    lease_expires_at = models.DateTimeField(null=True, blank=True)
    skipped_by = ArrayField(
        models.IntegerField(),
        blank=True,
        db_default=[],
        help_text="Ids of the users to whom it is not offered again.",
    )

    class Meta:
        abstract = True

    @property
    def is_leased(self) -> bool:
        return bool(self.lease_expires_at and self.lease_expires_at > timezone.now())


class LeaseQuerySet[Model: LeaseMixin](models.QuerySet[Model]):
    """Each write is a single `UPDATE`, and returns the number of rows that it changed."""

    def filter_available(self, user: User) -> Self:
        """Keep the rows on which no user other than `user` has an unexpired lease."""
        return self.filter(
            Q(lease_expires_at=None) | Q(lease_expires_at__lt=Now()) | Q(lease_owner=user)
        )

    def acquire_lease(self, user: User, **fields: object) -> int:
        """Lease the rows to `user` for `LEASE_DURATION`, and set `fields`."""
        return self.update(lease_owner=user, lease_expires_at=Now() + LEASE_DURATION, **fields)

    def release_lease(self, **fields: object) -> int:
        """End the rows' leases, and set `fields`."""
        return self.update(lease_owner=None, lease_expires_at=None, **fields)

    def mark_skipped(self, user: User) -> int:
        """End the rows' leases, and add `user` to `skipped_by`."""
        skipped_by = Func("skipped_by", Value(user.pk), function="array_append")
        return self.release_lease(skipped_by=skipped_by)


class CaseQuerySet(LeaseQuerySet["Case"]):
    def open(self) -> Self:
        """Keep the cases that are not closed."""
        return self.filter(_IS_OPEN)

    def filter_decidable(self, user: User) -> Self:
        """Keep the cases that are available to `user`: referred ones only for a supervisor."""
        cases = self.filter_available(user)
        return cases if user.has_perm(DECIDE_REFERRED) else cases.filter(referred_at=None)


class Case(LeaseMixin):
    """A firm that needs a coder's decision. `sync_cases` opens, updates and closes cases."""

    class Kind(models.TextChoices):
        FLAG = "flag", "Probably wrong"
        UNCODED = "uncoded", "Needs a code"
        CONFLICT = "conflict", "Source disagrees with a decision"
        ANOMALY = "anomaly", "Unlike its peers"
        COMPLETION = "completion", "Needs a finer code"
        RECHECK = "recheck", "Worth a second look"

    firm = unconstrained_foreign_key(Firm, "cases")
    scheme = unconstrained_foreign_key(Scheme)
    kind = models.CharField(max_length=10, choices=Kind)
    suspicion = models.FloatField(null=True, blank=True)
    priority = models.FloatField(
        help_text="Suspicion, weighted by size and by the distance to the suggested code."
    )
    # Denormalized, so that the queue is filtered without a join.
    size = models.FloatField(null=True, blank=True)
    code = unconstrained_foreign_key(
        Code, null=True, blank=True, help_text="The code in force, or else the best suggestion."
    )
    description_key = models.BigIntegerField(
        null=True, blank=True, help_text="A hash of the description, without case and spacing."
    )
    opened_at = models.DateTimeField(db_default=Now())
    closed_at = models.DateTimeField(null=True, blank=True)
    referred_at = models.DateTimeField(null=True, blank=True)
    referred_by = unconstrained_foreign_key(settings.AUTH_USER_MODEL, null=True, blank=True)
    referral_note = models.TextField(blank=True, db_default="")

    objects = CaseQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["firm", "scheme"], condition=_IS_OPEN, name="one_open_case_per_firm"
            ),
        ]
        indexes = [
            models.Index(fields=["firm"], name="cases_of_a_firm"),
            models.Index(
                fields=["scheme", "-priority", "id"],
                condition=_IS_OPEN,
                name="open_cases_by_priority",
            ),
            models.Index(
                fields=["scheme", "kind", "-priority", "id"],
                condition=_IS_OPEN,
                name="queue_of_a_kind",
            ),
            models.Index(
                fields=["scheme", "-priority", "id"],
                condition=_IS_OPEN & Q(referred_at__isnull=False),
                name="referred_queue",
            ),
            models.Index(fields=["code"], condition=_IS_OPEN, name="cases_of_a_code"),
            models.Index(fields=["scheme", "opened_at"], condition=_IS_OPEN, name="oldest_cases"),
            models.Index(
                fields=["description_key", "-priority", "id"],
                condition=_IS_OPEN & Q(description_key__isnull=False),
                name="duplicate_cases",
            ),
            models.Index(
                fields=["lease_owner"], condition=Q(lease_owner__isnull=False), name="leased_cases"
            ),
        ]
        permissions = [("decide_referred", "Can decide referred cases")]

    def __str__(self) -> str:
        return f"Case {self.pk}"


class Decision(models.Model):
    """A coder's decision on a firm's code, with a snapshot of the state that they saw."""

    class Outcome(models.TextChoices):
        ACCEPTED = "accepted", "Accepted a suggestion"
        OVERRIDDEN = "overridden", "Chose another code"
        KEPT = "kept", "Kept the recorded code"
        UNCODABLE = "uncodable", "Cannot be coded"

    case = models.ForeignKey(Case, models.PROTECT, null=True, blank=True, related_name="decisions")
    kind = models.CharField(max_length=10, choices=Case.Kind, blank=True, default="")
    primary_decision = models.ForeignKey(
        "self",
        models.PROTECT,
        null=True,
        blank=True,
        related_name="duplicate_decisions",
        help_text="The decision on a duplicate case with which this one was made.",
    )
    firm = models.ForeignKey(Firm, models.PROTECT, related_name="decisions")
    scheme = models.ForeignKey(Scheme, models.PROTECT, related_name="+")
    outcome = models.CharField(max_length=10, choices=Outcome)
    code = models.ForeignKey(Code, models.PROTECT, null=True, blank=True, related_name="+")
    reason = models.TextField(blank=True, default="")
    created_by = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.PROTECT, related_name="decisions"
    )
    created_at = models.DateTimeField(db_default=Now())
    undone_at = models.DateTimeField(null=True, blank=True)
    firm_revision = models.PositiveIntegerField()
    error_probability_at_decision = models.FloatField(
        help_text="The probability, as shown to the coder, that the chosen code is wrong."
    )
    model_version = models.IntegerField(null=True, blank=True)
    snapshot = models.JSONField(default=dict)

    class Meta:
        indexes = [
            models.Index(fields=["created_by", "created_at"], name="decisions_of_a_coder"),
            models.Index(fields=["scheme", "id"], condition=Q(kind="flag"), name="decided_flags"),
        ]

    def __str__(self) -> str:
        return f"Decision {self.pk}"


def _create_code_field(help_text: str) -> models.ForeignKey[Code | None, Code | None]:
    return models.ForeignKey(
        Code,
        models.PROTECT,
        null=True,
        blank=True,
        related_name="+",
        db_index=False,
        help_text=help_text,
    )


class AuditQuerySet(LeaseQuerySet["Audit"]):
    def filter_unanswered(self) -> Self:
        """Keep the audits that still need a coder's answer."""
        return self.filter(answered_at=None)

    def filter_disputed(self) -> Self:
        """Keep the audits with two different answers that no supervisor has settled."""
        return self.filter(answered_at__isnull=False, settled_at=None)


class Audit(LeaseMixin):
    """A randomly drawn firm, its state at the draw, and the code that blind coding gave it."""

    firm = models.ForeignKey(Firm, models.PROTECT, related_name="audits")
    scheme = models.ForeignKey(Scheme, models.PROTECT, related_name="+")
    automatic_only = models.BooleanField(
        default=False, help_text="Drawn among automatic codes, not the whole register."
    )
    coder_count = models.PositiveSmallIntegerField(
        default=1, help_text="The number of answers required."
    )
    drawn_at = models.DateTimeField(db_default=Now())

    code = _create_code_field("In force when drawn.")
    source = models.CharField(max_length=6, choices=CodeSource, blank=True, default="")
    model_version = models.IntegerField(null=True, blank=True, help_text="Of the suggestion.")
    suggested_code = _create_code_field("The best suggestion when drawn.")
    is_auto_codable = models.BooleanField(
        default=False, help_text="The suggestion passed the automatic coding threshold."
    )

    answered_at = models.DateTimeField(null=True, blank=True, help_text="By the last coder.")
    agreed = models.BooleanField(null=True, blank=True, help_text="Empty with one coder.")
    final_code = _create_code_field("Empty once settled: the firm cannot be coded.")
    settled_at = models.DateTimeField(null=True, blank=True)
    settled_by = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.PROTECT, null=True, blank=True, related_name="+"
    )
    # A code above the lowest level is correct if the final code is its descendant.
    is_code_correct = models.BooleanField(null=True, blank=True)
    is_suggestion_correct = models.BooleanField(null=True, blank=True)

    objects = AuditQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["firm", "scheme"],
                condition=Q(settled_at=None),
                name="one_unsettled_audit_per_firm",
            ),
        ]
        indexes = [
            models.Index(fields=["id"], condition=Q(answered_at=None), name="waiting_audits"),
            models.Index(
                fields=["lease_owner"], condition=Q(lease_owner__isnull=False), name="leased_audits"
            ),
            models.Index(fields=["drawn_at"], name="audits_by_time"),
        ]

    def __str__(self) -> str:
        return f"Audit {self.pk}"


class Answer(models.Model):
    """One coder's blind answer to an audit."""

    audit = models.ForeignKey(Audit, models.PROTECT, related_name="answers")
    created_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+")
    code = _create_code_field("Empty: the firm cannot be coded.")
    reason = models.TextField(blank=True, default="")
    created_at = models.DateTimeField(db_default=Now())

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["audit", "created_by"], name="one_answer_per_coder")
        ]

    def __str__(self) -> str:
        return f"Answer {self.pk}"


class ShardedCounter(models.Model):
    """One shard of a counter that triggers on cases and codings maintain.

    A counter's value is the sum of its shards. Each write merges the shards that no other
    transaction has locked, so there are few of them and no writer waits for another.
    """

    scheme = unconstrained_foreign_key(Scheme)
    label = models.TextField(help_text="A kind of case, referred, automatic or by_coder.")
    count = models.BigIntegerField()

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["scheme", "label"], name="counter_shards")]

    def __str__(self) -> str:
        return f"{self.label}: {self.count}"


class FirmName(models.Model):
    """The search index of a firm's name. An index on `Firm` itself would slow every import."""

    firm_id = models.BigIntegerField(primary_key=True)
    words = SearchVectorField()
    # Finds two common words that rarely occur together, without reading either's posting list.
    pairs = ArrayField(models.IntegerField(), help_text="A hash of each pair of word prefixes.")

    class Meta:
        default_permissions = ()
        indexes = [
            GinIndex(fields=["words"], name="firms_by_word", fastupdate=False),
            GinIndex(fields=["pairs"], name="firms_by_pair", fastupdate=False),
        ]

    def __str__(self) -> str:
        return f"Name of firm {self.firm_id}"
