"""Writing a fleet's bundles, and writing them again without changing a key."""

import os
import secrets
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from beer_flwr.errors import ConfigError
from beer_flwr.fleet import bundle as files
from beer_flwr.fleet import flower_script
from beer_flwr.fleet.bundle import Bundle, Manifest, NodeSettings, RelayAddress, read_manifest
from beer_flwr.fleet.bundle_contents import BundleContents, manifest_json
from beer_flwr.fleet.certificates import identify, issue, new_authority
from beer_flwr.fleet.config import Fleet
from beer_flwr.fleet.plan import ends_run, next_plan, require_sendable, task_digest, upgrade
from beer_flwr.fleet.plan_files import plan_json
from beer_flwr.fleet.roster import ADMIN, Holder, enrol, holders
from beer_flwr.fleet.start import Wanted
from beer_flwr.fleet.storage import read_bytes, write_atomically, writing
from beer_flwr.protocol.identity import Identity, Role
from beer_flwr.protocol.plans import moved_relays
from beer_flwr.text import Track, untracked
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.signatures import PublicKey

_MANY_BUNDLES = 200


@dataclass
class Provisioned:
    """What changed. Bundles are named by their path within the output folder."""

    fleet: Fleet  # with what a Flower app has decided
    run: str = ""
    plan: pb.Plan = field(default_factory=pb.Plan)
    first: bool = False
    new_run: bool = False
    causes: list[str] = field(default_factory=list)  # the changes that made it a new run
    replaces: str = ""  # the run that was applied last, if it is another
    plan_changed: bool = False
    created: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)  # nodes whose copy is now out of date
    elsewhere: list[str] = field(default_factory=list)  # on the roster, but moved away
    revoked: list[str] = field(default_factory=list)
    moved: dict[str, str] = field(default_factory=dict)  # relays, with their new addresses


def bundle_path(out: Path, role: Role, name: str = ADMIN) -> Path:
    return out / name if role == "admin" else out / f"{role}s" / name


def provision(
    fleet: Fleet,
    out: Path,
    *,
    new_run: bool = False,
    copy_task: bool = True,
    requests: Mapping[str, PublicKey] = {},
    renew: Collection[str] = (),
    track: Track = untracked,
) -> Provisioned:
    """Writes or updates every bundle under `out`, and says what changed.

    The run goes on unless its task has changed, or a key of `[training]` that cannot in mid-run.
    `requests` has the keys that devices have made themselves. Those in `renew` get new ones.
    """
    fleet.training.require_real_nodes()
    code = {
        str(files.TASK_FOLDER / path.relative_to(fleet.task.folder)): read_bytes(path)
        for path in (fleet.task.files() if copy_task else ())
    }
    derived = {}  # from the task and the rounds, so a change in it alone starts no new run
    if copy_task and fleet.task.kind == "flower":
        fleet, script = flower_script.with_its_script(fleet)
        derived[str(Path(files.TASK_FOLDER, flower_script.FILE))] = script
    for name in set(renew) - requests.keys():
        folder = bundle_path(out, "node", name)
        if folder.exists() and not (folder / files.KEY_FILE).exists():
            raise ConfigError(f"--renew: {name} makes its own key. Pass its new --request instead.")
    start = Wanted.of(fleet)
    if not bundle_path(out, "admin").exists():
        start.planned(None, [])  # a mistake there must not leave half a fleet behind
    admin = _admin_bundle(fleet, out)
    authority, old, applied = admin.authority_keys(), admin.plan(), admin.applied_plan()
    if admin.manifest.format == 1:
        upgrade(old)
        applied = old

    # A new run that was written but never applied must not make the fleet's own run look old.
    runs = [] if new_run else [*filter(start.allows, (old, applied))]
    plan = next_plan(fleet, task_digest(fleet, code), old, runs)
    going_on = next((run for run in runs if run.run == plan.run), None)
    plan.MergeFrom(pb.Plan(start=start.planned(going_on, [old, applied])))

    def on_file(holder: Holder) -> bytes | None:
        path = bundle_path(out, *holder) / files.CERTIFICATE_FILE
        return read_bytes(path) if path.exists() else None

    issued = enrol(
        plan, old, authority, requests=requests, renew=renew, on_file=on_file, track=track
    )
    result = Provisioned(fleet, plan.run, plan, first=not old.run, plan_changed=plan != old)
    result.new_run = plan.run not in (old.run, applied.run)
    result.replaces = applied.run if applied.run != plan.run else ""
    if result.new_run and not (result.first or new_run):
        result.causes = ends_run(old, plan) + ["training.start-from"] * (not start.allows(old))
    result.revoked = sorted(Identity(n, None).name for n in old.roster if n not in plan.roster)
    result.moved = moved_relays(old, plan)
    plan.revision += result.plan_changed
    require_sendable(plan)

    bundles = BundleContents(
        fleet, admin, authority, plan, applied, code | derived, start.content, copy_task=copy_task
    )
    # One sync of all files is far quicker than thousands. The admin's bundle, the record, is last.
    sync_each = len(plan.nodes) < _MANY_BUNDLES or not hasattr(os, "sync")
    for role, name in track([*holders(plan)], "bundles"):
        if role == "admin" and not sync_each and result.plan_changed:
            os.sync()
        folder = bundle_path(out, role, name)
        label = folder.relative_to(out).as_posix()
        keys = issued.get((role, name))
        if not keys and not folder.exists():
            result.elsewhere.append(label)
            continue
        manifest, contents = bundles.bundle(role, name, keys)
        if keys or result.first:
            result.created.append(label)
        elif manifest.node and _is_outdated(folder, manifest.node, contents.get(files.START_FILE)):
            result.updated.append(label)
        _write_changes(folder, contents, sync=sync_each or role != "node")
    return result


