"""Budgets by label."""

import sqlalchemy as sa
from alembic import op

from fullstop.store.tables.base import TEXT

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "label_budgets",
        sa.Column("id", TEXT, primary_key=True),
        sa.Column("scope", TEXT, nullable=False),
        sa.Column("amount", sa.BigInteger, nullable=False),
        sa.Column("period", TEXT, nullable=False),
        sa.Column("timezone", TEXT, nullable=False),
        sa.Column("in_force", sa.Boolean, nullable=False),
        sa.CheckConstraint("period IN ('day', 'month')", name="label_budgets_period_check"),
    )
    op.create_index("label_budgets_of_scope", "label_budgets", ["scope"])
