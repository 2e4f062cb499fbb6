"""Who is refused, and what a bad peer can do to the others."""

import json
import shutil
import stat
import sys
import time

import grpc
import psutil
import pytest

from beer_flwr.fleet.config import load_fleet
from beer_flwr.fleet.provision import provision
from beer_flwr.net.channels import SERVICE
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import CHUNK_BYTES
from tests.support import quadratic
from tests.support.processes import BEER, Deployment, beer, eventually
from tests.support.raw_node import RawNode, secure_channel


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A relay that everyone is refused by, so the tests can share it."""
    with Deployment(tmp_path_factory.mktemp("trust")) as deployment:
        deployment.init({"fleet.nodes": 4})
        deployment.init({"fleet.nodes": 3})
        # As under a parent that has imported Flower. The relay must still log failed handshakes.
        deployment.running = deployment.relay(prefix=["env", "GRPC_VERBOSITY=error"])
        yield deployment


def test_keys_are_private_and_only_the_admin_has_the_authoritys(fleet):
    keys = list(fleet.bundles.rglob("*key.pem"))
    assert {stat.S_IMODE(key.stat().st_mode) for key in keys} == {0o600}
    assert [key.parent.name for key in keys if key.name == "ca-key.pem"] == ["admin"]


def test_no_certificate(fleet):
    channel = secure_channel(fleet.node_bundle(0), "node", certificate=False)
    with channel, pytest.raises(grpc.RpcError):
        channel.unary_unary(f"/{SERVICE}/Status")(b"", timeout=30)
    fleet.running.says("refused a connection: it has no certificate")
    assert "takes only TLS with a certificate" in fleet.client(0, "--insecure").ends(3)


def test_another_fleets_certificate(fleet, tmp_path):
    provision(
        load_fleet(None, [f"fleet.relays={json.dumps(fleet.values['fleet.relays'])}"]), tmp_path
    )
    stranger = fleet.start("stranger", [*BEER, "client", tmp_path / "nodes/node-0"])
    assert "from another fleet" in stranger.ends(3)
    fleet.running.says("refused a connection: its certificate is from another fleet")


def test_a_revoked_certificate(fleet):
    assert "not on the roster: it was revoked" in fleet.client(3).ends(3)
    fleet.running.says("refused node-3: the certificate of 'node-3' is not on the roster")


def posing(fleet, folder, template):
    """The bundle `template`, with the key and certificate of node-0."""
    shutil.copytree(fleet.bundles / template, folder / "posing")
    for name in ("key.pem", "cert.pem"):
        shutil.copy(fleet.node_bundle(0) / name, folder / "posing")
    return folder / "posing"


def test_a_node_posing_as_another(fleet, tmp_path):
    reason = "it claims to be 'node-1', but its certificate is that of node-0"
    assert reason in beer("client", posing(fleet, tmp_path, "nodes/node-1"), status=3).stderr
    fleet.running.says(reason)


def test_a_node_posing_as_the_admin(fleet, tmp_path):
    reason = "takes a certificate of the role 'admin', not that of node-0.node.beer"
    admin = posing(fleet, tmp_path, "admin")
    for command in ("status", "apply", "stop"):
        assert reason in beer(command, admin, status=3).stderr
    fleet.running.says(reason)
    with secure_channel(admin, "admin") as channel:
        request = pb.PullRequest(node="node-1").SerializeToString()
        answer = next(channel.unary_stream(f"/{SERVICE}/Pull")(request, timeout=30))
    assert reason in pb.RelayFrame.FromString(answer).refusal.reason


def test_a_node_posing_as_a_relay(fleet, tmp_path):
    with RawNode(fleet.node_bundle(0), method="Peer") as node:
        assert "of the role 'relay'" in node.expect("refusal").reason
    fleet.running.says("of the role 'relay'")
    started = beer("relay", posing(fleet, tmp_path, "relays/relay-0"), status=2)
    assert "its certificate is for node-0.node.beer" in started.stderr


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"versions": [99]}, pb.Refusal.CODE_VERSION),
        ({"credentials": pb.Credentials()}, pb.Refusal.CODE_IDENTITY),
        ({"layout": pb.Layout()}, pb.Refusal.CODE_VIOLATION),
        ({"size": 2**40}, pb.Refusal.CODE_VIOLATION),
        ({"name": "node-0\nERROR forged"}, pb.Refusal.CODE_IDENTITY),
    ],
)
def test_a_bad_hello(fleet, changes, code):
    with RawNode(fleet.node_bundle(0)) as node:
        node.hello(**changes)
        assert node.expect("refusal").code == code
    assert "\nERROR" not in fleet.running.log


def test_a_frame_that_does_not_parse(fleet):
    with RawNode(fleet.node_bundle(0)) as node:
        node.send(b"\xff\xff\xff")
        assert "does not parse" in node.expect("refusal").reason


def test_a_message_for_a_non_neighbour(deployment):
    deployment.init({"fleet.nodes": 3, "fleet.topology": [[0, 1], [1, 2]], "training.rounds": 300})
    relay = deployment.relay()
    clients = [deployment.client(0), deployment.client(1)]
    with RawNode(deployment.node_bundle(2)) as node:
        [own] = node.join()
        node.send(chunk=pb.Chunk(links=[own - 1], serial=1, data=b"x"))
        assert "for a non-neighbour" in node.expect("refusal").reason
    relay.says("refused node-2: it sent a message for a non-neighbour")
    for client in clients:
        client.ends()
    assert quadratic.error(deployment.model(0)["x"], [0, 1]) < 1e-3


# A refused duplicate waits for its own past self to time out, at the longest that any relay takes.
IMPATIENT = """
from beer_flwr.cli import main
from beer_flwr.net.client import uplink

