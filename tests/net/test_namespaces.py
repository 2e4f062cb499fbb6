"""Faults that only the kernel can make: lost packets, a partition, a full disk. These need root."""

import os
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from tests.net.test_faults import assert_at_optimum
from tests.support.processes import eventually


def run(*command, **options):
    return subprocess.run(
        [*map(str, command)], check=True, capture_output=True, text=True, **options
    )


@pytest.fixture
def hosts():
    """Command prefixes for four hosts. The first has a bridge that the others are plugged into."""
    names = [f"beer-test-{os.getpid()}-{index}" for index in range(4)]
    if not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("needs iproute2 and nftables")
    with ExitStack() as cleanup:
        for name in names:
            try:
                run("ip", "netns", "add", name)
            except subprocess.CalledProcessError:
                pytest.skip("needs the right to make network namespaces")
            cleanup.callback(run, "ip", "netns", "delete", name)
        hub = ["link add lan type bridge", "addr add 10.77.0.1/24 dev lan", "link set lan up"]
        for index, name in enumerate(names[1:], 2):
            hub += [f"link add port{index} master lan up type veth peer name eth0 netns {name}"]
        run("ip", "-n", names[0], "-batch", "-", input="\n".join(hub))
        for index, name in enumerate(names[1:], 2):
            own = f"addr add 10.77.0.{index}/24 dev eth0\nlink set eth0 up"
            run("ip", "-n", name, "-batch", "-", input=own)
        yield [["ip", "netns", "exec", name] for name in names]


def drop(host, packets):
    """Replaces the host's rule on which incoming packets are lost."""
    chain = f"chain in {{ type filter hook input priority 0; {packets} counter drop; }}"
    run(*host, "nft", "-f", "-", input=f"flush ruleset\ntable ip faults {{\n{chain}\n}}")


def test_packet_loss_and_a_partition_that_heals(deployment, hosts):
    fleet = {"fleet.nodes": 3, "fleet.relays": ["10.77.0.1:9470"], "fleet.grace": 8}
    deployment.init(fleet | {"fleet.min-nodes": 3, "training.rounds": 150})
    lossy = "numgen random mod 100 < 3"
    for host in hosts:
        drop(host, lossy)
    relay = deployment.relay(prefix=hosts[0])
    clients = {i: deployment.client(i, *deployment.gate(30), prefix=hosts[i + 1]) for i in range(3)}
    eventually(lambda: any(deployment.state("node-2").glob("*/previous.safetensors")))

    drop(hosts[3], "")
    drop(hosts[0], "ip saddr 10.77.0.4")
    deployment.open_gate()
    relay.says("node-2 is out of the fleet: it was not heard from")
    clients[2].says("it was silent")
    for host in hosts:
        drop(host, lossy)
    assert_at_optimum(deployment, clients)
    assert "counter packets 0 " not in run(*hosts[0], "nft", "list", "ruleset").stdout


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    try:
        run("mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", disk)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs the right to mount")
    yield disk
    run("umount", "--lazy", disk)


def fill(disk):
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(1 << 20))


def test_a_full_disk_keeps_the_last_checkpoint_and_training_goes_on(deployment, small_disk):
    deployment.init({"fleet.nodes": 1, "training.rounds": 100})
    deployment.relay()
    client = deployment.client(0, "--state", small_disk, *deployment.gate(13))
    deployment.reach(12)
    fill(small_disk)
    deployment.open_gate()
    assert_at_optimum(deployment, {0: client})
    assert "No space left on device. Training goes on, and the checkpoint of round 10" in client.log
    assert "has a checkpoint of round 10" in deployment.client(0, "--state", small_disk).ends()
    assert_at_optimum(deployment, {0: client})  # It has come to the same model again, by the log.


def test_a_relay_with_a_full_disk_stops_and_keeps_its_state(deployment, small_disk):
    deployment.init({"fleet.nodes": 1, "training.rounds": 100})
    relay = deployment.relay(0, "--state", small_disk)
    client = deployment.client(0, *deployment.gate(13))
    deployment.reach(12)
    fill(small_disk)
    deployment.open_gate()
    assert "No space left on device. Make room" in relay.ends(1)
    (small_disk / "filler").unlink()
    relay = deployment.relay(0, "--state", small_disk)
    assert_at_optimum(deployment, {0: client})
    assert "admitted" not in relay.log
