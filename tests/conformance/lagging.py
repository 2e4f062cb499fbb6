"""The suites with streams of unequal delay, as a busy machine or a far relay makes them.

A case that fails here counts on an order between two streams, which nobody has promised.
Usage: python -m tests.conformance.lagging client|relay SEED...
"""

import asyncio
import random
import sys
from contextlib import contextmanager
from unittest.mock import patch

from beer_flwr.conformance.streams import ScriptedStream
from tests.conformance.support import play_all


class LateCall:
    """Holds up each frame that ends a quiet spell, so a busy stream keeps its pace."""

    def __init__(self, call, read_delay, write_delay):
        self._call = call
        self._delays = {"read": read_delay, "write": write_delay}
        self._last = dict.fromkeys(self._delays, 0)

    async def read(self):
        data = await self._call.read()
        await self._lag("read")
        return data

    async def write(self, data):
        await self._lag("write")
        await self._call.write(data)

    async def _lag(self, way):
        now = asyncio.get_running_loop().time
        if now() - self._last[way] > 0.002:
            await asyncio.sleep(self._delays[way])
        self._last[way] = now()


@contextmanager
def lagging(draw_delays):
    """Each new stream of the runner reads and writes late, by the two delays drawn for it."""
    right = ScriptedStream.__init__

    def init(self, call, outgoing):
        right(self, call and LateCall(call, *draw_delays()), outgoing)

    with patch.object(ScriptedStream, "__init__", init):
        yield


def failures(suite, seed):
    draws = random.Random(seed)
    with lagging(lambda: draws.choices([0, 0, 0.03, 0.2], k=2)):
        return [result for result in play_all(suite, ["beer", suite]) if result.bad]


if __name__ == "__main__":
    failed = [result for seed in sys.argv[2:] for result in failures(sys.argv[1], int(seed))]
    for result in failed:
        print(result.case.title, *result.details, sep="\n  ")
    print(f"{len(failed)} failed.")
    sys.exit(bool(failed))
