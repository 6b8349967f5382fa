"""What a product with customers needs: a budget for each, and the run that waits with their newest text."""

from enum import StrEnum
from typing import Annotated

from sqlalchemy import Index

from fullstop.store.tables.base import AS_TEXT, Number, OptionalString, Row, String, StringKey, one_of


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


class NextRun(Row):
    """A run that waits for its job's marker. The primary key allows only one."""

    job_id: StringKey
    run_id: String
    rule_id: String
    batch_id: OptionalString
    provider: String  # For its marker.


class NextRuns(NextRun, table=True):
    __tablename__ = "next_runs"
    __table_args__ = (Index("next_runs_of_batch", "batch_id"),)
