"""Model ranking: per step and model, what its calls came to and what a usable result cost."""

from collections import Counter, defaultdict

from fullstop.common.money import total_usd
from fullstop.ledger import usage
from fullstop.ledger.rollups import RollupQuery, rollup
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx

_ARM = ("rule", "step", "provider", "model")
_SHARES = ("ok", "empty", "truncated", "refused", "invalid", "timeout", "rate_limited", "error", "unknown")
_BILLED_AND_USELESS = ("empty", "truncated", "refused", "invalid")
_RECENT = 5
_FEWEST_RECENT = 3


def rank(tx: Tx, wanted: usage.CallFilter) -> list[Row]:
    items, _ = rollup(tx, RollupQuery([*_ARM, "outcome"], wanted))
    arms = defaultdict(list)
    for item in items:
        if item["outcome"] != "pending":
            arms[tuple(item[name] for name in _ARM)].append(item)
    ranked = [_item(tx, dict(zip(_ARM, arm, strict=True)), found) for arm, found in arms.items()]
    return sorted(
        ranked, key=lambda i: (i["rule"], i["step"], -i["shares"]["ok"], float(i["cost_per_ok_usd"] or 0))
    )


def _item(tx: Tx, arm: Row, found: list[Row]) -> Row:
    outcomes = Counter({item["outcome"]: item["calls"] for item in found})
    calls = outcomes.total()
    cost, unpriced = (sum(item[name] for item in found) for name in ("cost", "unpriced_calls"))
    useless = False
    if sum(outcomes[outcome] for outcome in _BILLED_AND_USELESS) >= _FEWEST_RECENT:
        calls_seen, _ = usage.page(tx, usage.CallFilter(**arm), _RECENT, None)
        recent = [call["outcome"] for call in calls_seen if call["outcome"] != "pending"]
        useless = len(recent) >= _FEWEST_RECENT and all(outcome in _BILLED_AND_USELESS for outcome in recent)
    return arm | {
        "calls": calls,
        "shares": {outcome: round(outcomes[outcome] / calls, 4) for outcome in _SHARES},
        "mean_latency_ms": sum(item["latency_ms"] for item in found) // calls,
        "cost_usd": total_usd(cost, unpriced),
        "cost_per_ok_usd": total_usd(-(-cost // outcomes["ok"]), unpriced) if outcomes["ok"] else None,
        "unpriced_calls": unpriced,
        "useless": useless,
    }
