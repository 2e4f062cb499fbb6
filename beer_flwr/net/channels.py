"""Opening gRPC channels to relays, and saying why one failed."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from beer_flwr.errors import RefusedError, UnreachableError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.relays import Target
from beer_flwr.net.addresses import proxy_for
from beer_flwr.net.handshakes import probe_tls
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import MAX_FRAME_BYTES, printable

SERVICE = pb.DESCRIPTOR.services_by_name["RelayService"].full_name
CLAIMED_NAME = "beer-name"  # the metadata that stands in for a certificate under --insecure
SIZE_OPTIONS = [("grpc.max_receive_message_length", MAX_FRAME_BYTES)]

# Frames cross gRPC as bytes: they are encoded once, counted, and parsed where errors can be told.
StreamCall = Any

CLOSED = "the connection was closed"
_FOREIGN = "its certificate is from another fleet, so one of the two bundles is the wrong one"
_TLS_ONLY = "it takes only TLS with a certificate. Leave out --insecure"
PERMANENT_CAUSES = {_FOREIGN, _TLS_ONLY}
_PORTAL = "a captive portal, which wants a login first"
_UNTRUSTED = (
    f"what answers there is no relay. It may be {_PORTAL}, or a balancer or firewall that opens TLS"
)
_CAUSES = {
    "Hostname Verification|not in peer certificate": (
        "another relay of this fleet answers there, or one with a key that was revoked"
    ),
    "CERTIFICATE_VERIFY_FAILED": _UNTRUSTED,
    "WRONG_VERSION_NUMBER": (
        f"it does not speak TLS. It may be a relay that runs with --insecure, or {_PORTAL}"
    ),
    "http1.x server": f"a web server answers there. It may be {_PORTAL}",
    "Connection refused": "nothing listens there. Is `beer relay` running?",
    "DNS resolution|errors resolving": "its name does not resolve",
    "unreachable|No route": "no route leads there",
    "Socket closed|Connection reset|Stream removed|Cancelling all|Broken pipe": CLOSED,
}
_PROXY_CAUSES = {
    "response code 407": "the proxy wants a login, as in http://USER:PASSWORD@HOST:PORT",
    "response code 4": "the proxy forbids it. Many allow only port 443",
    "response code": "the proxy cannot reach it",
    "Failed to connect to remote host|unreachable|No route": (
        "the proxy does not answer. Correct that variable, or list the relay in $no_proxy"
    ),
    "DNS resolution|errors resolving": "the proxy's name does not resolve",
}


def describe(relay: Target) -> str:
    """The relay's name, its address and any proxy on the way, for a message."""
    proxy = proxy_for(relay.address)
    return f"{relay.name} at {relay.address}{proxy.remark if proxy else ''}"


def _is_proxied(address: str) -> bool:
    return bool((proxy := proxy_for(address)) and proxy.address)


class Dialer:
    """Calls relays in a bundle's name. Each attempt gets a new channel, so gRPC never backs off."""

    def __init__(self, bundle: Bundle, *, insecure: bool = False) -> None:
        self._bundle = bundle
        self._insecure = insecure
        self.metadata = ((CLAIMED_NAME, bundle.dns_name),) if insecure else ()

    def channel(self, relay: Target) -> grpc.aio.Channel:
        address = f"dns:///{relay.address}"
        options: list[tuple[str, int | str]] = [
            *SIZE_OPTIONS,
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", int(_is_proxied(relay.address))),
            ("grpc.enable_retries", 0),
        ]
        if self._insecure:
            return grpc.aio.insecure_channel(address, options)
        keys = self._bundle.keys
        credentials = grpc.ssl_channel_credentials(
            self._bundle.authority, keys.key, keys.certificate
        )
        options.append(("grpc.ssl_target_name_override", relay.server_name))
        return grpc.aio.secure_channel(address, credentials, options)

    @asynccontextmanager
    async def calling(self, relay: Target) -> AsyncIterator[grpc.aio.Channel]:
        """A channel on which a failed call raises a RefusedError or an UnreachableError."""
        try:
            async with self.channel(relay) as channel:
                yield channel
        except grpc.aio.AioRpcError as error:
            details = printable(error.details() or error.code().name)
            if error.code() == grpc.StatusCode.PERMISSION_DENIED:
                raise RefusedError(f"{relay.name} refused: {details}") from None
            cause = await self.explain(relay, error.details() or details)
            raise UnreachableError(f"cannot reach {describe(relay)}: {cause}") from None

    def stream(self, channel: grpc.aio.Channel, method: str) -> StreamCall:
        return channel.stream_stream(f"/{SERVICE}/{method}")(metadata=self.metadata)

    async def explain(self, relay: Target, details: str) -> str:
        """Puts the details of a gRPC error into words. Retrying cannot cure PERMANENT_CAUSES."""
        known = [*(_PROXY_CAUSES.items() if _is_proxied(relay.address) else ()), *_CAUSES.items()]
        causes = (cause for pattern, cause in known if re.search(pattern, details))
        cause = next(causes, printable(details) or CLOSED)
        # Only a relay's answer is final. Whatever else is there may be gone in a minute.
        if cause == _UNTRUSTED:
            fleet = await asyncio.to_thread(probe_tls, relay, as_stranger=True)
            return cause if fleet in (None, self._bundle.manifest.fleet) else _FOREIGN
        if cause == CLOSED and self._insecure:
            return (
                _TLS_ONLY if await asyncio.to_thread(probe_tls, relay, as_stranger=False) else cause
            )
        return cause
