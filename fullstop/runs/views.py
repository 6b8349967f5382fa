"""Runs and batches as users see them. `fullstop.client.results` declares the same shapes."""

from dataclasses import dataclass
from typing import Any

import orjson

from fullstop.common import clock, signing
from fullstop.common.money import total_usd
from fullstop.runs import inputs, outputs, probes
from fullstop.runs.reading import RunRecord
from fullstop.store.blobs import BlobStore, MissingBlob
from fullstop.store.tables.runs import OutputForm, RunKind, StepOutput

Json = dict[str, Any]
_HOUR, _DAY = 3600, 86_400
# A run can wait days for a budget or a provider's batch, and its page has no key to get a new link with.
_STATUS_DAYS = 7


@dataclass(frozen=True, slots=True)
class Links:
    """Signed URLs, which need no key."""

    base_url: str
    secret: str

    def image(self, run_id: str, step: str, index: int) -> str:
        image_id = f"{run_id}.{step}.{index}"
        return self._signed(f"/images/{image_id}", image_id, _DAY, _HOUR)

    def inputs(self, run_id: str) -> str:
        return self._signed(f"/inputs/{run_id}", inputs_subject(run_id), _DAY, _HOUR)

    def status(self, run_id: str) -> str:
        return self._signed(f"/status/{run_id}", status_subject(run_id), _STATUS_DAYS * _DAY, _DAY)

    def _signed(self, path: str, subject: str, life: int, period: int) -> str:
        # The same within a period, so that browsers can cache a picture between polls.
        expires = (clock.now() // clock.SECOND // period + 1) * period + life
        return f"{self.base_url.rstrip('/')}{path}?token={signing.sign(self.secret, subject, expires)}"


def inputs_subject(run_id: str) -> str:
    return f"inputs:{run_id}"


def status_subject(run_id: str) -> str:
    return f"status:{run_id}"


async def run(record: RunRecord, blobs: BlobStore, links: Links) -> Json:
    """Stored JSON is passed through as it is, so the result is for `orjson.dumps`."""
    row, wait = record.run, record.wait
    try:
        shown_outputs = {step.name: await output(step, blobs, links) for step in record.steps}
    except MissingBlob:
        shown_outputs, row = {}, row.clone()
        row.pruned = True  # It was pruned after its row was read.
    answers = None
    if row.kind is not RunKind.GENERATE:
        answers = {
            call: shown_outputs.pop(name) for name in list(shown_outputs) if (call := probes.call_of(name))
        }
    return {
        "id": row.id,
        "rule_id": row.rule_id,
        "rule_version": row.version,
        "key": row.key or None,
        "labels": orjson.Fragment(row.labels),
        "job_id": row.job_id,
        "batch_id": row.batch_id,
        "probe": row.kind is not RunKind.GENERATE,
        "economy": row.economy,
        "resumed_from": row.resumed_from,
        "resumed_as": row.resumed_as,
        "status": row.status,
        "status_url": links.status(row.id),
        "waiting": {"reason": wait.reason, "message": wait.message} if wait and not wait.released else None,
        "inputs": orjson.Fragment(row.inputs),
        "inputs_url": None if row.input_blobs == inputs.NO_BLOBS else links.inputs(row.id),
        "created_at": clock.rfc3339(row.created_at),
        "started_at": clock.rfc3339(row.started_at),
        "finished_at": clock.rfc3339(row.finished_at),
        "outputs": shown_outputs,
        "answers": answers,
        "cost_usd": total_usd(row.cost, row.unpriced_calls),
        "unpriced_calls": row.unpriced_calls,
        "pruned": row.pruned,
        "error": row.error and orjson.Fragment(row.error),
    }


async def output(step: StepOutput, blobs: BlobStore, links: Links) -> Any:
    if step.form is not OutputForm.IMAGES:
        return orjson.Fragment(await outputs.json_text(blobs, step))
    return [
        {"url": links.image(step.run_id, step.name, index), "media_type": image.media_type}
        for index, image in enumerate(outputs.images(step))
    ]
