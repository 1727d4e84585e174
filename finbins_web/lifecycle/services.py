"""Entry points of the model lifecycle, for commands, views, the API and other apps' jobs."""

import logging

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import F
from django.db.models.functions import Now

from finbins_web.core.exceptions import ConflictError, InvalidInputError
from finbins_web.jobs.models import Job
from finbins_web.lifecycle.models import RetrainingTrigger
from finbins_web.lifecycle.promotion import (
    enable_automatic_coding,
    set_live_version,
    stop_automatic_coding,
)
from finbins_web.lifecycle.selectors import get_rollback_version, require_live_version
from finbins_web.lifecycle.tasks import ScoreJob, TrainArguments, TrainJob, WithdrawJob
from finbins_web.lifecycle.training import OptionChanges
from finbins_web.register.models import Scheme
from finbins_web.register.schemes import select_scheme
from finbins_web.scoring.models import ModelArtifact, ModelVersion
from finbins_web.scoring.services import lock_versions

Status = ModelVersion.Status

MAX_RETIRED_VERSIONS, MAX_WAITING_VERSIONS = 3, 2

logger = logging.getLogger(__name__)


def start_training(
    *,
    options: OptionChanges | None = None,
    hold_reason: str = "",
    user: User | None = None,
    parent: Job | None = None,
) -> Job:
    """Enqueue the training of a new version of the current scheme.

    `options` has only what the caller changes, and `resolve_options` supplies the rest. With a
    `hold_reason`, the version waits for a manual promotion.
    """
    options = options or {}
    if (target_error := options.get("target_error")) is not None and not 0 < target_error < 1:
        raise InvalidInputError(
            f"The target error is a share between 0 and 1, such as 0.05; got {target_error:g}."
        )
    arguments: TrainArguments = {"scheme": select_scheme(name=None).pk, "options": options}
    if hold_reason:
        arguments["held"] = hold_reason
    return TrainJob.enqueue(arguments, user=user, parent=parent)


def start_scoring(*, user: User | None = None, parent: Job | None = None) -> Job:
    """Enqueue the rescoring of the stale firms of the current scheme."""
    return ScoreJob.enqueue(user=user, parent=parent)


def record_retraining_trigger(*, scheme_id: int) -> None:
    """Record that the data changed, so that fewer new codes justify a scheduled training."""
    RetrainingTrigger.objects.create(scheme_id=scheme_id)


@transaction.atomic
def promote_version(*, version: ModelVersion) -> Job:
    """Make `version` live, and return the job that rescores the register with it."""
    set_live_version(version=version)
    return ScoreJob.enqueue({"scheme": version.scheme_id})


@transaction.atomic
def roll_back_version() -> Job:
    """Promote the version that preceded the live one, and return the rescoring job."""
    lock_versions()
    live = require_live_version()
    if not (previous := get_rollback_version(live)):
        raise ConflictError(f"There is no version before {live} to go back to.")
    return promote_version(version=previous)


@transaction.atomic
def restart_automatic_coding(*, version: ModelVersion) -> Job:
    """Undo a stop of `version`, and return the job that rescores the uncoded firms."""
    enable_automatic_coding(version=version)
    return ScoreJob.enqueue({"scheme": version.scheme_id})


@transaction.atomic
def withdraw_version(*, version: ModelVersion, user: User | None = None) -> Job:
    """Return a job that clears the automatic codes of `version`, and stop it assigning more."""
    lock_versions()
    version.refresh_from_db()
    if version.status not in (Status.LIVE, Status.RETIRED):
        raise ConflictError(f"{version} has never been live, so it gave no code.")
    if not version.scheme.is_current:
        raise ConflictError(
            f"{version} is of {version.scheme}, which is not the register's scheme."
        )
    if version.is_live:
        stop_automatic_coding(version=version, reason=f"{version} was withdrawn.")
    ModelVersion.objects.filter(pk=version.pk).update(withdrawn_at=Now())
    logger.info("model_withdrawn", extra={"version": version.pk})
    return WithdrawJob.enqueue({"version": version.pk}, user=user)


@transaction.atomic
def prune_versions() -> dict[str, int]:
    """Delete the artifacts of old versions, and return the counts `pruned` and `deleted`.

    A retired version keeps its row, to which decisions and history refer. A version that never
    went live made no suggestion, so its row is deleted too.
    """
    lock_versions()
    retired_ids: list[int] = []
    unused_ids: list[int] = []
    for scheme in Scheme.objects.all():
        ids = scheme.versions.filter(pruned=False).values_list("pk", flat=True)
        live = ModelVersion.get_live(scheme)
        rollback = get_rollback_version(live) if live else None
        retired = ids.filter(status=Status.RETIRED).order_by(
            F("went_live_at").desc(nulls_last=True), "-pk"
        )
        retired_ids += [
            pk for pk in retired[MAX_RETIRED_VERSIONS:] if not rollback or pk != rollback.pk
        ]
        unused_ids += ids.filter(status=Status.WAITING).order_by("-pk")[MAX_WAITING_VERSIONS:]
    # These remain if a process was killed while it cleaned up after a training.
    unfinished_ids = list(
        ModelVersion.objects.filter(status=Status.TRAINING).values_list("pk", flat=True)
    )
    if not Job.objects.active().filter(kind=TrainJob.kind).exists():
        unused_ids += unfinished_ids
    ModelVersion.objects.filter(pk__in=retired_ids).update(pruned=True)
    ModelVersion.objects.filter(pk__in=unused_ids).delete()
    ModelArtifact.objects.filter(version__pruned=True).delete()
    return {"pruned": len(retired_ids), "deleted": len(unused_ids)}
