"""Generated images. They live in the database, so API and worker need no shared disk."""

import json

from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx


def image_id(run_id: str, step: str, index: int) -> str:
    return f"{run_id}.{step}.{index}"


def get(tx: Tx, image: str) -> Row | None:
    return tx.text_get("images", image)


def of_step(tx: Tx, run_id: str, step: str, count: int) -> list[Row]:
    ids = [image_id(run_id, step, index) for index in range(count)]
    found = tx.text_fetch("images", ids)
    return [found[image] for image in ids]


def copy(tx: Tx, source_run_id: str, run: Row) -> None:
    """A resumed run gets its own copies, so that pruning the first run leaves it whole."""
    for step, media_types in json.loads(run["images"]).items():
        for index in range(len(media_types)):
            tx.text_run(
                "INSERT INTO images (id, run_id, media_type, data)"
                " SELECT CAST(:id AS TEXT), CAST(:run AS TEXT), media_type, data FROM images WHERE id = :source",
                id=image_id(run["id"], step, index),
                run=run["id"],
                source=image_id(source_run_id, step, index),
            )


def signing_secret(tx: Tx, candidate: str) -> str:
    """The first process to ask decides it."""
    tx.text_insert("secrets", [{"id": "images", "value": candidate}], "ON CONFLICT DO NOTHING")
    return str(tx.text_value("SELECT value FROM secrets WHERE id = 'images'"))
