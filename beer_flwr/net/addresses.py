"""What an address means on this machine: whether it is our own, and the proxy that leads there."""

import ipaddress
import os
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

# These are the variables that gRPC reads, each list in its order.
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_EXCEPTION_VARIABLES = ("no_grpc_proxy", "no_proxy")

WILDCARDS = ("::", "0.0.0.0")  # To listen on one is to listen on all interfaces.


def split(address: str) -> tuple[str, int]:
    """The host of HOST:PORT, without the brackets of an IPv6 address, and the port."""
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def is_loopback(address: str) -> bool:
    host = split(address)[0]
    return host.lower() == "localhost" or _is_in(host, "127.0.0.0/8") or _is_in(host, "::1")


def is_local_only(address: str) -> bool:
    """Whether dialing the address leads to the dialer's own machine, wherever that is."""
    return is_loopback(address) or split(address)[0] in WILDCARDS


@dataclass(frozen=True)
class Proxy:
    """An HTTP proxy, and the environment variable that names it."""

    variable: str
    address: str  # empty if the variable's value is unusable
    login: str = ""

    @property
    def remark(self) -> str:
        """The words that follow a relay's address in a message. They never show the login."""
        if self.address:
            return f" through the proxy {self.address} (${self.variable})"
        return f" directly, since ${self.variable} is not of the form http://HOST:PORT"


def proxy_for(address: str) -> Proxy | None:
    """The proxy that gRPC would take to this address, if any."""
    variable, url = _first_set(_PROXY_VARIABLES)
    if not url or is_loopback(address) or _is_excepted(split(address)[0]):
        return None
    with suppress(ValueError):
        parts = urlsplit(url)
        login, _, server = parts.netloc.rpartition("@")
        if parts.scheme == "http" and parts.hostname:
            return Proxy(variable, server if parts.port else f"{server}:443", login)
    return Proxy(variable, "")


def _first_set(variables: tuple[str, ...]) -> tuple[str, str]:
    """The name and the value of the first of these variables that is set."""
    return next(((name, os.environ[name]) for name in variables if name in os.environ), ("", ""))


def _is_excepted(host: str) -> bool:
    entries = _first_set(_EXCEPTION_VARIABLES)[1].lower().replace(",", " ").split()
    return any(e == "*" or host.lower().endswith(e) or _is_in(host, e) for e in entries)


def _is_in(host: str, network: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False
