"""Making failed TLS handshakes visible. gRPC's core tells Python nothing of them."""

import logging
import os
import re
import ssl
import sys
import threading
import time
from base64 import b64encode
from contextlib import closing
from functools import lru_cache
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO
from urllib.parse import unquote_to_bytes

from beer_flwr.fleet.certificates import fleet_of, issue, new_authority
from beer_flwr.fleet.relays import Target
from beer_flwr.net.addresses import proxy_for, split

log = logging.getLogger(__name__)

_REASONS = {
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "it has no certificate",
    "CERTIFICATE_VERIFY_FAILED|UNKNOWN_CA": "its certificate is from another fleet",
    "WRONG_VERSION_NUMBER|HTTP_REQUEST": "it does not speak TLS, so it has no certificate",
}
# The relay says in its own words that it cannot listen, or that a proxy is in its way.
_SAID_OTHERWISE = r"add_port\.cc|HTTP proxy handshake|Source Location Trace|^src/core/\S+$|^$"
_REPEAT_SECONDS = 10
_PROBE_SECONDS = 3


def log_failed_handshakes() -> None:
    """Turns what gRPC's core prints about failed handshakes into lines of the relay's log."""
    if os.environ.get("GRPC_VERBOSITY", "").upper() in ("ERROR", "NONE"):
        del os.environ["GRPC_VERBOSITY"]  # any parent that imported Flower has set it
    original = sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    reader, writer = os.pipe()
    os.dup2(writer, 2)
    os.close(writer)
    threading.Thread(target=_translate, args=(reader, original), daemon=True).start()


def _translate(reader: int, original: TextIO) -> None:
    for line in os.fdopen(reader, errors="replace"):
        if re.search(_SAID_OTHERWISE, line):
            continue
        if "Handshake failed" in line:
            reasons = (reason for pattern, reason in _REASONS.items() if re.search(pattern, line))
            period = int(time.monotonic() // _REPEAT_SECONDS)
            log_refusal("a connection", next(reasons, "its TLS handshake failed"), period)
        else:
            original.write(line)


@lru_cache(maxsize=4096)
def log_refusal(who: str, reason: str, period: int) -> None:
    """Logs a refusal once in each numbered period, so that a caller cannot fill the disk."""
    log.warning("refused %s: %s", who, reason)


def probe_tls(relay: Target, *, as_stranger: bool) -> str | None:
    """Opens TLS without our keys, and returns the fleet that the server claims to be of.

    A client that rejects a relay hangs up before the relay has seen a certificate. With
    `as_stranger` the probe shows a throwaway one, so that the relay logs the reason too.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    if as_stranger:
        with TemporaryDirectory() as folder:
            keys = issue(new_authority("unknown"), "stranger", "node")
            path = Path(folder, "stranger.pem")
            path.write_bytes(keys.key + keys.certificate)
            context.load_cert_chain(path)
    try:
        with closing(_route_to(relay.address)) as route:
            route.connect()
            with context.wrap_socket(route.sock, server_hostname=relay.server_name) as secure:
                return fleet_of(secure.getpeercert(binary_form=True) or b"")
    except (OSError, HTTPException, ValueError):
        return None


def _route_to(address: str) -> HTTPConnection:
    """A TCP connection along gRPC's route: direct, or through the proxy's tunnel."""
    proxy = proxy_for(address)
    if not (proxy and proxy.address):
        return HTTPConnection(*split(address), _PROBE_SECONDS)
    route = HTTPConnection(*split(proxy.address), _PROBE_SECONDS)
    login = {"Proxy-Authorization": f"Basic {b64encode(unquote_to_bytes(proxy.login)).decode()}"}
    route.set_tunnel(*split(address), login if proxy.login else None)
    return route
