"""A batch's brake: it starts narrow, widens with each success, and pauses when going on would waste money."""

from collections import Counter
from collections.abc import Mapping

from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx

FIRST_WIDTH = 4
RELEASED: Row = {"paused": None, "recent": "", "width": FIRST_WIDTH}
_FEWEST_JUDGED = 16
_MOST_JUDGED = 50


def apply(tx: Tx, totals: Mapping[str, Counter[str]], ended: list[Row]) -> None:
    batches = tx.text_fetch("batches", totals, lock=True)
    for batch_id, batch in batches.items():
        for name, change in totals[batch_id].items():
            batch[name] += change
    for run in ended:
        if run["batch_id"] in batches and run["status"] != "cancelled":
            _judge(batches[run["batch_id"]], run["error"])
    tx.text_update("batches", batches.values())


def _judge(batch: Row, error: Row | None) -> None:
    if error and error["code"] == "interrupted":
        return  # A lost worker says nothing about the rule.
    recent = batch["recent"] = (batch["recent"] + ("-" if error else "+"))[-_MOST_JUDGED:]
    batch["width"] = max(batch["width"] + (-1 if error else 1), FIRST_WIDTH)
    if error is None or batch["paused"]:
        return
    if error["code"] in ("daily_cap", "daily_budget") or error.get("out_of_credit"):
        batch["paused"] = error["message"]
    elif len(recent) >= _FEWEST_JUDGED and recent.count("-") * 2 > len(recent):
        batch["paused"] = (
            f"{recent.count('-')} of its last {len(recent)} runs failed, the latest as {error['code']}:"
            f" {error['message']}"
        )
