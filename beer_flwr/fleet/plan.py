"""The plan: what relays need to know of a fleet file. It holds numbers and names, never code."""

import hashlib
import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import asdict, replace

from beer_flwr.core.step.settings import MESH
from beer_flwr.errors import ConfigError
from beer_flwr.fleet.config import Fleet
from beer_flwr.fleet.relays import name_relays
from beer_flwr.protocol.identity import coordinator_of
from beer_flwr.protocol.plans import LIVE_KEYS
from beer_flwr.text import size, some
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import MAX_FRAME_BYTES, decode_training, encode_training
from beer_flwr.wire.seal import KEY_BYTES

_MAX_PLAN_BYTES = MAX_FRAME_BYTES - (1 << 16)  # with room for its charter
_FIRST_DEFAULTS = {
    "algorithm": "beer",
    "compressor": "sign",
    "schedule": "decay",
    "tracker_interval": 1,
    "outer_lr": 1,
}


def relay_names(fleet: Fleet) -> list[str]:
    """The relays' names in the fleet's first plan."""
    return [relay.name for relay in name_relays(fleet.file.fleet.relays, [])]


def task_digest(fleet: Fleet, code: Mapping[str, bytes]) -> str:
    """A hash of all that a node's bundle says about what to train."""
    files = {name: hashlib.sha256(text).hexdigest() for name, text in code.items()}
    task = [fleet.task.use, fleet.file.task.options, fleet.training.seed, files]
    if fleet.file.privacy:
        task.append(fleet.file.privacy.model_dump())
    return hashlib.sha256(json.dumps(task, sort_keys=True).encode()).hexdigest()


