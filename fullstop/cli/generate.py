"""The commands about runs: generate, results and runs."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from fullstop.cli.ledger import Moment
from fullstop.cli.output import (
    Files,
    Inputs,
    Json,
    Labels,
    dollars,
    input_values,
    pairs,
    say,
    show_json,
    table,
)
from fullstop.client import Client, segment
from fullstop.common import jsontext
from fullstop.errors import ConfigError

Wait = Annotated[bool, typer.Option("--wait", help="Wait for the end. Exits 1 unless the run succeeds.")]
Sheet = Annotated[str | None, typer.Option(help="The workbook's sheet, if several have rows.")]
Encoding = Annotated[str | None, typer.Option(help="The file's encoding, such as cp1252. By default, UTF-8.")]
Out = Annotated[Path | None, typer.Option(help="Where the rows' results go: .csv, .xlsx or .jsonl.")]


def generate(
    rule: str,
    inputs: Inputs = None,
    files: Files = None,
    key: Annotated[str | None, typer.Option(help="A rule has one live run per key.")] = None,
    labels: Labels = None,
    wait: Wait = False,
    force: Annotated[
        bool, typer.Option("--force", help="Generate even if a result could be reused.")
    ] = False,
    economy: Annotated[
        bool | None, typer.Option(help="Send it the provider's cheapest way, which may take a day.")
    ] = None,
    source: Annotated[
        Path | None, typer.Option("--from", help="A CSV, xlsx or JSON Lines file: one run a row.")
    ] = None,
    key_column: Annotated[
        str | None,
        typer.Option(help="The column that tells rows apart. By default, one named like SKU or ID."),
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option("--column", metavar="INPUT=HEADER", help="Feed an input from a column of another name."),
    ] = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    keep_first: Annotated[
        bool, typer.Option("--keep-first", help="Where a key is on several lines, read only the first.")
    ] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="Take only the first rows, as a trial.")] = None,
    estimate: Annotated[bool, typer.Option("--estimate", help="Only say what the rows would cost.")] = False,
    name: Annotated[str | None, typer.Option(help="The batch's name. By default, the file's.")] = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Start a run, or one for each row of a catalogue."""
    given, labelled = input_values(inputs, files), pairs("--label", labels)
    if source:
        from fullstop.catalogue.mapping import Choices
        from fullstop.cli.catalogue import Order, estimate_catalogue, run_catalogue

        if key:
            raise ConfigError(
                "--from takes --key-column, the column that tells rows apart, in place of --key."
            )
        choices = Choices(key_column, pairs("--column", columns), given, sheet, encoding, keep_first)
        name = jsontext.whole_characters(name or source.name)[:200]
        order = Order(rule, source, choices, name, labelled, limit, force, economy, out, as_json)
        if estimate:
            return estimate_catalogue(order)
        raise typer.Exit(run_catalogue(order))
    for_files: dict[str, object] = {
        "key-column": key_column,
        "column": columns,
        "sheet": sheet,
        "encoding": encoding,
        "name": name,
    }
    for_files |= {"keep-first": keep_first, "limit": limit, "estimate": estimate, "out": out}
    if used := [option for option, value in for_files.items() if value]:
        raise ConfigError(f"--{used[0]} goes with --from.")
    body = {"inputs": given, "labels": labelled, "force": force, "key": key, "economy": economy}
    with Client() as client:
        follow(client, client.request("POST", f"/rules/{segment(rule)}/generate", json=body), wait, as_json)


def results(
    batch: str,
    out: Out = None,
    source: Annotated[
        Path | None, typer.Option("--from", help="The batch's file, to keep its columns beside the results.")
    ] = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
) -> None:
    """Give a batch's results as they are now, at no cost. Without --out, print them as CSV."""
    from fullstop.catalogue.mapping import Choices
    from fullstop.cli.results_file import save_results

    found = save_results(batch, out, source, Choices(sheet=sheet, encoding=encoding))
    say(
        f"{found['counts']['succeeded']:,} of {found['total']:,} rows done. Batch status: {found['status']}.",
        err=True,
    )


def follow(client: Client, run: dict[str, Any], wait: bool, as_json: bool) -> None:
    while wait and run["finished_at"] is None:
        run |= client.request("GET", f"/runs/{run['id']}", wait=25)
    if as_json:
        show_json(run)
    else:
        show_run(run)
    if wait and run["status"] != "succeeded":
        raise typer.Exit(1)


def show_run(run: dict[str, Any]) -> None:
    cost = f", cost {dollars(run['cost_usd'])}" if run["finished_at"] else ""
    earlier = " (an earlier request started it)" if run.get("created") is False else ""
    say(f"Run {run['id']} of {run['rule_id']}: {run['status']}{cost}{earlier}")
    for step, output in run["outputs"].items():
        say(
            f"{step}: {output if isinstance(output, str) else json.dumps(output, indent=2, ensure_ascii=False)}"
        )
    if run["error"]:
        say(f"{run['error']['code']}: {run['error']['message']}")


def runs(
    run_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Show this run in full.")] = None,
    rule: str | None = None,
    status: str | None = None,
    key: str | None = None,
    batch: str | None = None,
    since: Moment = None,
    until: Moment = None,
    tz: Annotated[str | None, typer.Option(help="The time zone of a date, a month or today.")] = None,
    labels: Labels = None,
    limit: int = 20,
    as_json: Json = False,
) -> None:
    """List runs, newest first."""
    with Client() as client:
        if run_id:
            return follow(client, client.request("GET", f"/runs/{segment(run_id)}"), False, as_json)
        filters = {"rule": rule, "status": status, "key": key, "batch": batch, "limit": limit}
        filters |= {"since": since, "until": until, "tz": tz}
        page = client.request("GET", "/runs", params=filters | {"labels": pairs("--label", labels)})
    if as_json:
        return show_json(page)
    table(["id", "rule", "key", "status", "error", "cost", "created"], map(_listed, page["items"]))


def _listed(run: dict[str, Any]) -> list[Any]:
    named = (run[name] for name in ("id", "rule_id", "key", "status"))
    return [
        *named,
        run["error"] and run["error"]["code"],
        dollars(run["cost_usd"]),
        run["created_at"][:19] + "Z",
    ]
