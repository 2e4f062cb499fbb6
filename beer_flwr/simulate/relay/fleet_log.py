"""Turning the events of single nodes into the fleet's rounds."""

from collections import defaultdict
from math import nan
from statistics import fmean

from beer_flwr.report.rows import Fault
from beer_flwr.simulate.recorder import Recorder
from beer_flwr.simulate.relay.worker import Message

_Totals = tuple[int, int, int]  # the bytes sent, the bytes received and the rounds trained


class FleetLog:
    """Records a round once every node that is still in the fleet has taken it."""

    def __init__(self, recorder: Recorder) -> None:
        self.stepped_at = 0.0  # the time of the last step
        self._recorder, self._recorded = recorder, 0
        self._reached = dict.fromkeys(recorder.fleet.names, 0)
        self._totals: dict[str, _Totals] = dict.fromkeys(recorder.fleet.names, (0, 0, 0))
        self._waiting: dict[int, list[tuple[str, float | None, _Totals]]] = defaultdict(list)

    def take(self, event: Message) -> None:
        match event:
            case "step", time, name, round_, loss, totals:
                self.stepped_at, self._reached[name] = max(self.stepped_at, time), round_
                if round_ > self._recorded:
                    self._waiting[round_].append((name, loss, totals))
                self.record_until(min(self._reached.values()))
            case "fault", Fault() as fault:
                self._recorder.add(fault)
                if fault.what != "relinked":
                    line = f"{fault.what} at round {fault.round}"
                    self._recorder.observer.printed(fault.node, line)
                if fault.what in ("stopped", "missed the end"):
                    self._reached[fault.node] = self._recorder.start.last_round

    def record_until(self, last: int) -> None:
        while self._recorded < last:
            self._recorded += 1
            steps = self._waiting.pop(self._recorded, [])
            self._totals |= {name: totals for name, _, totals in steps}
            losses = {name: loss for name, loss, _ in steps if loss is not None}
            self._recorder.nodes_stepped(
                self._recorded,
                fmean(losses.values()) if losses else None,
                [losses.get(name, nan) for name in self._totals],
                *map(fmean, zip(*self._totals.values(), strict=True)),
            )
