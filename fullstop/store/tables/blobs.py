"""Large values, stored once by the hash of their content."""

from enum import StrEnum
from typing import Annotated

from sqlalchemy import Index

from fullstop.store.tables.base import AS_TEXT, Number, Row, String, StringKey, one_of


class BlobPlace(StrEnum):
    DATABASE = "database"
    UPLOADING = "uploading"  # Its object may not be in the bucket yet.
    BUCKET = "bucket"
    DELETING = "deleting"  # Its object may still be in the bucket. Its id is then the object's key.


class BlobInfo(Row):
    id: StringKey
    place: Annotated[BlobPlace, AS_TEXT]
    size: Number
    object_key: String = ""  # New for each upload, so that a late delete cannot remove a later copy.


class Blob(BlobInfo):
    data: bytes = b""


class Blobs(Blob, table=True):
    __table_args__ = (one_of("blobs", "place", BlobPlace),)


class BlobUse(Row):
    """Keeps a blob for a run. It is written with the blob, before the commit that names it."""

    run_id: StringKey
    blob_id: StringKey


class BlobUses(BlobUse, table=True):
    __tablename__ = "blob_uses"
    __table_args__ = (Index("blob_uses_of_blob", "blob_id"),)
