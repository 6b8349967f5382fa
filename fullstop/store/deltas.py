"""What follows from a commit's calls and runs: changes to the ledger's sums, and entries in the search index.

The changes are appended as one row, and the ledger folds them in later.
"""

import json
from bisect import bisect_left
from collections import Counter
from operator import add
from typing import Any

import orjson

from fullstop.common import clock
from fullstop.store import search
from fullstop.store.rows import shape_of
from fullstop.store.tables.ledger import Call, Delta, Outcome
from fullstop.store.tables.runs import LIVE, Run
from fullstop.store.tables.sums import SearchEntry
from fullstop.store.tx import Tx

# In seconds. Every time zone's offset is a whole number of quarter hours, so any local day is made of these.
QUARTER = 900
DIMENSIONS = ("rule_id", "step", "provider", "model", "outcome")
# The upper bounds of the latency histogram. They are stored, and the last stands for infinity.
LATENCY_BOUNDS_MS = (
    250,
    500,
    1000,
    2500,
    5000,
    10_000,
    20_000,
    40_000,
    60_000,
    120_000,
    300_000,
    600_000,
    2**62,
)
Cells = dict[tuple[Any, ...], list[int]]


def add_sums(sums: Cells, key: tuple[Any, ...], values: list[int]) -> None:
    sums[key] = list(map(add, sums[key], values)) if key in sums else values


def add_peak(peaks: Cells, key: tuple[Any, ...], new: list[int]) -> None:
    """Three sums, then two maxima."""
    old = peaks.get(key)
    peaks[key] = [*map(add, old[:3], new[:3]), *map(max, old[3:], new[3:])] if old else new


def _measures(call: Call) -> list[int]:
    """In the order of `Measures`."""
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
        call.cache_saving,
        call.economy_saving,
    ]


class Deltas:
    def __init__(self) -> None:
        self._sums: Cells = {}
        self._peaks: Cells = {}
        self._latencies: Cells = {}
        self._runs: Cells = {}
        self._entries: Counter[tuple[int, str]] = Counter()

    def count(self, call: Call, sign: int) -> None:
        """Count a call in with `sign` 1, or out with -1."""
        second = call.created_at // clock.SECOND
        dimensions = (call.rule_id, call.step, call.provider, call.model, call.outcome)
        values = _measures(call)
        key: tuple[Any, ...] = (second - second % QUARTER, *dimensions)
        add_sums(self._sums, key, values if sign > 0 else [-value for value in values])
        # These two outcomes can still change, and a maximum cannot be taken back.
        if sign > 0 and call.outcome not in (Outcome.PENDING, Outcome.UNKNOWN):
            key = (call.created_at // clock.DAY, *dimensions, call.max_tokens or 0, call.items or 0)
            output = call.output_tokens or 0
            add_peak(self._peaks, key, [1, output, call.reasoning_tokens or 0, output, call.created_at])
        if call.latency_ms is not None:
            bound = LATENCY_BOUNDS_MS[bisect_left(LATENCY_BOUNDS_MS, call.latency_ms)]
            key = (call.provider, call.model, call.outcome, bound)
            add_sums(self._latencies, key, [sign, sign * call.latency_ms])
        for term in search.terms_of("calls", call.labels, call.outcome):
            self._entries[term, call.id] += sign

    def count_run(self, run: Run, sign: int) -> None:
        if run.status not in LIVE:
            code = json.loads(run.error)["code"] if run.error else ""
            add_sums(self._runs, (run.rule_id, run.status, code), [sign])
        for term in search.terms_of("runs", run.labels, run.status):
            self._entries[term, run.id] += sign

    def append(self, tx: Tx) -> None:
        if self._sums or self._runs:
            parts = [list(cells.items()) for cells in (self._sums, self._peaks, self._latencies, self._runs)]
            tx.insert([shape_of(Delta).row((clock.new_id(), orjson.dumps(parts).decode()))])
        if self._entries:
            entry = shape_of(SearchEntry).row
            new = (key for key, change in self._entries.items() if change > 0)
            tx.insert_new(entry((term, clock.time_of(row_id))) for term, row_id in new)
