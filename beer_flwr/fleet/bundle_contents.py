"""The files that each bundle holds under a plan."""

import json
from collections.abc import Mapping
from pathlib import Path

from google.protobuf.json_format import MessageToDict

from beer_flwr.fleet import bundle as files
from beer_flwr.fleet.bundle import Bundle, Manifest, NodeSettings, RelayAddress
from beer_flwr.fleet.certificates import KeyPair
from beer_flwr.fleet.config import Fleet
from beer_flwr.fleet.plan_files import plan_json, signed_json
from beer_flwr.fleet.storage import checked_json
from beer_flwr.protocol.charter import sign_plan
from beer_flwr.protocol.identity import Role
from beer_flwr.wire import beer_pb2 as pb

Files = dict[str, bytes | None]  # None for one that must not be there


class BundleContents:
    def __init__(
        self,
        fleet: Fleet,
        admin: Bundle,
        authority: KeyPair,
        plan: pb.Plan,
        applied: pb.Plan,
        code: Mapping[str, bytes],
        start_file: bytes | None,
        *,
        copy_task: bool,
    ) -> None:
        self._fleet, self._plan, self._applied = fleet, plan, applied
        self._code, self._start_file, self._copy_task = code, start_file, copy_task
        self._fleet_id, self._authority = admin.manifest.fleet, authority
        self._digests = {Path(n).as_posix(): files.code_digest(code[n]) for n in sorted(code)}
        self._signed = signed_json(sign_plan(plan, authority.signer))
        replaces = applied.run not in ("", plan.run)
        self._earlier = signed_json(sign_plan(applied, authority.signer)) if replaces else None
        self._lineage = admin.lineage()
        self._lineage.add(plan)
        self._relays = [
            RelayAddress(**MessageToDict(r, preserving_proto_field_name=True)) for r in plan.relays
        ]
        self._indices = {name: index for index, name in enumerate(fleet.names)}

    def bundle(self, role: Role, name: str, new_keys: KeyPair | None) -> tuple[Manifest, Files]:
        """Its files are in the order in which to write them, with the manifest last."""
        plan, relays = self._plan, self._relays
        contents: Files = {files.AUTHORITY_FILE: self._authority.certificate}
        if new_keys:
            contents[files.KEY_FILE] = new_keys.key or None
            contents[files.CERTIFICATE_FILE] = new_keys.certificate
        manifest = Manifest(
            fleet=self._fleet_id, role=role, name=name, revision=plan.revision, relays=relays
        )
        if role == "node":
            home = self._indices[name] % len(relays)
            manifest.relays = relays[home:] + relays[:home]
            manifest.node = self._node_settings(name)
            contents |= self._code
            if name not in plan.start.holders or not self._copy_task:
                contents[files.START_FILE] = None
            elif self._start_file is not None:
                contents[files.START_FILE] = self._start_file
        elif role == "relay":
            contents[files.LINEAGE_FILE] = self._lineage.json()
            contents[files.EARLIER_PLAN_FILE] = self._earlier
            contents |= {files.SIGNED_PLAN_FILE: self._signed, files.PLAN_FILE: None}
        else:
            contents[files.LINEAGE_FILE] = self._lineage.json()
            applied = self._applied if self._applied.run else plan
            contents[files.APPLIED_PLAN_FILE] = plan_json(applied)
            contents[files.PLAN_FILE] = plan_json(plan)
        contents[files.MANIFEST_FILE] = manifest_json(manifest)
        return manifest, contents

    def _node_settings(self, name: str) -> NodeSettings:
        fleet, copy_task = self._fleet, self._copy_task
        settings = NodeSettings(
            index=self._indices[name],
            count=len(fleet.names),
            seed=fleet.training.seed,
            use=fleet.task.use,
            folder=files.TASK_FOLDER if copy_task else str(fleet.task.folder),
            options=fleet.file.task.options,
            privacy=fleet.file.privacy,
            start_file=None if copy_task else fleet.file.training.start_from or None,
            task_digest=self._plan.task_digest,
            task_revision=self._plan.task_revision,
        )
        settings.files = self._digests
        return settings


def manifest_json(manifest: Manifest) -> bytes:
    return checked_json(json.loads(manifest.model_dump_json(exclude_none=True)))
