"""Claiming: a queued run becomes one worker's. A second delivery of its job finds nothing to claim."""

from collections import defaultdict
from dataclasses import dataclass

from sqlalchemy import select
from sqlmodel import col

from fullstop.store.rows import columns_of
from fullstop.store.sql import among, among_results
from fullstop.store.tables.runs import Markers, MarkerState, Run, Runs, RunStatus, Step, Steps, Wait
from fullstop.store.tx import Tx
from fullstop.store.unit_of_work import UnitOfWork

# A running marker is included for the replay of a claim.
_RELEASED = select(col(Markers.run_id)).where(
    among(Markers.job_id, "jobs"), col(Markers.state) != MarkerState.HELD
)
_LOCK_RUNS = (
    select(*columns_of(Run))
    .where(among_results(col(Runs.id), _RELEASED))
    .order_by(col(Runs.id))
    .with_for_update()
)
_STEPS = select(*columns_of(Step)).where(among(Steps.run_id, "ids"))


@dataclass(slots=True)
class Claimed:
    run: Run
    steps: list[Step]  # What earlier jobs of this run have recorded.
    resumed_steps: list[Step]  # Those of the run that it resumes.


def claim(tx: Tx, jobs: list[tuple[str, str]], worker_id: str) -> list[Claimed | None]:
    """`jobs` pairs each job id with a token, which every later write must show."""
    work = UnitOfWork(tx)
    locked = work.track(tx.load(Run, _LOCK_RUNS, jobs=[job_id for job_id, _ in jobs])).values()
    waits = tx.fetch(Wait, (run.id for run in locked if run.in_line))
    runs = {run.job_id: run for run in locked if run.id not in waits or waits[run.id].released}
    with_steps = [run.id for run in runs.values() if run.started_at]
    steps = steps_of(tx, with_steps + [run.resumed_from for run in runs.values() if run.resumed_from])

    answers: list[Claimed | None] = []
    for job_id, token in jobs:
        run = runs.get(job_id)
        if run and run.status is RunStatus.QUEUED:
            work.start_run(run, token, worker_id)
        if run and run.status is RunStatus.RUNNING and run.claim == token:
            answers.append(Claimed(run, steps[run.id], steps[run.resumed_from or ""]))
        else:
            answers.append(None)
    work.close()
    return answers


def steps_of(tx: Tx, run_ids: list[str]) -> defaultdict[str, list[Step]]:
    found = defaultdict(list)
    for step in tx.load(Step, _STEPS, ids=run_ids) if run_ids else ():
        found[step.run_id].append(step)
    return found
