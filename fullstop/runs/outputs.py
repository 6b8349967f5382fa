"""A step's output as it is stored: small JSON in its row, and large JSON and images in blobs."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pybase64

from fullstop.common import jsontext
from fullstop.store.blobs import BlobStore
from fullstop.store.tables.runs import OutputForm, Step, StepOutput

INLINE_CHARACTERS = 64 * 2**10


class StoredImage(NamedTuple):
    blob_id: str
    media_type: str


async def store_json(blobs: BlobStore, step: Step, value: Any) -> None:
    """Fills in the step's output. It outwaits an outage, since the answer is paid for."""
    text = jsontext.dumps(value)
    step.form, step.output, step.size = OutputForm.JSON, text, len(text)
    if len(text) > INLINE_CHARACTERS:
        step.form, step.output = (
            OutputForm.BLOB,
            await blobs.put(step.run_id, text.encode(), retry_forever=True),
        )


async def store_images(blobs: BlobStore, step: Step, found: Sequence[tuple[str, bytes]]) -> None:
    """`found` pairs each media type with the image's bytes."""
    stored = [
        StoredImage(await blobs.put(step.run_id, data, retry_forever=True), media_type)
        for media_type, data in found
    ]
    step.form, step.output = OutputForm.IMAGES, jsontext.dumps(stored)
    step.size = sum(len(data) for _, data in found)


def images(step: StepOutput) -> list[StoredImage]:
    if step.form is not OutputForm.IMAGES or step.output is None:
        return []
    return [StoredImage(*pair) for pair in json.loads(step.output)]


def blob_ids(step: StepOutput) -> list[str]:
    if step.form is OutputForm.BLOB and step.output:
        return [step.output]
    return [image.blob_id for image in images(step)]


def shown_size(steps: Iterable[Step]) -> int:
    """Images are shown as links, so they do not count."""
    return sum(step.size for step in steps if step.form is not OutputForm.IMAGES)


async def json_text(blobs: BlobStore, step: StepOutput) -> str:
    assert step.output is not None
    return (await blobs.get(step.output)).decode() if step.form is OutputForm.BLOB else step.output


def data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{pybase64.b64encode_as_string(data)}"
