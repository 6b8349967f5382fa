"""Admitting runs: one transaction checks the caps and writes each run with its marker."""

import json
from dataclasses import dataclass

from fullstop.common import clock, jsontext
from fullstop.errors import Problem, RunInterruptedError, refusal
from fullstop.limits import budgets, daily_cap
from fullstop.queues import Job
from fullstop.rules.stored import unknown_rule
from fullstop.runs import batch_rows, context, feed, reading
from fullstop.runs.inputs import StoredInputs
from fullstop.runs.next_runs import NextRunChanges, new_marker
from fullstop.runs.reading import RunRecord
from fullstop.runs.request import RunRequest
from fullstop.store import blobs, counters
from fullstop.store.tables.rules import RuleLimits
from fullstop.store.tables.runs import CapPlace, IdempotencyKey, Marker, MarkerState, Run, RunKind, RunStatus
from fullstop.store.tx import Tx
from fullstop.store.unit_of_work import UnitOfWork

IDEMPOTENCY_LIFE = clock.DAY


@dataclass(slots=True)
class Admitted:
    record: RunRecord
    created: bool
    job: Job | None = None  # To be handed to the queue.


class Outdated:
    """The rule has changed since the request was checked against it."""


Answer = Admitted | Problem | Outdated


def admit(tx: Tx, requests: list[RunRequest], global_budget: int | None) -> list[Answer]:
    admission = _Admission(tx, requests, global_budget)
    answers: list[Answer] = []
    for request in requests:
        try:
            answers.append(admission.answer(request))
        except Problem as problem:
            answers.append(problem)
    admission.close()
    successors = {
        request.resumes.id: batch_rows.Given(answer.record.run, answer.created)
        for request, answer in zip(requests, answers, strict=True)
        if request.resumes and isinstance(answer, Admitted)
    }
    batch_rows.follow_resumes(tx, successors)
    return answers


