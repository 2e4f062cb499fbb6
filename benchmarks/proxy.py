"""A TCP proxy on loopback that makes each connection a slow, distant or unreliable link."""

import asyncio
import math
import threading
from contextlib import suppress

_PIECE = 4096
_BUFFERED_PIECES = 64  # what a home router would queue


class Proxy:
    """A context manager. Rates are bits a second, and `delay` is one way, in seconds."""

    def __init__(
        self, target: str, *, up: float = math.inf, down: float = math.inf, delay: float = 0
    ) -> None:
        self.address = ""
        self.bytes = {"up": 0, "down": 0}
        self._target = target.rpartition(":")
        self._rates = {"up": up, "down": down}
        self._delay = delay
        self._open: set[asyncio.StreamWriter] = set()
        self._ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self) -> "Proxy":
        self._thread.start()
        self._ready.wait()
        return self

    def __exit__(self, *_: object) -> None:
        self.cut()
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def cut(self) -> None:
        """Resets every connection, and loses what was on its way."""
        self._loop.call_soon_threadsafe(lambda: [each.transport.abort() for each in self._open])

    async def _serve(self) -> None:
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        self._ready.set()
        await self._stop.wait()
        server.close()

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ends = [writer]
        with suppress(OSError, ExceptionGroup, asyncio.CancelledError):
            host, _, port = self._target
            far_reader, far_writer = await asyncio.open_connection(host, port)
            ends.append(far_writer)
            self._open.update(ends)
            async with asyncio.TaskGroup() as jobs:
                for way, source, sink in (("up", reader, far_writer), ("down", far_reader, writer)):
                    line: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_BUFFERED_PIECES)
                    jobs.create_task(self._take(way, source, line))
                    jobs.create_task(self._give(line, sink))
        for end in ends:
            self._open.discard(end)
            end.close()

    async def _take(
        self, way: str, source: asyncio.StreamReader, line: asyncio.Queue[tuple[float, bytes]]
    ) -> None:
        rate, free_at = self._rates[way], 0.0
        while True:
            data = await source.read(_PIECE if rate < math.inf else 1 << 16)
            self.bytes[way] += len(data)
            free_at = max(free_at, self._loop.time()) + 8 * len(data) / rate
            await line.put((free_at + self._delay, data))
            if not data:
                return

    async def _give(
        self, line: asyncio.Queue[tuple[float, bytes]], sink: asyncio.StreamWriter
    ) -> None:
        while True:
            due, data = await line.get()
            await asyncio.sleep(due - self._loop.time())
            if not data:
                raise ConnectionResetError
            sink.write(data)
            await sink.drain()
