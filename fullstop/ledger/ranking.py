"""Model ranking: per step and model, what its calls came to and what a usable result cost."""

from collections import defaultdict
from dataclasses import dataclass

from fullstop.common.money import total_usd
from fullstop.ledger import usage
from fullstop.ledger.rollups import RollupQuery, rollup
from fullstop.ledger.sums import Sums
from fullstop.store.tx import Tx

_SHARES = ("ok", "empty", "truncated", "refused", "invalid", "timeout", "rate_limited", "error", "unknown")
_BILLED_AND_USELESS = ("empty", "truncated", "refused", "invalid")
_RECENT = 5
_FEWEST_RECENT = 3


@dataclass
class Ranking:
    rule: str
    step: str
    provider: str
    model: str
    calls: int
    shares: dict[str, float]
    mean_latency_ms: int
    cost_usd: str | None
    cost_per_ok_usd: str | None
    unpriced_calls: int
    useless: bool


def rank(tx: Tx, wanted: usage.CallFilter) -> list[Ranking]:
    found = rollup(tx, RollupQuery(["rule", "step", "provider", "model", "outcome"], wanted))
    arms: dict[tuple[str, str, str, str], dict[str, Sums]] = defaultdict(dict)
    for (rule, step, provider, model, outcome), sums in found.items.items():
        if outcome != "pending":
            arms[rule, step, provider, model][outcome] = sums
    ranked = [_item(tx, *arm, outcomes) for arm, outcomes in arms.items()]
    return sorted(ranked, key=lambda i: (i.rule, i.step, -i.shares["ok"], float(i.cost_per_ok_usd or 0)))


def _item(tx: Tx, rule: str, step: str, provider: str, model: str, outcomes: dict[str, Sums]) -> Ranking:
    counts = {outcome: outcomes.get(outcome, Sums()).calls for outcome in _SHARES}
    calls = sum(counts.values())
    cost = sum(sums.cost for sums in outcomes.values())
    unpriced = sum(sums.unpriced_calls for sums in outcomes.values())
    useless = False
    if sum(counts[outcome] for outcome in _BILLED_AND_USELESS) >= _FEWEST_RECENT:
        arm = usage.CallFilter(rule=rule, step=step, provider=provider, model=model)
        recent = [call.outcome for call in usage.page(tx, arm, _RECENT, None)[0] if call.outcome != "pending"]
        useless = len(recent) >= _FEWEST_RECENT and all(outcome in _BILLED_AND_USELESS for outcome in recent)
    return Ranking(
        rule,
        step,
        provider,
        model,
        calls,
        shares={outcome: round(count / calls, 4) for outcome, count in counts.items()},
        mean_latency_ms=sum(sums.latency_ms for sums in outcomes.values()) // calls,
        cost_usd=total_usd(cost, unpriced),
        cost_per_ok_usd=total_usd(-(-cost // counts["ok"]), unpriced) if counts["ok"] else None,
        unpriced_calls=unpriced,
        useless=useless,
    )
