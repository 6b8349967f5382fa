"""A question about usage: what to group the calls by, and which calls."""

import re
from dataclasses import dataclass, field

from fullstop.errors import invalid
from fullstop.ledger import periods
from fullstop.ledger.usage import CallFilter
from fullstop.rules.schema import LABEL_NAME
from fullstop.store.deltas import DIMENSIONS

COLUMNS = {name.removesuffix("_id"): (name,) for name in DIMENSIONS} | {"tag": ("step", "outcome")}


@dataclass
class RollupQuery:
    by: list[str]
    wanted: CallFilter = field(default_factory=CallFilter)
    timezone: str = "UTC"

    def __post_init__(self) -> None:
        self.by = list(dict.fromkeys(self.by))
        for name in self.by:
            is_label = name.startswith("label.") and re.fullmatch(LABEL_NAME, name.removeprefix("label."))
            if not is_label and name not in (*COLUMNS, *periods.UNITS):
                known = ", ".join((*COLUMNS, *periods.UNITS, "label.NAME"))
                raise invalid("by", f"{name[:80]!r} is not one of {known}")
        if len(self.by) > 16:
            raise invalid("by", "at most 16 fields")
        self.unit = next((unit for unit in periods.UNITS if unit in self.by), None)
        self.columns = list(dict.fromkeys(c for name in self.by for c in COLUMNS.get(name, ())))
        self.labels = [name.removeprefix("label.") for name in self.by if name.startswith("label.")]
