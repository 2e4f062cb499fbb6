"""The files of deploy/, as far as they can be checked with no service or container running."""

import configparser
import json
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.support.processes import BEER, ROOT, free_address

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
    deployment.init({"fleet.nodes": 1, "training.rounds": 5})
    shutil.copytree(deployment.node_bundle(0), tmp_path / "etc/beer/node")
    shutil.copytree(deployment.bundles / "relays/relay-0", tmp_path / "etc/beer/relay")
    services = []
    for name in ("client", "relay"):
        line = unit(name)["ExecStart"].replace("$OPTIONS", "--set task.options.size=3")
        words = [f"{tmp_path}{w}" if w.startswith("/") else w for w in shlex.split(line)[1:]]
        services.append(deployment.start(name, [*BEER, *words]))
    services[0].says("stays")
    for service in services:
        service.terminate()
        service.ends()
    summary = json.loads((tmp_path / "var/lib/beer-client/result/summary.json").read_text())
    assert summary["parameters"] == 3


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
