"""Finding an answer that was already paid for.

Resume, `reuse_seconds` and a catalogue's rerun all ask one question: has this rule and key a whole answer with
this fingerprint, recent enough, from an arm that is still in the chain?
"""

from collections.abc import Collection, Iterable, Mapping

from sqlalchemy import select
from sqlalchemy.orm import aliased
from sqlmodel import col

from fullstop.rules import fingerprint
from fullstop.rules.plan import StepPlan
from fullstop.rules.prompts import Prompt
from fullstop.store.rows import columns_of
from fullstop.store.sql import among_results, each
from fullstop.store.tables.runs import Step, Steps, StepState
from fullstop.store.tx import Tx

_ASKED = each("fingerprints")
_ANSWER = aliased(Steps)
_NEWEST_RUN = (
    select(col(_ANSWER.run_id))
    .where(col(_ANSWER.fingerprint) == _ASKED, col(_ANSWER.state) == StepState.SUCCEEDED)
    .order_by(col(_ANSWER.answered_at).desc(), col(_ANSWER.run_id).desc())
    .limit(1)
    .scalar_subquery()
)
_STEPS_OF_NEWEST_RUNS = select(*columns_of(Step)).where(
    among_results(col(Steps.run_id), select(_NEWEST_RUN).select_from(_ASKED.table))
)


def fingerprints(job_id: str, step: StepPlan, prompt: Prompt, earlier: Iterable[Step]) -> list[str]:
    """One for each arm of the chain."""
    asked = fingerprint.of_prompt(step.spec, prompt)
    taken = {row.fingerprint for row in earlier if row.fingerprint}
    return [fingerprint.of_request(job_id, asked, arm.fingerprint, taken) for arm in step.arms]


def newest_answers(tx: Tx, asked: list[list[str]]) -> list[Step | None]:
    """For each list of fingerprints, the newest answer to any of them."""
    wanted = list({key for listed in asked for key in listed})
    found = by_fingerprint(tx.load(Step, _STEPS_OF_NEWEST_RUNS, fingerprints=wanted))
    return [newest_of(listed, found) for listed in asked]


def by_fingerprint(steps: Iterable[Step]) -> dict[str, Step]:
    answers = sorted((step for step in steps if step.state is StepState.SUCCEEDED), key=_age)
    return {step.fingerprint: step for step in answers if step.fingerprint}


def newest_of(wanted: Collection[str], answers: Mapping[str, Step]) -> Step | None:
    return max((answers[key] for key in wanted if key in answers), key=_age, default=None)


def is_recent(answer: Step | None, since: int) -> bool:
    return answer is not None and (answer.answered_at or 0) >= since


def _age(step: Step) -> tuple[int, str]:
    return step.answered_at or 0, step.run_id


def kept(answer: Step, run_id: str, name: str, position: int) -> Step:
    """Another run's answer as a step of this one. Keeping it does not make it any younger."""
    return Step(
        run_id=run_id,
        name=name,
        position=position,
        state=StepState.SUCCEEDED,
        form=answer.form,
        output=answer.output,
        size=answer.size,
        fingerprint=answer.fingerprint,
        answered_at=answer.answered_at,
    )
