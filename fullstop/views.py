"""Stored rows as users see them. `fullstop.client.results` declares the same shapes."""

import json
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import orjson

from fullstop.common import clock, jsontext, signing
from fullstop.common.money import total_usd, usd
from fullstop.rules.plan import Plan
from fullstop.store.batches import STATUSES
from fullstop.store.images import image_id
from fullstop.store.text_sql import Row

_IMAGE_URL_HOURS = 24


@dataclass(frozen=True, slots=True)
class Links:
    base_url: str
    secret: str

    def image(self, image: str) -> str:
        # The same within an hour, so that browsers can cache the picture between polls.
        expires = (clock.now() // clock.SECOND // 3600 + 1 + _IMAGE_URL_HOURS) * 3600
        return f"{self.base_url.rstrip('/')}/images/{image}?token={signing.sign(self.secret, image, expires)}"


def run(row: Row, links: Links) -> Row:
    """Stored JSON is passed through as it is, so the result is for `orjson.dumps`."""
    outputs = row["outputs"]
    if row["images"] != "{}":
        pictures = {
            step: [
                {"url": links.image(image_id(row["id"], step, i)), "media_type": kind}
                for i, kind in enumerate(kinds)
            ]
            for step, kinds in json.loads(row["images"]).items()
        }
        outputs = jsontext.dumps(json.loads(outputs) | pictures)
    return {
        "id": row["id"],
        "rule_id": row["rule_id"],
        "rule_version": row["version"],
        "key": row["key"] or None,
        "labels": orjson.Fragment(row["labels"]),
        "job_id": row["job_id"],
        "batch_id": row["batch_id"],
        "probe": bool(row["probe"]),
        "resumed_from": row["resumed_from"],
        "resumed_as": row["resumed_as"],
        "status": row["status"],
        "inputs": orjson.Fragment(row["inputs"]),
        "created_at": clock.rfc3339(row["created_at"]),
        "started_at": clock.rfc3339(row["started_at"]),
        "finished_at": clock.rfc3339(row["finished_at"]),
        "outputs": orjson.Fragment(outputs),
        "cost_usd": total_usd(row["cost"], row["unpriced_calls"]),
        "unpriced_calls": row["unpriced_calls"],
        "pruned": row["digest"] is None,
        "error": row["error"] and orjson.Fragment(row["error"]),
    }


def batch(row: Row) -> Row:
    paused = row["paused"] if row["queued"] else None
    return {
        "id": row["id"],
        "rule_id": row["rule_id"],
        "status": "paused" if paused else "running" if row["queued"] + row["running"] else "finished",
        "paused_reason": paused,
        "total": sum(row[status] for status in STATUSES),
        "counts": {status: row[status] for status in STATUSES},
        "cost_usd": total_usd(row["cost"], row["unpriced_calls"]),
        "unpriced_calls": row["unpriced_calls"],
        "created_at": clock.rfc3339(clock.time_of(row["id"])),
    }


def rule(row: Row, plan: Plan | None, seen_reasoning: Container[str]) -> Row:
    """The stored rule, and what follows from it. Sent back by PUT, the added fields are ignored."""
    warnings = [] if plan else ["This process cannot compile the rule. Check the providers in fullstop.toml."]
    arms: list[Row] = []
    for step in plan.steps if plan else ():
        prompt = step.sketch(plan.defaults if plan else {})
        for arm in step.arms:
            cap = arm.cap(prompt.items, seen_reasoning)
            shown = {"step": step.name, "model": arm.model, "max_tokens": cap}
            arms.append(shown | {"worst_case_usd": usd(arm.worst_case(prompt, cap))})
            if missing := arm.provider.missing_setting():
                warnings.append(f"{missing} is not set here. The worker needs it for {arm.provider.name}.")
    spec: dict[str, Any] = json.loads(row["spec"])
    return {
        "id": row["id"],
        **(dict.fromkeys(("daily_cap", "daily_budget_usd", "schedule", "webhook")) | spec),
        "version": row["version"],
        "updated_at": clock.rfc3339(row["updated_at"]),
        "next_run_at": clock.rfc3339(row["next_run_at"]),
        "last_tick": row["last_tick"] and json.loads(row["last_tick"]),
        "skipped_ticks": row["skipped_ticks"],
        "input_names": plan.input_names if plan else [],
        "arms": arms,
        "warnings": list(dict.fromkeys(warnings)),
    }


DERIVED_RULE_FIELDS = (
    "id",
    "version",
    "updated_at",
    "next_run_at",
    "last_tick",
    "skipped_ticks",
    "input_names",
    "arms",
    "warnings",
)
