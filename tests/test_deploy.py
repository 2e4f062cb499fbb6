"""The files of deploy/, as far as they can be checked with no service or container running."""

import configparser
import json
import os
import shlex
import shutil
import subprocess
import sys

import psutil
import pytest
import yaml

from beer_flwr.fleet.requests import read_requests, write_request
from beer_flwr.net.ports import free_address
from tests.support.processes import BEER, ROOT, eventually

DEPLOY = ROOT / "deploy"


def unit(name):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(DEPLOY / "systemd" / f"beer-{name}.service")
    return parser["Service"]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
@pytest.mark.parametrize("path", sorted(DEPLOY.glob("systemd/*")), ids=lambda path: path.name)
def test_systemd_accepts_the_unit(path, tmp_path):
    copy = tmp_path / path.name
    copy.write_text(path.read_text().replace("/opt/beer/bin/beer", f'"{sys.executable}"'))
    result = subprocess.run(["systemd-analyze", "verify", copy], capture_output=True, text=True)
    assert result.returncode == 0 and path.name not in result.stderr, result.stderr


def test_the_units_commands_train_and_stop_cleanly(deployment, tmp_path):
    key, request = write_request("node-0", tmp_path / "etc/beer")
    requests = read_requests([request], ["node-0"])
    deployment.init({"fleet.nodes": 1, "training.rounds": 5}, requests=requests)
    options = {"client": f"--key /etc/beer/{key.name} --set task.options.size=3", "relay": ""}
    shutil.copytree(deployment.node_bundle(0), tmp_path / "etc/beer/node")
    shutil.copytree(deployment.bundles / "relays/relay-0", tmp_path / "etc/beer/relay")
    services = []
    for name in ("client", "relay"):
        line = unit(name)["ExecStart"].replace("$OPTIONS", options[name])
        words = [f"{tmp_path}{w}" if w.startswith("/") else w for w in shlex.split(line)[1:]]
        services.append(deployment.start(name, [*BEER, *words], umask=0))
    services[0].says("stays")
    for service in services:
        service.terminate()
        service.ends()
    summary = json.loads((tmp_path / "var/lib/beer-client/result/summary.json").read_text())
    assert summary["parameters"] == 3
    models = [*tmp_path.rglob("*.safetensors")]
    assert {"model", "checkpoint"} <= {path.stem for path in models}
    assert {path.stat().st_mode & 0o777 for path in models} == {0o600}  # whatever the umask


@pytest.mark.parametrize("name", ["client", "relay"])
def test_a_unit_has_a_private_state_folder_that_is_its_home(name):
    service = unit(name)
    assert (service["StateDirectoryMode"], service["UMask"]) == ("0700", "0077")
    assert service["Environment"] == f"HOME=/var/lib/{service['StateDirectory']}"


def test_the_relays_unit_may_bind_port_443_and_the_clients_signals_only_its_main_process():
    relay = unit("relay")
    assert relay["AmbientCapabilities"] == relay["CapabilityBoundingSet"] == "CAP_NET_BIND_SERVICE"
    assert unit("client")["KillMode"] == "mixed"


def test_a_relay_raises_its_limit_of_open_files(deployment):
    deployment.init({"fleet.nodes": 1})
    relay = deployment.relay(prefix=["sh", "-c", 'ulimit -S -n 64 && exec "$@"', "sh"])
    soft, hard = psutil.Process(relay.pid).rlimit(psutil.RLIMIT_NOFILE)
    assert soft == hard > 64


@pytest.fixture
def contained(deployment, tmp_path):
    """Starts `beer` as a service of compose.yaml does, and tells whether that would be healthy."""
    service = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["x-service"]
    (tmp_path / "beer").write_text(f'#!/bin/sh\nexec {shlex.join(BEER)} "$@"\n')
    (tmp_path / "beer").chmod(0o700)
    path = f"{tmp_path}:{DEPLOY}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "TMPDIR": str(tmp_path)}
    check = [word.replace("/tmp", str(tmp_path)) for word in service["healthcheck"]["test"][1:]]
    started = []

    def start(*words):
        started.append(
            deployment.start("service", service["entrypoint"] + [*words], env=environment)
        )
        return started[-1]

    yield start, lambda: subprocess.run(check).returncode == 0
    for process in started:
        process.terminate()  # a kill would leave its child behind
        process.wait()


def test_a_container_does_not_loop_on_an_incurable_error(deployment, contained):
    start, is_healthy = contained
    deployment.init({"fleet.nodes": 2})
    deployment.init({"fleet.nodes": 1})
    relay = start("relay", deployment.bundles / "relays/relay-0")
    for bundle, status in (("nodes/node-1", 3), ("admin", 2)):
        stuck = start("client", deployment.bundles / bundle)
        stuck.says(f"beer ended with status {status}")
        eventually(lambda stuck=stuck: psutil.Process(stuck.pid).name() == "sleep")
        assert not is_healthy()
    start("client", deployment.node_bundle(0), "--set", "task.options.size=-1").ends(1)
    assert is_healthy()
    relay.terminate()
    relay.ends(0)


def test_the_compose_services_train(deployment, tmp_path):
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    fleet = (DEPLOY / "fleet.toml").read_text().replace("relay:9470", free_address())
    (tmp_path / "fleet.toml").write_text(fleet + "[training]\nrounds = 150\n")

    def start(name):
        """With each mount's place in the container replaced by its source."""
        mounts = {}
        for volume in services[name]["volumes"]:
            if isinstance(volume, str):
                source, target, *_ = volume.split(":")
            else:
                source, target = (
                    f"{volume['source']}/{volume['volume']['subpath']}",
                    volume["target"],
                )
            mounts[target.strip("/")] = tmp_path / source
        words = [
            mounts[word.split("/")[1]].joinpath(*word.split("/")[2:]) if word[0] == "/" else word
            for word in services[name]["command"].split()
        ]
        return deployment.start(name, [*BEER, *words])

    start("admin").ends()
    _relay, *clients = map(start, list(services)[1:])
    for client in clients:
        client.says("stays")
    summary = json.loads((tmp_path / "node-2/result/summary.json").read_text())
    assert summary["metrics"]["accuracy"] > 0.85
