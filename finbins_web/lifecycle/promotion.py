"""Decide which version is live, and whether it codes automatically."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from django.db import transaction
from django.db.models.functions import Now
from numpy.typing import NDArray

from classifier.exceptions import ModelLoadError
from finbins_web.core.exceptions import ConflictError
from finbins_web.features.selectors import FeatureSelection, read_training_set, read_vectors
from finbins_web.lifecycle.selectors import get_promotion_denial_reason, get_valid_audits
from finbins_web.register.schemes import get_scheme_index
from finbins_web.scoring.models import ModelVersion
from finbins_web.scoring.services import lock_versions
from finbins_web.scoring.storage import load_model

Status = ModelVersion.Status

MAX_COMPARED_FIRMS = 20_000
# A loss of accuracy blocks a promotion only if it is both significant and this large.
_SIGNIFICANCE_LEVEL, _MIN_ACCURACY_LOSS = 0.01, 0.005

logger = logging.getLogger("finbins_web.scoring.promotion")  # The name in docs/models.md.


@transaction.atomic
def set_live_version(*, version: ModelVersion) -> None:
    """Make `version` live, and retire the outgoing one. The caller enqueues the rescoring."""
    lock_versions()
    version.refresh_from_db()
    if denial_reason := get_promotion_denial_reason(version):
        raise ConflictError(denial_reason)
    if outgoing := ModelVersion.get_live(version.scheme):
        _update_version(outgoing, status=Status.RETIRED)
        if outgoing.is_stop_persistent:
            reason = outgoing.stop_reason
            _update_version(
                version, codes_automatically=False, stop_reason=reason, is_stop_persistent=True
            )
            _update_version(
                outgoing, codes_automatically=True, stop_reason="", is_stop_persistent=False
            )
    _update_version(version, status=Status.LIVE, went_live_at=Now(), automatic_since=Now())
    logger.info("model_promoted", extra={"version": version.pk})


@transaction.atomic
def stop_automatic_coding(*, version: ModelVersion, reason: str, persistent: bool = False) -> None:
    """Stop `version` assigning codes, from the commit on. A `persistent` stop binds later ones."""
    _lock_and_require_live(version)
    if persistent or version.codes_automatically:
        _update_version(
            version, codes_automatically=False, stop_reason=reason, is_stop_persistent=persistent
        )
        logger.info("automatic_coding_stopped", extra={"version": version.pk})


@transaction.atomic
def enable_automatic_coding(*, version: ModelVersion) -> None:
    """Undo a stop. Audits drawn before it no longer count against the target error."""
    _lock_and_require_live(version)
    if version.codes_automatically:
        raise ConflictError("Automatic coding is not stopped.")
    _update_version(
        version,
        codes_automatically=True,
        stop_reason="",
        is_stop_persistent=False,
        automatic_since=Now(),
    )
    logger.info("automatic_coding_restarted", extra={"version": version.pk})


def _lock_and_require_live(version: ModelVersion) -> None:
    lock_versions()
    version.refresh_from_db()
    if not version.is_live:
        raise ConflictError(f"{version} is not live.")


def _update_version(version: ModelVersion, **fields: Any) -> None:
    ModelVersion.objects.filter(pk=version.pk).update(**fields)
    version.refresh_from_db(fields=list(fields))


class _HeldOutPredictions(NamedTuple):
    """Predictions for firms, each from the fold model that was not trained on the firm."""

    true_paths: list[tuple[str, ...]]
    """Each true code and its ancestors, from the top down to the model's level."""
    level_codes: NDArray[Any]
    top_codes: NDArray[Any]
    is_auto_codable: NDArray[np.bool_]


@transaction.atomic
def evaluate_challenger(*, version: ModelVersion, hold_reason: str = "") -> None:
    """Make a trained `version` live or leave it waiting, and append why to `version.reason`.

    With a `hold_reason`, it waits for a manual promotion however well it performs.
    """
    live = ModelVersion.get_live(version.scheme)
    verdict, blocking_reasons = "", []
    if not version.scheme.is_current:
        blocking_reasons = [f"The register has since left {version.scheme}."]
    elif live:
        audited_codes = dict(get_valid_audits(version).values_list("firm", "final_code__code"))
        version.comparison = _compare_versions(version, live, audited_codes)
        verdict, is_worse = _test_comparison(version.comparison)
        blocking_reasons = [verdict] * is_worse + _find_missed_targets(version, audited_codes)
    is_held = bool(hold_reason or blocking_reasons)
    sentences = [version.reason, hold_reason, *(blocking_reasons or [verdict])]
    if is_held and version.scheme.is_current:
        sentences.append(f"To use it all the same: finbins models promote {version.pk}")
    version.reason = " ".join(filter(None, sentences))
    version.status = Status.WAITING
    version.save(update_fields=["status", "comparison", "reason"])
    if is_held:
        logger.info("model_held_back", extra={"version": version.pk})
    else:
        set_live_version(version=version)


