"""Bring the feature store's schema up to date with Alembic."""

from pathlib import Path

import psycopg
from alembic import command
from alembic.config import Config
from django.db import connections
from sqlalchemy import Engine, NullPool, create_engine

# A wheel ships the revisions inside this package; a checkout keeps them at its root.
_PACKAGED = Path(__file__).parent / "alembic"
REVISIONS = _PACKAGED if _PACKAGED.exists() else Path(__file__).parents[2] / "migrations"


def create_sqlalchemy_engine(using: str = "default") -> Engine:
    """Return an engine that opens separate connections to Django's database alias `using`."""
    parameters = connections[using].get_connection_params()
    parameters.pop("cursor_factory")
    return create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(**parameters), poolclass=NullPool
    )


def upgrade_schema(using: str) -> None:
    """Apply all Alembic revisions to Django's database alias `using`."""
    with create_sqlalchemy_engine(using).begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(REVISIONS).replace("%", "%%"))
        command.upgrade(config, "head")
