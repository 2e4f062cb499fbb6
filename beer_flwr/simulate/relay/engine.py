"""Running a fleet of real relays and clients to its end, and writing its run folder."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.numpy import load_file

from beer_flwr.errors import DivergedError
from beer_flwr.fleet.config import Fleet
from beer_flwr.fleet.plan import relay_names
from beer_flwr.fleet.provision import provision
from beer_flwr.fleet.start import require_file
from beer_flwr.net.ports import free_address
from beer_flwr.report.averages import mean_model
from beer_flwr.report.rows import Evaluation, Graph, Start
from beer_flwr.report.run_folder import RunFolder, Summary
from beer_flwr.simulate.observer import Observer
from beer_flwr.simulate.relay.evaluator import SnapshotEvaluator
from beer_flwr.simulate.relay.faults import Injection
from beer_flwr.simulate.relay.fleet_log import FleetLog
from beer_flwr.simulate.relay.placement import Footprint, Placement
from beer_flwr.simulate.relay.snapshots import FINAL, Snapshots
from beer_flwr.simulate.relay.workers import Worker, Workers

_NODE = "beer_flwr.simulate.relay.hosted_node:HostedNode"
_RELAY = "beer_flwr.simulate.relay.hosted_relay:run_relay"


def run_with_relays(
    fleet: Fleet,
    folder: RunFolder,
    observer: Observer,
    *,
    faults: Sequence[Injection] = (),
    slow: Mapping[str, float] = {},
    processes: int | None = None,
) -> Summary:
    """Trains the fleet in `processes` workers, or in as many as suit it and the machine."""
    require_file(fleet)
    placement = Placement(fleet, processes)
    with (
        TemporaryDirectory(prefix="beer-") as scratch,
        closing(Workers(placement.threads, observer.printed)) as workers,
    ):
        footprint = _set_up(fleet, workers, Path(scratch), placement, faults, slow)
        return _train(fleet, folder, observer, workers, Snapshots(Path(scratch)), footprint)


def _set_up(
    fleet: Fleet,
    workers: Workers,
    scratch: Path,
    placement: Placement,
    faults: Sequence[Injection],
    slow: Mapping[str, float],
) -> Footprint:
    """Starts the relays and makes the nodes. The first two are measured, to see if the rest fit."""
    names = fleet.names

    def add_node(worker: Worker) -> None:
        name = names[len(workers.nodes)]
        worker.host(name, scratch, [f for f in faults if f.node == name], slow.get(name, 1))
        workers.nodes[name] = worker

    # The workers do their imports while the bundles are written.
    hosts = [workers.start(_NODE) for _ in range(placement.at_once)]
    relays = {name: workers.start(_RELAY) for name in relay_names(fleet)}
    provision(_on_loopback(fleet, bool(faults), bool(slow)), scratch, copy_task=False)
    for name, relay in relays.items():
        relay.host(name, scratch)

    add_node(hosts[0])
    footprint: Footprint = workers.call("footprint")[names[0]]
    count = placement.processes(footprint)
    if count < len(names):
        add_node(hosts[0])
        grown = workers.call("footprint")[names[1]].process - footprint.process
        footprint = replace(footprint, task=max(0, grown))
    placement.require_room(count, footprint)

    hosts += [workers.start(_NODE) for _ in range(count - len(hosts))]
    for index in range(len(workers.nodes), len(names)):
        add_node(hosts[index * count // len(names)])
    workers.call("footprint")  # No node may connect before all have their tasks.
    return footprint


def _train(
    fleet: Fleet,
    folder: RunFolder,
    observer: Observer,
    workers: Workers,
    snapshots: Snapshots,
    footprint: Footprint,
) -> Summary:
    floats = footprint.parameters + footprint.buffers
    kept = snapshots.affordable_rounds(fleet.training.rounds, len(fleet.names), floats)
    workers.send("take_part", folder, kept if footprint.evaluates else [])
    _, started_at, run, recipe = workers.next_event()  # Each node's first event is "started".
    start = Start(
        run=run,
        engine="relay",
        nodes=len(fleet.names),
        rounds=recipe["rounds"],
        consensus_rounds=recipe["consensus_rounds"],
        parameters=footprint.parameters,
        buffers=footprint.buffers,
        settings=fleet.settings(recipe),
        graph=Graph.of(fleet),
    )
    with FleetLog(fleet, folder, observer, start) as log:
        try:
            results = workers.results(log.take).values()
        except DivergedError:
            for event in workers.drain():  # These are the rounds that led up to it.
                log.take(event)
            raise
        log.record_until(start.last_round)

        stayed = {node.name: weight for node, weight in results if node.left_at is None}
        models = (load_file(folder.model_path(name)) for name in stayed)
        folder.write_model(mean_model(models, [*stayed.values()])[0])
        disagreement = snapshots.average(FINAL, stayed)
        evaluator = SnapshotEvaluator(observer, workers, snapshots, {n.name: w for n, w in results})
        mean, own = evaluator.evaluate(FINAL)
        summary = log.conclude(
            [node.model_copy(update={"metrics": own[node.name]}) for node, _ in results],
            mean,
            evaluator,
            seconds=max(0, log.stepped_at - started_at),
            disagreement=disagreement,
        )
        if mean:
            curve = evaluator.curve([r for r in kept if r < start.last_round], summary.seconds)
            log.add(*curve, Evaluation.of(start.last_round, mean, [own[n] for n in stayed]))
    return summary


def _on_loopback(fleet: Fleet, faulty: bool, paced: bool) -> Fleet:
    """The fleet with relays on free ports. Unless faults or slow nodes are asked for, it waits for
    every node, so that a busy machine changes nothing."""
    relays = [free_address() for _ in relay_names(fleet)]
    patience = 1e9  # The parent sees a process die, and a busy machine is no reason to evict.
    changes = {"relays": relays, "stall": patience, "deposit": False}
    if not paced:
        changes["pace"] = "slowest"
    if not faulty:
        changes |= {"min_nodes": len(fleet.names), "grace": patience}
    return fleet.changed(fleet=changes)
