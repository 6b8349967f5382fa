"""Setting budgets by label, and reading their use.

A budget is set in three steps, so that no job waits while the ledger is summed. First it is stored, and from then
on every change to a call also moves its counters. Then one statement reads the calls and the counters, and their
difference is what was spent before. Adding that to the counters puts the budget in force.
"""

from collections import defaultdict
from dataclasses import dataclass
from heapq import nlargest
from typing import Annotated, Any

from pydantic import AfterValidator, StringConstraints
from sqlalchemy import (
    BigInteger,
    CompoundSelect,
    Float,
    Select,
    Text,
    case,
    cast,
    exists,
    func,
    literal,
    literal_column,
    select,
    union_all,
)
from sqlalchemy import delete as delete_rows
from sqlmodel import col

from fullstop.common import clock
from fullstop.common.documents import checked
from fullstop.common.money import to_units, usd
from fullstop.errors import Problem, refusal
from fullstop.providers.presets import Strict, Usd
from fullstop.rules.schema import LABEL_NAME, Key
from fullstop.store import label_counters, search, sql
from fullstop.store.database import Database
from fullstop.store.label_counters import (
    BUDGETS_LOCK,
    EVERY_VALUE,
    FIRST_ID,
    counter_id,
    parse,
    scope_of,
    span_of,
)
from fullstop.store.rows import columns_of, shape_of
from fullstop.store.tables.customers import LabelBudget, LabelBudgets, Period
from fullstop.store.tables.ledger import Call, Calls, Outcome
from fullstop.store.tables.limits import Counter, Counters
from fullstop.store.tx import Tx

# A call's time is read from its worker's clock, a little before its row is written.
_CLOCK_MARGIN = 300 * clock.SECOND
_SCOPE = col(LabelBudgets.scope)
_EQUALS_AT = sql.by_database(postgres=func.strpos(_SCOPE, "="), sqlite=func.instr(_SCOPE, "="))
_VALUE = func.substr(_SCOPE, _EQUALS_AT.op("+")(literal_column("1")), type_=Text)
_IN_FORCE = select(*columns_of(LabelBudget)).where(col(LabelBudgets.in_force))


class Budget(Strict):
    """A budget as users write it."""

    usd: Usd
    period: Period
    timezone: Annotated[str, StringConstraints(max_length=64), AfterValidator(clock.check_timezone)] = "UTC"


class _Target(Strict):
    label: Annotated[str, StringConstraints(pattern=LABEL_NAME)]
    value: Key


@dataclass(slots=True)
class Use:
    """One value's use of its budget in the present period."""

    label: str
    value: str
    period: Period
    timezone: str
    amount: int
    spent: int  # Known costs.
    held: int  # The worst cases of calls in flight and of calls whose cost is not known.
    resets_at: int
    inherited: bool  # True if the budget is the label's `*`.

    @property
    def is_default(self) -> bool:
        """The `*` budget itself, which has no use of its own."""
        return self.value == EVERY_VALUE

    @property
    def left(self) -> int:
        return max(self.amount - self.spent - self.held, 0)

    @property
    def share(self) -> float:
        return 1 - self.left / self.amount if self.amount else 1

    def view(self) -> dict[str, Any]:
        sums = {"spent_usd": self.spent, "held_usd": self.held, "left_usd": self.left}
        return {
            "label": self.label,
            "value": self.value,
            "usd": usd(self.amount),
            "period": self.period,
            "timezone": self.timezone,
            **{name: None if self.is_default else usd(amount) for name, amount in sums.items()},
            "resets_at": clock.rfc3339(self.resets_at),
            "inherited": self.inherited,
        }


def _checked_scope(label: str, value: str) -> str:
    checked(_Target, {"label": label, "value": value})
    return scope_of(label, value)


def _unknown(scope: str) -> Problem:
    return refusal("unknown_budget", f"There is no budget for {scope}.")


async def put(database: Database, label: str, value: str, spec: Budget) -> tuple[Use, bool]:
    """Gives the budget's use, and whether the value had no budget of its own before."""
    budget = LabelBudget(
        id=clock.new_id(),
        scope=_checked_scope(label, value),
        amount=to_units(spec.usd),
        period=spec.period,
        timezone=spec.timezone,
    )
    stored, is_new = await database.write(_store, budget), False
    if not stored.in_force:
        is_new = await database.write(_enforce, stored, await database.report(_spent_before, stored))
    return (await database.read(_uses, [(stored, value)], clock.now()))[0], is_new


