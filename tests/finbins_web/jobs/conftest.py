import pytest


@pytest.fixture(autouse=True)
def _registered_job_classes(settings):
    from fixtures._job_classes import JOB_CLASSES  # It needs Django set up.

    settings.JOB_CLASSES = [*settings.JOB_CLASSES, *JOB_CLASSES]
