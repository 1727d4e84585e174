"""Exclude features that leak the code, since a model trained on one finds no wrong code."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from django.db import transaction

from finbins_web.core.exceptions import InvalidInputError
from finbins_web.core.sql import fetch_rows
from finbins_web.features.selectors import FeatureSelection, read_training_set
from finbins_web.register.models import Feature, Scheme
from finbins_web.register.schemes import build_code_tree
from finbins_web.register.services.features import normalize_feature_name

_SAMPLE_SIZE = 20_000
_LATEST_FORMS_SQL = """
    SELECT DISTINCT ON (firm_id) firm_id, form FROM register_surveyreturn
    WHERE firm_id = ANY(%(ids)s::bigint[]) AND superseded_at IS NULL AND form <> ''
    ORDER BY firm_id, period DESC
"""


def exclude_leaky_features(scheme: Scheme) -> dict[str, str]:
    """Store each feature's exclusion reason for `scheme`. Return the excluded features' reasons."""
    from classifier.copies import find_copies

    features = list(Feature.objects.order_by("pk"))
    if not features:
        return {}
    sample = read_training_set(
        scheme, FeatureSelection.from_features(features), max_firms=_SAMPLE_SIZE
    )
    # The form type is not a feature, but if it leaks the code, so do the questions that it asks.
    forms = dict(fetch_rows(_LATEST_FORMS_SQL, {"ids": sample.ids}))
    form_category = {"the form sent": [forms.get(firm_id) for firm_id in sample.ids]}
    firms = replace(sample.firms, categories={**sample.firms.categories, **form_category})
    reasons = find_copies(firms, sample.codes, build_code_tree(scheme))
    changed = [f for f in features if f.exclusion_reason != reasons.get(f.name, "")]
    for feature in changed:
        feature.exclusion_reason = reasons.get(feature.name, "")
    Feature.objects.bulk_update(changed, ["exclusion_reason"])
    return get_exclusion_reasons(features)


def get_exclusion_reasons(features: Iterable[Feature]) -> dict[str, str]:
    """Return the reason for each of `features` that is excluded from training, by name."""
    return {f.name: f.exclusion_reason for f in features if not f.is_used}


def get_usable_features() -> FeatureSelection:
    """Return all features that are not excluded from training."""
    features = Feature.objects.order_by("pk")
    return FeatureSelection.from_features([f for f in features if f.is_used])


@transaction.atomic
def force_features(*, names: Sequence[str]) -> None:
    """Keep the features called `names` in training, even if they appear to leak the code."""
    for name in names:
        if not Feature.objects.filter(key=normalize_feature_name(name)).update(always_use=True):
            raise InvalidInputError(
                f'--use names "{name}", and the register has no such figure or category.'
            )
