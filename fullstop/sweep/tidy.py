"""Removing the rows of long-gone workers, of expired idempotency keys, of old prefixes and of labels' past periods."""

from sqlalchemy import Text, bindparam, cast, delete, exists, func, literal, or_
from sqlmodel import col, select

from fullstop.common import clock
from fullstop.runs import prefixes
from fullstop.runs.admit import IDEMPOTENCY_LIFE
from fullstop.store import label_counters
from fullstop.store.sql import DATABASE_NOW
from fullstop.store.tables.limits import Counter, Counters
from fullstop.store.tables.operations import Workers
from fullstop.store.tables.runs import IdempotencyKey, IdempotencyKeys
from fullstop.store.tx import Tx

_LONG_GONE = col(Workers.lease_until) < DATABASE_NOW - 600 * clock.SECOND
_EXPIRED_BEFORE = bindparam("now", type_=DATABASE_NOW.type) - IDEMPOTENCY_LIFE
_YESTERDAY = cast(bindparam("now", type_=DATABASE_NOW.type) - clock.DAY, Text)
_FIRST = literal(label_counters.FIRST_ID, Text)
_PAST_COUNTERS = select(Counters.id).where(col(Counters.id).between(_FIRST, _FIRST + _YESTERDAY))
IS_DUE = or_(
    select(func.min(col(IdempotencyKeys.created_at))).scalar_subquery() < _EXPIRED_BEFORE,
    exists().where(_LONG_GONE),
    _PAST_COUNTERS.exists(),
    prefixes.ANY_OLD,
)
_EXPIRED_KEYS = (
    select(IdempotencyKeys.id)
    .where(col(IdempotencyKeys.created_at) < _EXPIRED_BEFORE)
    .limit(5000)
    .with_for_update(skip_locked=True)
)


def tidy(tx: Tx) -> None:
    tx.execute(delete(Workers).where(_LONG_GONE))
    tx.delete(IdempotencyKey, tx.column(_EXPIRED_KEYS, now=clock.now()))
    past = _PAST_COUNTERS.limit(5000).with_for_update(skip_locked=True)
    tx.delete(Counter, tx.column(past, now=clock.now()))
    prefixes.forget_old(tx)
