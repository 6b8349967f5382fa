"""Headroom: how near each arm's answers come to the cap that the rule would send now."""

from collections import defaultdict
from collections.abc import Container, Mapping

from fullstop.common import clock, sizes
from fullstop.rules.plan import ArmPlan, Plan
from fullstop.store.pages import Where
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx

_ORDER = ("truncating", "thin", "safe")


def peaks(tx: Tx, rule: str | None, since: int) -> list[Row]:
    """Each arm's calls since the UTC day of `since`, by outcome and cap, with its rule's present version."""
    where = Where().add("day >= ?", since // clock.DAY).add("rule_id = ?", rule).add("NOT deleted")
    groups = "rule_id, version, step, provider, model, outcome, max_tokens, items"
    sums = ", ".join(
        f"CAST(sum({name}) AS BIGINT) AS {name}" for name in ("calls", "output_tokens", "reasoning_tokens")
    )
    return tx.text_rows(
        f"SELECT {groups}, {sums}, max(peak) AS peak, max(last_at) AS last_at"
        f" FROM peaks JOIN rules ON rules.id = rule_id WHERE {where} GROUP BY {groups}",
        **where.params,
    )


def judge(rows: list[Row], plans: Mapping[str, Plan], seen_reasoning: Container[str]) -> list[Row]:
    """`plans` holds each rule as it is now, by version. Arms that a rule no longer has are left out."""
    answered = defaultdict(list)
    for row in rows:
        if row["max_tokens"] and (row["peak"] or row["outcome"] == "truncated"):
            answered[row["version"], row["step"], f"{row['provider']}/{row['model']}"].append(row)
    items = []
    for (version, step_name, model), found in answered.items():
        steps = plans[version].steps if version in plans else []
        arms = [arm for step in steps if step.name == step_name for arm in step.arms if arm.model == model]
        # A chain can name a model twice, to try again with more room. The roomier arm decides.
        if arms := [arm for arm in arms if arm.wire != "images"]:
            items.append(
                _item(max(arms, key=lambda arm: arm.cap(1, seen_reasoning) or 0), found, seen_reasoning)
            )
    return sorted(items, key=lambda item: (_ORDER.index(item["verdict"]), item["headroom"], item["rule"]))


def _item(arm: ArmPlan, rows: list[Row], seen_reasoning: Container[str]) -> Row:
    judged = []
    for row in rows:
        cap = arm.cap(row["items"] or 1, seen_reasoning) or 1
        cut = row["outcome"] == "truncated"
        used = row["peak"] or row["max_tokens"]
        if (cut and cap <= row["max_tokens"]) or used > cap:
            verdict = "truncating"
        else:
            verdict = "thin" if used * 2 > cap else "safe"
        # A cut-off answer shows only that it needed more, so it gets twice the margin.
        judged.append((-_ORDER.index(verdict), used / cap, cap, 4 * row["max_tokens"] if cut else 2.5 * used))
    worst, share, cap, _ = max(judged)
    needed = int(-(-max(item[3] for item in judged) // 100) * 100)
    output = sum(row["output_tokens"] for row in rows)
    return {
        "rule": rows[0]["rule_id"],
        **{name: rows[0][name] for name in ("step", "provider", "model")},
        "calls": sum(row["calls"] for row in rows),
        "max_tokens": cap,
        "peak_output_tokens": max(row["peak"] for row in rows),
        "headroom": round(max(1 - share, 0), 3),
        "reasoning_share": round(min(sum(row["reasoning_tokens"] for row in rows) / (output or 1), 1), 3),
        "suggested_max_tokens": max(
            cap, min(needed, arm.family.output_limit or sizes.MAX_TOKENS) if worst > -2 else 0
        ),
        "verdict": _ORDER[-worst],
    }
