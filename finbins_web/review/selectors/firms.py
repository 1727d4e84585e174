"""What pages show of one firm: its categories, figures and timeline, and the model's evidence."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from django.contrib.auth.models import User
from django.db.models import Exists, OuterRef, QuerySet
from django.utils.text import capfirst

from classifier.data import SIZE_FIGURE
from finbins_web.features.selectors import FeatureSelection, read_vectors
from finbins_web.register.models import (
    UNDATED,
    Code,
    CodeChange,
    CodeSource,
    Coding,
    Feature,
    Firm,
    Scheme,
)
from finbins_web.review.models import Case, Decision
from finbins_web.review.selectors.audits import get_hidden_firms
from finbins_web.review.state import FirmState
from finbins_web.scoring.models import ModelVersion
from finbins_web.scoring.storage import load_model

if TYPE_CHECKING:
    from classifier.ensemble.model import Predictions
    from classifier.explanation import Explanation, FigureContrast, PermissionContrast


_MAX_PERIODS = 6


@dataclass(frozen=True)
class FigureTable:
    """Each of `rows` has a figure's label and its amount in each of `periods` (None: undated)."""

    periods: list[datetime.date | None]
    rows: list[tuple[str, list[float | None]]]


@dataclass(frozen=True)
class TimelineEvent:
    timestamp: datetime.datetime
    description: str
    actor: str = ""
    detail: str = ""


@dataclass(frozen=True)
class SuggestionEvidence:
    """The live model's explanation of `suggested_code`, in contrast with `recorded_code`."""

    recorded_code: Code | None
    suggested_code: Code
    next_codes: list[Code]
    """The other suggestions, in cyclic order after `suggested_code`."""
    summary: str
    """A sentence about the most important figure."""
    words: list[str]
    figures: list[tuple[str, FigureContrast]]
    permissions: list[PermissionContrast]
    similar_firms: list[tuple[Firm, Code | None, float]]
    """Each with its code and its similarity, from 0 to 1."""
    levels: list[tuple[Code, float]]
    """The most probable code at each level above the suggestions, with its probability."""


def get_categories(firm: Firm, *, blind: bool = False) -> list[tuple[str, str]]:
    """Return (label, value) pairs. `blind` omits the categories that may leak the code."""
    features = _get_features(Feature.Kind.CATEGORY, blind=blind).filter(name__in=firm.categories)
    return [
        (feature.label or capfirst(feature.name.replace("_", " ")), firm.categories[feature.name])
        for feature in features
    ]


def get_figure_table(firm: Firm, *, blind: bool = False) -> FigureTable:
    """Return the latest returns, newest first. `blind` omits the figures that may leak the code."""
    returns = list(firm.returns.filter(superseded_at=None).order_by("-period")[:_MAX_PERIODS])
    columns = [dict(zip(row.figure_ids, row.amounts, strict=True)) for row in returns]
    features = _get_features(Feature.Kind.FIGURE, blind=blind).filter(pk__in=set().union(*columns))
    return FigureTable(
        periods=[None if row.period == UNDATED else row.period for row in returns],
        rows=[
            (str(feature), [column.get(feature.pk) for column in columns])
            for feature in features.order_by("pk")
        ],
    )


def _get_features(kind: Feature.Kind, *, blind: bool) -> QuerySet[Feature]:
    features = Feature.objects.filter(kind=kind)
    return features.filter(exclusion_reason="", always_use=False) if blind else features


def get_code_changes() -> QuerySet[CodeChange]:
    """Return all code changes, newest first, with the relations that `describe_change` reads."""
    return CodeChange.objects.select_related("code", "previous", "scheme").order_by("-pk")


def describe_change(change: CodeChange) -> TimelineEvent:
    """Return `change` as an event for a page."""
    if not change.code:
        is_by_coder = change.source == CodeSource.CODER
        description = "Marked uncodable" if is_by_coder else "Left without a code"
    elif change.code == change.previous:
        description = f"Kept {change.code}"
    else:
        description = f"Coded {change.code}"
    if change.previous and change.previous != change.code:
        description += f" (was {change.previous})"
    if not change.scheme.is_current:
        description += f" in {change.scheme}"
    default_actors: dict[str, str] = {
        CodeSource.MODEL: f"Model {change.model_version or ''}",
        CodeSource.SOURCE: "Source",
    }
    actor = change.created_by_name or default_actors.get(change.source, "")
    return TimelineEvent(change.created_at, description, actor, change.reason)


def get_timeline(firm: Firm) -> list[TimelineEvent]:
    """Return every event of `firm`, newest first."""
    events = [
        *map(describe_change, get_code_changes().filter(firm=firm)),
        *_iter_case_events(firm),
        *_iter_audit_events(firm),
        *_iter_return_events(firm),
        *_iter_suggestion_events(firm),
    ]
    events.sort(key=lambda event: (event.timestamp, event.description), reverse=True)
    return [*events, TimelineEvent(firm.created_at, "Entered the register", firm.client)]


