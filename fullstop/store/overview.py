"""The state of the service at a glance, for metrics, the dashboard and `fullstop doctor`."""

from fullstop.common import clock
from fullstop.store import batches, days, leases
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx


def activity(tx: Tx) -> Row:
    running = tx.text_value("SELECT count(*) FROM markers WHERE state = 'running'")
    queued = tx.text_value("SELECT count(*) FROM markers WHERE state = 'queued'")
    oldest = tx.text_value("SELECT min(run_id) FROM markers WHERE state = 'queued'")
    workers = leases.concurrencies(tx)
    return {
        "running": running,
        "queued": queued,
        "held": tx.text_value("SELECT count(*) FROM markers WHERE state = 'held'"),
        "queue_age_seconds": (clock.now() - clock.time_of(oldest)) / clock.SECOND if oldest else 0,
        "workers": len(workers),
        "concurrency": sum(workers),
        "paused_batches": [
            batch for batch in tx.text_rows(batches.ACTIVE) if batch["paused"] and batch["queued"]
        ],
        "webhooks_waiting": tx.text_value("SELECT count(*) FROM deliveries"),
    }


def allowances(tx: Tx, global_budget: int | None) -> list[Row]:
    """Today's use of every daily cap and budget, fullest first."""
    now = clock.now()
    rules = tx.text_rows(
        "SELECT id, timezone, daily_cap, daily_budget FROM rules"
        " WHERE NOT deleted AND (daily_cap IS NOT NULL OR daily_budget IS NOT NULL)"
    )
    scopes = {days.rule_day(rule["id"], rule["timezone"], now): rule for rule in rules}
    scopes[days.global_day(now)] = {"id": None, "daily_cap": None, "daily_budget": global_budget}
    today = days.Days(tx)
    today.peek(scopes)
    found = []
    for day, rule in scopes.items():
        use = today[day]
        for kind, used in (("daily_budget", use["spent"] + use["reserved"]), ("daily_cap", use["runs"])):
            if (limit := rule[kind]) is not None:
                share = min(used / limit, 1) if limit else 1
                found.append({"rule": rule["id"], "kind": kind, "used": used, "limit": limit, "share": share})
    return sorted(found, key=lambda item: -item["share"])
