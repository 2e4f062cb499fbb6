"""Portals, proxies, balancers, names and busy ports. All of them are on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from beer_flwr.fleet.config import load_fleet
from beer_flwr.fleet.provision import provision
from beer_flwr.net.addresses import proxy_for, split
from beer_flwr.net.ports import free_address
from tests.support.middleboxes import Middlebox, answering, passing_to, with_own_certificate
from tests.support.processes import BEER, ROOT, beer

SHORT = {"fleet.nodes": 1, "training.rounds": 3}


def behind_proxy():
    """No loopback address, so it takes the proxy. Yet a call that left it out would stay here."""
    return free_address().replace("127.0.0.1", "0.0.0.0")


@pytest.fixture(autouse=True)
def no_proxy_of_this_machine(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("insecure", [[], ["--insecure"]], ids=["tls", "plaintext"])
def test_a_client_outlasts_a_captive_portal(deployment, tmp_path, insecure):
    deployment.init(SHORT)
    heard, [public], inner = [], deployment.values["fleet.relays"], free_address()
    deployment.relay(0, "--listen", inner, *insecure)
    with Middlebox(with_own_certificate(tmp_path), public) as portal:
        client = deployment.client(0, *insecure)
        client.says("tries again" if insecure else "what answers there is no relay")
        portal.serve = answering("302 Found")
        client.says("a web server answers" if insecure else "does not speak TLS")
        assert "captive portal" in client.log
        portal.serve = passing_to(inner, heard)
        assert "Handshake failed" not in client.ends()
    assert insecure or b"relay-0.relay.beer" in heard[0]  # what a balancer can route by


def test_a_proxy_is_named_while_it_fails_and_used_once_it_works(deployment, monkeypatch):
    relays = [behind_proxy(), behind_proxy()]
    deployment.init(SHORT | {"fleet.relays": relays})
    heard, proxy, inner = [], free_address(), free_address()
    monkeypatch.setenv("https_proxy", f"http://me:secret@{proxy}")
    named = f"relay-0 at {relays[0]} through the proxy {proxy} ($https_proxy)"
    assert (
        f"{named}: the proxy does not"
        in beer("status", deployment.bundles / "admin", status=1).stderr
    )
    deployment.relay(0, "--listen", inner)
    peer, client = deployment.relay(1, "--listen", free_address()), deployment.client(0)
    peer.says(f"no peering with {named}: the proxy does not answer")
    client.says(f"{named}, and tries again: the proxy does not answer")
    with Middlebox(answering("407 Who"), proxy) as box:
        for status, cause in [(407, "wants a login"), (403, "forbids"), (502, "cannot reach")]:
            box.serve = answering(f"{status} No")
            client.says(f"the proxy {cause}")
        box.serve = passing_to(inner, heard, tunnel=True)
        client.ends()
    assert all(b"Basic bWU6c2VjcmV0" in request for request in heard)
    for log in (client.log, peer.log):
        assert "secret" not in log and ".cc" not in log


def test_another_fleets_relay_is_known_through_a_proxy(deployment, tmp_path, monkeypatch):
    deployment.init(SHORT)
    deployment.relay()
    provision(
        load_fleet(None, [f"fleet.relays={json.dumps([behind_proxy()])}"]), tmp_path / "other"
    )
    with Middlebox(passing_to(deployment.values["fleet.relays"][0], [], tunnel=True)) as proxy:
        monkeypatch.setenv("https_proxy", f"http://{proxy.address}")
        assert (
            "from another fleet" in beer("client", tmp_path / "other/nodes/node-0", status=3).stderr
        )


@pytest.mark.parametrize(
    ("variables", "address", "proxy"),
    [
        ({}, "relay.example:1", "p:1"),
        ({}, "localhost:1", None),
        ({}, "[::1]:1", None),
        ({"grpc_proxy": "http://u:p@w@[::1]"}, "relay.example:1", "[::1]:443"),
        ({"https_proxy": ""}, "relay.example:1", None),
        ({"https_proxy": "socks5://p:1"}, "relay.example:1", ""),
        ({"https_proxy": "http://p:many"}, "relay.example:1", ""),
        ({"no_proxy": "a, .Example"}, "relay.example:1", None),
        ({"no_proxy": "*"}, "relay.example:1", None),
        ({"no_proxy": "10.0.0.0/8"}, "10.1.2.3:1", None),
        ({"no_proxy": "10.0.0.0/8,"}, "11.1.2.3:1", "p:1"),
    ],
)
def test_which_proxy_is_taken(monkeypatch, variables, address, proxy):
    for name, value in ({"http_proxy": "http://p:1"} | variables).items():
        monkeypatch.setenv(name, value)
    assert getattr(proxy_for(address), "address", None) == proxy


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_free_address_is_given_out_once():
    addresses = {free_address() for _ in range(400)}
    assert len(addresses) == 400
    socket.create_server(split(addresses.pop())).close()


def test_a_relay_waits_for_a_busy_port(deployment):
    deployment.init(SHORT)
    command = [*BEER, "relay", deployment.bundles / "relays/relay-0", "--state"]
    [address] = deployment.values["fleet.relays"]
    with socket.create_server(split(address)):
        relay = deployment.start("relay", [*command, deployment.state("a")])
        everywhere = ["--listen", f"[::]:{split(address)[1]}"]
        impatient = deployment.start("relay", [*command, deployment.state("b"), *everywhere])
        for process in (relay, impatient):
            process.says("tries again: the port is in use")
        impatient.terminate()
        assert "listens" not in impatient.ends()
    deployment.client(0).ends()


def test_an_address_that_the_machine_may_yet_get_is_no_final_error(deployment):
    deployment.init(SHORT)
    result = beer(
        "relay", deployment.bundles / "relays/relay-0", "--listen", "192.0.2.1:9470", status=1
    )
    assert "it is not this machine's" in result.stderr


# As with mDNS, the name is in neither DNS nor /etc/hosts: only the C library knows it.
RESOLVER = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
typedef int lookup(const char *, const char *, const void *, void *);
int getaddrinfo(const char *name, const char *port, const void *hints, void *found) {
    if (name && !strcmp(name, "laptop.local")) name = "127.0.0.1";
    return ((lookup *)dlsym(RTLD_NEXT, "getaddrinfo"))(name, port, hints, found);
}
"""


def test_a_name_that_only_the_systems_resolver_knows(deployment, tmp_path):
    offline = ROOT / "scripts/offline"
    if not shutil.which("cc") or subprocess.run([offline, "true"]).returncode:
        pytest.skip("needs the right to make network namespaces, and a C compiler")
    library = tmp_path / "resolver.so"
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library, "-ldl"]
    subprocess.run(build, input=RESOLVER, text=True, check=True)
    deployment.init(SHORT | {"fleet.relays": ["laptop.local:9470"]})
    script = '"$@" relay relays/relay-0 & "$@" client nodes/node-0'
    environment = os.environ | {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(tmp_path)}
    environment.pop("GRPC_DNS_RESOLVER")
    command = [offline, "sh", "-c", script, "sh", *BEER]
    both = deployment.start("both", command, cwd=deployment.bundles, env=environment)
    assert "node-0 has finished" in both.ends()


def test_keys_and_certificates_that_a_windows_editor_has_saved(deployment):
    deployment.init(SHORT)
    for path in deployment.bundles.rglob("*.pem"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    deployment.relay()
    assert "has finished" in deployment.client(0).ends()
