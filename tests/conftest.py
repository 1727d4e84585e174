"""Loads each module in tests/fixtures as a plugin, and Django unless only classifier is tested."""

import os
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
sys.path.insert(0, str(TESTS))
pytest_plugins = [f"fixtures.{path.stem}" for path in sorted(TESTS.glob("fixtures/[!_]*.py"))]


def isolate_environment():
    """Keep the tests away from the developer's own installation."""
    for name in [name for name in os.environ if name.startswith("FINBINS_")]:
        if name not in ("FINBINS_CACHE", "FINBINS_CONDA_CHANNEL", "FINBINS_SERVER_USER"):
            del os.environ[name]
    os.environ["FINBINS_HOME"] = os.devnull
    os.environ["FINBINS_SECRET_KEY"] = os.urandom(32).hex()


def pytest_configure(config):
    # An xdist worker inherits the environment, and may have loaded the settings from it already.
    if not hasattr(config, "workerinput"):
        isolate_environment()
    targets = [Path(target.partition("::")[0]).resolve() for target in config.args]
    if not all(target.is_relative_to(TESTS / "classifier") for target in targets):
        import django

        os.environ["DJANGO_SETTINGS_MODULE"] = "finbins_web.settings"
        django.setup()


@pytest.fixture(scope="session")
def shared():
    """The directory of real data beside the checkout."""
    directory = TESTS.parents[1] / "shared"
    if not (directory / "data").is_dir():
        pytest.skip("There is no ../shared directory of real data.")
    return directory
