"""A TLS server with the wrong certificate. gRPC's own would not tell of a refused handshake."""

import asyncio
import socket
import ssl
from contextlib import suppress
from pathlib import Path

from beer_flwr.fleet.certificates import KeyPair


async def first_words(listener: socket.socket, keys: KeyPair, folder: Path) -> bytes:
    """What the first caller sends after the handshake: nothing, if it checks whom it talks to."""
    file = folder / "impostor.pem"
    file.write_bytes(keys.key + keys.certificate)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)
    context.set_alpn_protocols(["h2"])

    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
    connection, _ = await loop.sock_accept(listener)
    with suppress(OSError):
        transport, _ = await loop.connect_accepted_socket(
            lambda: asyncio.StreamReaderProtocol(reader), connection, ssl=context
        )
        try:
            return await reader.read(24)
        finally:
            transport.abort()
    return b""
