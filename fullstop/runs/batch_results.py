"""The latest result of each of a batch's rows, in their order. Reading them starts nothing and costs nothing."""

import asyncio
import io
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

import orjson
from sqlalchemy import bindparam, or_, select
from sqlmodel import col

from fullstop.catalogue.mapping import Choices
from fullstop.catalogue.results import Format, Result, Results
from fullstop.catalogue.rows import Catalogue, read_table
from fullstop.common import request_memory, sizes
from fullstop.common.money import total_usd
from fullstop.runs import batch_views, uploads, views
from fullstop.runs.views import Json, Links
from fullstop.runtime import Runtime
from fullstop.store.blobs import MissingBlob
from fullstop.store.rows import columns_of
from fullstop.store.sql import LIMIT, among
from fullstop.store.tables.batches import BatchDetail, BatchRows, RowState
from fullstop.store.tables.rules import Version
from fullstop.store.tables.runs import Runs, RunStatus, StepOutput, Steps, StepState
from fullstop.store.tx import Tx

_AT_ONCE = 1000
_PRUNED = {"code": "pruned", "message": "This run was pruned, so its outputs are gone."}
_OF_BATCH = col(BatchRows.batch_id) == bindparam("batch")
_ROWS = (
    select(
        *(col(BatchRows.position), col(BatchRows.key), col(BatchRows.run_id), col(BatchRows.problem)),
        *(col(Runs.status), col(Runs.cost), col(Runs.unpriced_calls), col(Runs.error)),
        *(col(Runs.pruned), col(Runs.size)),
    )
    .outerjoin_from(BatchRows, Runs, col(Runs.id) == BatchRows.run_id)
    .where(_OF_BATCH, col(BatchRows.position) >= bindparam("first"))
    .order_by(col(BatchRows.position))
    .limit(LIMIT)
)
_FAILED_ROWS = _ROWS.where(
    or_(col(BatchRows.state) == RowState.REFUSED, col(Runs.status) == RunStatus.FAILED)
)
_OUTPUTS = select(*columns_of(StepOutput)).where(
    among(Steps.run_id, "runs"), col(Steps.state) == StepState.SUCCEEDED
)
_VERSION_OF_ROW = select(col(Runs.version)).where(col(Runs.id) == BatchRows.run_id).scalar_subquery()
_VERSIONS = select(_VERSION_OF_ROW).select_from(BatchRows).where(_OF_BATCH).distinct()


@dataclass(slots=True)
class _Page:
    rows: list[Json]
    size: int  # Of its runs' inputs and outputs.
    next: int | None


async def page(
    runtime: Runtime, batch_id: str, links: Links, first: int, limit: int, only_failed: bool = False
) -> tuple[list[Json], int | None]:
    """Rows from the position `first`, and where the next page starts. The rows are for `orjson.dumps`."""
    found = await runtime.database.report(_page, batch_id, first, limit, only_failed)
    await request_memory.make_room(request_memory.COPIES * found.size)
    outputs = await runtime.database.report(_outputs, [row["run_id"] for row in found.rows if row["run_id"]])
    for row in found.rows:
        try:
            for step in outputs.get(row["run_id"], ()):
                row["outputs"][step.name] = await views.output(step, runtime.blobs, links)
        except MissingBlob:
            row["outputs"], row["error"] = {}, _PRUNED
    return found.rows, found.next


def _page(tx: Tx, batch_id: str, first: int, limit: int, only_failed: bool) -> _Page:
    """It ends early once its runs hold `PAGE_BYTES`."""
    batch_views.stored(tx, batch_id)
    found = _Page([], 0, None)
    listed = tx.rows(_FAILED_ROWS if only_failed else _ROWS, batch=batch_id, first=first, limit=limit + 1)
    for position, key, run_id, problem, status, cost, unpriced_calls, error, pruned, size in listed:
        if found.size > sizes.PAGE_BYTES or len(found.rows) == limit:
            found.next = position
            break
        found.size += size or 0
        failure = problem or error
        found.rows.append(
            {
                "row": position + 1,
                "key": key or None,
                "status": status or RunStatus.FAILED,
                "outputs": {},
                "cost_usd": total_usd(cost or 0, unpriced_calls or 0),
                "error": orjson.Fragment(failure) if failure else _PRUNED if pruned else None,
                "run_id": run_id,
            }
        )
    return found


def _outputs(tx: Tx, runs: list[str]) -> dict[str, list[StepOutput]]:
    found = defaultdict(list)
    for step in sorted(tx.load(StepOutput, _OUTPUTS, runs=runs), key=lambda step: step.position):
        found[step.run_id].append(step)
    return found


def schemas(tx: Tx, batch_id: str) -> dict[str, dict[str, Any] | None]:
    """The steps of every version of the rule that answers a row, each with its schema."""
    batch_views.stored(tx, batch_id)
    found: dict[str, dict[str, Any] | None] = {}
    versions = tx.fetch(Version, filter(None, tx.column(_VERSIONS, batch=batch_id)))
    for _, version in sorted(versions.items()):
        for step in json.loads(version.source)["steps"]:
            name, schema = step["name"], step.get("schema")
            # Where versions differ, the empty schema lets the answers say which fields there are.
            found[name] = schema if found.get(name, schema) == schema else {}
    return found


async def file(runtime: Runtime, batch_id: str, links: Links, format: Format) -> AsyncIterator[bytes]:
    """The results as a file. A batch that came from an upload has the upload's columns beside them."""
    loop, database = asyncio.get_running_loop(), runtime.database
    steps = await database.report(schemas, batch_id)
    detail = (await database.read(lambda tx: tx.fetch(BatchDetail, [batch_id])))[batch_id]
    upload = await uploads.load(runtime, detail.upload_id) if detail.upload_id else None

    def results() -> Iterator[Result]:
        first: int | None = 0
        while first is not None:
            asked = asyncio.run_coroutine_threadsafe(page(runtime, batch_id, links, first, _AT_ONCE), loop)
            rows, first = asked.result()
            yield from json.loads(orjson.dumps(rows))

    def chunks() -> Iterator[bytes]:
        with ExitStack() as stack:
            if upload is None:
                table = Results.alone(steps, detail.key_column, results())
            else:
                choices = Choices(**json.loads(detail.choices))
                source = Catalogue(read_table(io.BytesIO(upload.data), upload.name, choices), None, choices)
                table = Results.beside(steps, stack.enter_context(closing(source)), results())
            yield from table.encoded(format)

    return _from_a_thread(chunks())


async def _from_a_thread(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    """The writers are plain loops that would hold up every other request. Each download has a thread of its own,
    since it waits on the event loop, whose own work needs the shared threads."""
    thread, context = ThreadPoolExecutor(1), copy_context()

    def next_chunk() -> bytes | None:
        return context.run(
            lambda: next(chunks, None)
        )  # In the request's context, which has its share of memory.

    try:
        while (chunk := await asyncio.wrap_future(thread.submit(next_chunk))) is not None:
            yield chunk
    finally:
        thread.shutdown(wait=False)
