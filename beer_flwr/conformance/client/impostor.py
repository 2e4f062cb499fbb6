"""A server that is not the subject's relay. gRPC's own would not tell of a refused handshake."""

import asyncio
import socket
import ssl
from contextlib import suppress
from pathlib import Path

from beer_flwr.fleet.certificates import KeyPair


async def first_caller(address: str) -> socket.socket:
    """Listens at the address until somebody connects, and returns that connection."""
    host, _, port = address.partition(":")
    with socket.create_server((host, int(port))) as listener:
        listener.setblocking(False)
        return (await asyncio.get_running_loop().sock_accept(listener))[0]


async def first_words(address: str, keys: KeyPair, file: Path) -> bytes:
    """What the first caller sends after the handshake: nothing, if it checks whom it talks to.

    The keys are written to `file`, since TLS takes them in no other way.
    """
    file.write_bytes(keys.key + keys.certificate)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)
    context.set_alpn_protocols(["h2"])

    connection, reader = await first_caller(address), asyncio.StreamReader()
    with suppress(OSError):
        transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
            lambda: asyncio.StreamReaderProtocol(reader), connection, ssl=context
        )
        try:
            return await reader.read(24)
        finally:
            transport.abort()
    return b""
