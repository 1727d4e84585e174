"""SQLAlchemy definitions of the feature store's table and the register's columns that it reads."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

metadata = sa.MetaData(schema="features")

# A row for each revision of a firm, never changed once written. `means` and `changes` are null
# for a firm with one return, and a change is NaN for a figure that has only one value.
vectors = sa.Table(
    "vectors",
    metadata,
    sa.Column("firm_id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("revision", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("known_from", sa.DateTime(timezone=True), nullable=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("description", sa.Text, nullable=False),
    sa.Column("categories", JSONB, nullable=False),
    sa.Column("permissions", ARRAY(sa.Text), nullable=False),
    sa.Column("size", sa.Double),
    sa.Column("ceased", sa.Boolean, nullable=False),
    sa.Column("figure_ids", ARRAY(sa.Integer)),
    sa.Column("latest", ARRAY(sa.Double)),
    sa.Column("means", ARRAY(sa.Double)),
    sa.Column("changes", ARRAY(sa.Double)),
)

FIRM_COLUMNS = ("name", "description", "categories", "permissions", "size", "ceased")
FIGURE_COLUMNS = ("figure_ids", "latest", "means", "changes")

firms = sa.table("register_firm", *map(sa.column, ("id", "reference", "revision", *FIRM_COLUMNS)))
returns = sa.table(
    "register_surveyreturn",
    *map(sa.column, ("firm_id", "period", "figure_ids", "amounts", "superseded_at")),
)


def compile_sql(statement: sa.ClauseElement) -> str:
    """Compile `statement` to SQL with named parameters, to run in Django's transaction."""
    return str(statement.compile(dialect=sa.dialects.postgresql.psycopg.dialect()))
