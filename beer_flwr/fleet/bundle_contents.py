"""The files that each bundle holds under a plan, apart from its keys."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from google.protobuf.json_format import MessageToDict

from beer_flwr.fleet import bundle as files
from beer_flwr.fleet.bundle import Bundle, Manifest, NodeSettings, RelayAddress
from beer_flwr.fleet.config import Fleet
from beer_flwr.fleet.plan_files import lineage_json, plan_json, signed_json
from beer_flwr.fleet.roster import ADMIN
from beer_flwr.fleet.storage import checked_json
from beer_flwr.protocol.charter import sign_plan
from beer_flwr.wire import beer_pb2 as pb

Files = Mapping[str, bytes | None]  # None for one that must not be there


def bundle_contents(
    fleet: Fleet,
    admin: Bundle,
    plan: pb.Plan,
    applied: pb.Plan,
    code: Mapping[str, bytes],
    start_file: bytes | None,
    *,
    copy_task: bool,
) -> Iterator[tuple[Manifest, Files]]:
    """Each bundle's manifest and files, in the order of `parties`.

    Without `copy_task`, as in a simulation, nodes read the task and the starting model in place.
    """
    signer, lineage = admin.authority_keys().signer, lineage_json(admin.lineage(), plan)
    relays = [
        RelayAddress(**MessageToDict(r, preserving_proto_field_name=True)) for r in plan.relays
    ]
    admins = Manifest(
        fleet=admin.manifest.fleet, role="admin", name=ADMIN, revision=plan.revision, relays=relays
    )
    replaces = applied.run not in ("", plan.run)
    plans = {
        files.LINEAGE_FILE: lineage,
        files.EARLIER_PLAN_FILE: signed_json(sign_plan(applied, signer)) if replaces else None,
        files.SIGNED_PLAN_FILE: signed_json(sign_plan(plan, signer)),
        files.PLAN_FILE: None,
    }
    for relay in relays:
        yield admins.model_copy(update={"role": "relay", "name": relay.name}), plans

    settings = NodeSettings(
        index=0,
        count=len(fleet.names),
        seed=fleet.training.seed,
        use=fleet.task.use,
        folder=files.TASK_FOLDER if copy_task else str(fleet.task.folder),
        options=fleet.file.task.options,
        privacy=fleet.file.privacy,
        task_digest=plan.task_digest,
        task_revision=plan.task_revision,
        files={Path(name).as_posix(): files.code_digest(code[name]) for name in sorted(code)},
        start_file=None if copy_task else fleet.file.training.start_from or None,
    )
    # A node keeps its copy of the starting model if the admin has deleted the file.
    for_holders = {} if start_file is None else {files.START_FILE: start_file}
    for index, name in enumerate(fleet.names):
        home, node = index % len(relays), settings.model_copy(update={"index": index})
        own = {"role": "node", "name": name, "relays": relays[home:] + relays[:home], "node": node}
        start = (
            for_holders if copy_task and name in plan.start.holders else {files.START_FILE: None}
        )
        yield admins.model_copy(update=own), {**code, **start}

    yield (
        admins,
        {
            files.LINEAGE_FILE: lineage,
            files.APPLIED_PLAN_FILE: plan_json(applied if applied.run else plan),
            files.PLAN_FILE: plan_json(plan),
        },
    )


def manifest_json(manifest: Manifest) -> bytes:
    return checked_json(json.loads(manifest.model_dump_json(exclude_none=True)))
