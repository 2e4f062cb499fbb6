"""Making failed TLS handshakes visible. gRPC's core tells Python nothing of them."""

import logging
import os
import re
import socket
import ssl
import sys
import threading
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO

from beer_flwr.fleet.certificates import issue, new_authority

log = logging.getLogger(__name__)

_REASONS = {
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "it has no certificate",
    "CERTIFICATE_VERIFY_FAILED|UNKNOWN_CA": "its certificate is from another fleet",
    "WRONG_VERSION_NUMBER|HTTP_REQUEST": "it does not speak TLS, so it has no certificate",
}
_REPEAT_SECONDS = 10
_KNOCK_SECONDS = 3


def log_failed_handshakes() -> None:
    """From now on, the core's lines about them become lines of our log. For a relay's process."""
    if os.environ.get("GRPC_VERBOSITY", "").upper() in ("ERROR", "NONE"):
        del os.environ["GRPC_VERBOSITY"]  # any parent that imported Flower has set it
    original = sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    reader, writer = os.pipe()
    os.dup2(writer, 2)
    os.close(writer)
    threading.Thread(target=_translate, args=(reader, original), daemon=True).start()


def _translate(reader: int, original: TextIO) -> None:
    told: dict[str, float] = {}
    for line in os.fdopen(reader, errors="replace"):
        if "add_port.cc" in line:
            continue  # the relay says in its own words that it cannot listen
        if "Handshake failed" not in line:
            original.write(line)
            continue
        reasons = (reason for pattern, reason in _REASONS.items() if re.search(pattern, line))
        reason = next(reasons, "its TLS handshake failed")
        if time.monotonic() >= told.get(reason, 0):  # a stranger must not fill the disk
            told[reason] = time.monotonic() + _REPEAT_SECONDS
            log.warning("refused a connection: %s", reason)


def knock(address: str, *, as_stranger: bool) -> bool:
    """Whether a TLS server is there. Nothing of the fleet is shown to it, and nothing is trusted.

    A client that rejects a relay hangs up before the relay has seen a certificate. Knocking as a
    stranger, with a throwaway one, leaves the reason in the relay's log too.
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
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _KNOCK_SECONDS) as plain:
            context.wrap_socket(plain).close()
    except OSError:
        return False
    return True
