"""Admitting, cancelling and resuming batches."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeVar

from fullstop.common import clock, jsontext
from fullstop.errors import Problem
from fullstop.rules.plan import Plan
from fullstop.rules.schema import Generate, GenerateBatch
from fullstop.store import batches, runs
from fullstop.store.admit import Admitted, Answer, Outdated, Request, admit
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx

from .desk import Desk, resumption

Item = TypeVar("Item")


async def generate(
    desk: Desk, rule_id: str, body: GenerateBatch, items: list[Generate], idempotency_key: str | None
) -> tuple[str, list[Admitted | Problem]]:
    batch_id = await _open(desk, await desk.plan(rule_id, fresh=True), body.batch_id, idempotency_key)

    def request(item: Generate, plan: Plan) -> Request:
        reuse = 0 if item.force else body.reuse_seconds
        labels = item.labels or body.labels
        return Request(plan, item.inputs, item.key or "", labels, idempotency_key, reuse, batch_id, held=True)

    return batch_id, await _admit_all(desk, rule_id, items, request, body.take_over)


async def _open(desk: Desk, plan: Plan, batch_id: str | None, idempotency_key: str | None) -> str:
    if batch_id is None:
        request_id = idempotency_key and jsontext.digest(["batch", plan.rule_id, idempotency_key])
        return await desk.database.write(batches.create, clock.new_id(), plan, request_id)
    batch = await desk.database.read(batches.get, batch_id)
    if batch["rule_id"] != plan.rule_id:
        raise Problem(409, "other_rule", f"Batch {batch_id} belongs to rule {batch['rule_id']}.")
    return batch_id


async def _admit_all(
    desk: Desk,
    rule_id: str,
    items: Sequence[Item],
    request: Callable[[Item, Plan], Request],
    take_over: bool = False,
) -> list[Admitted | Problem]:
    def write(tx: Tx, requests: list[Request]) -> list[Answer]:
        return admit(tx, requests, desk.runtime.global_budget)

    fresh = False
    while True:
        plan, requests = await desk.plan(rule_id, fresh), []
        for item in items:
            requests.append(desk.runtime.checked(request(item, plan)))
            await asyncio.sleep(0)  # A thousand renders in a row would stall other requests.
        await desk.backlog.refuse_excess(requests)
        if take_over and requests:
            jobs = [request.job_id for request in requests if request.refusal is None]
            await desk.database.write(batches.take_over, requests[0].batch_id or "", jobs)
        answers = await desk.database.write(write, requests)
        desk.runtime.batch_has_room.set()
        if not (fresh := any(isinstance(answer, Outdated) for answer in answers)):
            return [answer for answer in answers if not isinstance(answer, Outdated)]


async def cancel(desk: Desk, batch_id: str) -> Row:
    await desk.database.read(batches.get, batch_id)
    while await desk.database.write(batches.cancel_some, batch_id):
        pass
    return await desk.database.read(batches.get, batch_id)


async def resume(desk: Desk, batch_id: str) -> tuple[Row, Problem | None]:
    """Go on under the rule as it is now, taking up the failed and cancelled runs too.

    Gives the batch, and why some run could not be taken up.
    """
    rule_id = (await desk.database.read(batches.get, batch_id))["rule_id"]
    plan = await desk.plan(rule_id, fresh=True)
    place: str | None = ""
    while place is not None:
        place = await desk.database.write(batches.move_held, batch_id, plan, place)
    refusal = None
    # Only runs that have ended by now are taken up, so one that fails again meanwhile is not paid for twice.
    began = clock.now()
    await desk.database.write(batches.release_brake, batch_id, plan)
    desk.runtime.batch_has_room.set()
    for status in ("failed", "cancelled"):
        cursor: str | None = clock.first_id_at(began)
        while cursor:
            wanted = runs.RunFilter(batch=batch_id, status=status)
            found, cursor = await desk.database.read(runs.page, wanted, 1000, cursor)
            ended = [
                run
                for run in found
                if not run["resumed_as"] and run["digest"] and run["finished_at"] <= began
            ]
            steps = {version: await desk.steps_of(version) for version in {run["version"] for run in ended}}

            def request(run: Row, plan: Plan) -> Request:
                return resumption(run, steps[run["version"]], plan, in_batch=True)  # noqa: B023

            answers = await _admit_all(desk, rule_id, ended[::-1], request)
            refusal = refusal or next((answer for answer in answers if isinstance(answer, Problem)), None)
    return await desk.database.read(batches.get, batch_id), refusal
