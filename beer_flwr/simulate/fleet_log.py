"""The workers' events as the fleet's metrics and progress, a whole round at a time."""

from collections import defaultdict
from math import nan
from statistics import fmean

from beer_flwr.report.metrics_log import MetricsLog
from beer_flwr.report.rows import Fault
from beer_flwr.simulate.observer import Observer
from beer_flwr.simulate.workers import Event


class FleetLog:
    """A round is whole when every node that is in the fleet has taken it."""

    def __init__(
        self, names: list[str], last_round: int, metrics: MetricsLog, observer: Observer
    ) -> None:
        self.stepped_at = 0.0
        self._last_round, self._metrics, self._observer = last_round, metrics, observer
        self._whole = 0
        self._reached = dict.fromkeys(names, 0)
        self._sent = dict.fromkeys(names, 0)
        self._received = dict.fromkeys(names, 0)
        self._trained = dict.fromkeys(names, 0)
        self._steps: dict[int, list[tuple[str, float | None, int, int, int]]] = defaultdict(list)

    def take(self, event: Event) -> None:
        if event["event"] == "steps":
            self.stepped_at = max(self.stepped_at, event["time"])
            for name, round_, *numbers in event["steps"]:
                self._reached[name] = round_
                if round_ > self._whole:
                    self._steps[round_].append((name, *numbers))
            self._close(min(self._reached.values()))
        elif event["event"] == "fault":
            self._metrics.add(fault := Fault(**event["row"]))
            if fault.what != "relinked":
                self._observer.printed(fault.node, f"{fault.what} at round {fault.round}")
            if fault.what in ("stopped", "missed the end"):
                self._reached[fault.node] = self._last_round

    def finish(self) -> None:
        self._close(self._last_round)

    def _close(self, until: int) -> None:
        while self._whole < until:
            self._whole += 1
            losses = {}
            for name, loss, sent, received, trained in self._steps.pop(self._whole, []):
                self._sent[name], self._received[name], self._trained[name] = (
                    sent,
                    received,
                    trained,
                )
                if loss is not None:
                    losses[name] = loss
            loss = fmean(losses.values()) if losses else None
            self._metrics.node_losses.add(self._whole, [losses.get(n, nan) for n in self._sent])
            mean_sent = fmean(self._sent.values())
            fedavg = self._metrics.fedavg(self._whole, fmean(self._trained.values()))
            self._metrics.step(self._whole, loss, mean_sent, fmean(self._received.values()), fedavg)
            self._observer.round_done(self._whole, self._last_round, loss, mean_sent)
