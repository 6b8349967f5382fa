"""From an uploaded file to a batch: the mapping, a sample prompt, the estimate, a trial, and then the rest."""

import asyncio
import io
import json
from collections.abc import AsyncGenerator, Mapping
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from fullstop.catalogue.mapping import Choices, Columns, RuleInputs
from fullstop.catalogue.rows import ANY_AGE, TRIAL_ROWS, Catalogue, Row, in_requests, read_table
from fullstop.catalogue.table import CatalogueError, SheetNeeded
from fullstop.common import jsontext, sizes
from fullstop.errors import Problem, invalid
from fullstop.rules import stored, views
from fullstop.rules.plan import Plan
from fullstop.rules.sandbox import without_blocking
from fullstop.rules.schema import Generate, GenerateBatch
from fullstop.runs import batches, estimate, uploads
from fullstop.runs.uploads import UploadedFile
from fullstop.runtime import Runtime
from fullstop.store.tables.rules import StoredRule

from .. import web
from ..state import runs_of, runtime_of
from .formats import count
from .pages import form, page, redirect, report

router = APIRouter(prefix="/ui/catalogues")
_INPUT = "input."
_RULES_OFFERED = 1000


async def read_upload(request: Request) -> None:
    """A form with a file is multipart. This runs before the form's token is checked, and leaves its fields."""
    if not request.headers.get("content-type", "").startswith("multipart/form-data"):
        return

    async def body() -> AsyncGenerator[bytes]:
        yield await web.read_bytes(request, sizes.BODY_BYTES)

    try:
        parts = await MultiPartParser(request.headers, body(), max_files=1, max_fields=10).parse()
    except (MultiPartException, ValueError):
        raise invalid("form", "could not be read. Choose the file again") from None
    request.state.form = {name: value for name, value in parts.items() if isinstance(value, str)}
    if isinstance(file := parts.get("file"), UploadFile) and file.filename:
        name = "".join(filter(str.isprintable, file.filename))[-200:]
        request.state.upload = UploadedFile(name or "catalogue", await file.read())
    await parts.close()


@router.get("/new")
async def upload_page(request: Request, rule: str = "") -> Response:
    rules, _ = await runtime_of(request).database.report(stored.page, _RULES_OFFERED, None)
    offered = sorted({row.id for row in rules} | ({rule} if rule else set()))
    return page(
        request,
        "catalogue_upload",
        rules={name: name for name in offered},
        fields={"rule": rule},
        most_mb=sizes.BODY_BYTES >> 20,
    )


@router.post("")
async def upload_file(request: Request) -> Response:
    runtime, rule_id = runtime_of(request), (await form(request)).get("rule", "")
    await runtime.rules.current(rule_id, fresh=True)
    if not hasattr(request.state, "upload"):
        return report(redirect("/ui/catalogues/new", rule=rule_id), "Choose a file first", tone="warn")
    return redirect(address(await uploads.store(runtime, request.state.upload), rule_id, Choices()))


def address(upload_id: str, rule_id: str, choices: Choices) -> str:
    """The choices are in the address, so that the page can be reloaded, shared and come back to."""
    fields = {
        "rule": rule_id,
        **{name: value for name, value in _fields(choices).items() if value or name.startswith(_INPUT)},
    }
    return f"/ui/catalogues/{upload_id}?{urlencode(fields)}"


def _fields(choices: Choices) -> dict[str, str]:
    named = {name: getattr(choices, name) or "" for name in ("key_column", "sheet", "encoding")}
    inputs = {_INPUT + name: header for name, header in choices.columns.items()}
    return named | inputs | {"keep_first": "on" if choices.keep_first else ""}


def _choices(fields: Mapping[str, str]) -> Choices:
    return Choices(
        key_column=fields.get("key_column") or None,
        columns={
            name.removeprefix(_INPUT): header for name, header in fields.items() if name.startswith(_INPUT)
        },
        sheet=fields.get("sheet") or None,
        encoding=fields.get("encoding") or None,
        keep_first=bool(fields.get("keep_first")),
    )


@dataclass
class _Reading:
    """As much as could be learned of a file. Its choices are those that apply, made by the user or not."""

    choices: Choices
    sheets: list[str] = field(default_factory=list)
    headers: list[str] = field(default_factory=list)
    catalogue: Catalogue | None = None
    error: CatalogueError | None = None

    def close(self) -> None:
        if self.catalogue:
            self.catalogue.close()


def _read(file: UploadedFile, rule: RuleInputs, choices: Choices) -> _Reading:
    reading = _Reading(choices)
    try:
        table = read_table(io.BytesIO(file.data), file.name, choices)
        columns = Columns(table)
        reading.sheets = sorted([table.sheet, *table.other_sheets]) if table.sheet else []
        reading.headers = labels = columns.labels
        # A choice made for another sheet or an earlier version of the rule no longer applies.
        chosen = {
            name: header
            for name, header in choices.columns.items()
            if name in rule.read and header in ("", *labels)
        }
        key = choices.key_column if choices.key_column in labels else None
        with suppress(CatalogueError):  # Reading the rows will say the same.
            key = key or labels[columns.key(None)]
        with suppress(CatalogueError):
            feeds = columns.feeds(rule, chosen)
            chosen = {name: labels[feeds[name]] if name in feeds else "" for name in rule.read}
        reading.choices = replace(choices, key_column=key, columns=chosen, sheet=table.sheet)
        reading.catalogue = Catalogue(table, rule, reading.choices)
    except CatalogueError as error:
        reading.error = error
        reading.sheets = error.sheets if isinstance(error, SheetNeeded) else reading.sheets
    return reading


