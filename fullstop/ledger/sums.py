"""What the ledger sums, and the cubes that it keeps the sums in."""

from dataclasses import dataclass, fields
from typing import Any

from sqlalchemy import ARRAY, BigInteger, ColumnElement, any_, cast, column, func, literal, select

from fullstop.store.deltas import DIMENSIONS
from fullstop.store.sql import by_database


@dataclass(slots=True)
class Sums:
    """Money is in the units of `money.py`."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    cost: int = 0
    wasted_cost: int = 0
    unpriced_calls: int = 0
    latency_ms: int = 0
    cache_saving: int = 0
    economy_saving: int = 0


MEASURES = tuple(field.name for field in fields(Sums))
# Smallest first. A question is answered from the first cube that has its dimensions.
CUBES = {
    "total": (),
    "outcome": ("outcome",),
    "rule": ("rule_id",),
    "model": ("provider", "model"),
    "tag": ("step", "outcome"),
    "rule_model": ("rule_id", "provider", "model"),
    "tag_model": ("step", "provider", "model", "outcome"),
    "rule_tag": ("rule_id", "step", "outcome"),
    "full": DIMENSIONS,
}


def total(values: Any) -> ColumnElement[int]:
    """PostgreSQL's own sum of big integers is a decimal."""
    return cast(func.coalesce(func.sum(values), 0), BigInteger)


def among_numbers(number_column: Any, numbers: list[int]) -> ColumnElement[bool]:
    listed = literal(numbers, ARRAY(BigInteger))
    each = select(column("value", BigInteger)).select_from(func.json_each(listed))
    return by_database(postgres=number_column == any_(listed), sqlite=number_column.in_(each))
