"""Admit: one transaction checks the caps and writes each run with its marker."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from fullstop.common import clock, jsontext
from fullstop.errors import Problem
from fullstop.queues import Job, job_id
from fullstop.rules.plan import Plan
from fullstop.store import days, images
from fullstop.store.rules import LIMITS, unknown_rule
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx
from fullstop.store.unit_of_work import UnitOfWork

IDEMPOTENCY_LIFE = clock.DAY


@dataclass(slots=True)
class Request:
    """One request for a run. Its id is made before the write, so that the write can be replayed."""

    plan: Plan
    inputs: dict[str, Any]
    key: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    idempotency_key: str | None = None
    reuse_seconds: int | None = None  # None is the rule's own.
    batch_id: str | None = None
    held: bool = False  # It waits in SQL for its batch's window.
    probe: str | None = None
    resumes: Row | None = None  # The earlier run, with only the outputs to keep.
    # Found before the write, but raised only if a new run is needed.
    refusal: Problem | None = None
    worst_case: int | None = None
    run_id: str = field(default_factory=clock.new_id)
    job_id: str = field(init=False)
    digest: str = field(init=False)
    idempotency_id: str | None = field(init=False)

    def __post_init__(self) -> None:
        self.job_id = job_id(self.plan.rule_id, self.key, probe=bool(self.probe))
        self.digest = self.digest_of(self.inputs)
        self.idempotency_id = self.idempotency_key and jsontext.digest([self.job_id, self.idempotency_key])

    def digest_of(self, inputs: dict[str, Any]) -> str:
        """An input that repeats its default is the same as one left out."""
        defaults = self.plan.defaults
        repeated = {k for k in inputs.keys() & defaults.keys() if jsontext.same(inputs[k], defaults[k])}
        return jsontext.digest([self.job_id, {k: value for k, value in inputs.items() if k not in repeated}])

    def asks_for(self, run: Row) -> bool:
        return run["probe"] == self.probe and self.digest_of(json.loads(run["inputs"])) == self.digest


@dataclass(slots=True)
class Admitted:
    run: Row
    created: bool
    job: Job | None = None  # To be handed to the queue.


class Outdated:
    """The rule has changed since the request was checked against it."""


Answer = Admitted | Problem | Outdated


def admit(tx: Tx, requests: list[Request], global_budget: int | None) -> list[Answer]:
    admission = _Admission(tx, requests, global_budget)
    answers: list[Answer] = []
    for request in requests:
        try:
            answers.append(admission.answer(request))
        except Problem as problem:
            answers.append(problem)
    admission.close()
    return answers


class _Admission:
    def __init__(self, tx: Tx, requests: list[Request], global_budget: int | None) -> None:
        self.tx, self.work, self.now = tx, UnitOfWork(tx), clock.now()
        self.global_budget = global_budget
        # The rule's lock puts racing requests in a line, so each sees what the one before it wrote.
        self.rules = tx.text_fetch("rules", {r.plan.rule_id for r in requests}, LIMITS, lock=True)
        self.resumed = self.work.lock_runs(r.resumes["id"] for r in requests if r.resumes)
        self.earlier = tx.text_fetch("requests", (r.idempotency_id for r in requests if r.idempotency_id))
        self.markers = tx.text_fetch("markers", (r.job_id for r in requests))
        known = [row["run_id"] for row in (*self.markers.values(), *self.earlier.values())]
        known += [run["resumed_as"] for run in self.resumed.values() if run["resumed_as"]]
        self.runs = tx.text_fetch("runs", known + [r.run_id for r in requests if tx.replay])
        self.reusable = self._find_reusable(requests)
        self.new_markers: list[Row] = []
        self.new_requests: list[Row] = []
        rules = self.rules.values()
        today = {days.rule_day(rule["id"], rule["timezone"], self.now) for rule in rules}
        if any(rule["daily_cap"] is not None for rule in rules):
            self.work.days.lock(today)
        self.work.days.peek({b.day for rule in rules for b in days.budgets(rule, global_budget, self.now)})

    def answer(self, request: Request) -> Answer:
        if run := self.runs.get(request.run_id):
            return Admitted(run, True, None if request.held else Job.of(run, self.now))
        if run := self._asked_before(request):
            return Admitted(run, False)
        rule = self.rules.get(request.plan.rule_id)
        if rule is None or rule["deleted"]:
            raise unknown_rule(request.plan.rule_id)
        if rule["version"] != request.plan.version:
            return Outdated()
        admitted = self._join(request) or self._reuse(request, rule) or self._create(request, rule)
        if request.resumes:
            # Whichever run takes its place, a second resume must find that one.
            self.work.change_run(self.resumed[request.resumes["id"]], resumed_as=admitted.run["id"])
        if request.idempotency_id:
            row = {"id": request.idempotency_id, "digest": jsontext.digest(request.inputs)}
            self.earlier[request.idempotency_id] = row = row | {
                "run_id": admitted.run["id"],
                "created_at": self.now,
            }
            self.new_requests.append(row)
        return admitted

    def _asked_before(self, request: Request) -> Row | None:
        if request.resumes:
            return self.runs.get(self.resumed[request.resumes["id"]]["resumed_as"])
        earlier = self.earlier.get(request.idempotency_id or "")
        if earlier is None or earlier["created_at"] < self.now - IDEMPOTENCY_LIFE:
            return None
        if earlier["digest"] != jsontext.digest(request.inputs):
            detail = "This Idempotency-Key was first sent with other inputs. Use a new one for a new request."
            raise Problem(422, "idempotency_key_reused", detail, run_id=earlier["run_id"])
        return self.runs[earlier["run_id"]]

    def _join(self, request: Request) -> Admitted | None:
        if (marker := self.markers.get(request.job_id)) is None:
            return None
        run = self.runs[marker["run_id"]]
        if not request.asks_for(run):
            detail = f"Run {run['id']} is generating with other inputs. Wait for it, or send another `key`."
            raise Problem(409, "already_generating", detail, run_id=run["id"])
        if marker["state"] != "held" or request.held:
            return Admitted(run, False)
        # Someone is waiting for this one now, so it leaves its batch's line.
        sql = "UPDATE markers SET state = 'queued', enqueued_at = :now WHERE job_id = :id AND state = 'held'"
        self.tx.text_run(sql, now=self.now, id=request.job_id)
        return Admitted(run, False, Job.of(run, self.now))

    def _reuse_since(self, request: Request) -> int | None:
        seconds = request.reuse_seconds
        if seconds is None and request.plan.rule_id in self.rules:
            seconds = self.rules[request.plan.rule_id]["reuse_seconds"]
        return self.now - seconds * clock.SECOND if seconds else None

    def _find_reusable(self, requests: list[Request]) -> dict[str, Row]:
        wanted = defaultdict(list)
        for request in requests:
            if self._reuse_since(request) is not None:
                wanted[request.plan.version].append(request.digest)
        sql = (
            "SELECT (SELECT id FROM runs WHERE digest = asked.value AND version = :version"
            f" AND status = 'succeeded' ORDER BY id DESC LIMIT 1) FROM {self.tx.text_each('digests')} AS asked"
        )
        ids = [
            i
            for version, digests in wanted.items()
            for i in self.tx.text_column(sql, version=version, digests=digests)
        ]
        return {run["digest"]: run for run in self.tx.text_fetch("runs", filter(None, ids)).values()}

    def _reuse(self, request: Request, rule: Row) -> Admitted | None:
        run, since = self.reusable.get(request.digest), self._reuse_since(request)
        if run is None or since is None or run["finished_at"] < since:
            return None
        if run["version"] != rule["version"] or not request.asks_for(run):
            return None
        self.runs[run["id"]] = run
        return Admitted(run, False)

    def _create(self, request: Request, rule: Row) -> Admitted:
        if request.refusal:
            raise request.refusal
        day = days.rule_day(rule["id"], rule["timezone"], self.now)
        if (
            not request.probe
            and rule["daily_cap"] is not None
            and self.work.days[day]["runs"] >= rule["daily_cap"]
        ):
            raise Problem(409, "daily_cap", days.cap_message(rule))
        if request.worst_case is not None:
            for budget in days.budgets(rule, self.global_budget, self.now):
                if refusal := budget.refusal(request.worst_case, self.work.days[budget.day]):
                    raise Problem(409, "daily_budget", refusal)
        run = self.runs[request.run_id] = new_run(request, day)
        self.work.add_run(run)
        if request.resumes:
            images.copy(self.tx, request.resumes["id"], run)
        marker = {name: run[name] for name in ("job_id", "rule_id", "key", "batch_id")}
        marker |= {
            "run_id": run["id"],
            "state": "held" if request.held else "queued",
            "enqueued_at": self.now,
        }
        self.markers[request.job_id] = marker
        self.new_markers.append(marker)
        return Admitted(run, True, None if request.held else Job.of(run, self.now))

    def close(self) -> None:
        self.tx.text_insert("markers", self.new_markers)
        self.tx.text_delete("requests", ({"id": row["id"]} for row in self.new_requests))
        self.tx.text_insert("requests", self.new_requests)
        self.work.close()


def new_run(request: Request, day: str) -> Row:
    inputs = jsontext.dumps(request.inputs)
    kept = request.resumes or {"id": None, "outputs": "{}", "images": "{}"}
    return {
        "id": request.run_id,
        "rule_id": request.plan.rule_id,
        "key": request.key,
        "job_id": request.job_id,
        "version": request.plan.version,
        "probe": request.probe,
        "status": "queued",
        "digest": request.digest,
        "labels": jsontext.dumps(request.labels),
        "batch_id": request.batch_id,
        "resumed_from": kept["id"],
        "webhook": None if request.probe else request.plan.webhook,
        "day": day,
        "size": len(inputs) + len(kept["outputs"]),
        "created_at": clock.time_of(request.run_id),
        "images": kept["images"],
        "outputs": kept["outputs"],
        "inputs": inputs,
        **dict.fromkeys(("cost", "unpriced_calls", "billed_calls"), 0),
        **dict.fromkeys(("resumed_as", "claim", "started_at", "finished_at", "error")),
    }
