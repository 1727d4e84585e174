"""Exceptions that callers of the library may want to catch."""

from collections.abc import Iterator
from contextlib import contextmanager


class ModelLoadError(ValueError):
    """A stored model is corrupt, incomplete, or in a format newer than this release reads.

    Artifacts load lazily, so a prediction can raise it as well as `from_parts` and `from_bytes`.
    """


class PretrainedModelError(RuntimeError):
    """The pretrained text model is unavailable for training. The message gives the remedy."""


class ClusteringError(ValueError):
    """The banks are too few or too similar to cluster. The message gives the cause."""


@contextmanager
def translate_load_errors() -> Iterator[None]:
    """Raise `ModelLoadError` for a missing or malformed entry in stored data.

    Use it, as a decorator or in a `with`, only around code that deserializes.
    """
    try:
        yield
    except ModelLoadError:
        raise
    except KeyError as error:
        raise ModelLoadError(
            f"The stored model is incomplete: {error} is missing. Train again."
        ) from error
    except (IndexError, TypeError, ValueError) as error:
        raise ModelLoadError(f"The stored model is malformed: {error}. Train again.") from error
