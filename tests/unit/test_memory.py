"""A budget of bytes makes large work wait in order, and lets small work pass."""

import asyncio

from fullstop.common.memory import Memory

MB = 2**20


async def settled():
    for _ in range(3):
        await asyncio.sleep(0)


def test_large_work_waits_its_turn_and_small_work_does_not():
    async def main():
        memory = Memory(100 * MB)
        first, cancelled, huge, small = (memory.hold() for _ in range(4))
        await first.take(80 * MB)
        waits = [asyncio.create_task(cancelled.take(30 * MB)), asyncio.create_task(huge.take(900 * MB))]
        await settled()
        await small.take(1000)
        assert (cancelled.size, huge.size, memory.used) == (0, 0, 80 * MB + 1000)

        waits[0].cancel()
        first.resize(0)
        await waits[1]
        assert (cancelled.size, huge.size) == (0, 100 * MB)
        with huge, small:
            pass
        assert memory.used == 0

    asyncio.run(main())


def test_small_work_waits_once_the_budget_is_far_overdrawn():
    async def main():
        memory = Memory(10 * MB)
        grown, small = memory.hold(), memory.hold()
        grown.resize(20 * MB)
        waiting = asyncio.create_task(small.take(1000))
        await settled()
        assert not waiting.done()
        grown.resize(0)
        await waiting

    asyncio.run(main())