class _Admission:
    def __init__(self, tx: Tx, requests: list[RunRequest], global_budget: int | None) -> None:
        self.tx, self.work, self.global_budget = tx, UnitOfWork(tx), global_budget
        self.now = self.work.now
        # The rule's lock puts racing requests in order, so each sees what the one before it wrote.
        self.rules = tx.fetch(RuleLimits, {r.plan.rule_id for r in requests}, lock=True)
        resumed = [r.resumes.id for r in requests if r.resumes]
        queueing = {rule.id for rule in self.rules.values() if rule.queues_latest}
        self.next = NextRunChanges(self.work, (r.job_id for r in requests if r.rule.id in queueing), resumed)
        self.resumed = {run_id: self.next.locked[run_id] for run_id in resumed}
        self.keys = tx.fetch(IdempotencyKey, (r.idempotency_id for r in requests if r.idempotency_id))
        self.new_keys: dict[str, IdempotencyKey] = {}
        self.markers = tx.fetch(Marker, (r.job_id for r in requests))
        self.records = reading.by_id(tx, self._run_ids(requests))
        for row in self.next.rows.values():
            self.records[row.run_id].run = self.next.locked[row.run_id]
        self._read_counters(requests)

    def _run_ids(self, requests: list[RunRequest]) -> list[str]:
        """Of the runs that may be the answer to a request."""
        ids = [marker.run_id for marker in self.markers.values()] + [key.run_id for key in self.keys.values()]
        ids += [run.resumed_as for run in self.resumed.values() if run.resumed_as]
        ids += [row.run_id for row in self.next.rows.values()]
        ids += [run_id for r in requests if r.answers and (run_id := r.answered_by)]
        return ids + [r.run_id for r in requests if self.tx.replay]

    def _read_counters(self, requests: list[RunRequest]) -> None:
        rules = self.rules.values()
        if any(rule.daily_cap is not None for rule in rules):
            today = {counters.rule_day(rule.id, rule.timezone, self.now) for rule in rules}
            self.work.counters.lock(today | {run.day for run in self.next.locked.values()})
        budgeted = [
            budget for rule in rules for budget in budgets.of_rule(rule, self.global_budget, self.now)
        ]
        labels = {jsontext.dumps(r.labels) for r in requests if r.labels and not r.held}
        self.work.counters.labels.load(labels, lock=False)
        budgeted += [budget for text in labels for budget in self._budgets_of(text)]
        self.work.counters.read([budget.counter_id for budget in budgeted])

    def _budgets_of(self, labels: str) -> list[budgets.Budget]:
        return budgets.of_labels(self.work.counters.labels[labels], self.now)

    def answer(self, request: RunRequest) -> Answer:
        if record := self.records.get(request.run_id):
            has_job = not request.held and not record.wait
            return Admitted(record, True, Job.of(record.run, self.now) if has_job else None)
        if record := self._asked_before(request):
            return Admitted(record, False)
        rule = self.rules.get(request.plan.rule_id)
        if rule is None or rule.deleted:
            raise unknown_rule(request.plan.rule_id)
        if _checked_against(rule) != _checked_against(request.rule):
            return Outdated()
        admitted = self._join(request, rule) or self._reuse(request) or self._create(request, rule)
        if request.resumes:
            self._replace(self.resumed[request.resumes.id], admitted.record.run)
        if request.idempotency_id:
            self.keys[request.idempotency_id] = self.new_keys[request.idempotency_id] = IdempotencyKey(
                id=request.idempotency_id,
                digest=request.inputs_digest,
                run_id=admitted.record.run.id,
                created_at=self.now,
            )
        return admitted

    def _asked_before(self, request: RunRequest) -> RunRecord | None:
        if request.resumes:
            earlier = self.resumed[request.resumes.id]
            if earlier.pruned:
                raise refusal("not_resumable", f"Run {earlier.id} has been pruned, so it cannot be resumed.")
            return self.records[earlier.resumed_as] if earlier.resumed_as else None
        key = self.keys.get(request.idempotency_id or "")
        if key is None or key.created_at < self.now - IDEMPOTENCY_LIFE:
            return None
        if key.digest != request.inputs_digest:
            detail = "This Idempotency-Key was first sent with other inputs. Use a new one for a new request."
            raise refusal("idempotency_key_reused", detail, run_id=key.run_id)
        return self.records[key.run_id]

    def _join(self, request: RunRequest, rule: RuleLimits) -> Admitted | None:
        """None if the rule and key have no live run."""
        marker = self.markers.get(request.job_id)
        live = [self.records[row.run_id] for row in (marker, self.next.rows.get(request.job_id)) if row]
        if not live:
            return None
        if same := next((record for record in live if _asks_for(request, record.run)), None):
            if request.is_newest and same is not live[-1]:
                self._supersede(request.job_id, same.run)
            admitted = Admitted(same, False)
        elif rule.queues_latest and request.is_newest:
            admitted = self._create(request, rule)
        else:
            run = live[0].run
            detail = f"Run {run.id} is generating with other inputs. Wait for it, or send another `key`."
            raise refusal("already_generating", detail, run_id=run.id)
        if marker and marker.state is MarkerState.HELD and not request.held:
            # Someone is waiting for this one now, so it goes ahead of the rest of its batch.
            admitted.job = feed.release_one(self.tx, marker.job_id)
        return admitted

    def _supersede(self, job_id: str, newest: Run) -> None:
        if waiting := self.next.run(job_id):
            self.next.supersede(waiting, newest.id)
            self.records[waiting.id].wait = None

    def _reuse(self, request: RunRequest) -> Admitted | None:
        record = self.records.get(request.answered_by or "") if request.answers else None
        if record is None or record.run.status is not RunStatus.SUCCEEDED:
            return None
        # It may have had more steps, or have been pruned since its answers were found.
        if [step.name for step in record.steps] != [step.name for step in request.plan.steps]:
            return None
        return Admitted(record, False)

    def _create(self, request: RunRequest, rule: RuleLimits) -> Admitted:
        if request.refusal:
            raise request.refusal
        run = new_run(request, counters.rule_day(rule.id, rule.timezone, self.now))
        run.context = context.at_admission(self.tx, request.plan, request.key, request.context)
        # A batch's runs meet the cap and the budgets when their turn comes, and wait if they do not fit.
        if not request.held:
            self._check_limits(request, rule, run)
        if request.resumes:
            blobs.share(self.tx, run.id, request.inputs.blob_ids())
        provider = request.plan.arms[0].provider.name
        self._supersede(run.job_id, run)
        if earlier := self.markers.get(run.job_id):
            record = self.records[run.id] = RunRecord(run, wait=self.next.add(run, provider, earlier.run_id))
            return Admitted(record, True)
        marker = self.markers[run.job_id] = new_marker(run, provider, request.held, self.now)
        self.work.add_run(run, marker)
        record = self.records[run.id] = RunRecord(run)
        return Admitted(record, True, None if request.held else Job.of(run, self.now))

    def _check_limits(self, request: RunRequest, rule: RuleLimits, run: Run) -> None:
        if run.cap_place is CapPlace.RESERVED and rule.daily_cap is not None:
            earlier = self.resumed[request.resumes.id] if request.resumes else None
            freed = bool(earlier and _gives_up_its_place(earlier) and earlier.day == run.day)
            if superseded := self.next.run(run.job_id):
                freed = counters.holds_a_place(superseded) and superseded.day == run.day
            if self.work.counters[run.day].runs - freed >= rule.daily_cap:
                raise refusal("daily_cap", daily_cap.message(rule))
        if request.worst_case is not None:
            for budget in self._budgets_of(run.labels) + budgets.of_rule(rule, self.global_budget, self.now):
                if message := budget.refusal(request.worst_case, self.work.counters[budget.counter_id]):
                    raise refusal(budget.error.code, message)

    def _replace(self, earlier: Run, successor: Run) -> None:
        """Whichever run takes its place, a second resume must find that one."""
        earlier.resumed_as = successor.id
        if _gives_up_its_place(earlier):
            earlier.cap_place = CapPlace.NONE
        self.work.save(earlier)

    def close(self) -> None:
        self.tx.put(self.new_keys.values())
        self.next.write()
        self.work.close()


