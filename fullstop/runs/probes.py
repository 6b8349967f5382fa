"""Every answer that a probe got, so that its arms can be compared.

Each is a step row of its own, named after its step and its call, and so is stored and pruned like any output.
"""

from fullstop.store.tables.runs import Run, Step, StepState
from fullstop.store.tx import Tx

# No step's name can hold it.
_MARK = "@"


def answer_row(answer: Step, call_id: str) -> Step:
    """It has no fingerprint, so no run reuses it."""
    return Step(
        run_id=answer.run_id,
        name=f"{answer.name}{_MARK}{call_id}",
        position=answer.position,
        state=StepState.SUCCEEDED,
        form=answer.form,
        output=answer.output,
    )


def call_of(name: str) -> str:
    """The call whose answer a step row is. Empty for the row of the step itself."""
    return name.partition(_MARK)[2]


def keep(tx: Tx, row: Step) -> None:
    if not tx.fetch(Run, [row.run_id], lock=True)[row.run_id].pruned:
        tx.put([row])
