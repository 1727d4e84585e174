"""Store a request's firms, then score them at once or in a job."""

import hashlib
import logging
from dataclasses import dataclass
from functools import partial
from typing import Self

import polars as pl
from django.http import HttpRequest

from finbins_web.api.admission import retry_on_lock_timeout
from finbins_web.api.auth import get_request_token
from finbins_web.api.limits import MAX_BATCH_SIZE, MAX_IDEMPOTENCY_KEY_LENGTH
from finbins_web.api.models import IdempotencyKey, ResultPage
from finbins_web.api.problems import ApiError
from finbins_web.api.results import (
    Annotations,
    FirmResult,
    build_annotations,
    load_annotated_results,
)
from finbins_web.api.tasks import LoadArguments, LoadJob, clear_backlog
from finbins_web.api.validation import ValidatedBatch, get_model_features
from finbins_web.core.locks import AdvisoryLock, acquire_transaction_lock
from finbins_web.core.sql import fetch_rows
from finbins_web.jobs.models import Job
from finbins_web.register.models import Scheme
from finbins_web.register.services.firms import merge_firms
from finbins_web.scoring.models import ModelVersion

_INSERT_BACKLOGS = f"""
    INSERT INTO api_backlog (firm_ids, job_id)
    SELECT array_agg(id), %(job_id)s FROM (
        SELECT id, (row_number() OVER (ORDER BY id) - 1) / {MAX_BATCH_SIZE} AS batch_index
        FROM register_firm WHERE reference = ANY(%(references)s::text[])
    ) AS firm GROUP BY batch_index RETURNING id
"""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RequestFingerprint:
    """What identifies a request when it is retried."""

    client: str
    idempotency_key: str  # Empty if the request has none.
    digest: str  # Of the method, path and body. It is stored, so its input must not change.

    @classmethod
    def from_request(cls, request: HttpRequest, body: bytes) -> Self:
        key = request.headers.get("Idempotency-Key", "").strip().strip('"')
        if len(key) > MAX_IDEMPOTENCY_KEY_LENGTH:
            cause = f"at most {MAX_IDEMPOTENCY_KEY_LENGTH} characters"
            raise ApiError.from_field_errors(("Idempotency-Key", cause))
        digest = hashlib.sha256(f"{request.method} {request.path}\n".encode())
        digest.update(body)
        return cls(get_request_token(request).name, key, digest.hexdigest())


def submit_batch(
    *, batch: ValidatedBatch, scheme: Scheme, fingerprint: RequestFingerprint
) -> list[FirmResult] | Job:
    """Store the valid rows of `batch`. Return the results, or for a large load the scoring job."""
    outcome = retry_on_lock_timeout(partial(_store_batch, batch, scheme, fingerprint))
    if isinstance(outcome, Job):
        return outcome
    # Read after the commit: a model that goes live later finds these firms by itself.
    version = ModelVersion.get_live(scheme)
    try:
        for backlog_id in outcome:
            retry_on_lock_timeout(
                partial(clear_backlog, backlog_id=backlog_id, scheme=scheme, version=version)
            )
    except Exception:
        logger.exception("Firms were stored but not scored. A job will try again.")
    return load_annotated_results(scheme, _annotate_batch(batch, version))


def _store_batch(
    batch: ValidatedBatch, scheme: Scheme, fingerprint: RequestFingerprint
) -> Job | list[int]:
    """Return the job of a large load, or the ids of the backlogs that the caller must score."""
    stored_key, is_first_attempt = _claim_idempotency_key(fingerprint)
    if is_first_attempt and batch.rows.height:
        # Without empty columns, so that a null or an invalid item creates no feature.
        rows = pl.DataFrame([column for column in batch.rows if column.count()])
        # Sorted, so that two requests that share new firms cannot deadlock.
        rows = rows.sort("firm_id", "line").with_columns(line=pl.int_range(pl.len()))
        client = fingerprint.client
        merge_firms([rows], scheme=scheme, reason=f"Sent by {client}", client=client)
    if len(batch.items) <= MAX_BATCH_SIZE:
        return _create_backlogs(batch, job=None)
    job = (stored_key and stored_key.job) or _enqueue_load(batch, scheme, fingerprint)
    if stored_key:
        stored_key.job = job
        stored_key.save(update_fields=["job"])
    return job


def _claim_idempotency_key(fingerprint: RequestFingerprint) -> tuple[IdempotencyKey | None, bool]:
    """Return the stored key, and whether the request is new.

    The unique constraint blocks a retry here until the first attempt has committed or failed.
    """
    if not fingerprint.idempotency_key:
        return None, True
    stored_key, created = IdempotencyKey.objects.get_or_create(
        client=fingerprint.client,
        key=fingerprint.idempotency_key,
        defaults={"digest": fingerprint.digest},
    )
    if stored_key.digest != fingerprint.digest:
        raise ApiError.from_field_errors(
            ("Idempotency-Key", "it has been used for another request")
        )
    return stored_key, created


def _enqueue_load(batch: ValidatedBatch, scheme: Scheme, fingerprint: RequestFingerprint) -> Job:
    """Enqueue a `LoadJob`, or reuse the active job of an identical request."""
    acquire_transaction_lock(AdvisoryLock.API_LOAD, scope=fingerprint.digest)
    arguments: LoadArguments = {
        "client": fingerprint.client,
        "digest": fingerprint.digest,
        "sent": len(batch.items),
        "errors": len(batch.errors),
    }
    identity = {"client": arguments["client"], "digest": arguments["digest"]}
    job = Job.objects.active().filter(kind=LoadJob.kind, arguments__contains=identity).first()
    if not job:
        job = LoadJob.enqueue(arguments)
        annotations = _annotate_batch(batch, ModelVersion.get_live(scheme))
        ResultPage.objects.bulk_create(
            ResultPage(job=job, number=number, entries=annotations[start : start + MAX_BATCH_SIZE])
            for number, start in enumerate(range(0, len(annotations), MAX_BATCH_SIZE), 1)
        )
    _create_backlogs(batch, job)
    return job


def _annotate_batch(batch: ValidatedBatch, version: ModelVersion | None) -> Annotations:
    return build_annotations(batch, get_model_features(version) if version else None)


def _create_backlogs(batch: ValidatedBatch, job: Job | None) -> list[int]:
    parameters = {"references": batch.rows["firm_id"].to_list(), "job_id": job and job.pk}
    return [backlog_id for (backlog_id,) in fetch_rows(_INSERT_BACKLOGS, parameters)]
