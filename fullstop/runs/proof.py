"""A batch in economy first proves its rule on a few ordinary calls, whose answers come at once.

`Batch.proof_runs` is how many runs it may spend on that, and 0 if it needs no proof.
"""

from fullstop.rules.plan import Plan
from fullstop.rules.sending import why_no_economy
from fullstop.store.brake import proof_needs
from fullstop.store.tables.runs import Batch
from fullstop.store.tx import Tx

_MOST_CALLS = 8


def runs_for(plan: Plan) -> int:
    """A run can call every arm, so a rule with many gets few runs."""
    return 0 if all(map(why_no_economy, plan.arms)) else max(_MOST_CALLS // len(plan.arms), 1)


def begin(tx: Tx, batch_id: str, plan: Plan) -> None:
    batch = tx.fetch(Batch, [batch_id], lock=True)[batch_id]
    batch.proof_runs = batch.proof_runs or runs_for(plan)
    tx.update([batch])


def is_under_way(batch: Batch) -> bool:
    return proof_needs(batch) > 0


def width(batch: Batch) -> int:
    """How many of its runs may be out at once. In a proof, no more than could still be needed."""
    needs = proof_needs(batch)
    return min(needs, batch.proof_runs - len(batch.proof)) if needs > 0 else batch.width


def under_way(tx: Tx, batch_ids: list[str]) -> list[bool]:
    batches = tx.fetch(Batch, set(batch_ids))
    return [is_under_way(batches[batch_id]) for batch_id in batch_ids]
