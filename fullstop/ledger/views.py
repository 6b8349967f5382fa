"""The ledger as users see it. `fullstop.client.results` declares the same shapes."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from fullstop.common import clock
from fullstop.common.money import total_usd, usd
from fullstop.ledger.rollups import Group, Rollup
from fullstop.ledger.sums import Sums
from fullstop.ledger.usage import tag
from fullstop.store.tables.ledger import Call

Json = dict[str, Any]


def call(row: Call) -> Json:
    return {
        "id": row.id,
        "run_id": row.run_id,
        "rule_id": row.rule_id,
        "key": row.key or None,
        "labels": orjson.loads(row.labels),
        "step": row.step,
        "tag": tag(row.step, row.outcome.value),
        "outcome": row.outcome.value,
        "provider": row.provider,
        "model": row.model,
        "finish_reason": row.finish_reason,
        "max_tokens": row.max_tokens,
        "input_tokens": row.input_tokens,
        "cached_tokens": row.cached_tokens,
        "output_tokens": row.output_tokens,
        "reasoning_tokens": row.reasoning_tokens,
        "cost_usd": usd(row.cost),
        "economy": row.economy,
        **_savings(row),
        "latency_ms": row.latency_ms,
        "request_id": row.request_id,
        "created_at": clock.rfc3339(row.created_at),
        "blocks": orjson.loads(row.blocks or "[]"),
        "message": row.message or None,
        "rejected_text": row.rejected_text and json.loads(row.rejected_text),
    }


def sums(found: Sums) -> Json:
    cost = total_usd(found.cost, found.unpriced_calls)
    return {
        "calls": found.calls,
        "input_tokens": found.input_tokens,
        "output_tokens": found.output_tokens,
        "reasoning_tokens": found.reasoning_tokens,
        "cost_usd": cost,
        # Calls with no known cost may or may not be waste, so this follows the cost's own null.
        "wasted_cost_usd": cost and usd(found.wasted_cost),
        "unpriced_calls": found.unpriced_calls,
        **_savings(found),
    }


def _savings(found: Call | Sums) -> Json:
    return {"cache_saving_usd": usd(found.cache_saving), "economy_saving_usd": usd(found.economy_saving)}


def rollup_items(by: list[str], items: Iterable[tuple[Group, Sums]]) -> Iterator[Json]:
    return (dict(zip(by, group, strict=True), **sums(item)) for group, item in items)


def rollup(found: Rollup) -> Json:
    """All at once, so only for a rollup that is known to be small."""
    return {"items": list(rollup_items(found.by, found.items.items())), "total": sums(found.total)}
