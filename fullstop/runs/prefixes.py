"""Deciding which of a prompt's prefixes are worth caching, and which call warms them for the rest."""

from dataclasses import dataclass, field

from sqlalchemy import BigInteger, bindparam, delete, exists, func
from sqlmodel import col, select

from fullstop.common import clock
from fullstop.store.tables.runs import Markers
from fullstop.store.tables.submissions import SentPrefix, SentPrefixes
from fullstop.store.tx import Tx

# An entry can be read once the response begins, which a call that does not stream cannot see.
_LONGEST_WARM_UP = 6 * clock.SECOND
_OTHER_RUNS = select(
    exists().where(col(Markers.rule_id) == bindparam("rule"), col(Markers.run_id) != bindparam("run"))
)
_FORGOTTEN_BEFORE = bindparam("now", type_=BigInteger) - 3600 * clock.SECOND
ANY_OLD = select(func.min(col(SentPrefixes.sent_at))).scalar_subquery() < _FORGOTTEN_BEFORE - clock.MINUTE
_OLD = select(SentPrefixes.id).where(col(SentPrefixes.sent_at) < _FORGOTTEN_BEFORE).limit(5000)
_DELETE_OLD = delete(SentPrefixes).where(col(SentPrefixes.id).in_(_OLD.with_for_update(skip_locked=True)))


@dataclass(slots=True)
class Sending:
    run_id: str
    rule_id: str
    life_seconds: int
    # Shortest first. True for one that is the same in every run of the rule.
    prefixes: dict[str, bool]


@dataclass(slots=True)
class Advice:
    shared: list[str] = field(default_factory=list)
    # Those that this call is the first to cache. Other calls wait until `end_warm_up`.
    warms: list[str] = field(default_factory=list)
    wait: bool = False


def advise(tx: Tx, asked: list[Sending]) -> list[Advice]:
    now, ids = clock.now(), sorted({key for sending in asked for key in sending.prefixes})
    tx.insert_new(SentPrefix(id=key, run_id="", sent_at=0) for key in ids)
    rows = {key: SentPrefix(id=key, run_id="", sent_at=0) for key in ids} | tx.fetch(
        SentPrefix, ids, lock=True
    )
    advice = [_advise(tx, sending, [rows[key] for key in sending.prefixes], now) for sending in asked]
    tx.update(rows.values())
    return advice


def _advise(tx: Tx, sending: Sending, rows: list[SentPrefix], now: int) -> Advice:
    if any(row.warm_at > now and row.run_id != sending.run_id for row in rows):
        return Advice(wait=True)
    advice, has_company = Advice(), None
    for row in rows:
        is_recent = row.sent_at > now - sending.life_seconds * clock.SECOND
        is_cached = is_recent and row.marked
        # A run that asks again, after a wait or a refusal, is no sign that another will.
        is_shared = is_cached or (is_recent and row.run_id != sending.run_id)
        if not is_shared and sending.prefixes[row.id]:
            if has_company is None:
                has_company = bool(tx.value(_OTHER_RUNS, rule=sending.rule_id, run=sending.run_id))
            is_shared = has_company
        if is_shared:
            advice.shared.append(row.id)
        if is_shared and (not is_cached or row.warm_at > now):
            advice.warms.append(row.id)
            row.warm_at = now + _LONGEST_WARM_UP
        row.run_id, row.sent_at, row.marked = sending.run_id, now, is_shared
    return advice


def end_warm_up(tx: Tx, ids: list[str], is_cached: bool) -> None:
    """If the provider never read the prompt, the next call warms it instead."""
    rows = tx.fetch(SentPrefix, ids, lock=True).values()
    for row in rows:
        row.warm_at, row.marked = 0, is_cached
    tx.update(rows)


def forget_old(tx: Tx) -> None:
    tx.execute(_DELETE_OLD, now=clock.now())