uplink.LONGEST_SILENCE = uplink.SHORTEST_SILENCE
main()
"""


def test_a_second_process_with_the_same_bundle(deployment):
    deployment.init({"fleet.nodes": 2, "fleet.grace": 9, "training.rounds": 100})
    relay = deployment.relay()
    clients = [deployment.client(0, *deployment.gate(10)), deployment.client(1)]
    deployment.reach(9)
    assert "another process is using the state folder" in deployment.client(0).ends(2)
    own = [deployment.node_bundle(0), "--state", deployment.state("elsewhere")]
    elsewhere = deployment.start("elsewhere", [sys.executable, "-c", IMPATIENT, "client", *own])
    assert "another process is connected as node-0" in elsewhere.ends(3)
    deployment.open_gate()
    for client in clients:
        client.ends()
    assert "refused node-0: another process" in relay.log
    assert "out of the fleet" not in relay.log
    assert quadratic.error(deployment.model(0)["x"], [0, 1]) < 1e-3


SIZE = 300_000


def flood(node, links):
    """Up to 300 MB of parcels that nobody asked for, without ever reading."""
    deadline = time.monotonic() + 60
    for serial in range(1, 250):
        for offset in range(0, 4 * SIZE, CHUNK_BYTES):
            data = bytes(min(CHUNK_BYTES, 4 * SIZE - offset))
            chunk = pb.Chunk(links=links, serial=serial, offset=offset, data=data)
            chunk.size = 0 if offset else 4 * SIZE
            if not node.send(chunk=chunk) or time.monotonic() > deadline:
                return
            yield


def never_read(node, links):
    """It keeps up the heartbeat all the same."""
    for _ in range(300):
        node.send(heartbeat=pb.Heartbeat(received=1))
        time.sleep(0.2)
        yield


@pytest.mark.parametrize("misdeed", [flood, never_read])
def test_a_peer_that_floods_or_never_reads_harms_nobody(deployment, misdeed):
    fleet = {"fleet.nodes": 3, "fleet.grace": 5, "task.options.size": SIZE}
    deployment.init(fleet | {"training.rounds": 3, "training.consensus-rounds": 0})
    relay = deployment.relay()
    clients = [deployment.client(0), deployment.client(1)]
    watched = {psutil.Process(each.pid): 0 for each in (relay, *clients)}
    with RawNode(deployment.node_bundle(2)) as node:
        for step, _ in enumerate(misdeed(node, node.join(SIZE))):
            if step % 50 == 0 or misdeed is never_read:
                if "node-2 is out of the fleet" in relay.log:
                    break
                for process, peak in watched.items():
                    watched[process] = max(peak, process.memory_info().rss)
        eventually(lambda: "node-2 is out of the fleet" in relay.log)
    for client in clients:
        assert "Reconnecting" not in client.ends()
    assert relay.log.count("is out of the fleet") == 1
    relay_peak, *client_peaks = watched.values()
    print(relay_peak, client_peaks)
    assert relay_peak < 150e6
    assert max(client_peaks) < 250e6


def test_a_stolen_relay_key_is_of_no_use_once_it_is_renewed(deployment, tmp_path):
    deployment.init({"fleet.nodes": 2, "training.rounds": 10**6, "task.options.seconds": 0.02})
    stolen = shutil.copytree(deployment.bundles / "relays/relay-0", tmp_path / "stolen")
    relay, clients = deployment.relay(), deployment.clients()
    deployment.reach(5)
    assert deployment.init({}, renew=["relay-0"]).created == ["relays/relay-0"]
    relay.crash()
    relay = deployment.relay()
    for client in clients:
        client.says("has given it a new key")
    deployment.reach(eventually(lambda: deployment.status()["round"]) + 5)

    relay.crash()
    thief = deployment.start("thief", [*BEER, "relay", stolen, "--state", tmp_path / "thief"])
    for client in clients:
        client.says("or one with a key that was revoked")
    assert "connected" not in thief.log


def test_the_newest_plan_holds_when_the_relay_loses_its_disk(deployment, tmp_path):
    deployment.init({"fleet.nodes": 3, "training.rounds": 10**6, "task.options.seconds": 0.02})
    deployed = shutil.copytree(deployment.bundles / "relays/relay-0", tmp_path / "deployed")
    relay, clients = deployment.relay(), deployment.clients()
    deployment.reach(5)
    deployment.init({"fleet.nodes": ["node-0", "node-1", "node-3"]})
    deployment.apply()
    clients[2].ends(3)
    deployment.client(3).says("trains on")
    deployment.reach(30)

    relay.crash()
    relay = deployment.start("relay", [*BEER, "relay", deployed, "--state", tmp_path / "empty"])
    revoked = deployment.client(2)
    assert "it was revoked" in revoked.ends(3) and "trains on" not in revoked.log
    relay.says("seeds run")
    status = deployment.status()
    assert [node["name"] for node in status["nodes"] if node["member"]] == deployment.fleet.names
    assert int(relay.log.partition("seeds run")[2].split()[3]) >= 30
