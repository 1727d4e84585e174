"""After a change of scheme, restrict a firm's suggestions to the successors of its old code."""

import datetime
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import polars as pl

from classifier.data import FirmBatch
from finbins_web.core.sql import fetch_rows
from finbins_web.features.selectors import TrainingSet
from finbins_web.register.models import Coding, Scheme
from finbins_web.register.schemes import build_code_tree, get_scheme_index
from finbins_web.register.schemes.correspondence import load_successors
from finbins_web.scoring.models import ModelVersion
from finbins_web.scoring.storage import ArtifactStore

if TYPE_CHECKING:
    from classifier.successors import SuccessorCoder

_ARTIFACT_NAME = "successors"


def fit_successor_model(*, version: ModelVersion, data: TrainingSet) -> None:
    """Store a `SuccessorCoder` for `version` if a code of the previous scheme was split.

    This may set `version.has_pending_splits`, which the caller saves.
    """
    scheme, old_scheme = version.scheme, version.scheme.predecessor
    if not old_scheme:
        return
    successors = load_successors(old_scheme, scheme)
    splits = {code: new_codes for code, new_codes in successors.items() if len(new_codes) > 1}
    if not splits:
        return
    from classifier.successors import SuccessorCoder

    old_code_by_row = {
        row: code
        for row, code in enumerate(_get_old_codes(scheme, data.ids))
        if code and data.codes[row] in splits.get(code, ())
    }
    model = SuccessorCoder(splits, get_scheme_index(old_scheme).titles, scheme.language).fit(
        build_code_tree(scheme),
        data.firms.take_rows(list(old_code_by_row)),
        list(old_code_by_row.values()),
        [data.codes[row] for row in old_code_by_row],
        version.target_error,
    )
    ArtifactStore(version.pk).add_artifact(_ARTIFACT_NAME, model.to_bytes())
    # While many splits are undecided, the training firms are a biased sample of the register, and
    # the error measured on them does not generalize to new firms.
    recoded = Coding.objects.filter(scheme=scheme, code__isnull=False).values("firm")
    split = Coding.objects.filter(scheme=old_scheme, code__code__in=splits, firm__ceased=False)
    if split.exclude(firm__in=recoded).count() > version.target_error * len(data.ids):
        version.has_pending_splits = True


def restrict_to_successors(
    version: ModelVersion, firms: FirmBatch, rows: pl.DataFrame
) -> pl.DataFrame:
    """Return the suggestion `rows` of `firms`, with those of undecided splits replaced."""
    scheme = version.scheme
    model = _load_successor_model(version.pk, version.created_at) if scheme.predecessor_id else None
    if not model:
        return rows
    old_codes = _get_old_codes(scheme, rows["firm_id"].to_list())
    undecided = {
        row: old_code
        for row, (old_code, code_id) in enumerate(
            zip(old_codes, rows["evaluated_code_id"], strict=True)
        )
        if code_id is None and old_code and old_code in model.successors
    }
    if not undecided:
        return rows
    predictions = model.predict(firms.take_rows(list(undecided)), list(undecided.values()))
    id_by_code = get_scheme_index(scheme).ids
    columns = {
        "firm_id": rows["firm_id"].gather(list(undecided)),
        "code_ids": [[id_by_code[code] for code in codes] for codes in predictions.codes],
        "probabilities": predictions.probabilities,
        "confidence": predictions.confidence,
        "is_auto_codable": predictions.is_auto_codable,
    }
    return rows.update(pl.DataFrame(columns, rows.select(list(columns)).schema), on="firm_id")


def _get_old_codes(scheme: Scheme, firm_ids: Sequence[int]) -> list[str | None]:
    """Return each firm's code in the predecessor of `scheme`, in the order of `firm_ids`."""
    rows = fetch_rows(
        """SELECT firm_id, code.code FROM register_coding AS coding
           JOIN register_code AS code ON code.id = code_id
           WHERE coding.scheme_id = %(scheme)s AND firm_id = ANY(%(ids)s::bigint[])""",
        {"scheme": scheme.predecessor_id, "ids": list(firm_ids)},
    )
    return list(map(dict(rows).get, firm_ids))


@lru_cache(maxsize=1)
def _load_successor_model(version_id: int, created_at: datetime.datetime) -> SuccessorCoder | None:
    from classifier.successors import SuccessorCoder

    content = ArtifactStore(version_id).get(_ARTIFACT_NAME)
    return SuccessorCoder.from_bytes(content) if content else None
