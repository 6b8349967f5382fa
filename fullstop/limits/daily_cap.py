"""The daily cap: how many runs a rule may pay for in a day."""

from fullstop.store.tables.limits import Counter
from fullstop.store.tables.rules import RuleLimits
from fullstop.store.tables.runs import CapPlace, Run


def needs_a_place(run: Run) -> bool:
    """True until the run's first call."""
    return run.cap_place in (CapPlace.WANTED, CapPlace.RESERVED)


def is_over(run: Run, rule: RuleLimits, today: Counter) -> bool:
    """Whether the cap, as it is now, forbids the run's first call."""
    if rule.daily_cap is None or not needs_a_place(run):
        return False
    # A run admitted today is already among today's runs, so it is held against those that have started.
    counted_today = run.cap_place is CapPlace.RESERVED and run.day == today.id
    return (today.started if counted_today else today.runs) >= rule.daily_cap


def message(rule: RuleLimits) -> str:
    return (
        f"Rule {rule.id} has used its daily_cap of {rule.daily_cap} runs for today ({rule.timezone})."
        " Raise daily_cap or wait for the next day."
    )
