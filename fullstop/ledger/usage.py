"""Usage rows."""

from dataclasses import dataclass, field

from sqlalchemy import ColumnElement, select
from sqlmodel import col

from fullstop.common import clock
from fullstop.store import search
from fullstop.store.sql import label
from fullstop.store.tables.ledger import Call, Calls
from fullstop.store.tables.runs import Markers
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

    def terms(self) -> list[int]:
        """Where the search index has these calls. Empty if another index serves better."""
        if self.run is not None or self.outcome == "pending" or (self.rule is not None and not self.labels):
            return []
        return search.terms_for("calls", self.labels, self.outcome)

    def conditions(self) -> list[ColumnElement[bool]]:
        found = [getattr(Calls, name) == value for name, value in self.dimensions().items()]
        found += [label(Calls.labels, name) == value for name, value in self.labels.items()]
        if self.run is not None:
            found.append(Calls.run_id == self.run)
        if self.since is not None:
            found.append(Calls.id >= clock.first_id_at(self.since))
        if self.until is not None:
            found.append(Calls.id < clock.first_id_at(self.until))
        # These change no answer. They lead the planner to a small index.
        if self.outcome == "pending":
            found.append(col(Calls.run_id).in_(select(col(Markers.run_id))))
        elif self.outcome not in (None, "ok"):
            found.append(col(Calls.message).is_not(None))
        return found


def page(tx: Tx, wanted: CallFilter, limit: int, cursor: str | None) -> tuple[list[Call], str | None]:
    found = search.Search(wanted.conditions(), wanted.terms(), wanted.since, wanted.until)
    return search.page(tx, Call, found, limit, cursor)
