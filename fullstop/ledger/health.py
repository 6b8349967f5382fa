"""An arm's health: one verdict, with its reason and remedy, from outages, the latest calls and headroom."""

from collections import Counter
from collections.abc import Container, Iterable
from typing import NamedTuple, get_args

from sqlalchemy import bindparam, select
from sqlmodel import col

from fullstop.client.results import ArmHealth, Headroom, Verdict
from fullstop.common import clock
from fullstop.ledger import headroom
from fullstop.ledger.headroom import ArmCalls
from fullstop.ledger.pacing import paced
from fullstop.limits import outages
from fullstop.limits.arms import arm_id
from fullstop.rules.plan import ArmPlan
from fullstop.rules.schema import ScaledCap
from fullstop.store.rows import columns_of
from fullstop.store.tables.ledger import Call, Calls, Outcome
from fullstop.store.tables.limits import ArmState, ArmStates
from fullstop.store.tx import Tx

_BILLED_AND_USELESS = (Outcome.EMPTY, Outcome.TRUNCATED, Outcome.REFUSED, Outcome.INVALID)
# A 429 is waited out and a cancelled call is `unknown`, so neither counts against an arm.
_BAD = (*_BILLED_AND_USELESS, Outcome.ERROR, Outcome.TIMEOUT)
# This many bad calls in a row condemn an arm, or fewer if it has had no good one.
_STREAK, _STREAK_FROM_THE_START = 5, 3

_DOWN = select(*columns_of(ArmState)).where(col(ArmStates.down))
_LATEST_BAD = (
    select(*columns_of(Call))
    .where(
        *(getattr(Calls, name) == bindparam(name) for name in ("rule_id", "step", "provider", "model")),
        col(Calls.id) >= bindparam("first"),
        col(Calls.id) <= bindparam("last"),
        col(Calls.created_at) > bindparam("after"),
        col(Calls.outcome).in_(_BAD),
        col(Calls.message).is_not(None),
    )
    .order_by(col(Calls.id).desc())
    .limit(_STREAK)
)


class _Advice(NamedTuple):
    remedy: str | None = None
    setting: str | None = None


def judge(tx: Tx, arms: list[ArmCalls], reasoners: Container[str], since: int) -> list[ArmHealth]:
    """Those of the arms that were called or are down, worst first."""
    down = {state.id: state for state in tx.load(ArmState, _DOWN)}
    found = []
    for called in paced(tx, arms, 20):
        outage = down.get(arm_id(called.arm.model, called.arm.provider.base_url))
        if called.peaks or outage:
            streak = [] if outage else _streak(tx, called, reasoners, since)
            found.append(_health(called, outage, streak, headroom.judge_arm(called, reasoners)))
    worst_first = get_args(Verdict)
    return sorted(found, key=lambda h: (worst_first.index(h.verdict), h.headroom or 0, -h.calls, h.rule))


def _streak(tx: Tx, called: ArmCalls, reasoners: Container[str], since: int) -> list[Call]:
    """The arm's latest calls, newest first, if enough of them in a row were bad."""
    arm = called.arm
    last_good = max((row.last_at for row in called.peaks if row.outcome == Outcome.OK), default=0)
    bad = [row for row in called.peaks if row.outcome in _BAD and row.last_at > last_good]
    needed = _STREAK if last_good else _STREAK_FROM_THE_START
    if sum(row.calls for row in bad) < needed:
        return []
    after = last_good or since - since % clock.DAY
    calls = tx.load(
        Call,
        _LATEST_BAD,
        **{
            "rule_id": called.rule,
            "step": called.step.name,
            "provider": arm.provider.name,
            "model": arm.name,
        },
        after=after,
        # A call's id and its time are taken a moment apart.
        first=clock.first_id_at(after - clock.MINUTE),
        last=clock.first_id_at(max(row.last_at for row in bad) + clock.MINUTE),
    )
    calls = [call for call in calls if not _has_more_room_now(call, arm, reasoners)]
    return calls if len(calls) >= needed else []


def _has_more_room_now(call: Call, arm: ArmPlan, reasoners: Container[str]) -> bool:
    cap = arm.cap(call.items or 1, reasoners) or 0
    return call.outcome is Outcome.TRUNCATED and cap > (call.max_tokens or 0)


