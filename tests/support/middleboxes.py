"""What stands between a device and its relay, on loopback: a portal, a proxy or a balancer."""

import socket
import ssl
import threading
from contextlib import suppress
from datetime import UTC, datetime
from socketserver import StreamRequestHandler, ThreadingTCPServer

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from beer_flwr.fleet.certificates import key_pem, new_key
from beer_flwr.net.addresses import split


class Middlebox(ThreadingTCPServer):
    """Calls `serve` with each connection. A test may replace that meanwhile."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, serve, address="127.0.0.1:0"):
        super().__init__(split(address), StreamRequestHandler)
        self.serve, self.address = serve, f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, request, _):
        with suppress(OSError):
            self.serve(request)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def answering(status):
    def serve(connection):
        connection.recv(1 << 16)
        connection.sendall(f"HTTP/1.1 {status}\r\n\r\n".encode())
        connection.recv(1 << 16)

    return serve


def with_own_certificate(folder):
    key, name = new_key(), x509.Name.from_rfc4514_string("CN=Hotel Wi-Fi")
    dates = (datetime(year, 1, 1, tzinfo=UTC) for year in (2000, 2200))
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    (folder / "portal.pem").write_bytes(key_pem(key) + certificate)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "portal.pem")
    return lambda connection: context.wrap_socket(connection, server_side=True).close()


def passing_to(address, heard, *, tunnel=False):
    """Adds each caller's first bytes to `heard`. With `tunnel` those are a CONNECT."""

    def serve(connection):
        heard.append(first := connection.recv(1 << 16))
        with socket.create_connection(split(address)) as onward:
            if tunnel:
                connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                onward.sendall(first)
            threading.Thread(target=_copy, args=(onward, connection), daemon=True).start()
            _copy(connection, onward)

    return serve


def _copy(source, sink):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
