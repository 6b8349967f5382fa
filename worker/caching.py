"""Caching a prompt's fixed part when another call is likely to read it, and never otherwise."""

import asyncio

from fullstop.rules.plan import ArmPlan
from fullstop.rules.prompts import Prompt
from fullstop.runs import prefixes
from fullstop.runs.prefixes import Sending
from fullstop.runs.progress import Progress
from fullstop.store.tables.runs import RunKind

from . import cache_marks
from .cache_marks import Prefix, Style
from .live import LiveRun
from .wires.reading import Json

# No provider caches fewer than 512 tokens, and a character is seldom more than one.
_SHORT_PROMPT = 500
_SLOW_TO_DIGEST = 2**20
_POLL_SECONDS = 0.1


async def candidates(arm: ArmPlan, prompt: Prompt, body: Json) -> tuple[Style, list[Prefix]] | None:
    """None if the request needs no word about caching."""
    size = sum(map(len, (*prompt.texts(), *prompt.images, *prompt.files)))
    is_short = size < _SHORT_PROMPT and not (
        prompt.images or prompt.files or prompt.schema or arm.spec.params
    )
    if is_short or (style := cache_marks.style_of(arm)) is None:
        return None
    if size > _SLOW_TO_DIGEST:
        return style, await asyncio.to_thread(cache_marks.find_prefixes, arm, style, prompt, body)
    return style, cache_marks.find_prefixes(arm, style, prompt, body)


async def mark(run: LiveRun, arm: ArmPlan, prompt: Prompt, body: Json) -> None:
    """While another call warms the cache, this one waits here for some seconds, with no row open."""
    if (found := await candidates(arm, prompt, body)) is None:
        return
    style, possible = found
    shared: list[str] = []
    if possible and run.row.kind is RunKind.GENERATE:
        asked = Sending(run.id, run.row.rule_id, style.life_seconds, {p.id: p.constant for p in possible})
        await end_warm_up(run, Progress())  # An earlier arm of this round got no call.
        while (advice := await run.context.advise_caching(asked)).wait:
            if run.stopped or run.context.draining:
                break
            await asyncio.sleep(_POLL_SECONDS)
        shared, run.warming = advice.shared, advice.warms
    cache_marks.mark(arm, style, body, [prefix for prefix in possible if prefix.id in shared])


async def end_warm_up(run: LiveRun, progress: Progress) -> None:
    """Let the other calls go. Nobody sees a background call begin, so they wait out the time for that one."""
    ids, run.warming = run.warming, []
    if ids and not progress.submitted:
        is_cached = bool(progress.call and progress.call.input_tokens)
        database = run.context.runtime.database
        await run.context.despite_outages(lambda: database.write(prefixes.end_warm_up, ids, is_cached))
