"""Dropping what runs hold of their users' data. The ledger's numbers stay."""

import json

from sqlalchemy import delete, exists, update
from sqlmodel import col, select

from fullstop.common import clock, jsontext
from fullstop.runs import inputs, reading, uploads
from fullstop.runs.reading import RunFilter
from fullstop.runtime import Runtime
from fullstop.store import blobs, search
from fullstop.store.pools import BLOB
from fullstop.store.rows import columns_of
from fullstop.store.sql import among
from fullstop.store.tables.batches import Uploads
from fullstop.store.tables.blobs import BlobUses
from fullstop.store.tables.ledger import Calls
from fullstop.store.tables.runs import Run, Runs, Steps
from fullstop.store.tx import Tx

_AT_ONCE = 500
# A blob is stored before the commit that writes its run. After this long, that commit is not coming.
_NEVER_ADMITTED = 3600 * clock.SECOND


async def prune(runtime: Runtime, before: int | None, labels: dict[str, str], dry_run: bool) -> int:
    """Prune the runs that have ended, were created before `before` and have the labels. Gives how many."""
    database = runtime.database
    count, cursor = 0, None if before is None else clock.first_id_at(before)
    while ids := await database.report(_find, labels, cursor):
        count, cursor = count + len(ids), ids[-1]
        if not dry_run:
            await database.run(BLOB, _prune, ids)
    if not dry_run:
        # An upload has no labels, so only its age can match.
        await database.run(BLOB, uploads.prune, 0 if labels else before or 0)
        while ids := await database.report(_users_that_are_gone):
            await database.run(BLOB, blobs.release, ids)
        await runtime.blobs.finish_deleting()
    return count


def _find(tx: Tx, labels: dict[str, str], cursor: str | None) -> list[str]:
    wanted = reading.search_for(
        tx, RunFilter(labels=labels), col(Runs.finished_at).is_not(None), ~col(Runs.pruned)
    )
    return [run_id for (run_id,) in search.newest(tx, columns_of(Run)[:1], wanted, _AT_ONCE, cursor)]


def _prune(tx: Tx, ids: list[str]) -> None:
    runs = tx.fetch(Run, ids, lock=True).values()
    for run in runs:
        run.pruned, run.error = True, _without_quotes(run.error)
        run.inputs, run.input_blobs, run.size, run.input_size = "{}", inputs.NO_BLOBS, 0, 0
    tx.update(runs, Runs.pruned, Runs.error, Runs.inputs, Runs.input_blobs, Runs.size, Runs.input_size)
    tx.execute(delete(Steps).where(among(Steps.run_id, ids)))
    failed_calls = update(Calls).where(among(Calls.run_id, ids), col(Calls.message).is_not(None))
    tx.execute(failed_calls.values({col(Calls.message): "", col(Calls.rejected_text): None}))
    blobs.release(tx, ids)


def _users_that_are_gone(tx: Tx) -> list[str]:
    """Runs that keep blobs although they were never admitted, or were pruned before a late answer came."""
    run = exists().where(col(Runs.id) == BlobUses.run_id)
    old = col(BlobUses.run_id) < clock.first_id_at(clock.now() - _NEVER_ADMITTED)
    upload = exists().where(col(Uploads.id) == BlobUses.run_id)
    gone = (old & ~run & ~upload) | run.where(col(Runs.pruned))
    return tx.column(select(BlobUses.run_id).where(gone).distinct().limit(_AT_ONCE))


def _without_quotes(error: str | None) -> str | None:
    """Messages can quote the model's text, and a provider's can quote the prompt."""
    if error is None:
        return None
    kept = {name: value for name, value in json.loads(error).items() if name not in ("arms", "explanation")}
    return jsontext.dumps(kept | {"message": "This run was pruned."})
