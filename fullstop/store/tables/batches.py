"""A batch's rows in the order they were sent, and the files uploaded to the dashboard."""

from enum import StrEnum
from typing import Annotated

from sqlalchemy import Index

from fullstop.store.tables.base import (
    AS_TEXT,
    Number,
    NumberKey,
    OptionalString,
    Row,
    String,
    StringKey,
    one_of,
    where,
)


class BatchDetail(Row):
    """What a batch has besides its runs. Workers never write it, so adding rows does not wait for them."""

    id: StringKey
    name: String
    key_column: String
    upload_id: OptionalString = None
    upload_rows: Number = 0  # A trial has fewer.
    choices: String = "{}"  # How the upload was read.
    total: Number = 0
    reused: Number = 0
    refused: Number = 0


class BatchDetails(BatchDetail, table=True):
    __tablename__ = "batch_details"


class RowState(StrEnum):
    """Where a row's result comes from, and so where it is counted."""

    OWN = "own"  # A run that the batch's totals count.
    REUSED = "reused"  # A run that had already succeeded.
    JOINED = "joined"  # A run that another row or request started. Its status is looked up each time.
    REFUSED = "refused"  # No run.


class BatchRow(Row):
    batch_id: StringKey
    position: NumberKey
    key: String
    state: Annotated[RowState, AS_TEXT]
    run_id: OptionalString = None  # The latest, if it was resumed.
    problem: OptionalString = None  # Why it was refused.


class BatchRows(BatchRow, table=True):
    __tablename__ = "batch_rows"
    __table_args__ = (
        Index("batch_rows_of_run", "run_id", **where("state IN ('own', 'joined')")),
        Index("batch_rows_joined", "batch_id", **where("state = 'joined'")),
        Index("batch_rows_refused", "batch_id", "key", **where("state = 'refused'")),
        one_of("batch_rows", "state", RowState),
        {"sqlite_with_rowid": False},
    )


class Upload(Row):
    """Its bytes are a blob, which is kept under the upload's id as it would be under a run's."""

    id: StringKey
    name: String
    blob_id: String


class Uploads(Upload, table=True):
    pass
