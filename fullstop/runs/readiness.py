"""Whether work can be stored, for `/readyz` and `doctor`."""

from sqlalchemy import func, select

from fullstop.runs import leases
from fullstop.store.tx import Tx

_READ_ONLY = select(func.current_setting("transaction_read_only"))


def is_read_only(tx: Tx) -> bool:
    return tx.postgres and tx.value(_READ_ONLY) == "on"


def storage(tx: Tx) -> tuple[bool, list[str]]:
    """Whether the database is read-only, and what each worker that cannot store says."""
    return is_read_only(tx), leases.troubles(tx)
