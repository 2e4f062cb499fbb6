"""Seeded fault schedules. To run many:

python -m tests.protocol.schedules COUNT [FIRST_SEED [SHARE_ON_THE_MESH]]
"""

import logging
import random
import sys
from collections import Counter
from unittest.mock import patch

from beer_flwr.core.step.settings import MESH
from tests.protocol.world import GRACE, STALL, Heavy, World

MESH_SHARE = 0.5
_FAULT_SECONDS = 14
FAULTS = ["cut"] * 4 + ["crash", "stop", "isolate", "relay"] * 2
FAULTS += ["cut relay", "split relays", "slow relays", "hang", "outage", "power cut", "lost state"]
FAULTS += ["slow", "slow", "freeze", "stuck", "crash loop"]
FAULTS += ["reschedule", "reschedule", "stop run", "promote", "promote", "new plan"]


def random_world(rng):
    nodes = rng.choice([1, 2, 2, 3, 3, 3, 4, 4, 5, 6, 8, 12])
    training = {
        "rounds": rng.choice([3, 12, 20]),
        "local-steps": rng.choice([1, 1, 2]),
        "weighting": rng.choice(["uniform", "examples"]),
    }
    if rng.random() < MESH_SHARE:
        nodes, topology = min(nodes, 8), "complete"
        training["compressor"] = rng.choice(["auto", "auto", "sign", "topk:3"])
    else:
        tree = [[rng.randrange(node), node] for node in range(1, nodes)]
        topology = rng.choice(["ring", "ring", "star", "grid", tree] + ["complete"] * (nodes < 6))
        training |= {
            "consensus-rounds": rng.choice([0, "auto", "auto"]),
            "algorithm": rng.choice(["beer", "beer", "beer", "choco", "gt"]),
            "compressor": rng.choice(["sign", "sign", "topk:3", "randk:5"]),
        }
    return World(
        rng.getrandbits(32),
        nodes=nodes,
        topology=topology,
        relays=rng.choice([1, 1, 2, 3]),
        min_nodes=rng.choice(["auto", "auto", 1, nodes]),
        pace=rng.choice(["typical", "typical", "typical", "slowest"]),
        unseeded=rng.random() < 0.5,
        size=rng.choice([20, 70]),
        training=training,
    )


def inflict(kind, world, rng):
    """Breaks something now, and returns what mends it."""
    device = rng.choice(list(world.devices.values()))
    host = rng.choice(list(world.relays.values()))
    if world.aggregators and rng.random() < 0.4:
        device = rng.choice(world.aggregators)
        world.seen["fault of an aggregator"] += 1
    world.seen[kind] += 1
    match kind:
        case "cut" | "cut relay":
            world.cut(device.name if kind == "cut" else host.name)
            return lambda: None
        case "crash" | "stop":
            device.stop(politely=kind == "stop")
            return device.start
        case "isolate":
            world.isolate(device.name)
            return lambda: world.heal(device.name)
        case "relay":
            host.stop()
            return host.start
        case "lost state":
            if not world.membership.ended:
                host.stop()
                host.disk.CopyFrom(host.deployed)
                host.files.contents.clear()
            return lambda: (host.start(), world.after(20, world.apply_again))
        case "reschedule" | "stop run" | "promote" | "new plan":
            training = {"rounds": rng.choice([2, 10, 25]), "lr": rng.choice([0.1, 0.2, "auto"])}
            training["schedule"] = rng.choice(["auto", "constant"])
            # A device that has seen the end has gone, and more rounds would wait for it.
            if not any(each.disk.membership.ended for each in world.relays.values()):
                world.apply(
                    training if kind == "reschedule" else (),
                    stop=kind == "stop run",
                    promote=host.name if kind == "promote" else None,
                )
            return lambda: None
        case "split relays":
            pair = host.name, rng.choice(list(world.relays))
            world.isolate(*pair)
            return lambda: world.heal(*pair)
        case "slow relays":
            for end in world.ends:
                if end.owner == host.name and end.other.owner in world.relays:
                    end.delay = rng.uniform(0, 1.5)
            return lambda: None
        case "hang":
            device.hung = True
            return lambda: setattr(device, "hung", False)
        case "slow":
            device.seconds *= (factor := rng.choice([3, 8, 20]))
            return lambda: setattr(device, "seconds", device.seconds / factor)
        case "freeze":
            device.hung = True
            world.isolate(device.name)
            return lambda: (world.heal(device.name), setattr(device, "hung", False))
        case "stuck":
            device.stuck = True
            return device.get_free
        case "crash loop":
            period = rng.uniform(0.5, 3)
            for turn in range(rng.randint(2, 6)):
                world.after(turn * period, device.stop)
                world.after((turn + 0.5) * period, device.start)
            return lambda: None
        case "outage":
            for name in world.devices:
                world.isolate(name)
            return lambda: [world.after(rng.uniform(0, 2), world.heal, n) for n in world.devices]
    everything = [*world.devices.values(), *world.relays.values()]
    for each in everything:
        each.stop()
    return lambda: [world.after(rng.uniform(0, 2 * GRACE), each.start) for each in everything]


