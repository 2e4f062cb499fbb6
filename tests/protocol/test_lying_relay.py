"""A relay that reads, alters, replays or invents. It stands between the real one and a node."""

from copy import copy
from functools import cache

import numpy as np
import pytest

from beer_flwr.errors import PayloadError
from beer_flwr.fleet.certificates import new_key
from beer_flwr.protocol.charter import Roll, sign_plan
from beer_flwr.protocol.keyring import Keyring
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.seal import decrypt
from tests.protocol.world import GRACE, World

ROUTES = pytest.mark.parametrize("topology", ["ring", "auto"])


def fleet(topology, **settings):
    training = {"rounds": 20, "compressor": "none"}
    return World(nodes=4, topology=topology, unseeded=True, training=training, **settings)


def result_of(world):
    world.finish()
    return [device.result.x.tobytes() for device in world.devices.values()]


@cache
def undisturbed(topology):
    return result_of(fleet(topology).start())


def lying(topology, lie):
    """Node-0's rejections, in a run that has ended with the bits of an undisturbed one."""
    world = fleet(topology).start()
    world.reach(0, 3)
    node = world[0].node
    world[0].intercept = lambda frame: lie(world, frame) if node.round < 9 else [frame]
    world.until(lambda: node.trust.rejected)
    world.until(lambda: world.status().nodes[0].report.health.rejected)
    assert result_of(world) == undisturbed(topology)
    assert not world.membership.notices
    return node.trust.rejection


@ROUTES
def test_a_relay_that_records_everything_finds_nothing(topology):
    world, secrets, record = fleet(topology, relays=2), set(), bytearray()

    def note(parcel):
        sync = parcel.header.sync
        for each in (*parcel.parts, sync.model.trained):
            secrets.update(bytes(each[i : i + 12]) for i in range(0, len(each) - 11, 12))
        return [parcel]

    def keep(frame):
        record.extend(frame.SerializeToString())
        return [frame]

    def note_model(round_, model):
        secrets.add(model.x.tobytes()[:12])

    for device in world.devices.values():
        device.stepped = note_model
        device.forge, device.tamper, device.intercept = note, keep, keep
    world.start().reach(1, 5)
    world[1].stop()
    world.after(1, world[1].start)
    world.finish()
    assert world.seen["dense snapshot"] or world.seen["log snapshot"]
    assert len(secrets) > 300
    for host in world.relays.values():
        record.extend(b"".join(host.files.contents.values()))
    assert not any(secret in record for secret in secrets - {bytes(12)})


def once_a_round(change):
    def lie(world, frame):
        chunk, mark = frame.chunk, f"lied in {world[0].node.round}"
        if chunk.data and not chunk.offset and not world.seen[mark]:
            world.seen[mark] += 1
            return change(world, frame)
        return [frame]

    return lie


def flip_a_bit(world, frame):
    frame.chunk.data = bytes([frame.chunk.data[0] ^ 1]) + frame.chunk.data[1:]
    return [frame]


@ROUTES
def test_an_altered_parcel_is_sent_again(topology):
    assert "seal is broken" in lying(topology, once_a_round(flip_a_bit))


def break_all(world, frame):
    return flip_a_bit(world, frame) if frame.chunk.data else [frame]


def repeat_the_first(world, frame):
    return [frame] * (300 if frame.chunk.size else 1)


@ROUTES
@pytest.mark.parametrize("fault", [break_all, repeat_the_first])
def test_a_relay_that_spoils_every_parcel_for_a_while_gets_nobody_evicted(topology, fault):
    world = fleet(topology).start()
    world.reach(0, 3)
    admissions, world.strict = world.admissions, False
    world[0].intercept = lambda frame: fault(world, frame)
    links = list(world.membership.links)
    world.until(lambda: list(world.membership.links) != links)
    world[0].intercept = None
    world.finish()
    assert world.admissions == admissions


@ROUTES
def test_a_node_whose_relay_goes_on_spoiling_parcels_is_the_one_to_go(topology):
    world = fleet(topology).start()
    world.reach(0, 3)
    world.strict, began = False, world.now
    world[0].intercept = lambda frame: break_all(world, frame)
    world.until(lambda: world.membership.notices)
    assert [*world.membership.notices] == ["node-0"] and world.now >= began + GRACE
    world[0].intercept = None
    world.finish()


