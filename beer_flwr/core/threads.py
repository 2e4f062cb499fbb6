"""Spreads work over the cores. NumPy and the kernels release the GIL while they compute."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_FEWEST_VALUES = 2**22  # with fewer, threads would mostly wait for the GIL
_MOST_THREADS = 8  # each has temporaries of its own


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(function: Callable[[T], R], items: Sequence[T], values: int) -> Iterator[R]:
    """Maps the function over the items, in threads if they hold enough `values` in all.

    It heeds `OMP_NUM_THREADS`, as the BLAS does.
    """
    count = 1
    if values >= _FEWEST_VALUES:
        wanted = os.environ.get("OMP_NUM_THREADS", "")
        count = min(
            int(wanted) if wanted.isdecimal() else usable_cores(), _MOST_THREADS, len(items)
        )
    if count < 2:
        yield from map(function, items)
    else:
        with ThreadPoolExecutor(count, "beer-codec") as pool:
            yield from pool.map(function, items)
