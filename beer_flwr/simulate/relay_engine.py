"""Simulating with real relays and real clients: separate processes, gRPC and TLS on loopback."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.numpy import load_file

from beer_flwr.errors import BeerError, DivergedError
from beer_flwr.fleet.config import Fleet
from beer_flwr.fleet.plan import relay_names
from beer_flwr.fleet.provision import provision
from beer_flwr.fleet.start import require_file
from beer_flwr.net.ports import free_address
from beer_flwr.report.averages import mean_metrics, mean_model
from beer_flwr.report.metrics_log import MetricsLog
from beer_flwr.report.rows import Evaluation, Graph, Metrics, Start
from beer_flwr.report.run_folder import NodeSummary, RunFolder, Summary
from beer_flwr.simulate.conclusion import conclude
from beer_flwr.simulate.faults import Injection
from beer_flwr.simulate.fleet_log import FleetLog
from beer_flwr.simulate.observer import Observer
from beer_flwr.simulate.placement import Footprint, Placement
from beer_flwr.simulate.snapshots import FINAL, INITIAL, MEAN, Snapshots
from beer_flwr.simulate.workers import Event, Worker, Workers

# Evaluating earlier rounds may take this share of the training time, or else these seconds.
_CURVE_SHARE = 0.25
_CURVE_SECONDS = 5


def run_with_relays(
    fleet: Fleet,
    folder: RunFolder,
    observer: Observer,
    *,
    faults: Sequence[Injection] = (),
    slow: Mapping[str, float] | None = None,
    processes: int | None = None,
) -> Summary:
    """The nodes are spread over `processes`, or over as many as suit the fleet and the machine."""
    require_file(fleet)
    placement = Placement(fleet, processes)
    with (
        TemporaryDirectory(prefix="beer-") as scratch,
        Workers(placement.threads, observer.printed) as workers,
    ):
        run = _Run(fleet, folder, observer, workers, Path(scratch))
        return run.train(run.set_up(placement, faults, slow or {}))


class _Run:
    def __init__(
        self, fleet: Fleet, folder: RunFolder, observer: Observer, workers: Workers, scratch: Path
    ) -> None:
        self._fleet, self._folder, self._observer = fleet, folder, observer
        self._workers, self._scratch = workers, scratch
        self._snapshots = Snapshots(scratch)
        self._hosts: list[Worker] = []
        self._log: FleetLog | None = None
        self._judging_seconds = 0.0
        self._judged: dict[int, tuple[Metrics, list[Metrics]] | None] = {}
        self._weights: dict[str, float] = {}  # what each node counted for in the end

    def set_up(
        self, placement: Placement, faults: Sequence[Injection], slow: Mapping[str, float]
    ) -> Footprint:
        """Makes every node's task. The first ones are measured, to see whether the rest fit."""
        fleet, names, hosts = self._fleet, self._fleet.names, self._hosts

        def start(role: str) -> Worker:
            return self._workers.start([role, self._scratch, self._folder.path])

        def host(worker: Worker, name: str) -> None:
            own = [asdict(fault) for fault in faults if fault.node == name]
            worker.host(name, faults=own, slowness=slow.get(name, 1))

        hosts += [start("nodes") for _ in range(placement.at_once)]
        relays = {name: start("relay") for name in relay_names(fleet)}
        provision(_on_loopback(fleet, bool(faults), bool(slow)), self._scratch, copy_task=False)
        for name, relay in relays.items():
            relay.host(name)

        host(hosts[0], names[0])
        [made] = self._collect("made", names[:1])
        footprint = Footprint(**made["task"], process=hosts[0].memory())
        count = placement.processes(footprint)
        if count < len(names):
            host(hosts[0], names[1])
            self._collect("made", names[1:2])
            footprint = replace(footprint, task=max(0, hosts[0].memory() - footprint.process))
        placement.require_room(count, footprint)

        hosts += [start("nodes") for _ in range(count - len(hosts))]
        rest = names[len(hosts[0].names) :]
        for position, name in enumerate(rest, len(names) - len(rest)):
            host(hosts[position * count // len(names)], name)
        self._collect("made", rest)
        return footprint

    def train(self, footprint: Footprint) -> Summary:
        fleet, names = self._fleet, self._fleet.names
        floats = footprint.parameters + footprint.buffers
        kept = self._snapshots.affordable_rounds(fleet.training.rounds, len(names), floats)
        self._order("train", keep=kept if footprint.evaluates else [])
        started = self._workers.next_event()  # each node says so before all else
        recipe = started["settings"]
        start = Start(
            run=started["run"],
            engine="relay",
            nodes=len(names),
            rounds=recipe["rounds"],
            consensus_rounds=recipe["consensus_rounds"],
            parameters=footprint.parameters,
            buffers=footprint.buffers,
            settings=fleet.settings(recipe),
            graph=Graph.of(fleet),
        )
        last_round = start.rounds + start.consensus_rounds
        self._observer.started(start)
        with MetricsLog(self._folder, start) as metrics:
            log = self._log = FleetLog(names, last_round, metrics, self._observer)
            try:
                finished = self._collect("finished", names)
            except DivergedError:
                for event in self._workers.drain(self._hosts):  # the rounds that led up to it
                    log.take(event)
                raise
            log.finish()
            for event, loss in zip(finished, metrics.node_losses.at_the_end(), strict=True):
                event["loss"] = loss
            summary = self._sum_up(start, finished, max(0, log.stepped_at - started["time"]))
            summary.verdict = conclude(
                fleet,
                summary,
                metrics.losses,
                self,
                buffers=footprint.buffers,
                batch_norm=footprint.batch_norm,
            )
            self._folder.write_summary(summary)
            if summary.metrics:
                own = [node.metrics for node in summary.nodes if node.left_at is None]
                curve = self._curve([r for r in kept if r < last_round], summary)
                metrics.add(*curve, Evaluation.of(last_round, summary.metrics, own))
        return summary

    def before_closing(self) -> dict[str, Metrics]:
        judged = self._judge_earlier(self._fleet.training.rounds)
        return dict(zip(self._fleet.names, judged[1], strict=True)) if judged else {}

    def at_the_start(self) -> Metrics:
        judged = self._judge_earlier(INITIAL)
        return judged[0] if judged else {}

    def with_own_statistics(self, batches: int) -> dict[str, Metrics]:
        if None in self._judged.values():  # the node whose evaluation failed takes no more orders
            return {}
        self._order("settle", batches=batches)
        return {e["node"]: e["metrics"] for e in self._collect("settled", self._fleet.names)}

    def _sum_up(self, start: Start, finished: list[Event], seconds: float) -> Summary:
        folder = self._folder
        self._weights = {event["node"]: event["weight"] for event in finished}
        stayed = {e["node"]: e["weight"] for e in finished if e["left_at"] is None}
        models = (load_file(folder.model_path(name)) for name in stayed)
        folder.write_model(mean_model(models, [*stayed.values()])[0])
        disagreement = self._snapshots.average(FINAL, stayed)
        summary = Summary(
            run=start.run,
            rounds=start.rounds,
            consensus_rounds=start.consensus_rounds,
            seconds=seconds,
            metrics=self._judge(FINAL)[0],
            nodes=[NodeSummary(name=event["node"], **event) for event in finished],
            parameters=start.parameters,
            disagreement=disagreement,
            settings=start.settings,
        )
        folder.write_summary(summary)
        return summary

    def _curve(self, rounds: list[int], summary: Summary) -> list[Evaluation]:
        """As many of these rounds as there is time for. The result is already safe."""
        deadline = time.monotonic() + max(_CURVE_SECONDS, _CURVE_SHARE * summary.seconds)
        cost = 2 * self._judging_seconds
        for round_ in rounds:
            if time.monotonic() + cost <= deadline and self._judge_earlier(round_):
                cost = self._judging_seconds
        known = ((round_, self._judged.get(round_)) for round_ in sorted(rounds))
        return [Evaluation.of(round_, *judged) for round_, judged in known if judged]

    def _judge_earlier(self, round_: int) -> tuple[Metrics, list[Metrics]] | None:
        """None if that round's models were not kept, or an evaluation has failed."""
        if round_ not in self._judged and None not in self._judged.values():
            self._snapshots.average(round_, self._weights)
            if self._snapshots.path(round_, MEAN).exists():
                try:
                    self._judged[round_] = self._judge(round_)
                except BeerError as error:
                    self._judged[round_] = None
                    which = max(0, round_)
                    self._observer.printed("report", f"round {which} was not evaluated: {error}")
        return self._judged.get(round_)

    def _judge(self, round_: int) -> tuple[Metrics, list[Metrics]]:
        """The metrics of the mean model, and those of each node's own."""
        began = time.monotonic()
        self._order("judge", round_=round_)
        events = self._collect("judged", self._fleet.names)
        self._judging_seconds = time.monotonic() - began
        mean = mean_metrics([e["mean"] for e in events], [*self._weights.values()])
        return mean, [event["own"] for event in events]

    def _order(self, order: str, **fields: object) -> None:
        for host in self._hosts:
            host.order(order, **fields)

    def _collect(self, kind: str, names: list[str]) -> list[Event]:
        """Each node's event of this kind, in the fleet's order."""
        events: dict[str, Event] = {}
        while len(events) < len(names):
            event = self._workers.next_event()
            if event["event"] == kind:
                events[event["node"]] = event
            elif self._log:
                self._log.take(event)
        return [events[name] for name in names]


def _on_loopback(fleet: Fleet, faulty: bool, paced: bool) -> Fleet:
    """With free ports. Unless asked, it waits for every node, so a busy machine changes nothing."""
    relays = [free_address() for _ in relay_names(fleet)]
    patience = 1e9  # the parent sees a process die, and a busy machine is no reason to evict
    changes = {"relays": relays, "stall": patience, "deposit": False}
    if not paced:
        changes["pace"] = "slowest"
    if not faulty:
        changes |= {"min_nodes": len(fleet.names), "grace": patience}
    section = fleet.file.fleet.model_copy(update=changes)
    return replace(fleet, file=fleet.file.model_copy(update={"fleet": section}))
