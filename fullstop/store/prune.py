"""Dropping what runs hold of their users' data. The ledger's numbers stay."""

import json

from fullstop.common import clock, jsontext
from fullstop.store import pages
from fullstop.store.tx import Tx


def find(
    tx: Tx, before: int | None, labels: dict[str, str], cursor: str | None
) -> tuple[list[str], str | None]:
    where = pages.Where().add("finished_at IS NOT NULL AND digest IS NOT NULL")
    where.add("id < ?", None if before is None else clock.first_id_at(before))
    for name, value in labels.items():
        where.label(tx, name, value)
    runs, cursor = pages.page(tx, "runs", where, 500, cursor, "id")
    return [run["id"] for run in runs], cursor


def prune(tx: Tx, ids: list[str]) -> None:
    emptied = {"inputs": "{}", "outputs": "{}", "images": "{}", "digest": None, "size": 0}
    runs = tx.text_fetch("runs", ids, "id, error", lock=True).values()
    tx.text_update(
        "runs", ({"id": run["id"], "error": _without_quotes(run["error"])} | emptied for run in runs)
    )
    tx.text_run("DELETE FROM images WHERE run_id = ANY(:ids)", ids=ids)
    sql = (
        "UPDATE calls SET message = '', rejected_text = NULL WHERE run_id = ANY(:ids) AND message IS NOT NULL"
    )
    tx.text_run(sql, ids=ids)


def _without_quotes(error: str | None) -> str | None:
    """Messages can quote the model's text, and a provider's can quote the prompt."""
    if error is None:
        return None
    kept = {name: value for name, value in json.loads(error).items() if name not in ("arms", "explanation")}
    return jsontext.dumps(kept | {"message": "This run was pruned."})
