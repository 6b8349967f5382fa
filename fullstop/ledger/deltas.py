"""Keeping rollups. A commit appends its changes as one row, and `fold` adds them to the sums later."""

import json
from collections import defaultdict
from itertools import accumulate
from operator import add
from typing import Any

import orjson

from fullstop.common import clock
from fullstop.ledger import periods
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx

DIMENSIONS = ("rule_id", "step", "provider", "model", "outcome")
MEASURES = (
    *("calls", "input_tokens", "output_tokens", "reasoning_tokens"),
    *("cost", "wasted_cost", "unpriced_calls", "latency_ms"),
)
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
_KEY = ("cube", "period", *DIMENSIONS, "label")
_PEAK_KEY = ("day", *DIMENSIONS, "max_tokens", "items")
_PEAK_MEASURES = ("calls", "output_tokens", "reasoning_tokens", "peak", "last_at")
# One fold must not hold the event loop, or SQLite's writer, for long.
_FOLD_ROWS = 500
_FOLD_CHARACTERS = 100_000
Sums = dict[tuple[Any, ...], list[int]]


def _accumulate(sums: Sums, key: tuple[Any, ...], values: list[int]) -> None:
    sums[key] = list(map(add, sums[key], values)) if key in sums else values


def _accumulate_peak(peaks: Sums, key: tuple[Any, ...], new: list[int]) -> None:
    old = peaks.get(key)
    peaks[key] = [*map(add, old[:3], new[:3]), *map(max, old[3:], new[3:])] if old else new


class Deltas:
    def __init__(self) -> None:
        self._sums: Sums = {}
        self._peaks: Sums = {}

    def count(self, call: Row, sign: int) -> None:
        second = call["created_at"] // clock.SECOND
        dimensions = [call[name] for name in DIMENSIONS]
        cost, output, reasoning = call["cost"] or 0, call["output_tokens"] or 0, call["reasoning_tokens"] or 0
        wasted = 0 if call["outcome"] == "ok" else cost
        values = [1, call["input_tokens"] or 0, output, reasoning, cost, wasted, int(call["cost"] is None)]
        values.append(call["latency_ms"] or 0)
        key = (second - second % periods.QUARTER, call["labels"], *dimensions)
        _accumulate(self._sums, key, values if sign > 0 else [-value for value in values])
        # These two outcomes can still change, and a maximum cannot be taken back.
        if call["outcome"] not in ("pending", "unknown"):
            key = (second // periods.DAY, *dimensions, call["max_tokens"] or 0, call["items"] or 0)
            _accumulate_peak(self._peaks, key, [1, output, reasoning, output, call["created_at"]])

    def append(self, tx: Tx) -> None:
        if self._sums:
            entries = orjson.dumps([list(self._sums.items()), list(self._peaks.items())]).decode()
            tx.text_insert("deltas", [{"id": clock.new_id(), "entries": entries}])


def fold(tx: Tx) -> bool:
    """Fold the oldest deltas into the rollups. True if there may be more."""
    tx.serialize("fold")
    oldest = tx.text_run("SELECT id, length(entries) FROM deltas ORDER BY id LIMIT :limit", limit=_FOLD_ROWS)
    sizes = accumulate((row[1] for row in oldest), initial=0)
    ids = [row[0] for row, before in zip(oldest, sizes, strict=False) if before < _FOLD_CHARACTERS]
    taken = (
        tx.text_column("DELETE FROM deltas WHERE id = ANY(:ids) RETURNING entries", ids=ids) if ids else []
    )
    sums: Sums = {}
    peaks: Sums = {}
    for entries in taken:
        new_sums, new_peaks = orjson.loads(entries)
        for key, values in new_sums:
            _accumulate(sums, tuple(key), values)
        for key, values in new_peaks:
            _accumulate_peak(peaks, tuple(key), values)
    cells = {key: values for key, values in _spread(sums).items() if any(values)}
    tx.text_add(
        "rollups", (dict(zip(_KEY + MEASURES, (*key, *row), strict=True)) for key, row in cells.items())
    )
    emptied = (dict(zip(_KEY, key, strict=True)) for key, values in cells.items() if values[0] < 0)
    tx.text_delete("rollups", emptied, "AND calls = 0")
    rows = (dict(zip(_PEAK_KEY + _PEAK_MEASURES, (*key, *row), strict=True)) for key, row in peaks.items())
    tx.text_add("peaks", rows, greatest=("peak", "last_at"))
    return len(ids) < len(oldest) or len(ids) == _FOLD_ROWS


def _spread(sums: Sums) -> Sums:
    """Each sum counts once in every cube, and once in the cube of each of its labels, at every grain."""
    series: Sums = {}
    quarters: dict[int, Sums] = defaultdict(dict)
    for (quarter, labels, *dimensions), values in sums.items():
        _accumulate(series, (quarter, *dimensions), values)
        for name, value in json.loads(labels).items():
            _accumulate(quarters[quarter], (f"label.{name}", *[""] * len(DIMENSIONS), value), values)
    for (quarter, *dimensions), values in series.items():
        for cube, kept in CUBES.items():
            shown = (
                value if name in kept else "" for name, value in zip(DIMENSIONS, dimensions, strict=True)
            )
            _accumulate(quarters[quarter], (cube, *shown, ""), values)
    cells: Sums = {}
    for quarter, found in quarters.items():
        for grain in periods.GRAINS:
            period = periods.period(grain, quarter)
            for (cube, *rest), values in found.items():
                _accumulate(cells, (cube, period, *rest), values)
    return cells
