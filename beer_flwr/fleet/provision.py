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
from beer_flwr.fleet.bundle_contents import Files, bundle_contents, manifest_json
from beer_flwr.fleet.certificates import KeyPair, identify, issue, new_authority
from beer_flwr.fleet.config import Fleet
from beer_flwr.fleet.plan import (
    next_plan,
    require_sendable,
    run_ending_changes,
    task_digest,
    upgrade,
)
from beer_flwr.fleet.plan_files import plan_json
from beer_flwr.fleet.roster import ADMIN, Party, enrol, parties
from beer_flwr.fleet.start import StartFrom
from beer_flwr.fleet.storage import read_bytes, write_atomically, writing
from beer_flwr.protocol.identity import Identity, Role
from beer_flwr.protocol.plans import moved_relays
from beer_flwr.text import Track, untracked
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.signatures import PublicKey

_MANY_BUNDLES = 200
_SECRET_FILES = (files.KEY_FILE, files.AUTHORITY_KEY_FILE, files.START_FILE, flower_script.FILE)


@dataclass
class Provisioned:
    """What changed. Bundles are named by their path within the output folder."""

    fleet: Fleet  # with what a Flower app has decided
    plan: pb.Plan
    first: bool
    new_run: bool
    causes: list[str]  # the changes that made it a new run
    replaces: str  # the run that was applied last, if it is another
    plan_changed: bool
    revoked: list[str]
    moved: dict[str, str]  # relays, with their new addresses
    created: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)  # nodes whose copy is now out of date
    elsewhere: list[str] = field(default_factory=list)  # on the roster, but moved away

    @property
    def run(self) -> str:
        return self.plan.run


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

    The run goes on, unless the task has changed or a key of `[training]` that is fixed for a run.

    Args:
        new_run: starts a new run in any case.
        copy_task: False if the nodes read the task where it is, as in a simulation.
        requests: the public keys that devices have made themselves, by name.
        renew: the devices and relays whose keys are revoked and replaced.
    """
    fleet.training.require_real_nodes()
    code = {
        str(files.TASK_FOLDER / path.relative_to(fleet.task.folder)): read_bytes(path)
        for path in (fleet.task.files() if copy_task else ())
    }
    digest = task_digest(fleet, code)  # An app's script follows from this and the rounds.
    if copy_task and fleet.task.kind == "flower":
        fleet, script = flower_script.with_its_script(fleet)
        code[str(Path(files.TASK_FOLDER, flower_script.FILE))] = script
    for name in set(renew) - requests.keys():
        folder = bundle_path(out, "node", name)
        if folder.exists() and not (folder / files.KEY_FILE).exists():
            raise ConfigError(f"--renew: {name} makes its own key. Pass its new --request instead.")
    start = StartFrom(fleet)
    if not bundle_path(out, "admin").exists():
        start.planned(None, [])  # a mistake there must not leave half a fleet behind
    admin = _admin_bundle(fleet, out)
    authority, old, applied = admin.authority_keys(), admin.plan(), admin.applied_plan()
    if admin.manifest.format == 1:
        upgrade(old)
        applied = old

    # A new run that was written but never applied must not make the fleet's own run look old.
    runs = [] if new_run else [*filter(start.allows, (old, applied))]
    plan = next_plan(fleet, digest, old, runs)
    going_on = next((run for run in runs if run.run == plan.run), None)
    plan.MergeFrom(pb.Plan(start=start.planned(going_on, [old, applied])))

    def on_file(party: Party) -> bytes | None:
        path = bundle_path(out, *party) / files.CERTIFICATE_FILE
        return read_bytes(path) if path.exists() else None

    issued = enrol(
        plan, old, authority, requests=requests, renew=renew, on_file=on_file, track=track
    )
    is_changed, is_new = plan != old, plan.run not in (old.run, applied.run)
    plan.revision += is_changed
    require_sendable(plan)
    causes = run_ending_changes(old, plan) + ["training.start-from"] * (not start.allows(old))
    result = Provisioned(
        fleet,
        plan,
        first=not old.run,
        new_run=is_new,
        causes=causes if is_new and old.run and not new_run else [],
        replaces=applied.run if applied.run != plan.run else "",
        plan_changed=is_changed,
        revoked=sorted(Identity(n, None).name for n in old.roster if n not in plan.roster),
        moved=moved_relays(old, plan),
    )

    bundles = bundle_contents(fleet, admin, plan, applied, code, start.content, copy_task=copy_task)
    # One sync of all files is far quicker than thousands. The admin's bundle, the record, is last.
    sync_each = len(plan.nodes) < _MANY_BUNDLES or not hasattr(os, "sync")
    for party, (manifest, contents) in zip(track(parties(plan), "bundles"), bundles, strict=True):
        if manifest.role == "admin" and not sync_each and is_changed:
            os.sync()
        folder, keys = bundle_path(out, *party), issued.get(party)
        label = folder.relative_to(out).as_posix()
        if not keys and not folder.exists():
            result.elsewhere.append(label)
            continue
        before = _settings_in(folder) if manifest.node else None
        if keys or result.first:
            result.created.append(label)
        elif manifest.node and _is_outdated(folder, before, manifest.node, contents):
            result.updated.append(label)
        # A file that the task no longer has could still be imported in place of another.
        leftovers = dict.fromkeys(before.files if before else ())
        contents = _whole(manifest, {**leftovers, **contents}, authority, keys)
        _write_changes(folder, contents, sync=sync_each or manifest.role != "node")
    return result


def _whole(manifest: Manifest, contents: Files, authority: KeyPair, keys: KeyPair | None) -> Files:
    """All of a bundle's files, with any new keys first and the manifest last."""
    new = (
        {files.KEY_FILE: keys.key or None, files.CERTIFICATE_FILE: keys.certificate} if keys else {}
    )
    return {
        files.AUTHORITY_FILE: authority.certificate,
        **new,
        **contents,
        files.MANIFEST_FILE: manifest_json(manifest),
    }


