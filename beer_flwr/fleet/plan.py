"""The plan: what relays need to know of a fleet file. It holds numbers and names, never code."""

import hashlib
import json
from collections.abc import Mapping

from beer_flwr.fleet.config import Fleet
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import encode_training


def relay_names(fleet: Fleet) -> list[str]:
    return [f"relay-{i}" for i in range(len(fleet.file.fleet.relays))]


def task_digest(fleet: Fleet, code: Mapping[str, bytes]) -> str:
    """Of all that a node's bundle says about what to train."""
    files = {name: hashlib.sha256(text).hexdigest() for name, text in code.items()}
    task = [fleet.task.use, fleet.file.task.options, fleet.training.seed, files]
    return hashlib.sha256(json.dumps(task, sort_keys=True).encode()).hexdigest()


def make_plan(fleet: Fleet, roster: Mapping[str, str]) -> pb.Plan:
    """The caller gives it a run, a revision and the task's digest."""
    section, spectrum = fleet.file.fleet, fleet.topology.spectrum
    return pb.Plan(
        training=encode_training(fleet.training),
        nodes=fleet.names,
        edges=[pb.Edge(a=a, b=b, weight=w) for (a, b), w in fleet.topology.weights.items()],
        bridge=fleet.bridged,
        gap=spectrum.gap,
        lmax=spectrum.lmax,
        grace_seconds=section.grace,
        stall_seconds=section.stall,
        min_nodes=fleet.min_nodes,
        checkpoint_rounds=section.checkpoint_rounds
        or min(100, max(1, fleet.training.rounds // 20)),
        relays=[
            pb.RelayAddress(name=name, address=address)
            for name, address in zip(relay_names(fleet), section.relays, strict=True)
        ],
        roster=roster,
    )