def _health(
    called: ArmCalls, outage: ArmState | None, streak: list[Call], room: Headroom | None
) -> ArmHealth:
    arm = called.arm
    verdict: Verdict
    if outage:
        verdict, reason, advice = "down", outages.message(outage), _for_outage(called)
    elif streak:
        outcomes = Counter(call.outcome for call in streak)
        verdict = "useless" if all(outcome in _BILLED_AND_USELESS for outcome in outcomes) else "failing"
        commonest = outcomes.most_common(1)[0][0]
        reason = _streak_in_words(streak, outcomes, commonest)
        advice = _for_outcome(commonest, called, room)
    elif room and room.verdict != "safe":
        verdict, reason, advice = room.verdict, _room_in_words(room), _for_cap(called, room)
    else:
        verdict, reason, advice = "safe", "Nothing suggests that its next call will fail.", _Advice()
    calls = sum(row.calls for row in called.peaks)
    found = ArmHealth(
        called.rule, called.step.name, arm.provider.name, arm.name, verdict, reason, *advice, calls
    )
    if room:
        found.max_tokens, found.suggested_max_tokens = room.max_tokens, room.suggested_max_tokens
        found.peak_output_tokens, found.headroom = room.peak_output_tokens, room.headroom
        found.reasoning_share = room.reasoning_share
    return found


def _streak_in_words(streak: Iterable[Call], outcomes: Counter[Outcome], commonest: Outcome) -> str:
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
    text = f"None of its last {outcomes.total()} calls was usable: {counts}."
    # Only the provider's words tell one error from another.
    message = next(call.message for call in streak if call.outcome is commonest)
    return f"{text} {message}" if commonest is Outcome.ERROR and message else text


def _room_in_words(room: Headroom) -> str:
    if room.verdict == "truncating":
        return f"Its answers do not all fit its cap of {room.max_tokens:,} tokens."
    return f"Its longest answer leaves {room.headroom:.0%} of its cap of {room.max_tokens:,} tokens."


def _for_outage(called: ArmCalls) -> _Advice:
    provider, step = called.arm.provider, called.step
    check = f"It is tried again until it answers. Check {provider.name}'s status and {provider.env}_BASE_URL."
    if any(arm.model != called.arm.model for arm in step.arms):
        return _Advice(f"{check} Meanwhile runs go to the step's other models.")
    return _Advice(
        f"{check} Runs wait for it, unless you add a model to step {step.name}.",
        f"{called.step_field}.models",
    )


def _for_outcome(outcome: Outcome, called: ArmCalls, room: Headroom | None) -> _Advice:
    arm, step, field = called.arm, called.step.name, called.step_field
    match outcome:
        case Outcome.TRUNCATED if room:
            return _for_cap(called, room)
        case Outcome.TIMEOUT:
            return _Advice(
                f"Raise timeout_seconds on step {step}, or use a faster model.", f"{field}.timeout_seconds"
            )
        case Outcome.ERROR:
            remedy = f"Check the model's name and {arm.provider.name}'s key and address, or replace this arm."
            return _Advice(remedy, arm.field)
        case Outcome.INVALID:
            return _Advice(f"Loosen the schema of step {step}, or use a stronger model.", f"{field}.schema")
        case _:
            return _Advice(f"Reword the prompt of step {step}, or use another model.", f"{field}.prompt")


def _for_cap(called: ArmCalls, room: Headroom) -> _Advice:
    """An arm's own cap overrides its step's, so raising the step's would change nothing."""
    arm, step, size = called.arm, called.step, f"{room.suggested_max_tokens:,}"
    if room.suggested_max_tokens <= room.max_tokens:
        remedy = "The cap is already the most that this model takes. Ask for less, lower effort, or use another model."
        return _Advice(remedy, arm.field)
    if arm.spec.max_tokens:
        remedy = f"Raise max_tokens on the arm {arm.model} to {size}. It overrides the step's."
        return _Advice(remedy, f"{arm.field}.max_tokens")
    field = f"{called.step_field}.max_tokens"
    if isinstance(step.spec.max_tokens, ScaledCap):
        remedy = (
            f"Raise base or per_item in the max_tokens of step {step.name}, so that such a call gets {size}."
        )
        return _Advice(remedy, field)
    return _Advice(
        f"{'Raise' if step.spec.max_tokens else 'Set'} max_tokens on step {step.name} to {size}.", field
    )