def run_schedule(seed):
    """What it saw happen, by kind. Every fourth schedule has only faults that must cost no bit."""
    rng = random.Random(seed)
    # With these limits, small fleets have deep trees, and short runs have snapshots.
    with (
        patch("beer_flwr.core.tree.MOST_CHILDREN", rng.choice([2, 32])),
        patch("beer_flwr.protocol.log.store._LEAST_LOG_BYTES", rng.choice([0, 1e6])),
    ):
        return (run_any_faults if seed % 4 else run_harmless_faults)(rng)


def run_harmless_faults(rng):
    settings = {"nodes": rng.randint(2, 5), "grace": 1000, "stall": 1000}
    settings["topology"] = "auto" if rng.random() < MESH_SHARE else rng.choice(["ring", "star"])
    settings["training"] = {"rounds": 12, "local-steps": rng.choice([1, 2])}
    settings["relays"] = rng.randint(1, 3)
    calm, rough = (World(rng.getrandbits(32), **settings).start() for _ in range(2))

    def strike():
        kind = rng.choice(["cut", "cut relay", "relay", "split relays", "slow relays", "isolate"])
        rough.after(rng.choice([0, 0.1, 1]), inflict(kind, rough, rng))

    for _ in range(25):
        rough.at(rng.uniform(0, _FAULT_SECONDS), strike)
    calm.finish()
    rough.finish()
    for name, device in rough.devices.items():
        assert device.result.x.tobytes() == calm.devices[name].result.x.tobytes()
    return rough.seen


def run_any_faults(rng):
    world = random_world(rng)
    for each in (*world.relays.values(), *world.devices.values()):
        world.after(rng.uniform(0, 1) if rng.random() < 0.93 else rng.uniform(0, 15), each.start)
    has_optimizer = world.plan.training.algorithm == MESH and rng.random() < 0.2
    for device in world.devices.values():
        device.seconds = rng.choice([0.05, 0.5, 1])
        if has_optimizer and world.training["local-steps"] == 1:
            device.optimizer = Heavy(device.index, device.target.size)

    def strike():
        lasts = rng.choice([0.1, 1, GRACE / 2, GRACE + 2, STALL + 3]) * rng.uniform(0.5, 1.2)
        world.after(lasts, inflict(rng.choice(FAULTS), world, rng))

    burst = rng.uniform(0, _FAULT_SECONDS)
    for _ in range(rng.randint(1, 10)):
        world.at(rng.choice([rng.uniform(0, _FAULT_SECONDS), burst + rng.uniform(0, 0.5)]), strike)
    world.run(_FAULT_SECONDS + 1)
    if world.seen["promote"] and not world.run(200, world.is_over):
        # The old coordinator may have ended the run just then. The new one waits for the devices.
        for device in world.devices.values():
            device.start()
    world.finish()
    for member in world.membership.members:  # The mesh does not wait for one that has just crashed.
        if not world.devices[member.name].result:
            world.devices[member.name].start()
    world.finish()

    finishers = [device for device in world.devices.values() if device.result]
    assert finishers, "the run ended, and nobody has its model"
    if world.membership.recipe.mesh or world.membership.recipe.closes:
        # A relay that takes over a run that has ended does not know its members.
        members = [world.devices[member.name] for member in world.membership.members]
        # The log cannot give the leader's last bits to an absent device that rounds differently.
        results = [each.result for each in members or finishers if each.result or not has_optimizer]
        # A promotion beside a live coordinator that is cut off lets each side finish by itself.
        sides = 1 if members else len({world.terms[each.ended_under] for each in finishers})
        assert len({each.x.tobytes() + each.buffers.tobytes() for each in results}) <= sides
    if len(world.seedings) == 1:
        assert len({device.result.frozen["f"].tobytes() for device in finishers}) == 1
    return world.seen


if __name__ == "__main__":
    logging.disable()
    number, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    MESH_SHARE = float(sys.argv[3]) if sys.argv[3:] else MESH_SHARE
    seen, failed = Counter(), []
    for seed in range(first, first + number):
        try:
            seen += run_schedule(seed)
        except Exception as error:
            print(f"seed {seed} failed: {error!r:.300}", flush=True)
            failed.append(seed)
    print(f"{number - len(failed)} passed, {len(failed)} failed\n{dict(seen)}")
    sys.exit(bool(failed))
