"""Turning the events of single nodes into the fleet's rounds."""

from collections import defaultdict
from math import nan
from statistics import fmean

from beer_flwr.fleet.config import Fleet
from beer_flwr.report.rows import Fault, Start
from beer_flwr.report.run_folder import RunFolder
from beer_flwr.simulate.observer import Observer
from beer_flwr.simulate.recorder import Recorder
from beer_flwr.simulate.relay.worker import Message

_Totals = tuple[int, int, int]  # the bytes sent, the bytes received and the rounds trained


class FleetLog(Recorder):
    """Records a round once every node that is still in the fleet has taken it."""

    def __init__(self, fleet: Fleet, folder: RunFolder, observer: Observer, start: Start) -> None:
        super().__init__(fleet, folder, observer, start)
        self.stepped_at = 0.0  # the time of the last step
        self._reached = dict.fromkeys(fleet.names, 0)
        self._totals: dict[str, _Totals] = dict.fromkeys(fleet.names, (0, 0, 0))
        self._waiting: dict[int, list[tuple[str, float | None, _Totals]]] = defaultdict(list)

    def take(self, event: Message) -> None:
        match event:
            case "step", time, name, round_, loss, totals:
                self.stepped_at, self._reached[name] = max(self.stepped_at, time), round_
                if round_ > self.round:
                    self._waiting[round_].append((name, loss, totals))
                self.record_until(min(self._reached.values()))
            case "fault", Fault() as fault:
                self.add(fault)
                if fault.what != "relinked":
                    self.observer.printed(fault.node, f"{fault.what} at round {fault.round}")
                if fault.what in ("stopped", "missed the end"):
                    self._reached[fault.node] = self.start.last_round

    def record_until(self, last: int) -> None:
        for round_ in range(self.round + 1, last + 1):
            steps = self._waiting.pop(round_, [])
            self._totals |= {name: totals for name, _, totals in steps}
            losses = {name: loss for name, loss, _ in steps if loss is not None}
            self.nodes_stepped(
                round_,
                fmean(losses.values()) if losses else None,
                [losses.get(name, nan) for name in self._totals],
                *map(fmean, zip(*self._totals.values(), strict=True)),
            )
