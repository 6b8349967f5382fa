"""Values that every process must share."""

import secrets

from fullstop.store.tables.operations import Secret
from fullstop.store.tx import Tx

# Signs the links to images and inputs.
LINKS = "images"


def get_or_make(tx: Tx, name: str) -> str:
    """The first process to ask decides it."""
    tx.insert_new([Secret(id=name, value=secrets.token_hex(32))])
    return tx.fetch(Secret, [name])[name].value
