"""Choose the options of a new version, and train it in steps that separate workers can run."""

import datetime
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self, TypedDict

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Max

from classifier.data import SIZE_FIGURE
from classifier.exceptions import PretrainedModelError
from classifier.hierarchy import count_digits
from finbins_web.core.exceptions import FinBinsError, InvalidInputError
from finbins_web.features.leakage import exclude_leaky_features, get_usable_features
from finbins_web.features.selectors import (
    FeatureSelection,
    TrainingSet,
    get_snapshot_time,
    read_training_set,
)
from finbins_web.lifecycle.selectors import get_valid_audits
from finbins_web.register.models import CodeChange, CodeSource, Scheme
from finbins_web.register.schemes import build_code_tree, get_scheme_index
from finbins_web.scoring.models import DEFAULT_TARGET_ERROR, ModelVersion
from finbins_web.scoring.storage import ArtifactStore, load_model
from finbins_web.scoring.successors import fit_successor_model

if TYPE_CHECKING:
    from classifier.ensemble.training import TrainingPlan
    from classifier.label_noise import AuditRecord


class OptionChanges(TypedDict, total=False):
    """The options that a caller sets. An absent key is inherited, and None restores the default."""

    target_error: float | None
    level: int | None
    figures: list[str] | None
    totals: list[str] | None


@dataclass(frozen=True)
class TrainingOptions:
    """The options of `RegisterCoder` that users choose, as stored in `ModelVersion.options`."""

    target_error: float = DEFAULT_TARGET_ERROR
    level: int | None = None
    figures: list[str] | None = None
    totals: list[str] | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            target_error=stored.get("target_error") or DEFAULT_TARGET_ERROR,
            level=stored.get("level"),
            figures=stored.get("figures"),
            totals=stored.get("totals"),
        )

    def to_json(self) -> dict[str, Any]:
        stored = {
            "target_error": self.target_error,
            "level": self.level,
            "figures": self.figures,
            "totals": self.totals,
        }
        return {key: value for key, value in stored.items() if value is not None}

    def apply_changes(self, changes: OptionChanges) -> Self:
        return self.from_json({**self.to_json(), **changes})


def resolve_options(scheme: Scheme, changes: OptionChanges) -> tuple[TrainingOptions, list[str]]:
    """Return the options for a new version of `scheme`, and a note on each value dropped.

    They are the live version's with `changes` applied. Until `scheme` has a live version, its
    predecessor's applies. An inherited level that `scheme` lacks, or a figure that is no longer
    usable, is dropped. The values in `changes` never are: training rejects those that do not fit.
    """
    live = _find_live_version(scheme)
    inherited = TrainingOptions.from_json(live.options if live else {})
    applicable = replace(
        inherited,
        target_error=min(inherited.target_error, _get_pending_target_error(live)),
        figures=_filter_usable_terms(inherited.figures),
        totals=_filter_usable_terms(inherited.totals),
    )
    notes = []
    if live and live.scheme != scheme and inherited.level not in (None, *get_levels(scheme)):
        applicable = replace(applicable, level=None)
        if "level" not in changes:
            notes.append(f"The inherited level {inherited.level} is not a level of {scheme}.")
    for key in ("figures", "totals"):
        kept = applicable.to_json().get(key, [])
        dropped = [term for term in inherited.to_json().get(key, []) if term not in kept]
        if dropped and key not in changes:
            notes.append(f"These inherited {key} are no longer usable: {', '.join(dropped)}.")
    return applicable.apply_changes(changes), notes


def get_levels(scheme: Scheme) -> list[int]:
    """Return the digit counts of the trading codes of `scheme`, ascending. Sections have 0."""
    index = get_scheme_index(scheme)
    return sorted({count_digits(code) for code in index.titles.keys() - index.non_trading})


def _find_live_version(scheme: Scheme | None) -> ModelVersion | None:
    if not scheme:
        return None
    return ModelVersion.get_live(scheme) or _find_live_version(scheme.predecessor)


def _get_pending_target_error(live: ModelVersion | None) -> float:
    """Return the target error of the newest version held back since `live` went live, or 1.

    A request for a stricter target must outlast a challenger that failed to meet it.
    """
    waiting = ModelVersion.objects.filter(status=ModelVersion.Status.WAITING).only("options")
    if live:
        waiting = waiting.filter(created_at__gt=live.went_live_at or live.created_at)
    newest = waiting.order_by("pk").last()
    return newest.target_error if newest else 1


