"""Files uploaded to the dashboard. They are stored, so that any API process can take the next step with one."""

from typing import NamedTuple

from sqlalchemy import ColumnElement, delete, exists, or_
from sqlmodel import col

from fullstop.common import clock
from fullstop.runtime import Runtime
from fullstop.store import blobs
from fullstop.store.blobs import MissingBlob
from fullstop.store.tables.batches import BatchDetails, Upload, Uploads
from fullstop.store.tx import Tx


class UploadedFile(NamedTuple):
    name: str
    data: bytes


async def store(runtime: Runtime, file: UploadedFile) -> str:
    upload_id = clock.new_id()
    upload = Upload(id=upload_id, name=file.name, blob_id=await runtime.blobs.put(upload_id, file.data))
    await runtime.database.write(lambda tx: tx.insert_new([upload]))
    return upload_id


async def load(runtime: Runtime, upload_id: str) -> UploadedFile | None:
    """None once it has been pruned."""
    upload = await runtime.database.read(lambda tx: tx.get(Upload, upload_id))
    try:
        return UploadedFile(upload.name, await runtime.blobs.get(upload.blob_id)) if upload else None
    except MissingBlob:
        return None


def prune(tx: Tx, before: int) -> None:
    """Remove the uploads made before then, and those that no batch has used within a day."""
    unused = ~exists().where(col(BatchDetails.upload_id) == Uploads.id)
    forgotten = unused & (col(Uploads.id) < clock.first_id_at(clock.now() - clock.DAY))
    remove(tx, or_(col(Uploads.id) < clock.first_id_at(before), forgotten))


def remove(tx: Tx, which: ColumnElement[bool]) -> None:
    removed = tx.execute(delete(Uploads).where(which).returning(col(Uploads.id)))
    blobs.release(tx, [row[0] for row in removed])
