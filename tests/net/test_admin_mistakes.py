"""The admin's commands in the wrong order, or with the wrong relay or bundle."""

import shutil

import pytest

from beer_flwr.errors import ConfigError
from beer_flwr.net.ports import free_address
from tests.support.processes import BEER, beer


def test_promoting_a_relay_that_is_down(deployment):
    deployment.init({"fleet.nodes": 2, "fleet.relays": [free_address() for _ in range(3)]})
    deployment.relay(1)
    admin = deployment.bundles / "admin"
    plan = (admin / "plan.json").read_bytes()
    assert "Start relay-2 first" in beer("promote", admin, "relay-2", status=1).stderr
    assert "a relay that is up: relay-1." in beer("promote", admin, "relay-0", status=1).stderr
    assert "Only the coordinator, relay-0" in beer("apply", admin, status=1).stderr
    assert (admin / "plan.json").read_bytes() == plan


def test_an_earlier_copy_of_the_admin_bundle_cannot_take_over(deployment):
    deployment.init({"fleet.nodes": 3, "fleet.relays": [free_address(), free_address()]})
    deployment.relay(0), deployment.relay(1)
    copy = shutil.copytree(deployment.bundles, deployment.folder / "copy")
    deployment.init({"fleet.nodes": 2})
    deployment.apply()
    deployment.bundles = copy
    deployment.init({"fleet.nodes": 3, "fleet.grace": 40})  # the same revision, with node-2 in it
    advice = "another plan 2. Use the copy of the admin bundle that changed the fleet last."
    assert advice in beer("promote", copy / "admin", "relay-1", status=2).stderr
    assert advice in beer("apply", copy / "admin", status=3).stderr

    deployment.init({"fleet.grace": 50})  # now its revision is the later one
    for command in (["apply", copy / "admin"], ["promote", copy / "admin", "relay-1"]):
        assert "has revoked the key of node-2" in beer(*command, status=2).stderr
    deployment.init({}, renew=["node-2"])
    assert "add node-2" in beer("apply", copy / "admin", "--replace-plan").stdout


def test_an_earlier_copy_of_the_admin_bundle_reverts_no_setting_unasked(deployment):
    deployment.init({"fleet.nodes": 1, "fleet.relays": [free_address(), free_address()]})
    relay, _ = deployment.relay(0), deployment.relay(1)
    newest, copy = deployment.bundles, deployment.folder / "copy"
    shutil.copytree(newest, copy)
    deployment.init({"fleet.stall": 77})
    assert deployment.apply() == ["change stall from 600 to 77"]
    assert not deployment.status()["outdated_bundle"]

    deployment.bundles = copy
    for grace in (40, 50):  # until its revision is the later one
        deployment.init({"fleet.stall": 600, "fleet.grace": grace})
    status = deployment.status()
    assert status["outdated_bundle"] and not status["unapplied_plan"]
    assert "out of date: plan 2 came from another copy" in beer("status", copy / "admin").stdout
    relay.crash()
    deployment.relay(0).says("a copy of the admin bundle that lacks plan 2")
    for _ in range(2):
        with pytest.raises(ConfigError, match="does not follow from it"):
            deployment.apply()
        beer("promote", copy / "admin", "relay-1")  # it changes nothing else, so it may

    deployment.bundles = newest  # now that is the copy which is behind, by several revisions
    assert "Applied." in beer("apply", newest / "admin", "--replace-plan").stdout
    deployment.init({"fleet.stall": 77})
    assert deployment.apply() == ["change grace from 30 to 50"]


def test_a_plan_that_a_relay_took_from_its_bundle_is_the_admins_own(deployment):
    deployment.init({"fleet.nodes": 1})
    relay = deployment.relay()
    deployment.init({"fleet.stall": 77})
    relay.crash()
    deployment.relay()
    deployment.init({"fleet.stall": 88})
    assert deployment.apply() == ["change stall from 77 to 88"]


def test_stopping_too_early_without_devices_and_twice(deployment):
    deployment.init({"fleet.nodes": 1, "training.rounds": 10**7})
    deployment.relay()
    admin = deployment.bundles / "admin"
    assert "nothing to stop" in beer("stop", admin, status=1).stderr
    client = deployment.client(0)
    deployment.reach(1)
    client.terminate()
    client.ends()
    stop = deployment.start("stop", [*BEER, "stop", admin])
    stop.says("No device of the run is connected")
    stop.crash()
    deployment.client(0).ends()
    assert "has ended already" in beer("stop", admin).stdout


@pytest.mark.parametrize(("index", "loses_state"), [(0, False), (0, True), (1, False), (1, True)])
def test_a_relay_that_restarts_from_a_new_runs_bundle_spares_the_run(
    deployment, index, loses_state
):
    addresses = [free_address() for _ in range(index + 1)]
    fleet = {"fleet.nodes": 1, "fleet.relays": addresses, "training.rounds": 40}
    first = deployment.init(fleet).run
    relays = [deployment.relay(each) for each in range(index + 1)]
    client = deployment.client(0, *deployment.gate(5))
    deployment.reach(4)
    second = deployment.init({}, new_run=True).run
    relays[index].crash()
    if loses_state:
        shutil.rmtree(deployment.state(f"relay-{index}"))
    deployment.relay(index).says("`beer apply`")
    deployment.open_gate()
    client.ends()
    assert (deployment.summary(0)["run"], deployment.summary(0)["rounds"]) == (first, 40)
    assert deployment.apply() == [f"start run {second}"]


@pytest.mark.parametrize(
    ("change", "causes"),
    [
        ({"training.seed": 3}, ["training.seed"]),
        ({"training.local-steps": 2, "training.rounds": 9}, ["training.local-steps"]),
        ({"task.options.size": 9}, ["the task's code, [task] or [privacy]"]),
        ({"fleet.topology": "ring"}, ["fleet.topology"]),
        ({"training.start-from": "last"}, ["training.start-from"]),
    ],
)
def test_init_names_the_change_that_ends_the_run(deployment, change, causes):
    first = deployment.init({"fleet.nodes": 4, "fleet.topology": "auto"})
    second = deployment.init(change)
    assert (second.causes, second.replaces) == (causes, first.run)
