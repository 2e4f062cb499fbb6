"""Checking the learning rate of a node that enters a mesh, where no torch scheduler sets it."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from beer_flwr.errors import ConfigError

log = logging.getLogger(__name__)

ONE_RATE = "On the mesh, all nodes must take each step at the same learning rate."


class Rates:
    """`record` has each group's rate at the fleet's `first` and `last` step, and goes with the
    optimizer's state. It is `live` unless it comes from a checkpoint, since when the rate may have
    been changed on all nodes."""

    def __init__(self) -> None:
        self.record: dict[str, Any] | None = None
        self._heard = False  # since this node's last step
        self._guessed = self._warned = False

    def hear(self, record: Mapping[str, Any] | None, *, from_donor: bool) -> None:
        if not record:
            return
        first, last = ([float(rate) for rate in record[key]] for key in ("first", "last"))
        own, steps = self.record, record["steps"]
        if own and own["live"] and own["steps"] == steps and not _close(own["last"], last):
            log.warning(
                "this node took its last step with lr %s and another with %s, so it takes the "
                "other's model. %s",
                *(_shown(own["last"]), _shown(last), ONE_RATE),
            )
        live = from_donor and bool(record["live"])
        self.record = {"first": first, "last": last, "steps": steps, "live": live}
        self._heard = True

    def note(self, steps: int, rates: list[float], *, check: bool) -> None:
        """Before a step, when the fleet has taken `steps`."""
        record = self.record
        first = record["first"] if record else rates
        if record and self._heard:
            constant = _close(first, record["last"])
            # A schedule moves on with each step, so only its starting over is surely wrong.
            suspect = record["live"] if constant else _close(rates, first)
            if check and suspect and not _close(rates, record["last"]):
                raise ConfigError(
                    f"this node enters after step {steps} with lr {_shown(rates)}, but the fleet "
                    f"is at {_shown(record['last'])}. {ONE_RATE} Use the same rate everywhere, "
                    "and compute one that changes from optimizer.round or with a torch scheduler."
                )
            first = rates if constant else first
        if record and self._guessed and not self._warned and not _close(rates, record["last"]):
            self._warned = True
            log.warning(
                "this node was late, and took the rounds that it had missed at its earlier lr, so "
                "its model differs from the others' until the fleet changes or the run ends. "
                "Set the rate with a torch scheduler, or set fleet.pace = 'slowest'."
            )
        self.record = {"first": first, "last": rates, "steps": steps, "live": True}
        self._heard = self._guessed = False

    def catch_up(self, steps: int, rates: list[float], *, scheduled: bool) -> None:
        """Before a step that the loop has no part in. Only a scheduler knows that step's rate."""
        if self.record:
            self.record |= {"last": rates, "steps": steps}
        self._guessed = not scheduled


def _close(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    return all(math.isclose(a, b, rel_tol=0.01) for a, b in zip(ours, theirs, strict=False))


def _shown(rates: Sequence[float]) -> str:
    return ", ".join(f"{rate:g}" for rate in rates)
