"""Firms' results for the API: the export's columns, suggestions, and the request's annotations."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from finbins_web.api.models import Token
from finbins_web.api.validation import ModelFeatures, ValidatedBatch
from finbins_web.pipeline.selectors import RANKS, get_results
from finbins_web.register.models import Firm, Scheme
from finbins_web.register.schemes import get_scheme_index

type FirmResult = dict[str, Any]
# For each item of a request: its `firm_id`, and its error result, its unknown names or None.
# `ResultPage` stores this as JSON, so the keys must not change.
type Annotations = Sequence[tuple[Any, FirmResult | None]]

_CODE_COLUMNS = [f"code_{rank}" for rank in RANKS]
_PROBABILITY_COLUMNS = [f"probability_{rank}" for rank in RANKS]
_UNKNOWN_NAME_KEYS = {"figures": "unknown_figures", "categories": "unknown_categories"}


def build_annotations(batch: ValidatedBatch, model_features: ModelFeatures | None) -> Annotations:
    """Return the parts of the results that depend on the request, not on the firms' state."""
    annotations: list[Any] = [None] * len(batch.items)
    for field, key in _UNKNOWN_NAME_KEYS.items():
        if unknown_names := batch.feature_names.find_unknown_names(field, model_features):
            for index, item in enumerate(batch.items):
                if index not in batch.errors and item.get(field):
                    names = [name for name in item[field] if name in unknown_names]
                    annotations[index] = (annotations[index] or {}) | {key: names}
    for index, error in batch.errors.items():
        reference = batch.references[index]
        annotations[index] = {"firm_id": reference, "status": "error", "error": error.to_json()}
    return list(zip(batch.references, annotations, strict=True))


def apply_annotations(
    annotations: Annotations, results: Mapping[str, FirmResult]
) -> list[FirmResult]:
    """Return one result per item, in request order. `results` is keyed by `firm_id`."""
    return [
        (annotation if _is_error(annotation) else results[reference] | annotation)
        if annotation
        else results[reference]
        for reference, annotation in annotations
    ]


def serialize_suggestions(
    codes: Iterable[str | None], probabilities: Iterable[float | None], titles: Mapping[str, str]
) -> list[dict[str, Any]]:
    """Pair `codes` with their titles and `probabilities`, skipping None."""
    return [
        {"code": code, "title": titles[code], "probability": probability}
        for code, probability in zip(codes, probabilities, strict=True)
        if code
    ]


def load_results(scheme: Scheme, references: Sequence[str]) -> dict[str, FirmResult]:
    """Return the results of the stored firms among `references`, by `firm_id`."""
    if scheme.origin == Scheme.Origin.OWN:
        scheme.refresh_from_db(fields=["revision"])  # Any client may have just added a code.
    titles = get_scheme_index(scheme).titles
    rows = get_results(scheme, references).to_dicts()
    for row in rows:
        codes, probabilities = map(row.get, _CODE_COLUMNS), map(row.get, _PROBABILITY_COLUMNS)
        row["suggestions"] = serialize_suggestions(codes, probabilities, titles)
    return {row["firm_id"]: row for row in rows}


def load_annotated_results(scheme: Scheme, annotations: Annotations) -> list[FirmResult]:
    """Return the current result of each item of a stored request, in request order."""
    references = [reference for reference, annotation in annotations if not _is_error(annotation)]
    results = load_results(scheme, references)
    for result in results.values():
        result.update(unknown_figures=(), unknown_categories=())
    return apply_annotations(annotations, results)


def redact_results(token: Token, results: list[FirmResult]) -> list[FirmResult]:
    """Without the scope `read`, withhold the results of firms that the client did not add."""
    if "read" in token.scopes:
        return results
    references = [result["firm_id"] for result in results if not _is_error(result)]
    own_firms = Firm.objects.filter(client=token.name, reference__in=references)
    own_references = set(own_firms.values_list("reference", flat=True))
    return [
        result
        if _is_error(result) or result["firm_id"] in own_references
        else {"firm_id": result["firm_id"], "status": "stored"}
        for result in results
    ]


def _is_error(result: FirmResult | None) -> bool:
    return result is not None and "error" in result
