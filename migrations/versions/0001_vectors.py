"""Feature vectors, and the views through which analysts read them."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "vectors",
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
        schema="features",
    )
    # Floats hardly compress, and trying takes longer than writing them.
    op.execute("ALTER TABLE features.vectors SET (toast_tuple_target = 8160)")
    op.execute("""
        CREATE VIEW features.spells AS
        SELECT vectors.*, (
            SELECT min(known_from) FROM features.vectors AS later
            WHERE later.firm_id = vectors.firm_id AND later.revision > vectors.revision
        ) AS known_until
        FROM features.vectors
    """)
    op.execute("""
        CREATE VIEW features.figures AS
        SELECT firm.reference AS firm_id, feature.name AS figure, feature.label, cell.latest,
               coalesce(cell.mean, cell.latest) AS mean, nullif(cell.change, 'NaN') AS change,
               known_from, known_until
        FROM features.spells
        JOIN register_firm AS firm ON firm.id = spells.firm_id
        CROSS JOIN unnest(figure_ids, spells.latest, means, changes)
            AS cell (id, latest, mean, change)
        JOIN register_feature AS feature ON feature.id = cell.id
    """)
    op.execute("""
        CREATE VIEW features.firms AS
        SELECT firm.reference AS firm_id, spells.name, spells.description, spells.categories,
               spells.permissions, spells.size, spells.ceased, known_from, known_until
        FROM features.spells JOIN register_firm AS firm ON firm.id = spells.firm_id
    """)
