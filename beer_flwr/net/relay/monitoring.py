"""A relay's /metrics, over plain HTTP. Scrapes are served on other threads than the relay's."""

import asyncio
import logging
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from beer_flwr.net.addresses import split
from beer_flwr.net.ports import cannot_listen
from beer_flwr.protocol.relay.admin_service import standing
from beer_flwr.protocol.relay.relay import Relay
from beer_flwr.report.prometheus import FleetMetrics
from beer_flwr.wire import beer_pb2 as pb

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 16
_PATIENCE_SECONDS = 10
_FRESH_SECONDS = 0.5
_REST = 20  # times what a reading took, so that scrapes cost the relay at most 5% of its time


@contextmanager
def serving_metrics(relay: Relay, address: str) -> Iterator[None]:
    """Enter it on the relay's event loop."""
    registry = CollectorRegistry()
    registry.register(_RelayCollector(relay, asyncio.get_running_loop()))
    ProcessCollector(registry=registry)
    try:
        server = _Server(*split(address))
    except (OSError, UnicodeError):
        raise cannot_listen(address, "--metrics") from None
    with server:
        server.set_app(make_wsgi_app(registry))
        threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
        host = address.rpartition(":")[0]
        log.info("%s serves http://%s:%d/metrics", relay.name, host, server.server_port)
        try:
            yield
        finally:
            server.shutdown()


class _RelayCollector(Collector):
    def __init__(self, relay: Relay, loop: asyncio.AbstractEventLoop) -> None:
        self._relay, self._loop = relay, loop
        self._metrics = FleetMetrics()
        self._lock = threading.Lock()
        self._families: list[Metric] = []
        self._stale_at = 0.0

    def collect(self) -> Iterable[Metric]:
        """A relay that hangs fails the scrape."""
        with self._lock:
            if (began := time.monotonic()) >= self._stale_at:
                asked = asyncio.run_coroutine_threadsafe(self._standing(), self._loop)
                status, seconds = asked.result(_PATIENCE_SECONDS)
                spent = time.thread_time()
                self._families = self._metrics.read(status)
                seconds += time.thread_time() - spent
                self._stale_at = began + max(_FRESH_SECONDS, _REST * seconds)
            return self._families

    async def _standing(self) -> tuple[pb.StatusResponse, float]:
        """A copy, since only the loop's thread may touch the relay. Also its CPU seconds."""
        spent = time.thread_time()
        return standing(self._relay, time.monotonic()), time.thread_time() - spent


class _Handler(WSGIRequestHandler):
    timeout = _PATIENCE_SECONDS

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(ThreadingMixIn, WSGIServer):
    """prometheus-client's own keeps any number of idle connections, with the relay's files."""

    daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, host: str, port: int) -> None:
        [(self.address_family, *_, address), *_] = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )
        self._open: set[object] = set()
        super().__init__(address, _Handler)  # type: ignore[arg-type]

    def server_bind(self) -> None:
        """Without HTTPServer's reverse look-up, which can take seconds."""
        TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._open.add(request)
        return len(self._open) <= MAX_CONNECTIONS

    def shutdown_request(self, request: Any) -> None:
        self._open.discard(request)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("a scrape from %s was cut short", client_address[0], exc_info=True)