def _store(tx: Tx, budget: LabelBudget) -> LabelBudget:
    tx.serialize(BUDGETS_LOCK)
    for old in label_counters.of_scopes(tx, [budget.scope]):
        if old.in_force and (old.period, old.timezone) == (budget.period, budget.timezone):
            old.amount = budget.amount
            tx.update([old], LabelBudgets.amount)
            return old
    tx.insert_new([budget])
    return budget


def _spent_before(tx: Tx, budget: LabelBudget) -> list[Counter]:
    """What the budget's counters lack. It never changes, since the calls and the counters now move together."""
    set_at = clock.time_of(budget.id)
    moments = (set_at - _CLOCK_MARGIN, clock.now() + _CLOCK_MARGIN)
    lacking: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0])
    for start, _ in {span_of(budget, moment) for moment in moments}:
        counted = select(
            col(Counters.id), -col(Counters.spent), -col(Counters.reserved), -col(Counters.unknown)
        )
        both: CompoundSelect[*tuple[Any, ...]] = union_all(
            _sums_of_calls(budget, start), counted.where(*_counters_of(budget, start))
        )
        for key, *amounts in tx.execute(both):
            lacking[key] = [total + amount for total, amount in zip(lacking[key], amounts, strict=True)]
    return [
        Counter(id=key, spent=spent, reserved=reserved, unknown=unknown)
        for key, (spent, reserved, unknown) in lacking.items()
        if spent or reserved or unknown
    ]


def _sums_of_calls(budget: LabelBudget, moment: int) -> Select[*tuple[Any, ...]]:
    """By counter id, what `CounterChanges.count_call` makes of the period's calls."""
    (label, value), (start, end) = parse(budget.scope), span_of(budget, moment)
    labelled = sql.label(Calls.labels, label)
    is_pending, cost = col(Calls.outcome) == Outcome.PENDING, col(Calls.cost)
    amounts = (
        (~is_pending & cost.is_not(None), cost),
        (is_pending, Calls.reserved),
        (~is_pending & cost.is_(None) & ~col(Calls.failed_fast), Calls.reserved),
    )
    sums = select(
        literal(counter_id(budget, "", moment), Text) + labelled,
        *(func.sum(case(amount, else_=0)).cast(BigInteger) for amount in amounts),
    ).group_by(labelled)
    if value == EVERY_VALUE:
        in_period = (col(Calls.id) >= clock.first_id_at(start), col(Calls.id) < clock.first_id_at(end))
        return sums.where(*in_period, labelled.is_not(None))
    (term,) = search.terms_for("calls", {label: value})
    entries = search.ENTRIES
    calls = search.join_rows(entries, shape_of(Call).table, [labelled == value])
    return sums.select_from(calls).where(entries.c.term == term, entries.c.at >= start, entries.c.at < end)


def _counters_of(budget: LabelBudget, moment: int) -> tuple[Any, Any]:
    prefix = counter_id(budget, "", moment)
    # The prefix ends with a space, and `!` is the next character.
    return col(Counters.id) > prefix, col(Counters.id) < f"{prefix[:-1]}!"


def _enforce(tx: Tx, budget: LabelBudget, spent_before: list[Counter]) -> bool:
    tx.serialize(BUDGETS_LOCK)
    others = {row.id: row for row in label_counters.of_scopes(tx, [budget.scope])}
    # It is gone if a later request has replaced it, and in force if this is a replay.
    if (stored := others.pop(budget.id, None)) is None or stored.in_force:
        return not others
    _remove(tx, list(others.values()))
    tx.add(spent_before)
    stored.in_force = True
    tx.update([stored], LabelBudgets.in_force)
    return not any(other.in_force for other in others.values())


def delete(tx: Tx, label: str, value: str) -> None:
    scope = _checked_scope(label, value)
    tx.serialize(BUDGETS_LOCK)
    if not (budgets := label_counters.of_scopes(tx, [scope])) and not tx.replay:
        raise _unknown(scope)
    _remove(tx, budgets)


def _remove(tx: Tx, budgets: list[LabelBudget]) -> None:
    """The sweep removes the counters of earlier periods."""
    tx.delete(LabelBudget, (budget.id for budget in budgets))
    for budget in budgets:
        tx.execute(delete_rows(Counters).where(*_counters_of(budget, clock.now())))


