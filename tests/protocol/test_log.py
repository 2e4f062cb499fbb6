"""The mesh's log at the relays: it is bounded and replicated, and they cannot change it."""

from copy import copy
from functools import cache

import pytest

from beer_flwr.protocol.coordinator.leadership import Leadership
from beer_flwr.protocol.log.entries import LogEntry
from beer_flwr.wire import beer_pb2 as pb
from tests.protocol.world import GRACE, World, key_of
from tests.support.quadratic import error

SIZE = 40


def fleet(rounds=40, nodes=4, **settings):
    training = {"rounds": rounds, "compressor": "quant:8"}
    world = World(nodes=nodes, topology="auto", size=SIZE, training=training, **settings)
    world.chunk_bytes = 32 << 10
    return world.start()


def results(world):
    world.finish()
    return {device.result.x.tobytes() for device in world.devices.values()}


@cache
def undisturbed():
    return results(fleet())


def test_the_log_stays_bounded_and_a_latecomer_starts_from_a_snapshot(monkeypatch):
    monkeypatch.setattr("beer_flwr.protocol.log.store._LEAST_LOG_BYTES", 3000)
    world, sizes = fleet(rounds=300), []
    world[3].stop()
    for round_ in range(10, 200, 10):
        world.reach(0, round_)
        sizes.append(world.log.size)
    assert max(sizes) < 10_000 and world.log.tip().base.round > 100
    world[3].start()
    assert len(results(world)) == 1 and world.seen["log snapshot"]
    assert error(world[3].result.x, range(4), SIZE) < 1e-2


def test_the_log_of_a_model_that_is_too_large_to_leave_at_the_start_is_bounded_too(monkeypatch):
    monkeypatch.setattr("beer_flwr.protocol.log.store._LEAST_LOG_BYTES", 3000)
    monkeypatch.setattr("beer_flwr.protocol.coordinator.leadership.LARGE_BYTES", 0)
    world = fleet(rounds=300)
    world.reach(0, 3)
    assert not world.log.manifest
    world.reach(0, 200)
    assert world.log.size < 10_000


def test_every_relay_holds_the_log_and_regains_it_from_the_others():
    world = fleet(rounds=80, relays=3)
    world.reach(0, 20)
    host = world.relays["relay-1"]
    host.stop()
    host.files.contents.clear()
    world.after(1, host.start)
    world.finish()
    world.run(2)
    tips = [host.relay.log.store.tip() for host in world.relays.values()]
    assert tips[0].head.round == 80 and tips[0].ticket and tips == [tips[0]] * 3


def test_the_only_relay_regains_a_lost_log_from_the_members():
    world = fleet(rounds=120)
    world[3].stop()
    world.reach(0, 30)
    host = world.relays["relay-0"]
    host.stop()
    host.files.contents.clear()
    host.start()
    world.reach(0, 40)
    assert world[0].gradients < 45
    world[3].start()
    assert len(results(world)) == 1


def test_a_repeated_advice_does_not_spoil_the_download_of_a_snapshot(monkeypatch):
    monkeypatch.setattr("beer_flwr.protocol.log.store._LEAST_LOG_BYTES", 3000)
    world = fleet(rounds=200)
    world[3].stop()
    world.reach(0, 100)
    hear = world[3].hear

    def hear_advice_twice(frame):
        hear(frame)
        if frame.log.tip.advice == pb.Tip.ADVICE_SNAPSHOT:
            hear(frame)

    world[3].hear = hear_advice_twice
    world[3].start()
    world.reach(3, 120)
    assert world.seen["log snapshot"] and not world[3].node.trust.rejected


def test_a_new_snapshot_outranks_that_of_a_coordinator_with_higher_versions(monkeypatch):
    monkeypatch.setattr("beer_flwr.protocol.log.store._LEAST_LOG_BYTES", 3000)
    world = fleet(rounds=200)
    world.reach(0, 5)
    world.log.manifest.ticket = earlier = 1 << 60
    world.until(lambda: world.log.manifest.ticket != earlier)
    assert world.log.manifest.ticket > earlier


def test_a_late_receipt_for_a_dropped_round_holds_nobody_up(monkeypatch):
    world, late = fleet(nodes=2), []
    world.reach(0, 5)
    leader, member = world[0], world[1]
    leader.tamper = lambda frame: [] if frame.log.HasField("entry") else [frame]
    world.until(lambda: leader.node.mesh.follower.awaits)

    def hold_back_parcels(frame):
        late.extend([frame] * frame.HasField("chunk"))
        return [] if frame.HasField("chunk") else [frame]

    member.intercept = hold_back_parcels
    world.run(0.5)
    era, leader.tamper = world.membership.era, None
    monkeypatch.setattr(Leadership, "is_term_stale", lambda _, old, now: old.era == era)
    world.until(lambda: member.node.mesh.follower.applied.position.term > era)
    member.intercept = None
    for frame in late:
        member.hear(frame)
    assert member.node.mesh.tree.delta_round > member.node.round
    assert len(results(world)) == 1


