"""The lines that runs wait in. A line's name says what it waits for."""

from collections.abc import Collection, Iterable
from enum import StrEnum

from sqlalchemy import exists, or_
from sqlmodel import col, select

from fullstop.store.sql import each
from fullstop.store.tables.runs import Waits
from fullstop.store.tx import Tx


class LineKind(StrEnum):
    PROVIDER = "provider"  # Its configured limits.
    ARMS = "arms"  # Any one of these arms, which are down or were slowed by a 429.
    BUDGET = "budget"  # A rule's, or that of all rules.
    LABEL = "label"  # The budget of one label's value.
    EARLIER_RUN = "earlier_run"  # Each run waits for the live run of its own rule and key.
    RETRY = "retry"  # Each run's own time.
    ECONOMY = "economy"  # A model's next submission. Workers take these runs themselves, with no job.


def of_provider(name: str) -> str:
    return f"{LineKind.PROVIDER}:{name}"


def of_arms(arm_ids: Iterable[str]) -> str:
    return f"{LineKind.ARMS}:{' '.join(arm_ids)}"


def of_budget(scope: str) -> str:
    return f"{LineKind.BUDGET}:{scope}"


def of_label(scope: str) -> str:
    return f"{LineKind.LABEL}:{scope}"


def of_economy(model: str, endpoint: str) -> str:
    return f"{LineKind.ECONOMY}:{model} {endpoint}"


def model_of(economy_line: str) -> str:
    return parse(economy_line)[1].partition(" ")[0]


# The line of runs whose call is in a submission. Every other line of economy sorts between these two.
SUBMITTED, AFTER_ECONOMY = f"{LineKind.ECONOMY}:", f"{LineKind.ECONOMY};"
# Every line of a label sorts between these two.
BEFORE_LABELS, AFTER_LABELS = f"{LineKind.LABEL}:", f"{LineKind.LABEL};"
RETRIES = f"{LineKind.RETRY}:"
NEXT_RUNS = f"{LineKind.EARLIER_RUN}:"


def parse(line: str) -> tuple[str, str]:
    """Its kind, and what it names."""
    kind, _, subject = line.partition(":")
    return kind, subject


_LINE = each("lines")
# Asking for each value of `released` lets both use the index.
_OCCUPIED = select(_LINE).where(
    or_(*(exists().where(col(Waits.released) == flag, col(Waits.line) == _LINE) for flag in (False, True)))
)


def occupied(tx: Tx, lines: Collection[str]) -> set[str]:
    return set(tx.column(_OCCUPIED, lines=list(lines))) if lines else set()
