"""Running a whole catalogue. Rows are kept in a temporary database, so memory stays flat at any size."""

import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from fullstop.cli.output import dollars, say, show_json
from fullstop.cli.results_file import check_writable, write_results
from fullstop.cli.rows import read_rows
from fullstop.client import Client, segment
from fullstop.common import sizes
from fullstop.errors import ConfigError

# Any result for the same rule version, key and inputs is good, however old.
_FOREVER = 10**9
_CHUNK_CHARACTERS = 4 * 2**20
# Their ids must fit a URL of 8 KB, the limit of common proxies.
_RUNS_PER_REQUEST = 250


def run_catalogue(
    rule: str, source: Path, key_column: str, out: Path | None, body: dict[str, Any], as_json: bool
) -> int:
    """Gives the exit code: 0 if every row has a result."""
    if out:
        check_writable(out, source)
    with Client(retries=10) as client, closing(sqlite3.connect("")) as rows:
        catalogue = _Catalogue(client, rows, client.request("GET", f"/rules/{segment(rule)}"), body)
        catalogue.load(source, key_column)
        try:
            batch = catalogue.run()
        except KeyboardInterrupt:
            stop = (
                f"`fullstop cancel --batch {catalogue.batch_id}` stops it"
                if catalogue.batch_id
                else "Nothing to stop"
            )
            say(f"\nThe rows already sent go on. Run this command again to pick up. {stop}.", err=True)
            return 130
        counts = {"succeeded": 0, "failed": 0, "waiting": 0}
        results = catalogue.results(counts)
        if out:
            write_results(out, key_column, [step["name"] for step in catalogue.rule["steps"]], results)
        else:
            for _ in results:
                pass
    summary = {"batch_id": batch["id"], "rows": catalogue.total, **counts, "reused": catalogue.reused}
    if as_json:
        show_json(summary | {name: batch[name] for name in ("cost_usd", "paused_reason")})
    else:
        say(
            f"{counts['succeeded']:,} of {catalogue.total:,} rows done ({catalogue.reused:,} reused),"
            f" {counts['failed']:,} failed, {dollars(batch['cost_usd'])} spent. Batch {batch['id']}."
        )
    if batch["paused_reason"]:
        say(
            f"The batch paused itself. {batch['paused_reason']}\nFix that and run this command again.",
            err=True,
        )
    elif catalogue.first_failure:
        say(f"First failure: {catalogue.first_failure}", err=True)
    return 0 if counts["succeeded"] == catalogue.total else 1


