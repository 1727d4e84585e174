"""Create and label figures and categories. Their names are case-insensitive."""

import re
from collections.abc import Sequence

from finbins_web.core.exceptions import InvalidInputError
from finbins_web.register.models import Feature

MAX_FEATURES = 5000
MAX_FEATURE_NAME_LENGTH = 200
# The kind of a question that has a label but no answer yet, from which to infer its real kind.
_UNKNOWN_KIND = ""


def normalize_feature_name(name: str) -> str:
    """Return the `Feature.key` of `name`."""
    return " ".join(name.casefold().split())


def get_feature_kinds() -> dict[str, str]:
    """Return each stored feature's kind by name, so that later files are read like earlier ones."""
    features = Feature.objects.exclude(kind=_UNKNOWN_KIND).order_by("pk")
    return dict(features.values_list("name", "kind"))


def get_or_create_features(kind: Feature.Kind, names: Sequence[str]) -> list[Feature]:
    """Return the feature for each of `names`. A new one takes any label that was given earlier."""
    keys = [normalize_feature_name(name) for name in names]
    if not keys:
        return []
    matching = Feature.objects.filter(kind=kind, key__in=keys)
    features = {feature.key: feature for feature in matching}
    new_names = {key: name for key, name in zip(keys, names, strict=True) if key not in features}
    if new_names:
        _check_limits(list(new_names.values()))
        unanswered = {
            _get_question_key(f.key): f for f in Feature.objects.filter(kind=_UNKNOWN_KIND)
        }
        placeholders = {
            key: f for key in new_names if (f := unanswered.get(_get_question_key(key)))
        }
        labels = {key: placeholder.label for key, placeholder in placeholders.items()}
        Feature.objects.bulk_create(
            [
                Feature(kind=kind, key=key, name=name, label=labels.get(key, ""))
                for key, name in sorted(new_names.items())
            ],
            ignore_conflicts=True,
        )
        Feature.objects.filter(pk__in=[feature.pk for feature in placeholders.values()]).delete()
        features = {feature.key: feature for feature in matching.all()}
    return [features[key] for key in keys]


def label_features(labels: Sequence[tuple[str, str]]) -> None:
    """Store `labels`, pairs of a question's name and its label, even if it has no answer yet."""
    questions: dict[str, tuple[str, str]] = {}
    for name, label in labels:
        question_key = _get_question_key(normalize_feature_name(name))
        first_name, first_label = questions.setdefault(question_key, (name, label))
        if first_label != label:
            raise InvalidInputError(
                f'"{first_name}" and "{name}" are one question, with two labels. Keep one.'
            )
    existing = [f for f in Feature.objects.all() if _get_question_key(f.key) in questions]
    for feature in existing:
        feature.label = questions[_get_question_key(feature.key)][1]
    Feature.objects.bulk_update(existing, ["label"], batch_size=500)
    new_keys = questions.keys() - {_get_question_key(feature.key) for feature in existing}
    if new_questions := [questions[key] for key in sorted(new_keys)]:
        _check_limits([name for name, _ in new_questions])
        Feature.objects.bulk_create(
            Feature(kind=_UNKNOWN_KIND, key=normalize_feature_name(name), name=name, label=label)
            for name, label in new_questions
        )


def _get_question_key(feature_key: str) -> str:
    """Return one key for q0012, 0012, and a spreadsheet's 12 or 12.0."""
    match = re.fullmatch(r"q?0*(\d+)(\.0)?", feature_key)
    return match[1] if match else feature_key


def _check_limits(new_names: Sequence[str]) -> None:
    longest_name = max(new_names, key=len)
    if len(longest_name) > MAX_FEATURE_NAME_LENGTH:
        raise InvalidInputError(
            f'The name "{longest_name[:40]}..." is longer than {MAX_FEATURE_NAME_LENGTH} '
            "characters."
        )
    if Feature.objects.count() + len(new_names) > MAX_FEATURES:
        raise InvalidInputError(
            f"A register holds at most {MAX_FEATURES:,} figures and categories."
        )
