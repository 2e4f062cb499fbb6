"""Opening gRPC channels to relays, and saying why one failed."""

import asyncio
import ipaddress
import re
from typing import Any

import grpc

from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.relays import Target
from beer_flwr.net.handshakes import knock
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
INCURABLE = {_FOREIGN, _TLS_ONLY}
_CAUSES = {
    "Hostname Verification|not in peer certificate": (
        "another relay of this fleet answers there, or one with a key that was revoked"
    ),
    "CERTIFICATE_VERIFY_FAILED": _FOREIGN,
    "WRONG_VERSION_NUMBER": "it does not speak TLS. Is it a relay, and run without --insecure?",
    "Connection refused": "nothing listens there. Is `beer relay` running?",
    "DNS resolution|errors resolving": "its name does not resolve",
    "unreachable|No route": "no route leads there",
    "Socket closed|Connection reset|Stream removed|Cancelling all|Broken pipe": CLOSED,
}


def is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Dialer:
    """Calls relays in a bundle's name. Each attempt gets a new channel, so gRPC never backs off."""

    def __init__(self, bundle: Bundle, *, insecure: bool = False) -> None:
        self._bundle = bundle
        self._insecure = insecure
        self.metadata = ((CLAIMED_NAME, bundle.dns_name),) if insecure else ()

    def channel(self, relay: Target) -> grpc.aio.Channel:
        address = relay.address
        options: list[tuple[str, int | str]] = [
            *SIZE_OPTIONS,
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", int(not is_loopback(address))),
            ("grpc.enable_retries", 0),
        ]
        if self._insecure:
            return grpc.aio.insecure_channel(f"dns:///{address}", options)
        keys = self._bundle.keys
        credentials = grpc.ssl_channel_credentials(
            self._bundle.authority, keys.key, keys.certificate
        )
        options.append(("grpc.ssl_target_name_override", relay.server_name))
        return grpc.aio.secure_channel(f"dns:///{address}", credentials, options)

    def stream(self, channel: grpc.aio.Channel, method: str) -> StreamCall:
        return channel.stream_stream(f"/{SERVICE}/{method}")(metadata=self.metadata)

    async def explain(self, address: str, error: grpc.aio.AioRpcError) -> str:
        """Why a call failed. Trying again cannot cure a cause that is in INCURABLE."""
        details = error.details() or error.code().name
        causes = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, details))
        cause = next(causes, printable(details))
        if cause == _FOREIGN:
            await asyncio.to_thread(knock, address, as_stranger=True)
        elif cause == CLOSED and self._insecure:
            return (
                _TLS_ONLY if await asyncio.to_thread(knock, address, as_stranger=False) else cause
            )
        return cause
