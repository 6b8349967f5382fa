"""What the API answers about budgets by label, and about pruning."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Literal


@dataclass
class BudgetUse:
    """The three sums are null for a `*` budget itself, since each value has its own."""

    label: str
    value: str
    usd: Decimal
    period: Literal["day", "month"]
    timezone: str
    spent_usd: Decimal | None
    held_usd: Decimal | None
    left_usd: Decimal | None
    resets_at: datetime
    inherited: bool


@dataclass
class Pruned:
    pruned: int
    cancelled: int
