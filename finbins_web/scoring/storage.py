"""Store model artifacts in PostgreSQL, and load models from them."""

import datetime
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING

from finbins_web.core.sql import fetch_binary_rows
from finbins_web.scoring.models import ModelArtifact, ModelVersion

if TYPE_CHECKING:
    from classifier.ensemble.estimator import RegisterCoder


class ArtifactStore(Mapping[str, bytes]):
    """A version's artifacts by name. Each lookup is one query."""

    def __init__(self, version_id: int) -> None:
        self._version_id = version_id

    def __getitem__(self, name: str) -> bytes:
        rows = fetch_binary_rows(
            """SELECT content FROM scoring_modelartifact
               WHERE version_id = %(id)s AND name = %(name)s""",
            {"id": self._version_id, "name": name},
        )
        if not rows:
            raise KeyError(name)
        return rows[0][0]

    def __iter__(self) -> Iterator[str]:
        artifacts = ModelArtifact.objects.filter(version=self._version_id)
        return iter(artifacts.values_list("name", flat=True))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def add_artifact(self, name: str, content: bytes) -> None:
        """Insert an artifact unless `name` exists: several steps produce the same word vectors."""
        fetch_binary_rows(
            """INSERT INTO scoring_modelartifact (version_id, name, content)
               VALUES (%(id)s, %(name)s, %(content)b) ON CONFLICT DO NOTHING RETURNING id""",
            {"id": self._version_id, "name": name, "content": content},
        )


def load_model(version: ModelVersion) -> RegisterCoder:
    """Return the model of `version`, cached in this process. Its artifacts load lazily."""
    return _load_cached_model(version.pk, version.created_at)


# Holds the live model and a challenger. `created_at` distinguishes ids that a restore reuses.
@lru_cache(maxsize=2)
def _load_cached_model(version_id: int, created_at: datetime.datetime) -> RegisterCoder:
    from classifier.ensemble.estimator import RegisterCoder

    return RegisterCoder.from_parts(ArtifactStore(version_id))
