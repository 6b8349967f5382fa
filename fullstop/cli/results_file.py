"""Writing a catalogue's results. The file is replaced only once the new one is whole."""

import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fullstop.cli.rows import is_json_lines
from fullstop.common import spreadsheet
from fullstop.errors import ConfigError

Results = Iterable[tuple[str, dict[str, Any]]]


def check_writable(out: Path, source: Path) -> None:
    if out.resolve() == source.resolve():
        raise ConfigError("--out names the catalogue itself. Choose another file.")
    if out.is_dir() or not os.access(out.parent, os.W_OK):
        raise ConfigError(f"--out: cannot write {out}.")


def write_results(out: Path, key_column: str, steps: list[str], results: Results) -> None:
    # Excel reads a CSV as UTF-8 only if it starts with a byte order mark.
    encoding = "utf-8" if is_json_lines(out) else "utf-8-sig"
    with tempfile.TemporaryDirectory(dir=out.parent) as folder:
        draft = Path(folder) / out.name
        with draft.open("w", encoding=encoding, newline="") as file:
            file.writelines(
                _json_lines(key_column, results) if is_json_lines(out) else _csv(key_column, steps, results)
            )
        draft.replace(out)


def _json_lines(key_column: str, results: Results) -> Iterable[str]:
    for key, run in results:
        row = {name: run[name] for name in ("status", "outputs", "cost_usd", "error")} | {"run_id": run["id"]}
        yield json.dumps({"key" if key_column in row else key_column: key} | row, ensure_ascii=False) + "\n"


def _csv(key_column: str, steps: list[str], results: Results) -> Iterable[str]:
    own = ["cost_usd", "error_code", "error", "run_id"]
    taken = {key_column, "status", *own}
    yield spreadsheet.lines(
        [[key_column, "status", *(f"steps.{s}" if s in taken else s for s in steps), *own]]
    )
    for key, run in results:
        error = run["error"] or {}
        outputs = (run["outputs"].get(step) for step in steps)
        ending = (run["cost_usd"], error.get("code"), error.get("message"), run["id"])
        yield spreadsheet.lines([[key, run["status"], *outputs, *ending]])
