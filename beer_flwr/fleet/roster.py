"""The certificates of the next plan: those that stay, and those that are issued for it."""

from collections.abc import Callable, Collection, Mapping

from beer_flwr.errors import ConfigError, suggestion
from beer_flwr.fleet.certificates import KeyPair, identify, issue, public_key
from beer_flwr.protocol.identity import Role, dns_name, server_names
from beer_flwr.text import Track
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.signatures import PublicKey, encode_key

ADMIN = "admin"

Party = tuple[Role, str]


def parties(plan: pb.Plan) -> list[Party]:
    """Everyone who gets a certificate and a bundle under this plan.

    The admin is last, since its plan is the record of what was issued.
    """
    return [
        *(("relay", relay.name) for relay in plan.relays),
        *(("node", name) for name in plan.nodes),
        ("admin", ADMIN),
    ]


def enrol(
    plan: pb.Plan,
    old: pb.Plan,
    authority: KeyPair,
    *,
    requests: Mapping[str, PublicKey],
    renew: Collection[str],
    on_file: Callable[[Party], bytes | None],
    track: Track,
) -> dict[Party, KeyPair]:
    """Fills in the plan's roster and keys, and returns the certificates that it had to issue.

    `on_file` gives the certificate in a party's bundle. A name that was off the roster gets a new
    key, so that a revoked one stays revoked.
    """
    names = [name for role, name in parties(plan) if role != "admin"]
    if unknown := sorted(set(renew) - set(names)):
        raise ConfigError(
            f"--renew: the fleet has no {unknown[0]!r}. {suggestion(unknown[0], names[:20])}"
        )
    revision, issued = old.revision + 1, {}
    keys = {dns_name(name, "node"): key for name, key in zip(old.nodes, old.keys, strict=False)}
    keys[dns_name(ADMIN, "admin")] = old.admin_key
    relays = {relay.name: relay for relay in plan.relays}
    for role, name in track(parties(plan), "certificates"):
        listed = dns_name(name, role)
        own_key = requests.get(name) if role == "node" else None
        if listed in old.roster and not keys.get(listed) and role != "relay":
            certificate = on_file((role, name))  # release 0.1.0 recorded only fingerprints
            if certificate and identify(certificate).fingerprint == old.roster[listed]:
                keys[listed] = encode_key(public_key(certificate))
        other_key = own_key and encode_key(own_key) != keys.get(listed)
        if listed in old.roster and not other_key and (name not in renew or role == "admin"):
            plan.roster[listed] = old.roster[listed]
            continue
        if role == "relay" and old.run:
            relays[name].renewals.append(revision)
        aliases = server_names(relays[name]) if role == "relay" else ()
        pair = issue(authority, name, role, revision=revision, names=aliases, key=own_key)
        plan.roster[listed] = identify(pair.certificate).fingerprint or ""
        issued[role, name], keys[listed] = pair, encode_key(public_key(pair.certificate))
    plan.keys[:] = [keys.get(dns_name(name, "node"), b"") for name in plan.nodes]
    plan.admin_key = keys[dns_name(ADMIN, "admin")]
    return issued