@ROUTES
def test_a_replayed_parcel_is_dropped(topology):
    heard = []

    def replay(world, frame):
        heard.append(copy(frame))
        old = [each for each in heard[:-20] if each.chunk.data][-4:]
        return [frame, *old]

    assert "for the second time" in lying(topology, replay)


@ROUTES
def test_a_parcel_in_another_neighbours_name_is_dropped(topology):
    def misroute(world, frame):
        other = next(link for link in world[0].node.links if link.id != frame.chunk.links[0])
        stray = copy(frame)
        stray.chunk.links[:], stray.chunk.serial = [other.id], frame.chunk.serial + 1000
        stray.chunk.size = 0
        return [frame, stray]

    assert "seal is broken" in lying(topology, once_a_round(misroute))


def test_a_parcel_for_another_link_is_dropped_though_the_key_opens_it():
    world = fleet("ring").start()
    world.reach(0, 3)
    node = world[0].node
    [link] = [link.id for link in node.links if link.peer == "node-1"]
    [theirs] = [link.id for link in world[2].node.links if link.peer == "node-1"]

    def divert(frame):
        if frame.chunk.data and frame.chunk.links[0] == theirs and not node.trust.rejected:
            stray = copy(frame)
            stray.chunk.links[:] = [link]
            world[0].hear(stray)
        return [frame]

    world.until(lambda: world[1].node.duty().name == "WAIT")
    world[1].hung = True
    world.run(2)
    world[2].intercept = divert
    world[1].node.resync([theirs])
    world[1].watch()
    world.until(lambda: node.trust.rejected)
    assert "sent along another link" in node.trust.rejection
    world[1].hung = False
    assert result_of(world) == undisturbed("ring")


@ROUTES
def test_a_key_of_the_relays_own_is_not_taken(topology):
    forger = Keyring(new_key(), b"")

    def grant(world, frame):
        victim = forger.peer(
            world[0].node.trust.keyring.credentials.wrapping_key, new_key().public_key()
        )
        forger.keep_for([victim], 1)
        [forged] = forger.grants([victim])
        forged.key = 99
        return [pb.RelayFrame(chunk=pb.Chunk(links=frame.chunk.links, grant=forged)), frame]

    assert "has not signed" in lying(topology, once_a_round(grant))


def invented(world, name, proof, credentials):
    view = copy(world[0].node.view)
    view.version += 1000
    view.neighbours.add(link=view.version, name=name, weight=0.1, session=5)
    introduction = pb.Introduction(proof=proof, session=5, credentials=credentials)
    return [pb.RelayFrame(introduction=introduction), pb.RelayFrame(view=view)]


def a_stranger(world):
    proof = Roll(world.plan).key_proof("node-2")
    proof.entry = pb.Entry(name="spy", key=world.plan.keys[2]).SerializeToString()
    return invented(world, "spy", proof, world[2].node.trust.keyring.credentials)


def a_member_with_the_relays_key(world):
    forged = Keyring(new_key(), b"").credentials
    return invented(world, "node-2", Roll(world.plan).key_proof("node-2"), forged)


def a_link_that_is_not_planned(world):
    real = world[2].node.trust.keyring.credentials
    return invented(world, "node-2", Roll(world.plan).key_proof("node-2"), real)


def a_plan_of_its_own(world):
    plan = copy(world.plan)
    plan.revision += 1
    return [pb.RelayFrame(plan=sign_plan(plan, new_key()))]


@pytest.mark.parametrize(
    ("invent", "reason"),
    [
        (a_stranger, "the neighbour spy"),
        (a_member_with_the_relays_key, "the neighbour node-2"),
        (a_link_that_is_not_planned, "a link to node-2"),
        (a_plan_of_its_own, "has not signed"),
    ],
)
def test_an_invented_neighbour_or_plan_is_not_followed(invent, reason):
    def lie(world, frame):
        if world.seen["invented"]:
            return [frame]
        world.seen["invented"] += 1
        world.after(1, world.cut, "node-0")  # as a device does after a while, to try again
        return [frame, *invent(world)]

    assert reason in lying("ring", lie)