def _iter_case_events(firm: Firm) -> Iterator[TimelineEvent]:
    is_decided = Exists(Decision.objects.filter(case=OuterRef("pk"), undone_at=None))
    cases: QuerySet[Case] = firm.cases.select_related("referred_by")
    for case in cases.annotate(is_decided=is_decided):
        yield TimelineEvent(case.opened_at, f"Case opened: {case.get_kind_display().lower()}")
        if case.referred_at:
            actor, note = str(case.referred_by or ""), case.referral_note
            yield TimelineEvent(case.referred_at, "Referred to a supervisor", actor, note)
        if case.closed_at and not case.is_decided:
            yield TimelineEvent(case.closed_at, "Case lapsed: it needed no decision any more")


def _iter_audit_events(firm: Firm) -> Iterator[TimelineEvent]:
    """Omit unsettled audits, which a second coder may still have to answer blind."""
    for audit in firm.audits.select_related("final_code"):
        if audit.settled_at:
            final_code = audit.final_code or "cannot be coded"
            yield TimelineEvent(audit.settled_at, f"Audited blind: {final_code}")


def _iter_return_events(firm: Firm) -> Iterator[TimelineEvent]:
    seen_periods = set()
    for period, received_at in firm.returns.order_by("pk").values_list("period", "received_at"):
        subject = "Figures" if period == UNDATED else f"Return for {period:%Y-%m-%d}"
        action = "revised" if period in seen_periods else "received"
        yield TimelineEvent(received_at, f"{subject} {action}")
        seen_periods.add(period)


def _iter_suggestion_events(firm: Firm) -> Iterator[TimelineEvent]:
    """Yield the suggestions from which automatic codes were assigned."""
    for snapshot in firm.suggestion_snapshots.all():
        codes = Code.objects.in_bulk(snapshot.code_ids)
        ranking = zip(snapshot.code_ids, snapshot.probabilities, strict=True)
        best, *others = (f"{codes[pk]} ({probability:.1%})" for pk, probability in ranking)
        actor, detail = f"Model {snapshot.version_id}", f"Next: {others[0]}" if others else ""
        yield TimelineEvent(snapshot.scored_at, f"Suggested {best}", actor, detail)


def get_evidence(
    firm: Firm, scheme: Scheme, state: FirmState, user: User, selected_code: str | None = None
) -> SuggestionEvidence | None:
    """Explain the suggestion `selected_code`, by default the best. None if `firm` is unscored."""
    version = ModelVersion.get_live(scheme)
    if not version or not state.suggested_code_ids:
        return None
    codes: dict[Any, Code] = Code.objects.in_bulk([state.code_id, *state.suggested_code_ids])
    recorded_code = None if state.code_source == CodeSource.MODEL else codes.get(state.code_id)
    suggestions = [codes[pk] for pk in state.suggested_code_ids]
    index = next((i for i, code in enumerate(suggestions) if code.code == selected_code), 0)
    recorded, suggested = recorded_code.code if recorded_code else None, suggestions[index].code

    model = load_model(version)
    selection = FeatureSelection.from_names(version.figures, version.categories)
    batch = read_vectors([firm.pk], selection).firms
    explanation = model.explain_prediction(batch, recorded, suggested)
    figures = explanation.figures
    labelled_features = Feature.objects.exclude(label="").values_list("name", "label")
    labels = {SIZE_FIGURE: "Size"} | dict(labelled_features)
    return SuggestionEvidence(
        recorded_code=recorded_code,
        suggested_code=suggestions[index],
        next_codes=suggestions[index + 1 :] + suggestions[:index],
        summary=figures[0].format_sentence(recorded, suggested, labels) if figures else "",
        words=[word for word, _ in explanation.words],
        figures=[(_format_figure_label(figure, labels), figure) for figure in figures],
        permissions=explanation.permissions,
        similar_firms=_get_similar_firms(explanation, scheme, user),
        levels=_get_best_code_per_level(model.predict_with_diagnostics(batch, [recorded]), scheme),
    )


def _format_figure_label(figure: FigureContrast, labels: dict[str, str]) -> str:
    label = labels.get(figure.name, figure.name)
    return f"{label} ÷ {labels.get(figure.total, figure.total)}" if figure.total else label


def _get_similar_firms(
    explanation: Explanation, scheme: Scheme, user: User
) -> list[tuple[Firm, Code | None, float]]:
    similarities = dict(explanation.similar_firms)
    codings = (
        Coding.objects.filter(scheme=scheme, firm__reference__in=similarities)
        .exclude(firm__in=get_hidden_firms(user))
        .select_related("firm", "code")
    )
    rows = [(coding.firm, coding.code, similarities[coding.firm.reference]) for coding in codings]
    return sorted(rows, key=lambda row: -row[2])


def _get_best_code_per_level(predictions: Predictions, scheme: Scheme) -> list[tuple[Code, float]]:
    probabilities = dict(
        zip(predictions.level_codes[0], predictions.level_probabilities[0].tolist(), strict=True)
    )
    coarser_codes = probabilities.keys() - set(predictions.codes[0])
    codes = scheme.codes.filter(code__in=map(str, coarser_codes)).order_by("depth")
    return [(code, probabilities[code.code]) for code in codes]
