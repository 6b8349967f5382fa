"""Storing rules and their versions."""

from cronsim import CronSim

from fullstop.common import clock, jsontext
from fullstop.common.money import to_units
from fullstop.errors import Problem
from fullstop.rules.plan import Plan
from fullstop.rules.schema import Rule
from fullstop.store import pages
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx

LIMITS = "id, version, daily_cap, daily_budget, timezone, reuse_seconds, deleted"


def unknown_rule(rule_id: str) -> Problem:
    return Problem(
        404, "unknown_rule", f"There is no rule {rule_id[:80]!r}. Create it with `fullstop apply`."
    )


def next_tick(schedule: str, timezone: str, after: int) -> int | None:
    """cronsim follows Debian's cron: a change of clocks neither doubles nor drops a fixed-time run."""
    ticks_after = map(clock.from_datetime, CronSim(schedule, clock.to_datetime(after, timezone)))
    return next((tick for tick in ticks_after if tick > after), None)


def put(tx: Tx, rule: Rule, plan: Plan, position: str) -> tuple[Row, bool]:
    """Gives the stored row, and whether the rule is new."""
    tx.serialize(f"rule.{plan.rule_id}")
    row = row_for(rule, plan, tx.text_get("rules", plan.rule_id, lock=True), position)
    version = {"id": plan.version, "rule_id": plan.rule_id, "source": plan.source}
    tx.text_insert("versions", [version], "ON CONFLICT DO NOTHING")
    tx.text_put("rules", row)
    return row, row["position"] == position


def row_for(rule: Rule, plan: Plan, old: Row | None, position: str) -> Row:
    if old is None or old["deleted"]:
        old = {"position": position, "next_run_at": None, "last_tick": None, "skipped_ticks": 0}
    now, next_run_at = clock.now(), None
    if rule.schedule and not rule.paused:
        same = old["next_run_at"] and (old["schedule"], old["timezone"]) == (rule.schedule, rule.timezone)
        next_run_at = old["next_run_at"] if same else next_tick(rule.schedule, rule.timezone, now)
    return old | {
        "id": plan.rule_id,
        "spec": jsontext.dumps(rule.document()),
        "version": plan.version,
        "daily_cap": rule.daily_cap,
        "daily_budget": None if rule.daily_budget_usd is None else to_units(rule.daily_budget_usd),
        "timezone": rule.timezone,
        "reuse_seconds": rule.reuse_seconds,
        "schedule": rule.schedule,
        "next_run_at": next_run_at,
        "deleted": False,
        "updated_at": now,
    }


def get(tx: Tx, rule_id: str, columns: str = "*") -> Row:
    rule = tx.text_get("rules", rule_id, columns)
    if rule is None or rule["deleted"]:
        raise unknown_rule(rule_id)
    return rule


def delete(tx: Tx, rule_id: str) -> None:
    if not tx.replay:
        get(tx, rule_id, LIMITS)
    tx.text_update("rules", [{"id": rule_id, "deleted": True, "next_run_at": None}])


def page(tx: Tx, limit: int, cursor: str | None) -> tuple[list[Row], str | None]:
    return pages.page(tx, "rules", pages.Where().add("NOT deleted"), limit, cursor, order="position")


def version(tx: Tx, version_id: str) -> Row:
    return tx.text_fetch("versions", [version_id])[version_id]