async def _open(runtime: Runtime, upload_id: str, plan: Plan, choices: Choices) -> tuple[str, _Reading]:
    if (file := await uploads.load(runtime, upload_id)) is None:
        raise Problem(404, "unknown_upload", "This file is no longer here. Upload it again.")
    rule = RuleInputs.of(views.inputs_read(plan.steps), plan.defaults)
    return file.name, await asyncio.to_thread(_read, file, rule, choices)


def _items(rows: list[Row]) -> list[Generate]:
    return [Generate(key=row.key, inputs=row.inputs) for row in rows]


def _seen(plan: Plan, choices: Choices) -> str:
    return jsontext.digest([plan.version, _fields(choices)])


@router.get("/{upload_id}")
async def catalogue_page(upload_id: str, request: Request, rule: str = "") -> Response:
    runtime = runtime_of(request)
    found = estimate.Estimate(*await runtime.rules.current(rule, fresh=True))
    name, reading = await _open(runtime, upload_id, found.plan, _choices(request.query_params))
    with closing(reading):
        figures = await _figures(runtime, found, reading.catalogue) if reading.catalogue else {}
        return page(
            request,
            "catalogue",
            name=name,
            rule=rule,
            reading=reading,
            reads=views.inputs_read(found.plan.steps),
            fields=_fields(reading.choices),
            is_workbook=bool(reading.sheets),
            seen=_seen(found.plan, reading.choices),
            **figures,
        )


async def _figures(runtime: Runtime, found: estimate.Estimate, catalogue: Catalogue) -> dict[str, Any]:
    await runtime.rules.learn_reasoners()
    await estimate.add_rows(runtime, found, _items(list(catalogue.rows(TRIAL_ROWS))), ANY_AGE)
    trial, rows = await estimate.shown(runtime, found), catalogue.rows(after=TRIAL_ROWS)
    for chunk in in_requests(rows):
        await estimate.add_rows(runtime, found, _items(chunk), ANY_AGE)
    first, plan = next(catalogue.rows()), found.plan
    spec = (await runtime.database.read(lambda tx: tx.fetch(StoredRule, [plan.rule_id])))[plan.rule_id].spec
    sample: dict[str, Any] = {"key": first.key, "step": plan.steps[0].name}
    try:
        sample["prompt"] = await without_blocking(plan.check, plan.defaults | first.inputs, found.context())
    except Problem as problem:
        sample["problem"] = problem.detail
    return {
        "feeds": {feed.name: feed for feed in catalogue.feeds()},
        "sample": sample,
        "trial": trial,
        "estimate": await estimate.shown(runtime, found),
        "economy": json.loads(spec).get("economy", False),
    }


@router.post("/{upload_id}")
async def update_or_run(upload_id: str, request: Request, rule: str = "") -> Response:
    service, fields = runs_of(request), await form(request)
    _, plan = await service.runtime.rules.current(rule, fresh=True)
    choices = _choices(fields)
    back = redirect(address(upload_id, rule, choices))
    if (wanted := fields.get("run")) not in ("trial", "all"):
        return back
    name, reading = await _open(service.runtime, upload_id, plan, choices)
    with closing(reading):
        if (catalogue := reading.catalogue) is None or fields.get("seen") != _seen(plan, choices):
            changed = "The columns or the rule changed after the estimate. Check this page, then press again."
            return report(back, "Nothing was started", changed, "warn")
        is_trial = wanted == "trial"
        body = GenerateBatch(
            items=[Generate()],
            name=name,
            labels={},
            key_column=catalogue.key_column[:200],
            reuse_seconds=ANY_AGE,
            take_over=True,
            # A trial is read at once, which economy would keep waiting.
            economy=not is_trial and "economy" in fields,
        )
        source = batches.Source(upload_id, len(catalogue), jsontext.dumps(asdict(reading.choices)))
        sent, request_id = 0, f"{fields.get('request_id') or upload_id} {wanted}"
        for chunk in in_requests(catalogue.rows(TRIAL_ROWS if is_trial else None)):
            batch_id, _ = await batches.generate(
                service, rule, body, _items(chunk), f"{request_id} {sent}", source, brief=True
            )
            body, sent = body.model_copy(update={"batch_id": batch_id}), sent + len(chunk)
    detail = "Rows that already have a result are not paid for again."
    return report(
        redirect(f"/ui/batches/{body.batch_id}"), f"Started a batch of {count(sent, 'row')}", detail
    )
