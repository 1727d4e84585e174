import io
from datetime import date, timedelta

import polars as pl
import pytest
from django.db import connection
from django.utils import timezone

from finbins_web.core.exceptions import InvalidInputError
from finbins_web.jobs.models import Job
from finbins_web.tables import limits
from finbins_web.tables import services as actions
from finbins_web.tables.models import Upload, UploadPart
from finbins_web.tables.services import copy_frame

pytestmark = pytest.mark.django_db


def test_copy_frame_preserves_every_value():
    texts = ["", None, "\\.", 'a "b",\n{c}\\', "NULL"]
    frame = pl.DataFrame(
        {
            "text": texts,
            "texts": [texts, [], None, [None], ["é"]],
            "amounts": [[0.1 + 0.2, None, 1e-300], [], None, [float("inf")], [-0.5]],
            "day": [date(2019, 3, 31), None, None, None, None],
            "order": [True, False, None, None, None],
            "raw": [b"\0\xff", b"", None, None, None],
        }
    )
    columns = 'text text, texts text[], amounts float8[], day date, "order" bool, raw bytea'
    with connection.cursor() as cursor:
        cursor.execute(f"CREATE TEMP TABLE copied ({columns})")
        copy_frame(cursor, "copied", frame)
        cursor.execute("SELECT * FROM copied")
        assert cursor.fetchall() == frame.rows()


def test_store_upload_compresses_and_round_trips(monkeypatch):
    monkeypatch.setattr(actions, "PART_BYTES", 10_000)
    content = b"".join(b"%d,Firm,64191\n" % n for n in range(5000))
    upload = actions.store_upload(file=io.BytesIO(content), name="firms.csv")
    with Upload.objects.get(size=len(content)).write_temporary_file() as path:
        assert path.read_bytes() == content
        assert path.parent.stat().st_mode & 0o077 == 0
    assert not path.exists()
    assert sum(len(part.content) for part in upload.parts.all()) < len(content) / 3
    upload.delete()
    assert not UploadPart.objects.exists()


def test_store_upload_rejects_oversized_file(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", limits.MB)
    with pytest.raises(InvalidInputError, match="big.csv is over the limit of 1 MB"):
        actions.store_upload(file=io.BytesIO(bytes(limits.MB + 1)), name="big.csv")
    assert not Upload.objects.exists()


def test_prune_uploads_keeps_files_of_waiting_jobs():
    for days in (200, 100, 1):
        upload = actions.store_upload(file=io.BytesIO(b"rows"), name=f"{days} days")
        Upload.objects.filter(pk=upload.pk).update(created_at=timezone.now() - timedelta(days))
    job = Job.objects.create(kind="import", created_at=timezone.now() - timedelta(100))
    actions.prune_uploads()
    assert Upload.objects.count() == 2
    job.delete()
    actions.prune_uploads()
    assert UploadPart.objects.get().upload.name == "1 days"