def test_a_coordinator_that_has_lost_its_state_repeats_no_term():
    world = fleet(nodes=1)
    world.reach(0, 10)
    host, era = world.relays["relay-0"], world.membership.era
    world[0].stop()
    host.stop()
    host.disk.CopyFrom(host.deployed)
    host.files.contents.clear()
    world.start().until(lambda: world.membership.era)
    assert world.membership.era != era and len(results(world)) == 1


def test_a_member_that_is_late_at_the_end_of_a_prolonged_run_saves_the_later_model():
    world = fleet(rounds=3, pace="typical")
    world.until(lambda: world[3].result)
    first, world[3].seconds = world[3].result.x.tobytes(), 30
    world.apply({"rounds": 20})
    finals = results(world)
    assert len(finals) == 1 and first not in finals


def test_half_a_snapshot_of_a_replaced_leader_keeps_no_relay_from_fetching_the_next():
    world = fleet(rounds=80, relays=2)
    world.chunk_bytes = 80
    world[0].tamper = lambda frame: [] if frame.log.snapshot.offset else [frame]
    world.reach(0, 5)
    assert world.aggregators == [world[0]] and not world.log.manifest
    world.apply(aggregators=["node-1"])
    assert len(results(world)) == 1 and world.log.manifest


def flip_a_bit(entry, previous):
    return entry.data[:20] + bytes([entry.data[20] ^ 1]) + entry.data[21:]


def sign_as_a_member(entry, previous):
    return LogEntry.write(copy(entry.message), previous, key_of("node-2")).data


@pytest.mark.parametrize("forge", [flip_a_bit, sign_as_a_member])
def test_an_entry_that_the_leader_has_not_signed_is_not_applied(forge):
    world = fleet()
    world.reach(1, 5)
    node = world[1].node

    def lie(frame):
        if frame.log.HasField("entry") and not node.trust.rejected:
            entry = LogEntry.parse(frame.log.entry.data)
            frame.log.entry.data = forge(entry, node.mesh.follower.tip.position.hash)
        return [frame]

    world[1].intercept = lie
    world.until(lambda: node.trust.rejected)
    assert "has not signed" in node.trust.rejection
    world.after(GRACE / 2, world.cut, "node-1")  # A device tries another stream after a while.
    assert results(world) == undisturbed()


def test_a_member_cannot_write_the_log_or_claim_a_later_round():
    world = fleet()
    world.reach(1, 5)
    node, report = world[1].node, world[1].node.report

    def boast(now):
        boasting = report(now)
        boasting.round = boasting.checkpoint = boasting.logged = 39
        return boasting

    def write_too(frame):
        if frame.log.HasField("entry"):
            message = LogEntry.parse(frame.log.entry.data).message
            message.round += 1
            forged = LogEntry.write(message, world.log.head.hash, key_of("node-1")).data
            own = type(frame.log)(entry={"data": forged})
            node.local.outbox.put_log([own])
        return [frame]

    node.report, world[1].intercept = boast, write_too
    assert results(world) == undisturbed()


def test_a_revoked_node_lacks_the_key_of_later_entries():
    world = fleet(rounds=60)
    world.reach(3, 5)
    keys = world[3].node.trust.log_keys
    known = {keys.at(revision) for revision in range(keys.revision + 1)}
    assert world[0].node.mesh.follower.tip.term.key in known
    world.apply(nodes=["node-0", "node-1", "node-2"])
    revoked_in = world.log.head.round
    world.reach(0, revoked_in + 2)
    assert world[0].node.mesh.follower.tip.term.key not in known
    world.until(lambda: world.membership.ended)
    assert world[3].node.round <= revoked_in + 1 and world[3].node.trust.log_keys == keys


@pytest.mark.parametrize("hangs", [False, True])
def test_estimates_fade_for_a_hung_member_but_not_for_rounds_that_outrun_the_reports(hangs):
    training = {"rounds": 100_000, "compressor": "quant:8", "local-steps": 2}
    settings = {"pace": "auto", "stall": 600, "checkpoint_rounds": 1000}
    world = World(nodes=4, topology="auto", size=SIZE, training=training, **settings)
    world.latency = lambda: 0.006
    for device in world.devices.values():
        device.seconds = 0.001
    world.start().reach(0, 50)
    world[3].hung = hangs
    world.run(GRACE if hangs else 2)
    assert bool(world[0].node.mesh.member.common.fades) == hangs
