"""Simulating with real relays and real clients: separate processes, gRPC and TLS on loopback."""

import os
import socket
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from safetensors.numpy import load_file, save_file

from beer_flwr.fleet.config import Fleet
from beer_flwr.fleet.plan import relay_names
from beer_flwr.fleet.provision import bundle_path, provision
from beer_flwr.report.metrics_log import MetricsLog
from beer_flwr.report.rows import Graph, Start
from beer_flwr.report.run_folder import NodeSummary, RunFolder, Summary, mean_metrics, mean_model
from beer_flwr.simulate.observer import Observer
from beer_flwr.simulate.worker import MEAN, vectors_path
from beer_flwr.simulate.workers import Event, Workers

# Up to here each node has a process to itself, and with it its own global random state.
_MAX_WORKERS = 16
_ROW_KEYS = ("node", "round", "loss", "bytes_sent", "bytes_received")


def run_with_relays(fleet: Fleet, folder: RunFolder, observer: Observer) -> Summary:
    names = fleet.names
    hosts = min(len(names), _MAX_WORKERS)
    threads = max(1, (os.cpu_count() or 1) // hosts)
    with (
        TemporaryDirectory(prefix="beer-") as temporary,
        Workers(threads, observer.printed) as workers,
    ):
        scratch = Path(temporary)
        provision(_on_loopback(fleet), scratch, copy_task=False)
        for name in relay_names(fleet):
            workers.start(
                name, ["relay", scratch, folder.path, bundle_path(scratch, "relay", name)]
            )
        for hosted in (names[i::hosts] for i in range(hosts)):
            label = hosted[0] + (f" and {len(hosted) - 1} more" if hosted[1:] else "")
            bundles = [bundle_path(scratch, "node", name) for name in hosted]
            workers.start(label, ["nodes", scratch, folder.path, *bundles])

        log = _Log(fleet, folder, observer)
        finished = log.until_all(workers, "finished")
        mean, disagreement = mean_model(load_file(vectors_path(scratch, name)) for name in names)
        save_file(mean, vectors_path(scratch, MEAN))
        folder.write_model(mean_model(load_file(folder.model_path(name)) for name in names)[0])
        workers.tell_all()
        judged = log.until_all(workers, "judged")

    recipe = log.start["recipe"]
    summary = Summary(
        run=log.start["run"],
        rounds=recipe["rounds"],
        consensus_rounds=recipe["consensus_rounds"],
        seconds=log.seconds,
        metrics=mean_metrics([e["metrics"] for e in judged], [e["weight"] for e in judged]),
        nodes=[NodeSummary(name=event["node"], **event) for event in finished],
        parameters=log.start["parameters"],
        disagreement=disagreement,
        settings=fleet.settings(recipe),
    )
    folder.write_summary(summary)
    assert log.metrics
    log.metrics.end()
    return summary


def _on_loopback(fleet: Fleet) -> Fleet:
    """With free ports. It waits for every node, so that a slow start changes no result."""
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in relay_names(fleet)
        ]
        relays = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
    patience = 1e9  # the parent sees a process die, and a busy machine is no reason to evict
    changes = {
        "relays": relays,
        "min_nodes": len(fleet.names),
        "grace": patience,
        "stall": patience,
    }
    section = fleet.file.fleet.model_copy(update=changes)
    return replace(fleet, file=fleet.file.model_copy(update={"fleet": section}))


class _Log:
    """Turns the workers' events into metrics and progress, a whole round at a time."""

    def __init__(self, fleet: Fleet, folder: RunFolder, observer: Observer) -> None:
        self.metrics: MetricsLog | None = None
        self._fleet, names = fleet, fleet.names
        self.start: Event = {}
        self.seconds = 0.0
        self._names, self._folder, self._observer = names, folder, observer
        self._rounds: dict[int, dict[str, Event]] = defaultdict(dict)

    def until_all(self, workers: Workers, kind: str) -> list[Event]:
        """Each node's event of this kind, in the fleet's order."""
        events: dict[str, Event] = {}
        while len(events) < len(self._names):
            event = workers.next_event()
            if event["event"] == kind:
                events[event["node"]] = event
            elif event["event"] == "started" and not self.start:
                self.start = event
                start = Start(
                    run=event["run"],
                    engine="relay",
                    nodes=len(self._names),
                    rounds=event["recipe"]["rounds"],
                    consensus_rounds=event["recipe"]["consensus_rounds"],
                    parameters=event["parameters"],
                    settings=self._fleet.settings(event["recipe"]),
                    graph=Graph.of(self._fleet),
                )
                self.metrics = MetricsLog(self._folder, start)
            elif event["event"] == "round":
                self._add(event)
        return [events[name] for name in self._names]

    def _add(self, event: Event) -> None:
        self.seconds = max(self.seconds, event["time"] - self.start["time"])
        self._rounds[event["round"]][event["node"]] = event
        if len(self._rounds[event["round"]]) < len(self._names):
            return
        by_name = self._rounds.pop(event["round"])
        rows = [{key: by_name[name][key] for key in _ROW_KEYS} for name in self._names]
        loss = None if event["loss"] is None else fmean(row["loss"] for row in rows)
        sent = fmean(row["bytes_sent"] for row in rows)
        received = fmean(row["bytes_received"] for row in rows)
        assert self.metrics
        self.metrics.step(event["round"], loss, sent, received)
        self._observer.round_done(event["round"], event["last_round"], loss, sent)