def make_plan(fleet: Fleet, earlier_relays: Sequence[pb.RelayAddress] = ()) -> pb.Plan:
    """A plan with the fleet file's settings, still without a run, a revision and a roster."""
    section, spectrum = fleet.file.fleet, fleet.topology.spectrum
    direction, _, metric = (section.best_by or "").partition(":")
    plan = pb.Plan(
        training=encode_training(fleet.training),
        trainings=[encode_training(fleet.training)],
        nodes=fleet.names,
        aggregators=sorted(set(section.aggregators or ())),
        has_log_keys=True,
        bridge=fleet.bridged,
        gap=spectrum.gap,
        lmax=spectrum.lmax,
        grace_seconds=section.grace,
        stall_seconds=section.stall,
        min_nodes=fleet.min_nodes,
        checkpoint_rounds=section.checkpoint_rounds
        or min(100, max(1, fleet.training.rounds // 20)),
        may_skip_checkpoints=section.checkpoint_rounds is None,
        relays=name_relays(section.relays, earlier_relays),
        topology=fleet.graph or "",
        automatic=fleet.automatic,
        # By default rounds wait for the slowest node only where a Flower strategy would.
        patient=section.pace == "slowest" if section.pace else fleet.task.kind == "flower",
        evaluate_every=section.evaluate_every,
        best_by=metric,
        best_is_highest=direction == "max",
        no_deposit=section.deposit is False,
        eager_deposit=section.deposit is True,
    )
    if fleet.training.algorithm != MESH:  # The mesh needs no list of its edges.
        for (a, b), weight in fleet.topology.weights.items():
            plan.edges.add(a=a, b=b, weight=weight)
    return plan


def inherit_trainings(plan: pb.Plan, earlier: pb.Plan) -> None:
    """Lists the run's earlier `[training]` settings before the plan's own, so nodes accept both.

    A run of release 0.3.0 has no such list, and never gets one.
    """
    added = [each for each in plan.trainings if earlier.trainings and each not in earlier.trainings]
    trainings = [*map(copy, (*earlier.trainings, *added))]
    del plan.trainings[:]
    plan.trainings.extend(trainings)


def next_plan(fleet: Fleet, digest: str, old: pb.Plan, runs: list[pb.Plan]) -> pb.Plan:
    """The plan that follows `old`, still without a roster.

    It continues the first of `runs` whose task has this `digest` and whose settings allow that.
    If there is none, it starts a new run.
    """
    fitting = ((run, continuing(fleet, run)) for run in runs if run.task_digest == digest)
    run, going_on = next((pair for pair in fitting if pair[1]), (None, None))
    plan = make_plan(going_on or fleet, old.relays)
    plan.task_digest, plan.automatic[:] = digest, fleet.automatic
    plan.run, plan.revision = run.run if run else secrets.token_hex(6), old.revision
    if run:
        inherit_trainings(plan, run)
    same_task = run or (old if digest == old.task_digest else None)
    plan.task_revision = same_task.task_revision if same_task else old.revision + 1
    plan.stop = bool(run and run.stop and run.training.rounds == plan.training.rounds)
    plan.coordinator, plan.term = coordinator_of(old if old.run else plan), old.term
    if all(relay.name != plan.coordinator for relay in plan.relays):
        plan.coordinator, plan.term = plan.relays[0].name, old.revision + 1
    return plan


def run_ending_changes(old: pb.Plan, new: pb.Plan) -> list[str]:
    """The changes that cannot be made in mid-run, less the "auto" values that follow from them."""
    was, now = asdict(decode_training(old.training)), asdict(decode_training(new.training))
    free = {*LIVE_KEYS, *(set(old.automatic) & set(new.automatic))}
    keys = [key for key in was if was[key] != now[key] and key not in free]
    changed = [f"training.{key.replace('_', '-')}" for key in keys]
    if old.task_digest != new.task_digest and "seed" not in keys:  # the digest covers the seed
        changed.append("the task's code, [task] or [privacy]")
    if not changed and was["algorithm"] != now["algorithm"] and old.topology != new.topology:
        changed.append("fleet.topology")
    return changed


def keyless_warning(plan: pb.Plan) -> str:
    """A warning for nodes of release 0.1.0 whose keys are unknown, or "" if there are none."""
    keyless = [name for name, key in zip(plan.nodes, plan.keys, strict=False) if not key]
    return (
        f"The admin bundle has no key on record for {some(keyless)}, which therefore cannot train "
        "on the mesh. Put each one's bundle back into the nodes folder and run `beer init` again, "
        "or give it a new key with `beer init --renew NAME`."
    ) * bool(keyless and plan.training.algorithm == MESH)


def require_sendable(plan: pb.Plan) -> None:
    """Refuses a plan that does not fit a frame, since its fleet could never revoke a device."""
    if plan.ByteSize() + KEY_BYTES * len(plan.nodes) > _MAX_PLAN_BYTES:
        edges = f" and {len(plan.edges):,} edges" * bool(plan.edges)
        raise ConfigError(
            f"a plan of {len(plan.nodes):,} nodes{edges} takes {size(plan.ByteSize())}, and a "
            f"relay accepts {size(_MAX_PLAN_BYTES)}. "
            f"Use {'a sparser graph, ' * bool(edges)}fewer nodes or shorter names."
        )


def continuing(fleet: Fleet, old: pb.Plan) -> Fleet | None:
    """The fleet as it would continue the run of `old`, or None if its settings need a new run.

    Each "auto" keeps the value that it has in that run.
    So neither a larger fleet nor a later release's defaults end a run that is under way.
    """
    was, kept = decode_training(old.training), set(old.automatic) & set(fleet.automatic)
    training = {key: getattr(was, key) for key in kept - {"topology"}}
    graph = {"topology": old.topology} if "topology" in kept else {}
    with suppress(ConfigError):  # such as a mesh that is given another graph
        going_on = fleet.changed(training=training, fleet=graph)
        live = {key: getattr(going_on.training, key) for key in LIVE_KEYS}
        # A later lr is a multiple of the first, and none is a multiple of 0.
        if going_on.training == replace(was, **live) and (was.lr != 0 or live["lr"] == 0):
            return going_on
    return None


def upgrade(plan: pb.Plan) -> None:
    """Marks as "auto" what a plan of release 0.1.0 has at that release's defaults."""
    was = decode_training(plan.training)
    plan.topology = "ring"
    plan.automatic[:] = ["topology", "weighting"]
    plan.automatic.extend(k for k, default in _FIRST_DEFAULTS.items() if getattr(was, k) == default)
