"""Model ranking: per step and model, what its calls came to and what a usable result cost."""

from collections import defaultdict
from dataclasses import dataclass

from fullstop.client.results import ArmHealth, Verdict
from fullstop.common.money import total_usd
from fullstop.ledger import usage
from fullstop.ledger.pacing import paced
from fullstop.ledger.rollups import RollupQuery, rollup
from fullstop.ledger.sums import Sums
from fullstop.store.tx import Tx

_SHARES = ("ok", "empty", "truncated", "refused", "invalid", "timeout", "rate_limited", "error", "unknown")
Arm = tuple[str, str, str, str]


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
    verdict: Verdict | None  # Its health. None if its rule no longer has it, or it has had no call lately.


def rank(tx: Tx, wanted: usage.CallFilter, health: list[ArmHealth]) -> list[Ranking]:
    found = rollup(tx, RollupQuery(["rule", "step", "provider", "model", "outcome"], wanted))
    arms: dict[Arm, dict[str, Sums]] = defaultdict(dict)
    for (rule, step, provider, model, outcome), sums in paced(tx, found.drain()):
        if outcome != "pending":
            arms[rule, step, provider, model][outcome] = sums
    verdicts = {(arm.rule, arm.step, arm.provider, arm.model): arm.verdict for arm in health}
    ranked = [_item(arm, outcomes, verdicts.get(arm)) for arm, outcomes in paced(tx, arms.items(), 50)]
    return sorted(ranked, key=lambda i: (i.rule, i.step, -i.shares["ok"], float(i.cost_per_ok_usd or 0)))


def _item(arm: Arm, outcomes: dict[str, Sums], verdict: Verdict | None) -> Ranking:
    counts = {outcome: outcomes.get(outcome, Sums()).calls for outcome in _SHARES}
    calls = sum(counts.values())
    cost = sum(sums.cost for sums in outcomes.values())
    unpriced = sum(sums.unpriced_calls for sums in outcomes.values())
    return Ranking(
        *arm,
        calls,
        shares={outcome: round(count / calls, 4) for outcome, count in counts.items()},
        mean_latency_ms=sum(sums.latency_ms for sums in outcomes.values()) // calls,
        cost_usd=total_usd(cost, unpriced),
        cost_per_ok_usd=total_usd(-(-cost // counts["ok"]), unpriced) if counts["ok"] else None,
        unpriced_calls=unpriced,
        useless=verdict == "useless",
        verdict=verdict,
    )