def _asks_for(request: RunRequest, run: Run) -> bool:
    return run.kind is request.kind and request.inputs.same_as(StoredInputs.of(run), request.plan.defaults)


def _checked_against(rule: RuleLimits) -> tuple[str, int, str]:
    """What preparing a request reads of its rule."""
    return rule.version, rule.reuse_seconds, rule.timezone


def _gives_up_its_place(run: Run) -> bool:
    """An interruption is no fault of the rule's, so the resume takes the run's place under the daily cap."""
    interrupted = run.error is not None and json.loads(run.error)["code"] == RunInterruptedError.code
    return interrupted and counters.holds_a_place(run)


def new_run(request: RunRequest, day: str) -> Run:
    is_probe = request.kind is not RunKind.GENERATE
    # A run whose answers are all there will need a place only if they are pruned before it starts.
    place = CapPlace.WANTED if request.held or request.answers else CapPlace.RESERVED
    return Run(
        id=request.run_id,
        rule_id=request.plan.rule_id,
        key=request.key,
        job_id=request.job_id,
        version=request.plan.version,
        kind=request.kind,
        economy=request.in_economy,
        status=RunStatus.QUEUED,
        labels=jsontext.dumps(request.labels),
        batch_id=request.batch_id,
        resumed_from=request.resumes.id if request.resumes else None,
        webhook=None if is_probe else request.plan.webhook,
        day=day,
        cap_place=CapPlace.NONE if is_probe else place,
        size=len(request.inputs.inline),
        input_size=request.inputs.size,
        reuse_since=request.reuse_since,
        created_at=request.created_at,
        input_blobs=request.inputs.blobs,
        inputs=request.inputs.inline,
    )