def _admin_bundle(fleet: Fleet, out: Path) -> Bundle:
    """Loads the admin bundle in `out`, or creates one with an empty plan.

    A new one appears atomically and before all others, so an interrupted `beer init` can be rerun.
    """
    path = bundle_path(out, "admin")
    if path.exists():
        return Bundle.load(path, "admin")
    if (out / "nodes").exists() or (out / "relays").exists():
        raise ConfigError(
            f"{out} holds bundles, but not the admin bundle that issued them. "
            f"Put that back at {path}, or use another --out for a new fleet."
        )
    fleet_id, partial = secrets.token_hex(6), out / ".admin.partial"
    authority = new_authority(fleet_id)
    keys = issue(authority, ADMIN, "admin")
    relays = [RelayAddress(name="relay-0", address=fleet.file.fleet.relays[0])]
    manifest = Manifest(fleet=fleet_id, role="admin", name=ADMIN, relays=relays)
    identity = identify(keys.certificate)
    plan = pb.Plan(roster={identity.dns_name: identity.fingerprint or ""})
    shutil.rmtree(partial, ignore_errors=True)
    contents = {
        files.AUTHORITY_FILE: authority.certificate,
        files.AUTHORITY_KEY_FILE: authority.key,
        files.KEY_FILE: keys.key,
        files.CERTIFICATE_FILE: keys.certificate,
        files.PLAN_FILE: plan_json(plan),
        files.MANIFEST_FILE: manifest_json(manifest),
    }
    _write_changes(partial, contents)
    with writing(path):
        partial.rename(path)
    return Bundle.load(path, "admin")


def _is_outdated(folder: Path, settings: NodeSettings, start: bytes | None) -> bool:
    """Whether a device needs a new copy of its bundle. It learns of new relays without one."""
    with suppress(ConfigError):
        if start is not None and read_bytes(folder / files.START_FILE) != start:
            return True
        if node := read_manifest(folder, "node").node:
            other_files = node.files not in ({}, settings.files)
            return other_files or node.task_digest != settings.task_digest
    return True


def _write_changes(
    folder: Path, contents: Mapping[str, bytes | None], *, sync: bool = True
) -> None:
    """Writes the files whose content differs, and removes those whose content is None."""
    for name, content in contents.items():
        path = folder / name
        if content is None:
            with writing(path):
                path.unlink(missing_ok=True)
        elif not path.exists() or read_bytes(path) != content:
            secret = name in (files.KEY_FILE, files.AUTHORITY_KEY_FILE, files.START_FILE)
            secret |= path.name == flower_script.FILE  # it holds a model
            write_atomically(path, content, private=secret, sync=sync)
