"""A run's inputs as they are stored: small values in its row, and large ones in blobs."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fullstop.common import jsontext
from fullstop.store.blobs import BlobStore
from fullstop.store.tables.runs import Run

# Inputs up to this size stay whole in the row.
_SMALL = 16 * 2**10
# Of larger inputs, the row keeps the short values, up to this size.
_SHORT_VALUES = 2 * 2**10
_MOST_BLOBS = 32
NO_BLOBS = "[]"


@dataclass(frozen=True, slots=True)
class StoredInputs:
    """The three columns of a run that hold its inputs."""

    inline: str
    blobs: str
    size: int

    @classmethod
    def of(cls, run: Run) -> "StoredInputs":
        return cls(run.inputs, run.input_blobs, run.input_size)

    def blob_ids(self) -> list[str]:
        return [] if self.blobs == NO_BLOBS else list(json.loads(self.blobs))

    def same_as(self, other: "StoredInputs", defaults: Mapping[str, Any]) -> bool:
        """An input that repeats its default is the same as one left out."""
        same_blobs = sorted(self.blob_ids()) == sorted(other.blob_ids())
        ours, theirs = ({**defaults, **json.loads(inputs.inline)} for inputs in (self, other))
        return same_blobs and jsontext.same(ours, theirs)


def split(inputs: Mapping[str, Any]) -> tuple[str, list[bytes]]:
    """The JSON for the row, and the JSON objects for blobs. A large value stands alone, so runs can share it."""
    fields = {name: f"{jsontext.dumps(name)}:{jsontext.dumps(value)}" for name, value in inputs.items()}
    if sum(map(len, fields.values())) + len(fields) <= _SMALL:
        return _joined(list(fields.values())), []
    inline: list[str] = []
    alone: list[str] = []
    rest: list[str] = []
    room = _SHORT_VALUES
    for field in fields.values():
        if len(field) < room:
            inline.append(field)
            room -= len(field) + 1
        elif len(field) > _SMALL and len(alone) < _MOST_BLOBS:
            alone.append(field)
        else:
            rest.append(field)
    groups = [[field] for field in alone] + ([rest] if rest else [])
    return _joined(inline), [_joined(group).encode() for group in groups]


def _joined(fields: list[str]) -> str:
    return f"{{{','.join(fields)}}}"


async def store(blobs: BlobStore, run_id: str, inline: str, parts: list[bytes]) -> StoredInputs:
    if not parts:
        return StoredInputs(inline, NO_BLOBS, len(inline))
    ids = [await blobs.put(run_id, part) for part in parts]
    return StoredInputs(inline, jsontext.dumps(ids), len(inline) + sum(map(len, parts)))


async def load(blobs: BlobStore, stored: StoredInputs) -> dict[str, Any]:
    inputs: dict[str, Any] = json.loads(stored.inline)
    for blob_id in stored.blob_ids():
        inputs |= json.loads(await blobs.get(blob_id))
    return inputs
