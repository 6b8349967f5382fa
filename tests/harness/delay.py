"""A proxy on loopback that makes a server seem far away.

`python -m tests.harness.delay PORT TARGET_PORT ROUND_TRIP_SECONDS` runs one in a process of its own.
"""

import asyncio
import sys
import threading
import time
from contextlib import suppress

from . import free_port


class Link:
    """Adds `round_trip` seconds, and carries at most `bytes_per_second` each way over all its connections."""

    def __init__(self, target_port, round_trip, bytes_per_second=None, port=None):
        self._target, self._delay, self._rate = target_port, round_trip / 2, bytes_per_second
        self._busy_until = {"up": 0, "down": 0}
        self.port = port or free_port()
        loop = asyncio.new_event_loop()
        loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", self.port))
        self.thread = threading.Thread(target=loop.run_forever, daemon=True)
        self.thread.start()

    def url(self, direct_url):
        return direct_url.replace(f":{self._target}/", f":{self.port}/")

    async def _serve(self, client_reader, client_writer):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._target)
        await asyncio.gather(
            self._carry(client_reader, writer, "up"), self._carry(reader, client_writer, "down")
        )

    async def _carry(self, source, sink, way):
        on_the_way = asyncio.Queue()
        delivering = asyncio.create_task(self._deliver(on_the_way, sink))
        with suppress(ConnectionError):
            while data := await source.read(65536):
                if self._rate:
                    self._busy_until[way] = (
                        max(self._busy_until[way], time.monotonic()) + len(data) / self._rate
                    )
                    await asyncio.sleep(self._busy_until[way] - time.monotonic())
                on_the_way.put_nowait((time.monotonic() + self._delay, data))
        on_the_way.put_nowait(None)
        await delivering

    async def _deliver(self, on_the_way, sink):
        while piece := await on_the_way.get():
            await asyncio.sleep(piece[0] - time.monotonic())
            if not sink.is_closing():
                sink.write(piece[1])
        sink.close()


if __name__ == "__main__":
    Link(int(sys.argv[2]), float(sys.argv[3]), port=int(sys.argv[1])).thread.join()