@ROUTES
def test_an_old_plan_is_not_followed_even_after_a_restart(topology):
    world, old = fleet(topology), []
    world[0].intercept = lambda frame: (frame.HasField("chunk") or old.append(frame), [frame])[1]
    world.start().reach(0, 3)
    world[0].intercept = None
    world.apply(nodes=["node-0", "node-1", "node-2"])
    world.until(lambda: world[0].node.view.revision == 2)
    world[3].stop()
    world[0].stop()
    world[0].start()
    node = world[0].node
    for frame in old:
        world[0].hear(frame)
    assert not node.view.run and node.trust.rejected and node.trust.charter.revision == 2
    world.finish()
    assert world.members == [0, 1, 2]


@ROUTES
@pytest.mark.parametrize("how", ["revoked", "left"])
def test_a_node_that_has_gone_cannot_read_the_parcels_that_follow(topology, how):
    world = fleet(topology).start()
    world.reach(3, 3)
    known = [peer.key.secret for peer in world[3].node.trust.keyring._peers.values()]
    chunks = []
    world[1].intercept = lambda frame: (chunks.append(frame.chunk), [frame])[1]

    def readable():
        chunks.clear()
        world.reach(1, world[1].node.round + 3)
        opened = 0
        for serial, link in {(c.serial, c.links[0]) for c in chunks if c.data and not c.offset}:
            body = b"".join(c.data for c in chunks if (c.serial, *c.links) == (serial, link))
            for secret in known:
                try:
                    opened += decrypt(np.frombuffer(body, np.uint8).copy(), secret, serial).size
                except PayloadError:
                    continue
        return opened

    assert readable()
    if how == "revoked":
        world.apply(nodes=["node-0", "node-1", "node-2"])
    world[3].stop(politely=True)
    world.until(lambda: world.members == [0, 1, 2])
    world.run(1)
    assert not readable()


@pytest.mark.parametrize("topology", ["ring", "auto", "regular:4"])
def test_framing_and_seal_add_at_most_40_bytes_to_a_delta(topology):
    training = {"rounds": 300, "compressor": "sign"}
    world, payloads, frames = (
        World(nodes=6, topology=topology, size=9000, training=training),
        [],
        [],
    )
    world.chunk_bytes = 32 << 10
    world.start().reach(0, 130)
    world[1].forge = lambda parcel: (payloads.append(sum(parcel.header.sizes)), [parcel])[1]
    world[1].tamper = lambda frame: (frames.append(frame.ByteSize()), [frame])[1]
    world.reach(0, 162)
    assert len(frames) == len(payloads) and np.mean(frames) - np.mean(payloads) <= 40


SIGNED = {"lr": 0.25, "momentum": 0.5, "outer-lr": 1.0, "schedule": "constant", "guard": 3.0}


def with_a_signed_recipe(topology):
    training = SIGNED | {"rounds": 8, "compressor": "none"}
    return World(nodes=3, topology=topology, training=training)


@cache
def by_the_signed_recipe(topology):
    return result_of(with_a_signed_recipe(topology).start())


@ROUTES
@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("lr", {"lr": 0.5}),
        ("lr", {"phases": [{"scale": 1}, {"after": 5, "scale": 2}]}),
        ("lr", {"lr": 0.125, "phases": [{"scale": 2}]}),
        ("schedule", {"decay": True}),
        ("rounds", {"rounds": 10}),
        ("momentum", {"momentum": 0.25}),
        ("outer-lr", {"outer_lr": 9}),
        ("guard", {"guard": 1000}),
        ("compressor", {"compressor": "sign"}),
        ("local-steps", {"local_steps": 2}),
        ("seed", {"seed": 1}),
    ],
)
def test_a_recipe_that_the_admin_has_not_signed_is_rejected(topology, key, change):
    def lie(frame):
        forged = copy(frame)
        if not frame.view.HasField("recipe"):
            return [frame]
        forged.view.recipe.MergeFrom(pb.Recipe(**change))
        return [forged, frame]  # Followed, it would make the true view look like no news.

    world = with_a_signed_recipe(topology)
    world[0].intercept = lie
    trust = world.start()[0].node.trust
    assert result_of(world) == by_the_signed_recipe(topology)
    assert trust.rejection.startswith(f"training.{key} = ")


def test_an_aggregator_takes_a_neighbour_without_a_kin_for_a_child():
    def forget_kin(frame):
        for entry in frame.view.neighbours:
            entry.ClearField("kin")
        return [frame]

    world = fleet("auto")
    world[0].intercept = forget_kin
    assert len(set(result_of(world.start()))) == 1 and world.membership.leader == "node-0"
