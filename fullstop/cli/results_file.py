"""A batch's results in a local file, which is replaced only once the new one is whole."""

import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from fullstop.catalogue.mapping import Choices, RuleInputs
from fullstop.catalogue.results import Result, Results, format_of
from fullstop.catalogue.rows import Catalogue, read_table
from fullstop.client import Client, segment
from fullstop.errors import ConfigError


def read_catalogue(source: Path, rule: RuleInputs | None, choices: Choices) -> Catalogue:
    try:
        with source.open("rb") as file:
            return Catalogue(read_table(file, str(source), choices), rule, choices)
    except OSError as error:
        raise ConfigError(f"{source}: {error.strerror}.") from None


def check_writable(out: Path, source: Path | None) -> None:
    format_of(out.name)
    if source and out.resolve() == source.resolve():
        raise ConfigError("--out names the catalogue itself. Choose another file.")
    if out.is_dir() or not os.access(out.parent, os.W_OK):
        raise ConfigError(f"--out: cannot write {out}.")


def save_results(batch_id: str, out: Path | None, source: Path | None, choices: Choices) -> dict[str, Any]:
    """Gives the batch."""
    if out:
        check_writable(out, source)
    with Client() as client:
        batch: dict[str, Any] = client.request("GET", f"/batches/{segment(batch_id)}")
        if source:
            choices = Choices(batch["key_column"], sheet=choices.sheet, encoding=choices.encoding)
            with closing(read_catalogue(source, None, choices)) as catalogue:
                write_beside(client, batch, catalogue, out)
        else:
            with _replacing(out, batch) as file:
                client.download(f"/batches/{batch['id']}/results", {"format": format_of(str(out))}, file)
    return batch


def write_beside(client: Client, batch: dict[str, Any], catalogue: Catalogue, out: Path | None) -> None:
    steps = client.request("GET", f"/batches/{batch['id']}/steps")["items"]
    results = Results.beside(
        {step["name"]: step["schema"] for step in steps}, catalogue, fetch(client, batch)
    )
    with _replacing(out, batch) as file:
        file.writelines(results.encoded(format_of(str(out))))


def fetch(client: Client, batch: dict[str, Any]) -> Iterator[Result]:
    """One result for each row, in order. The server reads the next page while this one is written."""

    def page(cursor: str | None) -> Any:
        return client.request("GET", f"/batches/{batch['id']}/rows", params={"limit": 1000, "cursor": cursor})

    with ThreadPoolExecutor(1) as thread:
        found = page(None)
        while found:
            following = found["next"] and thread.submit(page, found["next"])
            yield from found["items"]
            found = following and following.result()


@contextmanager
def _replacing(out: Path | None, batch: dict[str, Any]) -> Iterator[BinaryIO]:
    if out is None:
        yield sys.stdout.buffer
        return
    try:
        with tempfile.TemporaryDirectory(dir=out.parent) as folder:
            with (draft := Path(folder) / out.name).open("wb") as file:
                yield file
            draft.replace(out)
    except OSError as error:
        again = f"`fullstop results {batch['id']} --out FILE` gives the results at no cost"
        raise ConfigError(f"--out: cannot write {out} ({error.strerror}). {again}.") from None
