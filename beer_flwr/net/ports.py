"""Where a relay can listen. gRPC says only that it cannot, and never why."""

import asyncio
import errno
import logging
import socket
from contextlib import suppress

from beer_flwr.errors import BeerError, ConfigError
from beer_flwr.net.addresses import WILDCARDS, split

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


def free_address() -> str:
    """A free loopback address. It is left in TIME_WAIT, so Linux does not hand it out again."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        return f"127.0.0.1:{listener.getsockname()[1]}"


def allow_many_connections() -> None:
    """Raises this process's limit of open files, which is often 1,024, as far as it may."""
    with suppress(ImportError, ValueError):  # Windows has no limit, and macOS has a lower one.
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10_240 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


async def wait_for_port(address: str, stop: asyncio.Event) -> bool:
    """Waits until nothing else listens on the address. Returns False if `stop` is set first."""
    if errno.EADDRINUSE in _bind_errors(address):
        log.warning(
            "cannot listen on %s yet, and tries again: the port is in use. "
            "Stop what uses it, or choose another with --listen",
            address,
        )
    while errno.EADDRINUSE in _bind_errors(address) and not stop.is_set():
        await asyncio.sleep(_RETRY_SECONDS)
    return not stop.is_set()


def cannot_listen(address: str, option: str = "--listen") -> BeerError:
    """The error for a failed bind. Only a missing permission gets the exit status of a mistake:
    at boot, the machine may get the address a moment later, so a service should try again."""
    codes = _bind_errors(address)
    if errno.EACCES in codes:
        return ConfigError(
            f"cannot listen on {address}: this user may not use that port. Choose one from 1024 "
            f"with {option}, or give the process the capability CAP_NET_BIND_SERVICE."
        )
    cause = "the port is in use" if errno.EADDRINUSE in codes else "it is not this machine's"
    return BeerError(f"cannot listen on {address}: {cause}. Choose another with {option}.")


def _bind_errors(address: str) -> set[int | None]:
    host, port = split(address)
    codes = set()
    with suppress(socket.gaierror, UnicodeError):
        # Without a host, it gives the wildcard of each family.
        wanted = None if host in WILDCARDS else host
        for family, *_, place in socket.getaddrinfo(wanted, port, flags=socket.AI_PASSIVE):
            try:
                socket.create_server(place, family=family).close()
            except OSError as error:
                codes.add(error.errno)
    return codes
