"""Refusing a fleet that this machine cannot hold, before the kernel has to kill it."""

from contextlib import suppress
from pathlib import Path

import psutil
from rich.filesize import decimal

from beer_flwr.errors import ConfigError

_CGROUP = Path("/sys/fs/cgroup")


def available_memory() -> int:
    """Bytes that can still be had, within a container's limit if there is one."""
    available: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no cgroup, or its limit is "max"
        limit = int((_CGROUP / "memory.max").read_text())
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        available = min(available, limit - int(usage["anon"]))
    return available


def require_memory(needed: float, what: str, advice: str) -> None:
    """`what` is plural, as in "256 nodes with 2,410 parameters". `advice` is a sentence."""
    if needed > (available := available_memory()):
        raise ConfigError(
            f"{what} need about {decimal(round(needed))} of memory, "
            f"and {decimal(available)} is available. {advice}"
        )
