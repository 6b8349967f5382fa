"""Usage rows."""

from dataclasses import dataclass, field

from fullstop.common import clock
from fullstop.store import pages
from fullstop.store.text_sql import Row
from fullstop.store.tx import Tx


def tag(step: str, outcome: str) -> str:
    return step if outcome == "ok" else f"{step}:{outcome}"


@dataclass
class CallFilter:
    rule: str | None = None
    run: str | None = None
    step: str | None = None
    provider: str | None = None
    model: str | None = None
    outcome: str | None = None
    since: int | None = None
    until: int | None = None
    labels: dict[str, str] = field(default_factory=dict)

    def dimensions(self) -> dict[str, str]:
        named = {"rule_id": self.rule, "step": self.step, "provider": self.provider, "model": self.model}
        return {
            name: value for name, value in (named | {"outcome": self.outcome}).items() if value is not None
        }

    def where(self, tx: Tx) -> pages.Where:
        where = pages.Where().add("run_id = ?", self.run)
        for column, value in self.dimensions().items():
            where.add(f"{column} = ?", value)
        for name, value in self.labels.items():
            where.label(tx, name, value)
        where.add("id >= ?", None if self.since is None else clock.first_id_at(self.since))
        where.add("id < ?", None if self.until is None else clock.first_id_at(self.until))
        # These change no answer. They lead the planner to a small index.
        if self.outcome == "pending":
            where.add("run_id IN (SELECT run_id FROM markers WHERE state = 'running')")
        elif self.outcome not in (None, "ok"):
            where.add("message IS NOT NULL")
        return where


def page(tx: Tx, wanted: CallFilter, limit: int, cursor: str | None) -> tuple[list[Row], str | None]:
    return pages.page(tx, "calls", wanted.where(tx), limit, cursor)
