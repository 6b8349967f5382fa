"""Storing rules and their versions."""

import json
from typing import NamedTuple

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


def etag(row: StoredRule) -> str:
    """Unlike the version, it covers every field. A rule that is deleted and made again gets a new one."""
    return jsontext.digest([row.position, row.spec])[:20]


class Precondition(NamedTuple):
    """What a writer believes of the stored rule, so that it overwrites no change that it has not seen."""

    # Etags as `If-Match` lists them, or `*` for any. The quotes are optional.
    if_match: str | None = None
    must_be_new: bool = False

    def check(self, old: StoredRule | None) -> None:
        if self.must_be_new and old:
            raise refusal("rule_exists", "A rule with this id exists already.")
        if self.if_match is None:
            return
        if old is None:
            raise refusal("rule_deleted", "This rule has been deleted, or never existed.")
        # A proxy that compresses an answer marks its ETag as weak.
        listed = {tag.strip().removeprefix("W/").strip('"') for tag in self.if_match.split(",")}
        if not listed & {"*", etag(old)}:
            raise refusal(
                "rule_changed", "This rule has changed since it was read. Read it again for its etag."
            )


ALWAYS = Precondition()


def put(
    tx: Tx, rule: Rule, plan: Plan, position: str, condition: Precondition = ALWAYS
) -> tuple[StoredRule, bool]:
    """Gives the stored row, and whether the rule is new. `position` is a new id, which orders the list."""
    tx.serialize(f"rule.{plan.rule_id}")
    old = _live(tx, plan.rule_id, lock=True)
    row = _row_for(rule, plan, old, position)
    if not (tx.replay and old and old.spec == row.spec):
        condition.check(old)
    tx.insert_new([Version(id=plan.version, rule_id=plan.rule_id, source=plan.source)])
    tx.put([row])
    return row, row.position == position


def preview(tx: Tx, rule: Rule, plan: Plan, condition: Precondition) -> StoredRule:
    """The row that `put` would store."""
    old = _live(tx, plan.rule_id)
    condition.check(old)
    return _row_for(rule, plan, old, "")


def _live(tx: Tx, rule_id: str, lock: bool = False) -> StoredRule | None:
    rule = tx.get(StoredRule, rule_id, lock)
    return None if rule is None or rule.deleted else rule


def _row_for(rule: Rule, plan: Plan, old: StoredRule | None, position: str) -> StoredRule:
    now = clock.now()
    # An operator's pause outlasts the deploy of a file that says nothing of it.
    if old and "paused" not in rule.model_fields_set:
        rule = rule.model_copy(update={"paused": json.loads(old.spec)["paused"]})
    row = StoredRule(
        id=plan.rule_id,
        version=plan.version,
        daily_cap=rule.daily_cap,
        daily_budget=None if rule.daily_budget_usd is None else to_units(rule.daily_budget_usd),
        timezone=rule.timezone,
        reuse_seconds=rule.reuse_seconds,
        deleted=False,
        queues_latest=rule.on_conflict == "queue_latest",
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
    if old:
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
    if (rule := _live(tx, rule_id)) is None:
        raise unknown_rule(rule_id)
    return rule


def limits(tx: Tx, rule_id: str) -> RuleLimits:
    rule = tx.get(RuleLimits, rule_id)
    if rule is None or rule.deleted:
        raise unknown_rule(rule_id)
    return rule


def delete(tx: Tx, rule_id: str, condition: Precondition = ALWAYS) -> None:
    if (rule := _live(tx, rule_id, lock=True)) is None:
        if tx.replay:
            return
        raise unknown_rule(rule_id)
    condition.check(rule)
    rule.deleted, rule.next_run_at = True, None
    tx.update([rule], Rules.deleted, Rules.next_run_at)


def page(tx: Tx, limit: int, cursor: str | None) -> tuple[list[StoredRule], str | None]:
    return pages.newest_first(tx, StoredRule, [IS_LIVE], limit, cursor, order=Rules.position)


def versions(tx: Tx) -> dict[str, str]:
    """Each rule's version, by the rule's id."""
    return dict(tx.rows(select(Rules.id, Rules.version).where(IS_LIVE)))


def reasoners(tx: Tx) -> list[str]:
    return tx.column(select(Reasoners.model))
