"""`beer relay --metrics`, and the files of deploy/monitoring with a real Prometheus."""

import json
import re
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
import yaml

from beer_flwr.net.ports import free_address
from beer_flwr.net.relay.monitoring import MAX_CONNECTIONS
from beer_flwr.wire import beer_pb2 as pb
from tests.support.manual import Page
from tests.support.processes import PATIENCE, ROOT, beer, eventually
from tests.support.raw_node import RawNode

FILES = ROOT / "deploy" / "monitoring"
needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs Prometheus"
)


def get(address, path):
    """The page, or nothing while the server is not ready."""
    try:
        with build_opener(ProxyHandler({})).open(f"http://{address}{path}", timeout=60) as page:
            return page.read().decode()
    except OSError as error:
        assert getattr(error, "code", 503) == 503, error.read()
        return ""


def promtool(*arguments, text=None):
    command = ["promtool", *arguments]
    result = subprocess.run(command, cwd=FILES, input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def alerts():
    [group] = yaml.safe_load((FILES / "alerts.yml").read_text())["groups"]
    return {rule["alert"]: rule["expr"] for rule in group["rules"]}


class Prometheus:
    """On the sample configuration, but quicker and with these targets."""

    def __init__(self, deployment, targets):
        folder, self.address = deployment.folder, free_address()
        config = yaml.safe_load((FILES / "prometheus.yml").read_text())
        config["global"] = dict.fromkeys(config["global"], "1s")
        config["scrape_configs"][0]["static_configs"][0]["targets"] = targets
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        shutil.copy(FILES / "alerts.yml", folder)
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
        deployment.start(
            "prometheus", [*command, f"--web.listen-address={self.address}"], cwd=folder
        )
        eventually(lambda: get(self.address, "/-/ready"))

    def api(self, path, **parameters):
        return json.loads(get(self.address, f"/api/v1/{path}?{urlencode(parameters)}"))["data"]

    def values(self, query):
        return [float(each["value"][1]) for each in self.api("query", query=query)["result"]]

    def gives(self, query):
        return eventually(lambda: self.values(query), query)


@contextmanager
def outsider(deployment, index):
    """A node that never joins, and reports what no node of a sound, plain run does."""

    def keep_reporting():
        while node.send(report=report):
            time.sleep(0.1)

    with ThreadPoolExecutor() as pool, RawNode(deployment.node_bundle(index)) as node:
        node.hello()
        report = pb.Report(run=node.expect("view").run, activity=pb.Report.ACTIVITY_COMPUTING)
        report.health.epsilon, report.health.rejected = 1.25, 3
        pool.submit(keep_reporting)
        pool.submit(node.expect, "export_wanted")  # it answers heartbeats meanwhile
        yield


@needs_prometheus
def test_promtool_accepts_the_files_and_every_alert_fires():
    promtool("check", "config", "prometheus.yml")
    promtool("test", "rules", "alerts-test.yml")
    fired = re.findall(r'alertname="(\w+)"', (FILES / "alerts-test.yml").read_text())
    documented = re.findall(r"`(Beer\w+)`", Page("docs/monitoring.md").text)
    assert set(fired) == set(documented) == set(alerts())


@needs_prometheus
def test_prometheus_scrapes_a_fleet_and_answers_every_query_of_the_dashboard(deployment):
    fleet = {"nodes": 3, "min-nodes": 2, "grace": 4, "relays": [free_address(), free_address()]}
    values = {f"fleet.{key}": value for key, value in fleet.items()}
    deployment.init(values | {"training.rounds": 4000, "task.options.seconds": 0.05})
    targets = [free_address(), free_address()]
    *_, option, _, _ = Page("docs/monitoring.md").command("beer relay")
    relays = [deployment.relay(index, option, at) for index, at in enumerate(targets)]
    prometheus = Prometheus(deployment, targets)
    deployment.client(0), deployment.client(1)

    dashboard = json.loads((FILES / "dashboard.json").read_text())
    queries = [t["expr"] for panel in dashboard["panels"] for t in panel.get("targets", [])]
    variables = {"$job": "beer", "$metric": ".*", "$__rate_interval": "1m"}
    with outsider(deployment, 2):
        prometheus.gives("min(beer_round) > 0 and min(beer_members) == 2")
        for query in queries:
            prometheus.gives(re.sub(r"\$\w+", lambda name: variables[name[0]], query))
        page = get(targets[0], "/metrics")
    for variable, expected in zip(
        dashboard["templating"]["list"][1:], ("beer", "norm"), strict=True
    ):
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        match = {"match[]": series.replace("$job", "beer")}
        assert prometheus.api(f"label/{label}/values", **match) == [expected]

    assert prometheus.values('beer_privacy_epsilon{stat="max"}') == [1.25]
    assert sorted(prometheus.values("beer_relay_coordinating")) == [0, 1]
    # The other relay hears its own nodes first, so its round may be ahead of the status.
    [round_] = prometheus.values("beer_round and beer_relay_coordinating == 1")
    assert 0 < round_ <= deployment.status()["round"]
    promtool("check", "metrics", text=page)
    exported = set(re.findall(r"^# TYPE (beer_\w+)", page, re.MULTILINE))
    exported.add("beer_final_models")  # Only a finished run has it, as in test_prometheus.py.
    assert set(re.findall(r"beer_\w+", "".join(alerts().values()))) <= exported
    documented = set(re.findall(r"`(beer_\w+)", Page("docs/monitoring.md").text))
    assert documented <= exported
    assert all({name, name.replace("_node_", "_")} & documented for name in exported)

    relays[0].terminate()
    relays[0].ends()
    prometheus.gives('ALERTS{alertname="BeerRelayDown"}')
    prometheus.gives('ALERTS{alertname="BeerNoCoordinator"}')
    [group] = prometheus.api("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}


def test_metrics_are_off_unless_asked_for(deployment):
    deployment.init({})
    connections = psutil.Process(deployment.relay().pid).net_connections()
    ports = {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}
    assert ports == {int(deployment.values["fleet.relays"][0].partition(":")[2])}


def test_a_busy_or_wrong_address_is_refused_and_idle_connections_are_bounded(deployment):
    deployment.init({})
    bundle = deployment.bundles / "relays" / "relay-0"
    assert "is not HOST:PORT" in beer("relay", bundle, "--metrics", "9480", status=2).stderr
    deployment.relay(0, "--metrics", address := free_address())
    refusal = beer("relay", bundle, "--metrics", address, status=1).stderr  # systemd tries again
    assert "the port is in use. Choose another with --metrics" in refusal

    with ExitStack() as stack:
        for _ in range(MAX_CONNECTIONS + 1):
            last = stack.enter_context(socket.create_connection(address.split(":"), PATIENCE))
        assert last.recv(1) == b""
        assert deployment.status()["state"] == "starting"
    eventually(lambda: 'beer_run_state{state="starting"} 1.0' in get(address, "/metrics"))
