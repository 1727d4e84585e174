"""Look up the job classes listed in `settings.JOB_CLASSES`.

Classes are imported on first use, so a command that runs no job does not load every app's tasks.
"""

from functools import cache
from typing import Any

from django.conf import settings
from django.utils.module_loading import import_string


def get_job_classes() -> dict[str, Any]:
    """Return each registered `JobDefinition` subclass by its `kind`."""
    return _import_job_classes(tuple(settings.JOB_CLASSES))


@cache
def _import_job_classes(paths: tuple[str, ...]) -> dict[str, Any]:
    return {job_class.kind: job_class for job_class in map(import_string, paths)}
