"""The mesh's log as users meet it: late joins, damage at a relay, and a second final model."""

import re
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from beer_flwr.wire.model_files import LARGE_BYTES
from tests.net.test_final_model import refused, trained
from tests.support import quadratic
from tests.support.processes import beer, eventually
from tests.support.scored import COUNTING

# A client that adds its sums in another order, say, and never compares its model with the leader's.
STRAY = """
from beer_flwr.cli import main
from beer_flwr.core.step.mesh import Common
from beer_flwr.protocol.node.mesh.on_mesh import OnMesh

class Unchecked(bytes):
    __ne__ = lambda *_: False

def apply(common, *arguments, real=Common.apply):
    real(common, *arguments)
    common.model.x[0] += 1e-3

Common.apply = apply
OnMesh.digest = lambda mesh, real=OnMesh.digest: Unchecked(real(mesh))
main()
"""

# A bar shows once a replay decodes a gigabyte, which takes many seconds.
EAGER_BAR = """
from beer_flwr.cli import main
from beer_flwr.net.admin import replay

replay._LONG_REPLAY_BYTES //= 6
main()
"""


def flip(path, share):
    content = bytearray(path.read_bytes())
    content[int(share * len(content))] ^= 1
    path.write_bytes(content)


def test_a_late_device_with_the_starting_model_takes_the_entries_and_nobody_waits(deployment):
    values = LARGE_BYTES // 4 + 1
    fleet = {"fleet.nodes": 2, "fleet.min-nodes": 1, "fleet.grace": 1, "fleet.evaluate-every": 0}
    fleet |= {"task.options.size": values, "training.compressor": "topk:100", "training.rounds": 6}
    deployment.init(COUNTING | fleet)
    relay, first = deployment.relay(), deployment.client(0, *deployment.gate(4))
    deployment.reach(3)
    late = deployment.client(1)
    eventually(lambda: deployment.status()["nodes"][1]["member"])
    assert deployment.status()["nodes"][1]["round"] == 3  # The only other node is still computing.
    deployment.open_gate()
    first.ends()
    assert "snapshot" not in late.ends() and "paused" not in relay.log.partition("leads from")[2]
    assert np.array_equal(deployment.model(1)["x"], deployment.model(0)["x"])
    assert deployment.summary(1)["verdict"]["bytes_received"] < values / 50
    assert deployment.summary(0)["verdict"]["bytes_sent"] < values / 50


def test_of_a_large_starting_model_only_the_pieces_that_differ_travel(deployment, tmp_path):
    values = LARGE_BYTES // 4 + 768  # as if an embedding had got a random row
    fleet = {"fleet.nodes": 3, "fleet.min-nodes": 2, "fleet.grace": 1, "fleet.evaluate-every": 0}
    fleet |= {"task.options.size": values, "task.options.unlike": 768, "training.rounds": 6}
    fleet["fleet.pace"] = "slowest"  # or on a busy machine, round 1 may end before node-1 reports
    deployment.init(COUNTING | fleet | {"training.compressor": "topk:100"})
    deployment.relay()
    early = [deployment.client(index, *deployment.gate(4)) for index in (0, 1)]
    deployment.reach(3)
    late = deployment.client(2)
    eventually(lambda: deployment.status()["nodes"][2]["member"])
    deployment.open_gate()
    for index, client in enumerate([*early, late]):
        client.ends()
        verdict = deployment.summary(index)["verdict"]
        assert verdict["bytes_sent"] + verdict["bytes_received"] < values / 20
        np.testing.assert_equal(deployment.model(index), deployment.model(0))

    assert "with --base" in refused(deployment)
    save_file({"x": np.ones(values, np.float32)}, base := tmp_path / "base.safetensors")
    assert "not the model that the run" in refused(deployment, "--base", base, status=2)
    for size in (values, values - 768):  # after and before it got that row
        save_file({"x": np.zeros(size, np.float32)}, base)
        np.testing.assert_equal(deployment.pull("--base", base)[0], deployment.model(0))


