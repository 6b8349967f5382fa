"""Values that every process must share."""

import secrets

from sqlalchemy import func, select

from fullstop.common import jsontext
from fullstop.store.tables.operations import Secret
from fullstop.store.tx import Tx

# Signs the links to images and inputs.
LINKS = "images"


def get_or_make(tx: Tx, name: str) -> str:
    """The first process to ask decides it."""
    tx.insert_new([Secret(id=name, value=secrets.token_hex(32))])
    return tx.fetch(Secret, [name])[name].value


def installation_id(tx: Tx) -> str:
    """The database's name is part of it, so that a copy made for staging is another installation."""
    name = tx.value(select(func.current_database())) if tx.postgres else ""
    return jsontext.digest([tx.fetch(Secret, [LINKS])[LINKS].value, name])[:12]
