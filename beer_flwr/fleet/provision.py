"""Writing a fleet's bundles, and writing them again without changing a key."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf import json_format

from beer_flwr.errors import ConfigError
from beer_flwr.fleet import bundle as files
from beer_flwr.fleet.bundle import Bundle, Manifest, NodeSettings, RelayAddress
from beer_flwr.fleet.certificates import KeyPair, identify, issue, mismatch, new_authority
from beer_flwr.fleet.config import Fleet
from beer_flwr.fleet.plan import as_in_run, make_plan, relay_names, task_digest, upgrade
from beer_flwr.fleet.storage import read_bytes, write_atomically
from beer_flwr.protocol.identity import Identity, Role, dns_name
from beer_flwr.wire import beer_pb2 as pb

_ADMIN = "admin"


@dataclass
class Provisioned:
    """What changed. Bundles are named by their path within the output folder."""

    run: str = ""
    plan: pb.Plan = field(default_factory=pb.Plan)
    first: bool = False
    new_run: bool = False
    plan_changed: bool = False
    created: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)  # nodes whose copy is now out of date
    elsewhere: list[str] = field(default_factory=list)  # on the roster, but moved away
    revoked: list[str] = field(default_factory=list)


def bundle_path(out: Path, role: Role, name: str = _ADMIN) -> Path:
    return out / name if role == "admin" else out / f"{role}s" / name


def provision(
    fleet: Fleet, out: Path, *, new_run: bool = False, copy_task: bool = True
) -> Provisioned:
    """A changed task or `[training]` starts a new run. A changed `[fleet]` does not."""
    fleet.training.require_real_nodes()
    fleet_id, authority, old = _authority(out)
    code = {}
    if copy_task:
        code = {
            str(files.TASK_FOLDER / path.relative_to(fleet.task.folder)): read_bytes(path)
            for path in fleet.task.files()
        }
    digests = {Path(name).as_posix(): files.code_digest(code[name]) for name in sorted(code)}
    result = Provisioned(first=not old.run)
    holders: list[tuple[Role, str]] = [("relay", name) for name in relay_names(fleet)]
    holders += [("node", name) for name in fleet.names]
    holders.append(("admin", _ADMIN))  # last: its plan is the record of what was issued

    # A name that was off the roster gets a new key, so that a revoked one stays revoked.
    issued = {
        (r, n): issue(authority, n, r) for r, n in holders if dns_name(n, r) not in old.roster
    }
    roster = {dns_name(n, r): old.roster.get(dns_name(n, r), "") for r, n in holders}
    for identity in (identify(keys.certificate) for keys in issued.values()):
        roster[identity.dns_name] = identity.fingerprint or ""
    result.revoked = sorted(Identity(name, None).name for name in old.roster if name not in roster)

    digest = task_digest(fleet, code)
    going_on = as_in_run(fleet, old) if digest == old.task_digest and not new_run else None
    plan = result.plan = make_plan(going_on or fleet, roster)
    plan.task_digest, plan.automatic[:] = digest, fleet.automatic
    result.new_run = not going_on
    plan.run = result.run = secrets.token_hex(6) if result.new_run else old.run
    plan.revision = old.revision
    result.plan_changed = plan != old
    plan.revision += result.plan_changed
    plan_json = json_format.MessageToJson(plan, preserving_proto_field_name=True, sort_keys=True)

    relays = [RelayAddress(name=relay.name, address=relay.address) for relay in plan.relays]
    indices = {name: index for index, name in enumerate(fleet.names)}
    for role, name in holders:
        folder = bundle_path(out, role, name)
        label = folder.relative_to(out).as_posix()
        contents = {files.AUTHORITY_FILE: authority.certificate}
        if keys := issued.get((role, name)):
            contents |= {files.KEY_FILE: keys.key, files.CERTIFICATE_FILE: keys.certificate}
        elif not folder.exists():
            result.elsewhere.append(label)
            continue
        manifest = Manifest(fleet=fleet_id, role=role, name=name, relays=relays)
        if role == "node":
            home = indices[name] % len(relays)
            manifest.relays = relays[home:] + relays[:home]
            manifest.node = _node_settings(fleet, indices[name], copy_task)
            manifest.node.task_digest = plan.task_digest
            manifest.node.files = digests
            contents |= code
        else:
            contents[files.PLAN_FILE] = f"{plan_json}\n".encode()
        if role == "admin":
            contents[files.AUTHORITY_KEY_FILE] = authority.key
        manifest_json = manifest.model_dump_json(indent=2, exclude_none=True)
        contents[files.MANIFEST_FILE] = f"{manifest_json}\n".encode()
        changed = _write_changes(folder, contents)
        if keys:
            result.created.append(label)
        elif changed and role == "node":
            result.updated.append(label)
    return result


def _authority(out: Path) -> tuple[str, KeyPair, pb.Plan]:
    """The fleet's id, its authority and its last plan: those in `out`, or new ones."""
    if bundle_path(out, "admin").exists():
        admin = Bundle.load(bundle_path(out, "admin"), "admin")
        path = admin.path / files.AUTHORITY_KEY_FILE
        authority = KeyPair(read_bytes(path), admin.authority)
        if mismatch(authority, admin.authority):  # it would issue certificates that nobody accepts
            raise ConfigError(f"{path} is damaged, or of another fleet. Restore it from a copy.")
        plan = admin.plan()
        if admin.manifest.format == 1:
            upgrade(plan)
        return admin.manifest.fleet, authority, plan
    if (out / "nodes").exists() or (out / "relays").exists():
        raise ConfigError(
            f"{out} holds bundles, but not the admin bundle that issued them. "
            f"Put that back at {bundle_path(out, 'admin')}, or use another --out for a new fleet."
        )
    fleet_id = secrets.token_hex(6)
    return fleet_id, new_authority(fleet_id), pb.Plan()


def _node_settings(fleet: Fleet, index: int, copy_task: bool) -> NodeSettings:
    return NodeSettings(
        index=index,
        count=len(fleet.names),
        seed=fleet.training.seed,
        use=fleet.task.use,
        folder=files.TASK_FOLDER if copy_task else str(fleet.task.folder),
        options=fleet.file.task.options,
    )


def _write_changes(folder: Path, contents: dict[str, bytes]) -> bool:
    changes = {
        name: content
        for name, content in contents.items()
        if not (folder / name).exists() or read_bytes(folder / name) != content
    }
    for name, content in changes.items():
        secret = name in (files.KEY_FILE, files.AUTHORITY_KEY_FILE)
        write_atomically(folder / name, content, private=secret)
    return bool(changes)
