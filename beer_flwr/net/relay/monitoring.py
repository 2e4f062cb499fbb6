"""A relay's /metrics, over plain HTTP and on the relay's own event loop.

prometheus-client's server would keep any number of idle connections, out of the relay's files.
"""

import asyncio
import logging
import time
from collections.abc import Iterable
from contextlib import closing, suppress

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from beer_flwr.net.addresses import split
from beer_flwr.net.ports import cannot_listen
from beer_flwr.protocol.relay.admin_service import standing
from beer_flwr.protocol.relay.relay import Relay
from beer_flwr.report.prometheus import FleetMetrics

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 16
_PATIENCE_SECONDS = 10
_FRESH_SECONDS = 0.5
_REST = 20  # Times what a page took, so that scrapes cost the relay at most 5% of its time.
_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
    b"Content-Length: %d\r\nConnection: close\r\n\r\n"
)


class MetricsServer(Collector):
    """Answers every request with the page of metrics. A relay that hangs fails the scrape."""

    def __init__(self, relay: Relay) -> None:
        self._relay, self._metrics = relay, FleetMetrics()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._page, self._stale_at = b"", 0.0
        self._connections = asyncio.Semaphore(MAX_CONNECTIONS)

    async def start(self, address: str) -> None:
        """Serves on HOST:PORT for as long as the event loop runs."""
        try:
            server = await asyncio.start_server(self._answer, *split(address))
        except (OSError, UnicodeError):
            raise cannot_listen(address, "--metrics") from None
        host, port = address.rpartition(":")[0], server.sockets[0].getsockname()[1]
        log.info("%s serves http://%s:%d/metrics", self._relay.name, host, port)

    def collect(self) -> Iterable[Metric]:
        return self._metrics.read(standing(self._relay, time.monotonic()))

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, asyncio.LimitOverrunError):
            if self._connections.locked():
                return
            async with self._connections, asyncio.timeout(_PATIENCE_SECONDS):
                await reader.readuntil(b"\r\n\r\n")
                if (began := time.monotonic()) >= self._stale_at:
                    self._page = generate_latest(self._registry)
                    self._stale_at = began + max(_FRESH_SECONDS, _REST * (time.monotonic() - began))
                writer.write(_HEAD % len(self._page) + self._page)
                await writer.drain()