def _filter_usable_terms(terms: Sequence[str] | None) -> list[str] | None:
    """Return the figures and ratios of `terms` that models may use, or None if there is none."""
    if not terms:
        return None
    from classifier.figures.preprocessing import split_term

    figure_names = [*get_usable_features().figures.values(), SIZE_FIGURE]
    usable = []
    for term in terms:
        try:
            split_term(term, figure_names)
        except ValueError:
            continue
        usable.append(term)
    return usable or None


def create_version(*, scheme: Scheme, changes: OptionChanges, user: User | None) -> ModelVersion:
    """Create a version in training, which fixes its snapshot time, features and options."""
    exclusion_reasons = exclude_leaky_features(scheme)
    features = get_usable_features()
    options, notes = resolve_options(scheme, changes)
    return ModelVersion.objects.create(
        scheme=scheme,
        as_of=get_snapshot_time(),
        last_code_change_id=CodeChange.objects.aggregate(last=Max("pk", default=0))["last"],
        options=options.to_json(),
        reason=" ".join(notes),
        figures=list(features.figures.values()),
        categories=features.categories,
        exclusion_reasons=exclusion_reasons,
        created_by=user,
    )


def plan_steps(version: ModelVersion) -> list[list[str]]:
    """Return the step names of each estimator stage. Steps of one stage are independent."""
    _, plan = _prepare_training(version.pk, version.as_of)
    return plan.list_stages()


@contextmanager
def _translate_pretrained_errors() -> Iterator[None]:
    """Fail the job at once and with the remedy, instead of retrying the chunk."""
    try:
        yield
    except PretrainedModelError as error:
        raise FinBinsError(str(error)) from error


@_translate_pretrained_errors()
def run_step(*, version: ModelVersion, step: str) -> None:
    """Run one step of `plan_steps`, and store its artifacts."""
    _, plan = _prepare_training(version.pk, version.as_of)
    _store_artifacts(version, plan.run_step(step, ArtifactStore(version.pk)))


@transaction.atomic
@_translate_pretrained_errors()
def assemble_model(*, version: ModelVersion) -> None:
    """Stack and evaluate the fitted models. `version` stays in training until it is compared."""
    data, plan = _prepare_training(version.pk, version.as_of)
    audits = _get_training_audits(version)
    _store_artifacts(version, plan.assemble_model(ArtifactStore(version.pk), audits))
    fit_successor_model(version=version, data=data)
    model = load_model(version)
    version.firm_count = len(data.codes)
    version.settings, version.evaluation = model.settings_, model.evaluation_
    version.save()
    _prepare_training.cache_clear()


def _store_artifacts(version: ModelVersion, artifacts: Mapping[str, bytes]) -> None:
    for name, content in artifacts.items():
        ArtifactStore(version.pk).add_artifact(name, content)


def _get_training_audits(version: ModelVersion) -> list[AuditRecord]:
    """Return the audits of codes from sources and coders.

    A firm audited without such a code is trained on only if it was recoded, so those audits are
    not a random sample.
    """
    from classifier.label_noise import AuditRecord

    audits = get_valid_audits(version).filter(source__in=[CodeSource.SOURCE, CodeSource.CODER])
    rows = audits.values_list("firm__reference", "final_code__code", "code__code")
    return [AuditRecord(*row) for row in rows]


# A worker runs several steps of one version. `as_of` distinguishes ids that a restore reuses.
@lru_cache(maxsize=1)
def _prepare_training(
    version_id: int, as_of: datetime.datetime
) -> tuple[TrainingSet, TrainingPlan]:
    from classifier.ensemble.estimator import RegisterCoder

    version = ModelVersion.objects.get(pk=version_id)
    scheme, options = version.scheme, TrainingOptions.from_json(version.options)
    data = read_training_set(
        scheme, FeatureSelection.from_names(version.figures, version.categories), as_of
    )
    try:
        model = RegisterCoder(
            build_code_tree(scheme),
            language=scheme.language,
            target_error=options.target_error,
            level=options.level,
            figures=options.figures,
            totals=options.totals,
        )
        return data, model.create_training_plan(data.firms, data.codes)
    except ValueError as error:  # The estimator validates the options here.
        raise InvalidInputError(str(error)) from error
