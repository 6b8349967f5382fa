"""Concurrent callers share a round trip, and one that fails holds up no other."""

import asyncio

from fullstop.common.group_commit import GroupCommit
from fullstop.errors import Problem

OUTAGE = Problem(503, "database_unavailable", "No answer.")


def run(items, fails, **options):
    """Gives each item's result or error, and the groups that were tried. `fails` gives a group's error."""
    groups = []

    async def handle(group):
        groups.append(group)
        if error := fails(group):
            raise error
        return [item * 2 for item in group]

    async def main():
        commit = GroupCommit(handle, **options)
        return await asyncio.gather(*map(commit, items), return_exceptions=True)

    return asyncio.run(main()), groups


def test_callers_share_groups_of_a_bounded_size_and_get_their_own_results():
    results, groups = run(range(1200), lambda _: None)
    assert (results, [len(group) for group in groups]) == (
        [item * 2 for item in range(1200)],
        [500, 500, 200],
    )


def test_a_bad_item_fails_alone():
    bad = ValueError("refused")
    results, _ = run(range(8), lambda group: 5 in group and bad)
    assert results == [0, 2, 4, 6, 8, bad, 12, 14]


def test_an_outage_fails_the_group_at_once():
    assert run(range(4), lambda _: OUTAGE) == ([OUTAGE] * 4, [[0, 1, 2, 3]])


def test_a_group_that_keeps_failing_is_split_until_it_goes_through():
    results, groups = run(range(8), lambda group: len(group) > 3 and OUTAGE, retry_forever=True)
    assert (sorted(results), [len(group) for group in groups[:3]]) == (
        [item * 2 for item in range(8)],
        [8, 4, 2],
    )


def test_an_item_that_cannot_be_written_yet_goes_behind_the_others():
    written = []

    def fails(group):
        if 0 in group and len(written) < 3:
            return OUTAGE
        written.extend(group)

    results, _ = run(range(4), fails, retry_forever=True)
    assert (results, written[-1]) == ([0, 2, 4, 6], 0)