def test_large_models_that_differ_in_most_pieces_travel_whole_and_need_no_base(deployment):
    values = LARGE_BYTES // 4 + 1
    fleet = {"task.options.size": values, "task.options.unlike": 3 * values // 4}
    fleet |= {"training.compressor": "topk:100", "training.rounds": 2, "fleet.evaluate-every": 0}
    trained(deployment, COUNTING | fleet)
    np.testing.assert_equal(deployment.pull()[0], deployment.model(1))


def test_a_large_model_travels_with_a_progress_bar(deployment, tmp_path):
    fleet = {"fleet.nodes": 1, "fleet.deposit": True, "fleet.evaluate-every": 0}
    fleet |= {"task.options.size": 4_500_000, "training.compressor": "topk:100"}
    deployment.init(COUNTING | fleet | {"training.rounds": 11})
    deployment.relay()
    sent = deployment.client(0).ends()
    assert "[#####     ] uploading the fleet's snapshot, 18.0 MB" in sent
    pull = ["pull", deployment.bundles / "admin", "--out", tmp_path / "pulled"]
    pulled = deployment.start("pull", [sys.executable, "-c", EAGER_BAR, *pull]).ends()
    for doing in ("downloading the model from relay-0, 18.0 MB", "replaying the log"):
        bars = re.findall(rf"\[(#*) *\] {doing}", pulled)
        assert [len(bar) for bar in bars] == [*range(11)]


@pytest.mark.parametrize(("name", "share"), [("snapshot", 0.9), ("entries", 0.5), ("entries", 0)])
def test_a_damaged_log_gives_no_model_until_a_device_has_left_it_again(deployment, name, share):
    fleet = {"task.options.size": 2000, "fleet.evaluate-every": 0, "fleet.nodes": 3}
    [relay] = trained(deployment, fleet | {"fleet.grace": 1})
    flip(deployment.state("relay-0") / "log" / name, share)
    if share:  # The relay has yet to notice, but the admin checks what it is sent.
        assert "Nothing was saved" in refused(deployment)
    relay.crash()
    assert "damaged" in deployment.relay().log
    eventually(lambda: deployment.status()["deposit"] == "missing")
    assert "Start a device that finished" in beer("status", deployment.bundles / "admin").stdout
    deployment.client(0).ends()
    np.testing.assert_equal(deployment.pull()[0], deployment.model(1))
    deployment.client(2).ends()
    np.testing.assert_equal(deployment.model(2), deployment.model(1))


def test_a_damaged_estimate_does_not_move_the_optimum(deployment):
    run = deployment.init({"fleet.nodes": 2, "training.rounds": 400}).run
    deployment.relay()
    leader, member = deployment.client(0), deployment.client(1, *deployment.gate(20))
    eventually(lambda: deployment.status()["nodes"][1]["round"] == 19)
    member.crash()
    flip(deployment.state("node-1") / run / "estimate-1", 0.2)
    assert "'estimate-1' is damaged" in deployment.client(1).ends()
    leader.ends()
    assert quadratic.error(deployment.model(0)["x"], range(2)) < 1e-2


def test_a_small_models_estimate_is_not_rewritten_round_after_round(deployment):
    run = deployment.init({"fleet.nodes": 1, "training.rounds": 30}).run
    deployment.relay()
    deployment.client(0).ends()
    vector_bytes = deployment.model(0)["x"].nbytes
    assert (deployment.state("node-0") / run / "estimate-1").stat().st_size > 20 * vector_bytes


def test_a_second_final_model_is_named_and_never_pulled(deployment):
    fleet = {"fleet.nodes": 3, "fleet.aggregators": ["node-1"], "training.rounds": 5}
    deployment.init(fleet)
    deployment.relay()
    own = [deployment.node_bundle(0), "--out", deployment.out(0), "--stay"]
    stray = deployment.start("stray", [sys.executable, "-c", STRAY, "client", *own])
    for client in [deployment.client(1), deployment.client(2)]:
        client.ends()
    stray.says("stays")
    deployment.init({"fleet.aggregators": "auto"})
    deployment.apply()
    assert not np.array_equal(deployment.model(0)["x"], deployment.model(1)["x"])

    said = "node-0 finished with another model than the rest"
    assert (
        f"The fleet has 2 final models: {said}"
        in beer("status", deployment.bundles / "admin").stdout
    )
    pulled, printed = deployment.pull()
    assert np.array_equal(pulled["x"], deployment.model(1)["x"]) and said in printed


def test_the_status_gives_a_members_an_aggregators_and_the_mean_bytes(deployment):
    trained(deployment, {"fleet.nodes": 3, "fleet.grace": 30}, range(3))
    member, aggregator, mean = deployment.status()["traffic"].values()
    assert member[1] < mean[1] < aggregator[1]
    assert "by the busiest aggregator" in beer("status", deployment.bundles / "admin").stdout
    summaries = [deployment.summary(index) for index in range(3)]
    assert [each["nodes"][0]["aggregates"] for each in summaries] == [True, False, False]
    said = ["as an aggregator" in each["verdict"]["findings"][0] for each in summaries]
    assert said == [True, False, False]
