"""What calls tell of their model, and how many calls a model can take."""

from dataclasses import dataclass
from functools import lru_cache

from fullstop.common import jsontext
from fullstop.limits import outages, pace, rate_limits
from fullstop.store.tables.limits import ArmState
from fullstop.store.tx import Tx


@lru_cache(maxsize=4096)
def arm_id(model: str, base_url: str | None) -> str:
    """The address is part of it, so that correcting a wrong one ends its outage at once."""
    return jsontext.digest([model, base_url])[:16]


@dataclass(slots=True)
class Answered:
    """The provider is up, whatever the guard made of its answer."""

    # The pace that its rate-limit headers ask for. It is 0 while they show room to spare.
    seconds_per_call: float = 0


@dataclass(slots=True)
class Failed:
    """A 5xx, no connection, or no response."""

    cause: str


@dataclass(slots=True)
class Throttled:
    """A 429."""

    retry_after: float


@dataclass(slots=True)
class ArmReport:
    arm_id: str
    model: str
    sent_at: int
    news: Answered | Failed | Throttled


def learn(tx: Tx, reports: list[ArmReport], now: int, outage_seconds: float) -> None:
    models = {report.arm_id: report.model for report in reports}
    tx.insert_new(ArmState(id=key, model=model) for key, model in sorted(models.items()))
    arms = tx.fetch(ArmState, models, lock=True)
    for report in reports:
        arm = arms[report.arm_id]
        match report.news:
            case Answered(seconds_per_call):
                outages.count_answer(arm, report.sent_at, now)
                pace.count_answer(arm, seconds_per_call, now)
            case Failed(cause):
                outages.count_failure(arm, cause, now, outage_seconds)
            case Throttled(retry_after):
                pace.count_refusal(arm, report.sent_at, retry_after, now)
    tx.update(arms.values())


def is_paced(arm: ArmState, now: int) -> bool:
    """True if granting a call changes the arm's row."""
    return arm.down or pace.spacing(arm, now) > 0


def is_watched(arm: ArmState, now: int) -> bool:
    """True if an answer would be news. Otherwise answers are not reported, which saves a write."""
    return not arm.answered_at or arm.failures > 0 or arm.throttled_since > 0 or is_paced(arm, now)


def room(arm: ArmState, now: int) -> int:
    starts = rate_limits.arm_room(arm, now)
    return min(starts, int(outages.is_trial_due(arm, now))) if arm.down else starts
