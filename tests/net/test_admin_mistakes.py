"""The admin's commands in the wrong order, or with the wrong relay or bundle."""

import shutil

from tests.support.processes import BEER, beer, free_address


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
    assert "add node-2" in deployment.apply()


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
