"""The commands that work on the database itself: doctor and prune."""

from typing import Annotated

import typer

from fullstop.cli.output import Json, Labels, pairs, say, show_json
from fullstop.errors import ConfigError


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
    from fullstop.runs.prune import prune as prune_runs
    from fullstop.settings import load_settings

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

    count = process.run(
        process.once(load_settings(), lambda runtime: prune_runs(runtime, before, wanted, dry_run))
    )
    say(f"{'Would prune' if dry_run else 'Pruned'} {count:,} runs. Their usage rows stay.")
