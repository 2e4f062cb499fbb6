"""Refusing a fleet that this machine cannot hold, before the kernel has to kill it."""

from contextlib import suppress
from pathlib import Path

import psutil

from beer_flwr.errors import ConfigError
from beer_flwr.text import size

# For cgroups 2 and 1: the limit's file, and the statistic of what cannot be reclaimed.
_CGROUP_LIMITS = {
    Path("/sys/fs/cgroup/memory.max"): "anon",
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"): "total_rss",
}


def available_memory() -> int:
    """Bytes that can still be had, within a container's limit if there is one."""
    available: int = psutil.virtual_memory().available
    for limit, used in _CGROUP_LIMITS.items():
        with suppress(OSError, ValueError, KeyError):  # no such cgroup, or its limit is "max"
            usage = dict(map(str.split, limit.with_name("memory.stat").read_text().splitlines()))
            available = min(available, max(0, int(limit.read_text()) - int(usage[used])))
    return available


def require_memory(needed: float, what: str, advice: str, available: int | None = None) -> None:
    """Raises a ConfigError unless so many bytes are available.

    `what` is plural, as in "256 nodes with 2,410 parameters". `advice` is a sentence.
    """
    available = available_memory() if available is None else available
    if needed > available:
        raise ConfigError(
            f"{what} need about {size(needed)} of memory, "
            f"and {size(available)} is available. {advice}"
        )
