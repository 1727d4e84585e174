"""Write to PostgreSQL with COPY: uploaded files, and data frames."""

import io
from compression import zstd
from datetime import timedelta
from typing import Any, BinaryIO

import polars as pl
from django.db import connection, transaction
from django.db.models import Min
from django.utils import timezone

from finbins_web.jobs.models import Job
from finbins_web.jobs.services import JOB_RETENTION
from finbins_web.tables import limits
from finbins_web.tables.models import Upload, UploadPart

PART_BYTES = 8 * limits.MB


@transaction.atomic
def store_upload(*, file: BinaryIO, name: str) -> Upload:
    """Store `file` from its current position, in compressed parts of `PART_BYTES`."""
    if file.seekable():
        start, end = file.tell(), file.seek(0, 2)
        limits.check_size(name, end - start, limits.MAX_FILE_BYTES)
        file.seek(start)
    printable_name = "".join(c if c.isprintable() else "?" for c in name)
    upload = Upload.objects.create(name=printable_name[-255:])
    # Binary COPY avoids hexadecimal encoding.
    sql = (
        f"COPY {UploadPart._meta.db_table} (upload_id, number, content) FROM STDIN (FORMAT binary)"
    )
    with connection.cursor() as cursor, cursor.copy(sql) as copy:
        copy.set_types(["int8", "int4", "bytea"])
        for number, part in enumerate(iter(lambda: file.read(PART_BYTES), b"")):
            upload.size += len(part)
            limits.check_size(name, upload.size, limits.MAX_FILE_BYTES)
            copy.write_row([upload.pk, number, zstd.compress(part, 1)])
    upload.save(update_fields=["size"])
    return upload


def prune_uploads() -> None:
    """Delete uploads, such as files of bad rows, that are past the retention period of jobs."""
    cutoff = timezone.now() - JOB_RETENTION
    # An installation may have been stopped for months with an import still waiting.
    if waiting_since := Job.objects.active().aggregate(first=Min("created_at"))["first"]:
        cutoff = min(cutoff, waiting_since - timedelta(days=1))
    Upload.objects.filter(created_at__lt=cutoff).delete()


def copy_frame(cursor: Any, table_name: str, frame: pl.DataFrame) -> None:
    """Append `frame` to the columns of `table_name` with the same names. Lists become arrays."""
    if frame.is_empty():
        return
    columns = ", ".join(_quote_identifier(name) for name in frame.columns)
    table = ".".join(_quote_identifier(part) for part in table_name.split("."))
    buffer = io.BytesIO()
    # Quotes distinguish empty text from null, and stop a lone \. from ending the data.
    to_literals(frame).write_csv(buffer, include_header=False, quote_style="non_numeric")
    with cursor.copy(f"COPY {table} ({columns}) FROM STDIN (FORMAT csv)") as copy:
        copy.write(buffer.getbuffer())


def to_literals(frame: pl.DataFrame) -> pl.DataFrame:
    """Convert the list and binary columns of `frame` to PostgreSQL's text input format."""
    return frame.with_columns(
        _to_literal(pl.nth(index), dtype).alias(name)
        for index, (name, dtype) in enumerate(frame.schema.items())
        if dtype == pl.Binary or dtype.is_nested()
    )


def _quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _to_literal(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if dtype == pl.Binary:
        return _wrap_text("\\x", column.bin.encode("hex"), "")
    assert isinstance(dtype, pl.List | pl.Array)
    item = pl.element().cast(pl.String)
    if not dtype.inner.is_numeric():
        item = _wrap_text('"', item.str.replace_many(["\\", '"'], ["\\\\", '\\"']), '"')
    items = column.cast(pl.List(dtype.inner)).list.eval(item.fill_null("NULL"))
    return _wrap_text("{", items.list.join(","), "}")


def _wrap_text(prefix: str, text: pl.Expr, suffix: str) -> pl.Expr:
    return pl.concat_str(pl.lit(prefix), text, pl.lit(suffix))