def _predict_held_out(
    version: ModelVersion, challenger: ModelVersion, true_codes: Mapping[int, str]
) -> _HeldOutPredictions:
    """Predict with `version` on the snapshot of `challenger`, without the features it excluded."""
    figures, categories = (
        set(names) - challenger.exclusion_reasons.keys()
        for names in (version.figures, version.categories)
    )
    vectors = read_vectors(
        list(true_codes), FeatureSelection.from_names(figures, categories), challenger.as_of
    )
    model = load_model(version)
    predictions = model.predict_with_diagnostics(vectors.firms, [None] * len(vectors.ids))
    tree, classes = get_scheme_index(challenger.scheme).tree, set(model.classes_)
    true_paths = []
    for firm_id in vectors.ids:
        path = tree.get_path(true_codes[firm_id])
        depth = next((depth for depth, code in enumerate(path, 1) if code in classes), len(path))
        true_paths.append(path[: min(depth, predictions.level_codes.shape[1])])
    return _HeldOutPredictions(
        true_paths, predictions.level_codes, predictions.codes[:, 0], predictions.is_auto_codable
    )


def _compare_versions(
    challenger: ModelVersion, live: ModelVersion, audited_codes: Mapping[int, str]
) -> dict[str, Any]:
    """Return `ModelVersion.comparison`: paired counts, at the finest level that both predict."""
    sample = read_training_set(
        challenger.scheme, FeatureSelection({}, []), challenger.as_of, MAX_COMPARED_FIRMS
    )
    true_codes = dict(zip(sample.ids, sample.codes, strict=True)) | dict(audited_codes)
    new = _predict_held_out(challenger, challenger, true_codes)
    try:
        old = _predict_held_out(live, challenger, true_codes)
    except ModelLoadError:  # A corrupt model must not block its replacement.
        logger.exception("model_unreadable", extra={"version": live.pk})
        return {"against": live.pk}
    paths = [min(pair, key=len) for pair in zip(new.true_paths, old.true_paths, strict=True)]
    is_correct, was_correct = (
        np.array(
            [row[len(path) - 1] == path[-1] for row, path in zip(codes, paths, strict=True)], bool
        )
        for codes in (new.level_codes, old.level_codes)
    )
    return {
        "against": live.pk,
        "firms": len(paths),
        "right": int(is_correct.sum()),
        "gained": int((is_correct & ~was_correct).sum()),
        "lost": int((was_correct & ~is_correct).sum()),
        "levels_differ": new.true_paths != old.true_paths,
    }


def _test_comparison(comparison: Mapping[str, Any]) -> tuple[str, bool]:
    """Return a sentence on McNemar's exact test, and whether the challenger is worse."""
    live = f"Model {comparison['against']}"
    if "firms" not in comparison:
        return f"{live} could not be read, so the two were not compared.", False
    firm_count, correct_count = comparison["firms"], comparison["right"]
    gained, lost = comparison["gained"], comparison["lost"]
    if not firm_count:
        return f"There is no coded firm on which to compare it with {live}.", False
    is_large_loss = lost - gained > _MIN_ACCURACY_LOSS * firm_count
    is_worse = is_large_loss and _exceeds_rate(lost, lost + gained, 0.5)
    is_better = _exceeds_rate(gained, lost + gained, 0.5)
    outcome = "worse" if is_worse else "better" if is_better else "no worse, beyond noise,"
    level = ", at the coarser of their levels" if comparison["levels_differ"] else ""
    return (
        f"It is {outcome} than {live}: right on {correct_count / firm_count:.1%} of the same "
        f"{firm_count:,} firms{level}, against {(correct_count - gained + lost) / firm_count:.1%}."
    ), is_worse


def _find_missed_targets(version: ModelVersion, audited_codes: Mapping[int, str]) -> list[str]:
    """Return a sentence for each sample on which automatic codes exceed the target error."""
    automatic = version.evaluation["automatic"]
    coded_count = round(automatic["share"] * automatic["firms"])
    samples = {"held-out": (round((automatic["error"] or 0) * coded_count), coded_count)}
    if audited_codes:
        predictions = _predict_held_out(version, version, audited_codes)
        true_codes = np.array([path[-1] for path in predictions.true_paths], object)
        is_wrong = (predictions.top_codes != true_codes)[predictions.is_auto_codable]
        samples["audited"] = int(is_wrong.sum()), len(is_wrong)
    return [
        f"It misses the error target of {version.target_error * 100:g}%: of the {total:,} {name} "
        f"firms that it would code automatically, {error_count / total:.1%} would be wrong."
        for name, (error_count, total) in samples.items()
        if _exceeds_rate(error_count, total, version.target_error)
    ]


def _exceeds_rate(count: int, total: int, rate: float) -> bool:
    """Run a one-sided exact binomial test of `count` events in `total` trials against `rate`."""
    from scipy.special import bdtrc

    return bool(count and bdtrc(count - 1, total, rate) < _SIGNIFICANCE_LEVEL)
