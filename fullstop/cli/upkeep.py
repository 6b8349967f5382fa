"""The commands that work on the database itself: doctor and prune."""

from typing import TYPE_CHECKING, Annotated

import typer

from fullstop.cli.output import Json, Labels, pairs, say, show_json
from fullstop.errors import ConfigError

if TYPE_CHECKING:
    from fullstop.runtime import Runtime


def doctor(as_json: Json = False) -> None:
    """Check settings, database, migrations, Redis, workers and provider keys. No call is paid for."""
    from fullstop import process
    from fullstop.cli.doctor import examine

    findings = process.run(examine())
    if as_json:
        show_json({"items": [finding._asdict() for finding in findings]})
    else:
        for finding in findings:
            say(f"{'ok  ' if finding.ok else 'FAIL'}  {finding.check}: {finding.detail}")
    raise typer.Exit(0 if all(finding.ok for finding in findings) else 1)


def prune(
    older_than: Annotated[str | None, typer.Option(help="An age such as 90d, or a date.")] = None,
    labels: Labels = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count the runs.")] = False,
) -> None:
    """Drop the inputs, outputs and images of runs that have ended. The ledger stays."""
    import re

    from fullstop import process
    from fullstop.common import clock
    from fullstop.rules.schema import LABEL_NAME
    from fullstop.settings import load_settings
    from fullstop.store import prune as store

    wanted = pairs("--label", labels)
    if not older_than and not wanted:
        raise ConfigError("Say which runs to prune: --older-than 90d, --label NAME=VALUE, or both.")
    if not all(re.fullmatch(LABEL_NAME, name) for name in wanted):
        raise ConfigError("--label: a label's name is letters, digits, _ and -.")
    # Elsewhere `3m` is three minutes. Someone who meant months would lose nearly everything.
    if older_than and re.fullmatch(r"\d+m", older_than):
        raise ConfigError(
            f"--older-than {older_than} could be minutes or months. Use s, h, d or w, as in 90d."
        )
    try:
        before = clock.parse_moment(older_than) if older_than else None
    except ValueError as error:
        raise ConfigError(f"--older-than {error}.") from None

    async def work(runtime: "Runtime") -> int:
        count, cursor = 0, None
        while True:
            ids, cursor = await runtime.database.report(store.find, before, wanted, cursor)
            count += len(ids)
            if not dry_run:
                await runtime.database.write(store.prune, ids)
            if cursor is None:
                return count

    count = process.run(process.once(load_settings(), work))
    say(f"{'Would prune' if dry_run else 'Pruned'} {count:,} runs. Their usage rows stay.")
