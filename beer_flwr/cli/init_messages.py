"""What `beer init` says about the bundles that it has written."""

import shlex
from collections.abc import Collection, Iterator
from dataclasses import asdict
from pathlib import Path

from beer_flwr.fleet.ledger import NEW_BUDGET
from beer_flwr.fleet.plan import keyless_warning
from beer_flwr.fleet.provision import Provisioned, bundle_path
from beer_flwr.net.addresses import is_local_only
from beer_flwr.protocol.identity import Role
from beer_flwr.text import assignments, some
from beer_flwr.wire.codec import decode_training


def first_steps(result: Provisioned, out: Path, requested: Collection[str]) -> list[str]:
    """Lines that say what to do with a new fleet's bundles. Some may be empty."""
    fleet, first = result.fleet, result.fleet.names[0]
    local = next(filter(is_local_only, fleet.file.fleet.relays), "")
    key = f" --key {first}.key" if first in requested else ""
    return [
        f"Wrote {len(result.created)} bundles to {out}, for run {result.run}.",
        _route(result),
        *_own_keys(requested, result),
        local
        and f"Only its own machine can reach a relay at {local}. For devices elsewhere, "
        "put an address that they can reach in fleet.relays, and run this again.",
        "The bundles hold the task's Python files, but no data or other files."
        * (not fleet.task.built_in),
        "Copy each to its machine, and keep the admin bundle to yourself. Then:",
        f"  beer relay {_quoted(out, 'relay', 'relay-0')}",
        f"  beer client {_quoted(out, 'node', first)}{key}",
        f"  beer status {_quoted(out, 'admin', 'admin')}",
    ]


def changes(result: Provisioned, out: Path, requested: Collection[str]) -> Iterator[str]:
    """Lines that say what has changed in a fleet's bundles, and how to pass that on."""
    plan = result.plan
    because = f", because of a change in {some(result.causes)}" if result.causes else ""
    state = f"is new{because}" if result.new_run else "goes on (--new-run starts over)"
    yield f"Run {result.run} {state}.\n{_route(result)}"
    if result.fleet.file.privacy and result.plan_changed and plan.task_revision < plan.revision:
        yield f"More rounds or runs get only what is left of the privacy budget. {NEW_BUDGET}"
    yield from _own_keys(requested, result)
    bundles = {
        "New, to copy to their machines": result.created,
        "Changed, to copy again": result.updated,
        "Not in this folder, so left as they are": result.elsewhere,
        "Revoked": result.revoked,
    }
    yield from (f"{label}: {', '.join(names)}" for label, names in bundles.items() if names)
    yield keyless_warning(plan)
    for name, address in result.moved.items():
        yield (
            f"{name} moves to {address}. Apply the plan first, so that the devices learn the "
            f"address. Then start it there, from the new relays/{name}."
        )
    if result.plan_changed:
        yield f"Running relays learn of this from: beer apply {_quoted(out, 'admin', 'admin')}"
        if result.replaces:
            yield f"If run {result.replaces} is still under way, add --replace-run to stop it."


def _quoted(out: Path, role: Role, name: str) -> str:
    return shlex.quote(str(bundle_path(out, role, name)))


def _own_keys(requested: Collection[str], result: Provisioned) -> Iterator[str]:
    """Lines that say which devices have their own keys, so that a forgotten request is noticed."""
    if requested:
        yield f"With the device's own key, to be named with --key: {some(requested)}."
        created = (label.partition("/") for label in result.created)
        if others := [n for kind, _, n in created if kind == "nodes" and n not in requested]:
            yield f"Without a request, so with a key that was made here: {some(others)}."


def _route(result: Provisioned) -> str:
    """The algorithm and graph of the plan, which in a stored run may not be today's "auto"."""
    fleet, listed = result.fleet, "the listed edges"
    stored = asdict(decode_training(result.plan.training))
    planned = {"algorithm": stored["algorithm"], "topology": result.plan.topology or listed}
    fresh = asdict(fleet.training) | {"topology": fleet.graph or listed}
    kept = {key: value for key, value in (planned | stored).items() if value != fresh[key]}
    text = f"The run has {assignments(planned)}."
    if kept:
        text += (
            f" For 'auto' it keeps what it began with: {assignments(kept)}. "
            "--new-run would choose afresh."
        )
    if (start := result.plan.start).runs:
        text += f" It starts from the devices' newest model of run {start.runs[0]}."
    elif start.holders:
        holders = " and ".join(start.holders)
        text += f" It starts from {start.name}, which is in the bundle of {holders}."
    return text