def _admin_bundle(fleet: Fleet, out: Path) -> Bundle:
    """Loads the admin bundle in `out`, or creates one with an empty plan.

    A new one appears atomically and before all others, so an interrupted `beer init` can be rerun.
    """
    path = bundle_path(out, "admin")
    if path.exists():
        return Bundle.load(path, "admin")
    if (out / files.MANIFEST_FILE).exists():
        raise ConfigError(
            f"{out} is one bundle. Give --out the folder that holds them all, as the first time."
        )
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
    contents = {files.AUTHORITY_KEY_FILE: authority.key, files.PLAN_FILE: plan_json(plan)}
    _write_changes(partial, _whole(manifest, contents, authority, keys))
    with writing(path):
        partial.rename(path)
    return Bundle.load(path, "admin")


def _settings_in(folder: Path) -> NodeSettings | None:
    """What a node's bundle says before it is written again, or None if it is new or damaged."""
    with suppress(ConfigError):
        return read_manifest(folder, "node").node
    return None


def _is_outdated(
    folder: Path, old: NodeSettings | None, new: NodeSettings, contents: Files
) -> bool:
    """Whether a device needs a new copy of its bundle. It learns of new relays without one."""
    if not old or old.task_digest != new.task_digest or old.files not in ({}, new.files):
        return True
    start = contents.get(files.START_FILE)
    return start is not None and not _has(folder / files.START_FILE, start)


def _has(path: Path, content: bytes) -> bool:
    return path.exists() and read_bytes(path) == content


def _write_changes(folder: Path, contents: Files, *, sync: bool = True) -> None:
    """Writes the files whose content differs, and removes those whose content is None."""
    for name, content in contents.items():
        path = folder / name
        if content is None:
            with writing(path):
                path.unlink(missing_ok=True)
        elif not _has(path, content):
            write_atomically(path, content, private=path.name in _SECRET_FILES, sync=sync)
