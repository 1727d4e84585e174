"""Files stored in PostgreSQL, since the web process and the workers share no disk."""

from collections.abc import Iterator
from compression import zstd
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from django.db import models


class Upload(models.Model):
    name = models.CharField(max_length=255)
    size = models.PositiveBigIntegerField(default=0)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.name

    @contextmanager
    def write_temporary_file(self) -> Iterator[Path]:
        """Write the file to a private directory, which is deleted after the `with` block."""
        with TemporaryDirectory(prefix="finbins-upload-") as directory:
            path = Path(directory) / "upload"
            with path.open("wb") as file:
                file.writelines(self.iter_chunks())
            yield path

    def iter_chunks(self) -> Iterator[bytes]:
        """Yield the file's content, one decompressed part at a time."""
        contents = self.parts.values_list("content", flat=True)
        for number in self.parts.order_by("number").values_list("number", flat=True):
            yield zstd.decompress(contents.get(number=number))


class UploadPart(models.Model):
    upload = models.ForeignKey(Upload, models.CASCADE, related_name="parts", db_index=False)
    number = models.PositiveIntegerField()
    content = models.BinaryField(help_text="One Zstandard frame.")

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["upload", "number"], name="one_part_per_number"),
        ]

    def __str__(self) -> str:
        return f"Part {self.number} of upload {self.upload_id}"
