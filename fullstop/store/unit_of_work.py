"""The books: every change to a run or a usage row goes through here, and the totals follow from it.

A total moves only by the difference between a row as it was locked and as it is written, in the same
transaction. A replayed write finds no difference, so nothing is counted twice.

Locks are taken in one order: rules, runs, gates, days, batches.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from fullstop.common import clock, jsontext
from fullstop.store import brake, days, deltas
from fullstop.store.gates import Gates
from fullstop.store.tables.ledger import Call
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx

LIVE = ("queued", "running")
_RUN_STATE = (
    "id, job_id, status, probe, batch_id, resumed_as, webhook, day, claim, cost, unpriced_calls, billed_calls,"
    " size, started_at"
)


class UnitOfWork:
    def __init__(self, tx: Tx) -> None:
        self.tx = tx
        self.gates = Gates(tx)
        self.days = days.Days(tx)
        self._new_runs: list[Row] = []
        self._changes: dict[str, Row] = defaultdict(dict)
        self._opened: list[Row] = []
        self._settled: list[Row] = []
        self._ended: list[Row] = []
        self._deltas = deltas.Deltas()
        self._batches: dict[str, Counter[str]] = defaultdict(Counter)

    def lock_runs(self, ids: Iterable[str], more_columns: str = "") -> dict[str, Row]:
        return self.tx.text_fetch("runs", ids, _RUN_STATE + more_columns, lock=True)

    def add_run(self, run: Row) -> None:
        self._new_runs.append(run)
        self._count_run(run, 1)

    def change_run(self, run: Row, **changes: Any) -> None:
        self._count_run(run, -1)
        run |= changes
        self._count_run(run, 1)
        self._changes[run["id"]] |= changes

    def end_run(self, run: Row, status: str, error: Row | None) -> None:
        """Result or error, the marker's removal and the webhook all land in this one commit."""
        self.change_run(run, status=status, error=error and jsontext.dumps(error), finished_at=clock.now())
        self._ended.append(run | {"error": error})

    def open_call(self, call: Row) -> None:
        self._opened.append(call)
        self._count_call(call, 1)

    def settle_call(self, run: Row, call: Row, changes: Row) -> None:
        settled = call | changes
        self._settled.append({"id": call["id"]} | changes)
        self._count_call(call, -1)
        self._count_call(settled, 1)
        if call["gated"] and call["outcome"] == "pending":
            self.gates.give_back(call["provider"])
        before, after = _run_totals(call), _run_totals(settled)
        self.change_run(run, **{name: run[name] + after[name] - before[name] for name in after})

    def abandon(self, runs: Collection[Row], status: str, error: Row) -> None:
        """End runs without their worker. A call in flight becomes `unknown` until that worker knows better."""
        by_id = {run["id"]: run for run in runs}
        steps = {}
        sql = "SELECT * FROM calls WHERE run_id = ANY(:ids) AND outcome = 'pending'"
        for call in self.tx.text_rows(sql, ids=list(by_id)):
            self.settle_call(by_id[call["run_id"]], call, {"outcome": "unknown", "message": error["message"]})
            steps[call["run_id"]] = {name: call[name] for name in ("step", "provider", "model", "max_tokens")}
        for run in runs:
            self.end_run(run, status, error | steps.get(run["id"], {}))

    def _count_run(self, run: Row, sign: int) -> None:
        self.days.count_run(run, sign)
        if run["batch_id"]:
            totals = self._batches[run["batch_id"]]
            totals["cost"] += sign * run["cost"]
            totals["unpriced_calls"] += sign * run["unpriced_calls"]
            # A resumed run's place in its batch goes to its successor.
            totals[run["status"]] += 0 if run["resumed_as"] else sign

    def _count_call(self, call: Row, sign: int) -> None:
        self.days.count_call(call, sign)
        self._deltas.count(Call.model_construct(**call), sign)

    def close(self) -> None:
        tx = self.tx
        tx.text_insert("runs", self._new_runs)
        tx.text_update("runs", ({"id": run_id} | changes for run_id, changes in self._changes.items()))
        tx.text_insert("calls", self._opened)
        tx.text_update("calls", self._settled)
        tx.text_delete("markers", ({"job_id": run["job_id"]} for run in self._ended))
        due = {"attempts": 0, "due_at": clock.now()}
        tx.text_insert("deliveries", ({"run_id": run["id"]} | due for run in self._ended if run["webhook"]))
        self._deltas.append(tx)
        # The rows that all workers share come last, so that their locks are held for the shortest time.
        self.gates.close()
        self.days.close()
        brake.apply(tx, self._batches, self._ended)


def _run_totals(call: Row) -> dict[str, int]:
    counted = call["outcome"] != "pending"
    turned_away = (
        call["cost"] == 0 and call["outcome"] in ("error", "rate_limited") and not call["output_tokens"]
    )
    return {
        "cost": call["cost"] or 0,
        "unpriced_calls": int(counted and call["cost"] is None),
        "billed_calls": int(counted and not turned_away),
    }
