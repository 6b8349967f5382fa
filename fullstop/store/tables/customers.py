"""What a product with customers needs: a budget for each."""

from enum import StrEnum
from typing import Annotated

from sqlalchemy import Index

from fullstop.store.tables.base import AS_TEXT, Number, Row, String, StringKey, one_of


class Period(StrEnum):
    DAY = "day"
    MONTH = "month"


class LabelBudget(Row):
    """A budget for one value of a label, or for each. Another period or zone is another row, with new counters."""

    id: StringKey
    scope: String  # As label=value.
    amount: Number
    period: Annotated[Period, AS_TEXT]
    timezone: String
    in_force: bool = False  # True once its counters include what was spent before it was set.


class LabelBudgets(LabelBudget, table=True):
    __tablename__ = "label_budgets"
    __table_args__ = (Index("label_budgets_of_scope", "scope"), one_of("label_budgets", "period", Period))
