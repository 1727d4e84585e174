"""Model versions, and what the live one suggests for each firm."""

from django.conf import settings
from django.contrib.postgres.fields import ArrayField
from django.db import models
from django.db.models import Q

from finbins_web.register.models import Code, Firm, Scheme, unconstrained_foreign_key

AUTH_USER_MODEL = settings.AUTH_USER_MODEL  # `ModelVersion.settings` shadows the name.
DEFAULT_TARGET_ERROR = 0.05


class ModelVersion(models.Model):
    """One training: its data snapshot, options, evaluation and lifecycle state."""

    class Status(models.TextChoices):
        TRAINING = "training"
        WAITING = "waiting"
        LIVE = "live"
        RETIRED = "retired"

    id = models.AutoField(primary_key=True)
    scheme = models.ForeignKey(Scheme, models.PROTECT, related_name="versions")
    status = models.CharField(max_length=10, choices=Status, default=Status.TRAINING)
    as_of = models.DateTimeField("data as of")
    firm_count = models.PositiveIntegerField("firms learned from", default=0)
    options = models.JSONField(default=dict, help_text="The training options.")
    settings = models.JSONField(default=dict, help_text="Options and tuned hyperparameters.")
    figures = ArrayField(models.TextField(), default=list)
    categories = ArrayField(models.TextField(), default=list)
    exclusion_reasons = models.JSONField(
        default=dict, help_text="Features not used, with the reasons."
    )
    evaluation = models.JSONField(default=dict)
    comparison = models.JSONField(default=dict, help_text="With the version that was then live.")
    reason = models.TextField(blank=True, default="", help_text="Why it went live, or waits.")
    flag_calibration = models.JSONField(
        default=dict, help_text="Fitted to coders' decisions on flags."
    )
    last_code_change_id = models.BigIntegerField(default=0, help_text="The largest id at as_of.")
    went_live_at = models.DateTimeField(null=True, blank=True)
    withdrawn_at = models.DateTimeField(null=True, blank=True)
    pruned = models.BooleanField(default=False, help_text="Only its record is left.")
    codes_automatically = models.BooleanField(default=True)
    automatic_since = models.DateTimeField(
        null=True, blank=True, help_text="When it last went live, or was restarted."
    )
    stop_reason = models.TextField(blank=True, default="")
    is_stop_persistent = models.BooleanField(
        default=False, help_text="A person stopped automatic coding: no new version restarts it."
    )
    has_pending_splits = models.BooleanField(
        default=False, help_text="Trained during a change of scheme: it codes no new firm."
    )
    created_by = models.ForeignKey(
        AUTH_USER_MODEL, models.SET_NULL, null=True, blank=True, related_name="+"
    )
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["scheme"], condition=Q(status="live"), name="one_live_version_per_scheme"
            ),
        ]
        permissions = [("control_automatic", "Can stop, restart and withdraw automatic coding")]

    def __str__(self) -> str:
        return f"Model {self.pk}"

    @property
    def is_live(self) -> bool:
        return self.status == self.Status.LIVE

    @property
    def target_error(self) -> float:
        return self.options.get("target_error", DEFAULT_TARGET_ERROR)

    @property
    def codes_new_firms(self) -> bool:
        return self.codes_automatically and not self.has_pending_splits

    @classmethod
    def get_live(cls, scheme: Scheme | None) -> ModelVersion | None:
        """Return the live version of `scheme`, with its large JSON fields deferred."""
        versions = cls.objects.select_related("scheme").defer("evaluation", "settings")
        return versions.filter(scheme=scheme, status=cls.Status.LIVE).first()


class ModelArtifact(models.Model):
    """A named, serialized component of a model. Training adds them step by step."""

    version = models.ForeignKey(ModelVersion, models.CASCADE, related_name="artifacts")
    name = models.CharField(max_length=200)
    content = models.BinaryField()

    class Meta:
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(fields=["version", "name"], name="one_part_per_name"),
        ]

    def __str__(self) -> str:
        return self.name


class Suggestion(models.Model):
    """The latest predictions for a firm. Rescoring overwrites the row.

    `suspicion` is the probability that `evaluated_code` is wrong.
    """

    pk = models.CompositePrimaryKey("firm_id", "scheme_id")
    firm = unconstrained_foreign_key(Firm, "suggestions")
    scheme = unconstrained_foreign_key(Scheme)
    version = unconstrained_foreign_key(ModelVersion)
    firm_revision = models.PositiveIntegerField()
    evaluated_code = unconstrained_foreign_key(
        Code, null=True, help_text="The code that suspicion refers to."
    )
    code_ids = ArrayField(models.IntegerField())
    probabilities = ArrayField(models.FloatField())
    confidence = models.FloatField()
    is_auto_codable = models.BooleanField(help_text="Confidence reaches the threshold.")
    suspicion = models.FloatField(null=True)
    raw_suspicion = models.FloatField(null=True, help_text="A flag's, before recalibration.")
    flagged = models.BooleanField()
    anomaly = models.BooleanField()
    distance = models.FloatField(
        null=True, help_text="In the scheme, to the best other code: 0 to 1."
    )
    unknown_words = models.FloatField(null=True)
    scored_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"Suggestions of model {self.version_id}"


class SuggestionSnapshot(models.Model):
    """An immutable copy of the suggestion from which an automatic code was assigned."""

    firm = unconstrained_foreign_key(Firm, "suggestion_snapshots")
    version = unconstrained_foreign_key(ModelVersion)
    firm_revision = models.PositiveIntegerField()
    code_ids = ArrayField(models.IntegerField())
    probabilities = ArrayField(models.FloatField())
    scored_at = models.DateTimeField()

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["firm"], name="kept_suggestions_of_a_firm")]

    def __str__(self) -> str:
        return f"Suggestions of model {self.version_id}"


class FirstScoring(models.Model):
    """A firm's first predictions. Monitoring deletes the row when it aggregates the week."""

    pk = models.CompositePrimaryKey("firm_id", "scheme_id")
    firm = unconstrained_foreign_key(Firm)
    scheme = unconstrained_foreign_key(Scheme)
    version = unconstrained_foreign_key(ModelVersion)
    code = unconstrained_foreign_key(Code, help_text="The best suggestion.")
    uncoded = models.BooleanField()
    is_auto_codable = models.BooleanField()
    confidence = models.FloatField()
    unknown_words = models.FloatField(null=True)
    scored_at = models.DateTimeField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"First scoring of firm {self.firm_id}"
