"""A commit's changes to the ledger's sums. They are appended as one row, and the ledger folds them in later."""

from operator import add
from typing import Any

import orjson

from fullstop.common import clock
from fullstop.store.tables.ledger import Call, Delta, Outcome
from fullstop.store.tx import Tx

# In seconds. Every time zone's offset is a whole number of quarter hours, so any local day is made of these.
QUARTER = 900
DIMENSIONS = ("rule_id", "step", "provider", "model", "outcome")
Cells = dict[tuple[Any, ...], list[int]]


def add_sums(sums: Cells, key: tuple[Any, ...], values: list[int]) -> None:
    sums[key] = list(map(add, sums[key], values)) if key in sums else values


def add_peak(peaks: Cells, key: tuple[Any, ...], new: list[int]) -> None:
    """Three sums, then two maxima."""
    old = peaks.get(key)
    peaks[key] = [*map(add, old[:3], new[:3]), *map(max, old[3:], new[3:])] if old else new


def _measures(call: Call) -> list[int]:
    """In the order of `Rollup`'s columns."""
    cost = call.cost or 0
    return [
        1,
        call.input_tokens or 0,
        call.output_tokens or 0,
        call.reasoning_tokens or 0,
        cost,
        0 if call.outcome == Outcome.OK else cost,
        int(call.cost is None),
        call.latency_ms or 0,
    ]


class Deltas:
    def __init__(self) -> None:
        self._sums: Cells = {}
        self._peaks: Cells = {}

    def count(self, call: Call, sign: int) -> None:
        """Count a call in with `sign` 1, or out with -1."""
        second = call.created_at // clock.SECOND
        dimensions = (call.rule_id, call.step, call.provider, call.model, call.outcome)
        values = _measures(call)
        key: tuple[Any, ...] = (second - second % QUARTER, call.labels, *dimensions)
        add_sums(self._sums, key, values if sign > 0 else [-value for value in values])
        # These two outcomes can still change, and a maximum cannot be taken back.
        if sign > 0 and call.outcome not in (Outcome.PENDING, Outcome.UNKNOWN):
            key = (call.created_at // clock.DAY, *dimensions, call.max_tokens or 0, call.items or 0)
            output = call.output_tokens or 0
            add_peak(self._peaks, key, [1, output, call.reasoning_tokens or 0, output, call.created_at])

    def append(self, tx: Tx) -> None:
        if self._sums:
            entries = orjson.dumps([list(self._sums.items()), list(self._peaks.items())]).decode()
            tx.insert([Delta.model_construct(id=clock.new_id(), entries=entries)])
