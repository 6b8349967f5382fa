"""The quick way through a catalogue's rerun: items that repeat their key's latest run.

The same version with the same values for the inputs it reads asks the same of every step, so nothing needs to
be rendered or fingerprinted. Any other item goes the ordinary way, which also finds the answers that outlive an
edit of the rule.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import bindparam, func, select
from sqlalchemy.orm import aliased
from sqlmodel import col

from fullstop.common import clock, jsontext
from fullstop.queues import job_id
from fullstop.rules.plan import Plan
from fullstop.rules.schema import Generate
from fullstop.runs.inputs import NO_BLOBS
from fullstop.store.sql import among_results, each
from fullstop.store.tables.runs import Runs, RunStatus, Steps
from fullstop.store.tx import Tx

_JOB = each("jobs")
_ANY_RUN = aliased(Runs)
_LATEST_ID = select(func.max(_ANY_RUN.id)).where(col(_ANY_RUN.job_id) == _JOB).scalar_subquery()
_OLDEST_ANSWER = select(func.min(Steps.answered_at)).where(col(Steps.run_id) == Runs.id).scalar_subquery()
_LATEST_SUCCESSES = select(col(Runs.key), col(Runs.inputs), col(Runs.id)).where(
    among_results(col(Runs.id), select(_LATEST_ID).select_from(_JOB.table)),
    col(Runs.status) == RunStatus.SUCCEEDED,
    col(Runs.version) == bindparam("version"),
    col(Runs.input_blobs) == NO_BLOBS,
    bindparam("since") <= _OLDEST_ANSWER,  # A pruned run has none.
)


class Unchanged(NamedTuple):
    run_id: str


def find(tx: Tx, plan: Plan, items: Sequence[Generate], reuse_seconds: int) -> list[Unchanged | None]:
    if not reuse_seconds or plan.uses_today or plan.uses_history:
        return [None] * len(items)
    jobs = [job_id(plan.rule_id, item.key) for item in items]
    since = clock.now() - reuse_seconds * clock.SECOND
    found = tx.rows(_LATEST_SUCCESSES, jobs=jobs, version=plan.version, since=since)
    latest = {key: (inputs, run_id) for key, inputs, run_id in found}

    reads_all = any(step.reads_all_inputs for step in plan.steps)

    def as_read(inputs: Mapping[str, Any]) -> str:
        return jsontext.dumps(
            inputs if reads_all else {n: inputs[n] for n in plan.input_names if n in inputs}
        )

    def unchanged(item: Generate) -> Unchanged | None:
        inputs, run_id = latest.get(item.key or "", ("", ""))
        if not run_id or item.force:
            return None
        same = inputs == jsontext.dumps(item.inputs) or as_read(json.loads(inputs)) == as_read(item.inputs)
        return Unchanged(run_id) if same else None

    return list(map(unchanged, items))
