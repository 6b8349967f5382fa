"""`fullstop probe`: try every arm of a rule."""

import json
from typing import Annotated, Any

import typer

from fullstop.cli.output import Files, Inputs, Json, dollars, input_values, say, show_json, table
from fullstop.client import Client, segment
from fullstop.errors import ConfigError


def probe(
    rule: str,
    inputs: Inputs = None,
    files: Files = None,
    hard: Annotated[
        bool, typer.Option("--hard", help="Send a built-in prompt that forces reasoning.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before spending.")] = False,
    as_json: Json = False,
) -> None:
    """Send every arm the rule's real prompt, and show each one's answer and cost. Exits 1 if any arm fails."""
    path, body = f"/rules/{segment(rule)}/probe", {"inputs": input_values(inputs, files), "hard": hard}
    with Client() as client:
        estimate = client.request("POST", path, json=body | {"dry_run": True})
        cost = estimate["worst_case_usd"]
        price = "an unknown amount, since a model has no known price" if cost is None else f"up to ${cost}"
        say(f"This makes {len(estimate['arms'])} paid calls and may cost {price}.", err=True)
        if not yes and not _agrees():
            raise ConfigError("Nothing was sent. Pass --yes to go on without being asked.")
        run = client.wait(client.request("POST", path, json=body)["run"]["id"], check=False)
        calls = client.request("GET", "/usage/calls", params={"run": run.id, "limit": 1000})["items"][::-1]
    for call in calls:
        cap, used = call["max_tokens"], call["output_tokens"]
        call["answer"] = (run.answers or {}).get(call["id"])
        call["headroom"] = round(max(1 - used / cap, 0), 3) if cap and used is not None else None
    if as_json:
        error = run.error and run.error.message
        show_json({"run_id": run.id, "worst_case_usd": cost, "items": calls, "error": error})
    else:
        header = ["step", "model", "outcome", "blocks", "output", "reasoning", "cap", "headroom", "cost"]
        table(header, map(_probed, calls))
        for call in calls:
            if call["outcome"] == "ok":
                say(f"\n{call['step']}, {call['provider']}/{call['model']}, {dollars(call['cost_usd'])}:")
                answer = call["answer"]
                say(answer if isinstance(answer, str) else json.dumps(answer, indent=2, ensure_ascii=False))
        failures = run.error.arms or [{"message": run.error.message}] if run.error else []
        for failure in failures:
            say(f"\n{failure['message']}")
        if (missed := len(estimate["arms"]) - len(calls)) > 0:
            say(f"\n{missed} of the arms were not called.")
    raise typer.Exit(1 if run.error else 0)


def _agrees() -> bool:
    try:
        return typer.confirm("Go on?", err=True)
    except typer.Abort:
        return False


def _probed(call: dict[str, Any]) -> list[Any]:
    room = call["headroom"]
    return [
        *(
            call["step"],
            f"{call['provider']}/{call['model']}",
            call["outcome"],
            ",".join(call["blocks"]) or None,
        ),
        *(call["output_tokens"], call["reasoning_tokens"], call["max_tokens"]),
        None if room is None else f"{room:.0%}{' thin' if room < 0.5 else ''}",
        dollars(call["cost_usd"]),
    ]