class _Catalogue:
    def __init__(
        self, client: Client, rows: sqlite3.Connection, rule: dict[str, Any], body: dict[str, Any]
    ) -> None:
        self._client, self._rows, self._body = client, rows, body
        self.rule = rule
        self.batch_id: str | None = None
        self.total = self.reused = self._refused = 0
        self.first_failure: str | None = None
        # `blocker` is a live run of an earlier command that stands in this row's way.
        rows.execute(
            "CREATE TABLE rows (line INTEGER PRIMARY KEY, key UNIQUE, inputs, run_id, problem, blocker, joined)"
        )

    def load(self, source: Path, key_column: str) -> None:
        """The whole file is checked before any of it is paid for."""
        for line, key, inputs in read_rows(source, key_column, set(self.rule["input_names"])):
            text = json.dumps(self._body["inputs"] | inputs)
            try:
                self._rows.execute("INSERT INTO rows (line, key, inputs) VALUES (?, ?, ?)", (line, key, text))
                self.total += 1
            except sqlite3.IntegrityError:
                first, same = self._rows.execute(
                    "SELECT line, inputs = ? FROM rows WHERE key = ?", (text, key)
                ).fetchone()
                if not same:
                    raise ConfigError(
                        f"{source}, line {line}: {key_column} {key!r} is also on line {first}, with other values."
                    ) from None
        if not self.total:
            raise ConfigError(f"{source} has no rows.")

    def run(self) -> dict[str, Any]:
        console = Console(stderr=True)
        columns = (BarColumn(), TextColumn("{task.description}", markup=False), TimeRemainingColumn())
        with Progress(*columns, console=console) as progress:
            bar = progress.add_task("sending", total=self.total)

            def report() -> dict[str, Any]:
                batch: dict[str, Any] = self._client.request("GET", f"/batches/{self.batch_id}")
                counts = batch["counts"]
                done, failed = (
                    counts["succeeded"] + self.reused,
                    counts["failed"] + counts["cancelled"] + self._refused,
                )
                text = f"{done:,}/{self.total:,} done, {failed:,} failed, {dollars(batch['cost_usd'])} spent"
                progress.update(bar, completed=done + failed, description=text)
                return batch

            while True:
                for chunk in self._unsent():
                    self._send(chunk)
                    report()
                if not self._await_others():
                    break
            pause = 0.05
            while (batch := report())["counts"]["running"] or batch["status"] == "running":
                time.sleep(pause := min(pause * 1.5, 0.5))
            return batch

    def _unsent(self) -> Iterator[list[tuple[int, str, str]]]:
        after = 0
        sql = "SELECT line, key, inputs FROM rows WHERE line > ? AND run_id IS NULL AND problem IS NULL ORDER BY line"
        while True:
            chunk, size = [], 0
            with closing(self._rows.execute(sql, (after,))) as found:
                for row in found:
                    chunk.append(row)
                    if (size := size + len(row[2])) > _CHUNK_CHARACTERS or len(chunk) == sizes.BATCH_ITEMS:
                        break
            if not chunk:
                return
            after = chunk[-1][0]
            yield chunk

    def _send(self, chunk: list[tuple[int, str, str]]) -> None:
        items = [
            {"key": key, "inputs": json.loads(inputs), "force": self._body["force"]}
            for _, key, inputs in chunk
        ]
        options = {
            "batch_id": self.batch_id,
            "labels": self._body["labels"],
            "reuse_seconds": _FOREVER,
            "take_over": True,
        }
        answer = self._client.request(
            "POST", f"/rules/{self.rule['id']}/generate-batch", json=options | {"items": items}
        )
        self.batch_id = answer["batch_id"]
        changes = []
        for (line, _, _), item in zip(chunk, answer["items"], strict=True):
            run_id = problem = blocker = joined = None
            if item.get("code") == "already_generating":
                blocker = item["run_id"]
            elif "code" in item:
                problem = json.dumps({"code": item["code"], "message": item["detail"]})
                self._refused += 1
            elif item["batch_id"] == self.batch_id or item["status"] == "succeeded":
                run_id = item["id"]
                self.reused += item["batch_id"] != self.batch_id
            elif item["rule_version"] == self.rule["version"]:
                run_id = joined = item["id"]
            else:
                blocker = item["id"]
            changes.append((run_id, problem, blocker, joined, line))
        self._rows.executemany(
            "UPDATE rows SET run_id = ?, problem = ?, blocker = ?, joined = ? WHERE line = ?", changes
        )

    def _await_others(self) -> bool:
        """Wait for the live runs that an earlier command started. True if some row is yet to be sent."""
        sql = "SELECT blocker, joined FROM rows WHERE blocker IS NOT NULL OR joined IS NOT NULL"
        others = self._rows.execute(sql).fetchall()
        for blocker, joined in others:
            succeeded = self._client.wait(blocker or joined, check=False).status == "succeeded"
            self.reused += bool(joined and succeeded)
            self._refused += bool(joined and not succeeded)
        self._rows.execute("UPDATE rows SET joined = NULL WHERE joined IS NOT NULL")
        return any(blocker for blocker, _ in others)

    def results(self, counts: dict[str, int]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each row's key and run, in the file's order."""
        found = self._rows.execute("SELECT line, key, run_id, problem FROM rows ORDER BY line")
        while chunk := found.fetchmany(_RUNS_PER_REQUEST):
            runs = self._runs([run_id for _, _, run_id, _ in chunk if run_id])
            for line, key, run_id, problem in chunk:
                refused: dict[str, Any] = {"id": None, "status": "failed", "outputs": {}, "cost_usd": "0"}
                run = runs[run_id] if run_id else refused | {"error": json.loads(problem)}
                counts[
                    "failed" if run["error"] else "succeeded" if run["status"] == "succeeded" else "waiting"
                ] += 1
                if run["error"] and not self.first_failure:
                    self.first_failure = f"line {line} ({key}): {run['error']['message']}"
                yield key, run

    def _runs(self, ids: list[str]) -> dict[str, dict[str, Any]]:
        runs: dict[str, dict[str, Any]] = {}
        params: dict[str, Any] = {"ids": ",".join(ids), "limit": 1000}
        while ids:
            page = self._client.request("GET", "/runs", params=params)
            runs |= {run["id"]: run | {"inputs": None} for run in page["items"]}
            if (cursor := page["next"]) is None:
                break
            params["cursor"] = cursor
        return runs
