"""Alembic's entry point. `finbins migrate` runs it, and passes in the connection."""

from alembic import context

from finbins_web.features.tables import metadata

connection = context.config.attributes["connection"]
connection.exec_driver_sql("CREATE SCHEMA IF NOT EXISTS features")
context.configure(connection=connection, target_metadata=metadata, version_table_schema="features")
with context.begin_transaction():
    context.run_migrations()