def get(tx: Tx, label: str, value: str) -> Use:
    """Of the value's own budget, or else of the label's `*`."""
    scope = _checked_scope(label, value)
    found = label_counters.match(tx, [scope]).get(scope)
    if (budget := found and found.in_force()) is None:
        raise _unknown(scope)
    return _uses(tx, [(budget, value)], clock.now())[0]


def page(tx: Tx, label: str | None, limit: int, cursor: str | None) -> tuple[list[Use], str | None]:
    """Every budget, and every value that has used a `*` budget in this period, by label and value."""
    now, after, most = clock.now(), cursor or "", limit + 1
    # `>` is the character after `=`.
    budgets = _IN_FORCE if label is None else _IN_FORCE.where(f"{label}=" < _SCOPE, f"{label}>" > _SCOPE)
    found: dict[str, LabelBudget] = {}
    for default in _defaults(tx, budgets):
        first = scope_of(parse(default.scope)[0], "")
        if after < first or after.startswith(first):
            prefix = counter_id(default, "", now)
            start = prefix + (parse(after)[1] if after >= first else "")
            used = select(col(Counters.id)).where(*_counters_of(default, now), col(Counters.id) > start)
            for key in tx.column(used.order_by(col(Counters.id)).limit(most)):
                found[first + key.removeprefix(prefix)] = default
    own = tx.load(LabelBudget, budgets.where(after < _SCOPE).order_by(_SCOPE).limit(most))
    found |= {budget.scope: budget for budget in own}
    scopes = sorted(found)[:limit]
    uses = _uses(tx, [(found[scope], parse(scope)[1]) for scope in scopes], now)
    return uses, scopes[-1] if len(found) > len(scopes) else None


def fullest(tx: Tx, limit: int) -> list[Use]:
    """The database picks the candidates, so that 10,000 customers do not pass through Python."""
    now, candidates = clock.now(), []
    used = col(Counters.spent) + Counters.reserved + Counters.unknown
    for default in _defaults(tx, _IN_FORCE):
        prefix, first = counter_id(default, "", now), scope_of(parse(default.scope)[0], "")
        value = func.substr(Counters.id, len(prefix) + 1, type_=Text)
        has_own = exists().where(col(LabelBudgets.in_force), literal(first, Text) + value == _SCOPE)
        inheriting = select(value).where(*_counters_of(default, now), ~has_own)
        candidates += [(default, found) for found in tx.column(inheriting.order_by(used.desc()).limit(limit))]
    # A counter's id begins with its period's end, which is the same for budgets of one period and zone.
    kinds = select(col(LabelBudgets.period), col(LabelBudgets.timezone)).distinct()
    for period, timezone in tx.rows(kinds):
        head = f"{FIRST_ID}{clock.span_around(now, period, timezone)[1]} "
        prefix_of_own = literal(head, Text) + LabelBudgets.id + literal(" ", Text)
        its_counter = select(used).where(col(Counters.id) == prefix_of_own + _VALUE).scalar_subquery()
        # One is added to each, so that a budget of zero counts as full.
        share = (func.coalesce(its_counter, 0) + 1) / cast(LabelBudgets.amount + 1, Float)
        own = _IN_FORCE.where(col(LabelBudgets.period) == period, col(LabelBudgets.timezone) == timezone)
        found = tx.load(LabelBudget, own.where(_VALUE != EVERY_VALUE).order_by(share.desc()).limit(limit))
        candidates += [(budget, parse(budget.scope)[1]) for budget in found]
    return nlargest(limit, _uses(tx, candidates, now), key=lambda use: use.share)


def _defaults(tx: Tx, budgets: Select[*tuple[Any, ...]]) -> list[LabelBudget]:
    return tx.load(LabelBudget, budgets.where(_VALUE == EVERY_VALUE))


def _uses(tx: Tx, wanted: list[tuple[LabelBudget, str]], now: int) -> list[Use]:
    ids = [counter_id(budget, value, now) for budget, value in wanted]
    counters, unused = tx.fetch(Counter, ids), Counter(id="")
    uses = []
    for (budget, value), key in zip(wanted, ids, strict=True):
        (label, set_for), used = parse(budget.scope), counters.get(key, unused)
        uses.append(
            Use(
                label=label,
                value=value,
                period=budget.period,
                timezone=budget.timezone,
                amount=budget.amount,
                spent=used.spent,
                held=used.reserved + used.unknown,
                resets_at=span_of(budget, now).end,
                inherited=set_for != value,
            )
        )
    return uses
