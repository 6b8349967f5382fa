"""A proxy in front of PostgreSQL that lets a commit succeed and loses its acknowledgement."""

import asyncio
import threading
from contextlib import suppress


class AckLoser:
    def __init__(self, port):
        self._target = port
        # Commits lose their acknowledgements while this is true.
        self.losing = False
        self.lost = 0
        loop = asyncio.new_event_loop()
        server = loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.port = server.sockets[0].getsockname()[1]
        threading.Thread(target=loop.run_forever, daemon=True).start()

    async def _serve(self, client_reader, client_writer):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._target)
        # A replay comes on a new connection, whose first commit is therefore spared.
        used = False

        async def pipe(source, sink, watch):
            nonlocal used
            with suppress(ConnectionError):
                while data := await source.read(65536):
                    if watch and b"COMMIT\x00" in data:
                        if used and self.losing:
                            self.lost += 1
                            break
                        used = True
                    sink.write(data)
            client_writer.close()
            writer.close()

        await asyncio.gather(pipe(client_reader, writer, False), pipe(reader, client_writer, True))
