"""Storing rules and their versions."""

from cronsim import CronSim
from sqlmodel import col, select

from fullstop.common import clock, jsontext
from fullstop.common.money import to_units
from fullstop.errors import Problem, refusal
from fullstop.rules.plan import Plan
from fullstop.rules.schema import Rule
from fullstop.store import pages
from fullstop.store.tables.rules import Reasoners, RuleLimits, Rules, StoredRule, Version
from fullstop.store.tx import Tx

IS_LIVE = ~col(Rules.deleted)


def unknown_rule(rule_id: str) -> Problem:
    return refusal("unknown_rule", f"There is no rule {rule_id[:80]!r}. Create it with `fullstop apply`.")


def next_tick(schedule: str, timezone: str, after: int) -> int | None:
    """cronsim follows Debian's cron: a change of clocks neither doubles nor drops a fixed-time run."""
    ticks_after = map(clock.from_datetime, CronSim(schedule, clock.to_datetime(after, timezone)))
    return next((tick for tick in ticks_after if tick > after), None)


def put(tx: Tx, rule: Rule, plan: Plan, position: str) -> tuple[StoredRule, bool]:
    """Gives the stored row, and whether the rule is new. `position` is a new id, which orders the list."""
    tx.serialize(f"rule.{plan.rule_id}")
    row = row_for(rule, plan, tx.get(StoredRule, plan.rule_id, lock=True), position)
    tx.insert_new([Version(id=plan.version, rule_id=plan.rule_id, source=plan.source)])
    tx.put([row])
    return row, row.position == position


def row_for(rule: Rule, plan: Plan, old: StoredRule | None, position: str) -> StoredRule:
    now = clock.now()
    row = StoredRule(
        id=plan.rule_id,
        version=plan.version,
        daily_cap=rule.daily_cap,
        daily_budget=None if rule.daily_budget_usd is None else to_units(rule.daily_budget_usd),
        timezone=rule.timezone,
        reuse_seconds=rule.reuse_seconds,
        deleted=False,
        position=position,
        spec=jsontext.dumps(rule.document()),
        schedule=rule.schedule,
        next_run_at=next_tick(rule.schedule, rule.timezone, now)
        if rule.schedule and not rule.paused
        else None,
        last_tick=None,
        skipped_ticks=0,
        updated_at=now,
    )
    if old and not old.deleted:
        row.position, row.last_tick, row.skipped_ticks = old.position, old.last_tick, old.skipped_ticks
        # A tick that is already due must not be lost to an edit of something else.
        if (
            row.next_run_at
            and old.next_run_at
            and (old.schedule, old.timezone) == (row.schedule, row.timezone)
        ):
            row.next_run_at = old.next_run_at
    return row


def get(tx: Tx, rule_id: str) -> StoredRule:
    rule = tx.get(StoredRule, rule_id)
    if rule is None or rule.deleted:
        raise unknown_rule(rule_id)
    return rule


def limits(tx: Tx, rule_id: str) -> RuleLimits:
    rule = tx.get(RuleLimits, rule_id)
    if rule is None or rule.deleted:
        raise unknown_rule(rule_id)
    return rule


def delete(tx: Tx, rule_id: str) -> None:
    rule = tx.fetch(StoredRule, [rule_id])[rule_id] if tx.replay else get(tx, rule_id)
    rule.deleted, rule.next_run_at = True, None
    tx.update([rule], Rules.deleted, Rules.next_run_at)


def page(tx: Tx, limit: int, cursor: str | None) -> tuple[list[StoredRule], str | None]:
    return pages.newest_first(tx, StoredRule, [IS_LIVE], limit, cursor, order=Rules.position)


def versions(tx: Tx) -> dict[str, str]:
    """Each rule's version, by the rule's id."""
    return dict(tx.rows(select(Rules.id, Rules.version).where(IS_LIVE)))


def reasoners(tx: Tx) -> list[str]:
    return tx.column(select(Reasoners.model))
