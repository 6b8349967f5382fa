"""Budgets: each label's, which are set here, and each rule's, which are set in its editor."""

from fastapi import APIRouter, Request, Response

from fullstop.common.documents import checked
from fullstop.common.money import usd
from fullstop.errors import Problem
from fullstop.limits import label_budgets
from fullstop.runs import overview
from fullstop.store.database import Unavailable

from ..state import runtime_of
from . import zones
from .forms import Fields, errors_by_field, plain_number
from .pages import form, page, redirect, report

router = APIRouter(prefix="/ui/budgets")
_SHOWN = 50


@router.get("")
async def budgets_page(request: Request, label: str = "", value: str = "") -> Response:
    """With a label and a value, the form holds their budget, to be changed."""
    fields = {"label": "customer", "period": "month", "timezone": zones.of(request)}
    if label and value:
        use = await runtime_of(request).database.read(label_budgets.get, label, value)
        fields = {"usd": usd(use.amount) or "", "period": use.period, "timezone": use.timezone}
        fields |= {"label": label, "value": value}
    return await _budgets(request, fields)


@router.post("")
async def set_budget(request: Request) -> Response:
    fields = {name: text.strip() for name, text in (await form(request)).items()}
    label, value = fields.get("label", ""), fields.get("value", "")
    try:
        given = {"usd": plain_number(fields.get("usd", "")), "period": fields.get("period")}
        budget = checked(label_budgets.Budget, given | {"timezone": fields.get("timezone") or "UTC"})
        await label_budgets.put(runtime_of(request).database, label, value, budget)
    except Unavailable:
        raise
    except Problem as problem:
        return await _budgets(request, fields, problem)
    return report(redirect("/ui/budgets"), "The budget was set", f"It now holds for {label}={value}.")


@router.post("/delete")
async def delete_budget(request: Request, label: str, value: str) -> Response:
    await runtime_of(request).database.write(label_budgets.delete, label, value)
    return report(redirect("/ui/budgets"), "The budget was removed", f"It was for {label}={value}.")


async def _budgets(request: Request, fields: Fields, problem: Problem | None = None) -> Response:
    runtime, cursor = runtime_of(request), request.query_params.get("cursor")
    uses, cursor = await runtime.database.report(label_budgets.page, None, _SHOWN, cursor)
    allowances = await runtime.database.report(overview.allowances, runtime.settings.global_budget)
    return page(
        request,
        "budgets",
        problem.status if problem else 200,
        fields=fields,
        errors=errors_by_field(problem, fields) if problem else {},
        uses=uses,
        next=cursor,
        allowances=allowances[:_SHOWN],
        more_allowances=len(allowances[_SHOWN:]),
    )
