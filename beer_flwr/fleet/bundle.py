"""A bundle: the read-only folder that one device, relay or admin needs."""

import codecs
import hashlib
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_state_path
from pydantic import BaseModel, Field, JsonValue, ValidationError

from beer_flwr.errors import ConfigError, PayloadError
from beer_flwr.fleet.certificates import KeyPair, identify, key_pem, mismatch, public_key, reencoded
from beer_flwr.fleet.plan_files import plan_hash, read_lineage, read_plan, read_signed
from beer_flwr.fleet.schema import PrivacySection
from beer_flwr.fleet.storage import read_bytes, stored_json
from beer_flwr.fleet.task_source import TaskSource
from beer_flwr.protocol.charter import open_plan
from beer_flwr.protocol.identity import Role, dns_name
from beer_flwr.wire import beer_pb2 as pb

FORMAT = 3

MANIFEST_FILE = "bundle.json"
PLAN_FILE = "plan.json"  # the admin's newest
APPLIED_PLAN_FILE = "applied-plan.json"  # the last that the admin knows the fleet to have
SIGNED_PLAN_FILE = "signed-plan.json"  # a relay's
EARLIER_PLAN_FILE = "earlier-plan.json"  # a relay's, signed: the applied one, if of another run
LINEAGE_FILE = "lineage.json"  # the admin's and a relay's
AUTHORITY_FILE = "ca.pem"
AUTHORITY_KEY_FILE = "ca-key.pem"
CERTIFICATE_FILE = "cert.pem"
KEY_FILE = "key.pem"
TASK_FOLDER = "task"
START_FILE = "start.safetensors"  # in a few nodes' bundles

_PLACES = {"node": "nodes/NAME", "relay": "relays/NAME", "admin": "admin"}


class RelayAddress(BaseModel):
    """The message of the same name in the protocol, as a manifest stores it."""

    name: str
    address: str
    earlier_addresses: list[str] = []
    renewals: list[int] = []


class NodeSettings(BaseModel):
    """The part of a manifest that says what a node trains."""

    index: int
    count: int
    seed: int
    use: str
    folder: str = TASK_FOLDER  # what `use` is relative to
    options: dict[str, JsonValue]
    privacy: PrivacySection | None = None
    task_digest: str = ""
    task_revision: int = 0  # of the plan that brought in the task
    files: dict[str, str] = {}  # the `code_digest` of each file of the task, by its path
    start_file: str | None = None  # in a simulation, in place of START_FILE


class Manifest(BaseModel):
    """The content of bundle.json."""

    format: int = FORMAT
    fleet: str = Field(pattern=r"^[0-9a-f]+$")
    role: Role
    name: str
    revision: int = 0  # of the plan that it was written from
    relays: list[RelayAddress] = Field(min_length=1)  # for a node, its home relay first
    node: NodeSettings | None = None


@dataclass(frozen=True)
class Bundle:
    """A bundle whose manifest has been read, and whose key and certificates have been checked."""

    path: Path
    manifest: Manifest
    authority: bytes
    keys: KeyPair

    @classmethod
    def load(cls, path: Path | str, role: Role, key: Path | str | None = None) -> "Bundle":
        """Opens a bundle of this role. `key` is the file from `beer request`, if it has none."""
        path = Path(path).expanduser().resolve()
        manifest = read_manifest(path, role)
        authority = read_bytes(path / AUTHORITY_FILE)
        if not key and role == "node" and not (path / KEY_FILE).exists():
            raise ConfigError(
                f"the bundle {path} has no {KEY_FILE}. If this device made its own key with "
                "`beer request`, name that file with --key, or with key= in `join`."
            )
        key_path = Path(key).expanduser() if key else path / KEY_FILE
        keys = KeyPair(read_bytes(key_path), read_bytes(path / CERTIFICATE_FILE))
        if (fault := mismatch(keys, authority)) and key:
            raise ConfigError(
                f"the bundle {path} is unusable with the key {key_path}: {fault}. Name the .key "
                "file that `beer request` wrote beside the request that the admin has used."
            )
        if fault:
            raise _damaged(path, fault)
        holder, own = identify(keys.certificate).dns_name, dns_name(manifest.name, role)
        if role == "relay" and holder != own:  # Anyone else is told so by a relay.
            raise _damaged(path, f"its certificate is for {holder}, not {own}")
        keys = KeyPair(key_pem(keys.signer), reencoded(keys.certificate))
        return cls(path, manifest, reencoded(authority), keys)

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def dns_name(self) -> str:
        return dns_name(self.name, self.manifest.role)

    @property
    def node(self) -> NodeSettings:
        assert self.manifest.node
        return self.manifest.node

    @property
    def relays(self) -> list[pb.RelayAddress]:
        return [pb.RelayAddress(**relay.model_dump()) for relay in self.manifest.relays]

    def has_task_of(self, charter: pb.Charter) -> bool:
        """Whether the fleet trains this node's task. It is False until the admin applies the plan
        with that task, and a ConfigError once the fleet has moved on to another."""
        if not charter.task_digest or self.node.task_digest in ("", charter.task_digest):
            return True
        if charter.revision < self.node.task_revision:
            return False
        raise ConfigError(
            f"the bundle {self.path} has another task or seed than the fleet's run, or other "
            "[privacy] settings. Copy it again from where `beer init` last wrote it."
        )

    def task(self) -> TaskSource:
        """A node's task, after a check that its files are those that `beer init` wrote."""
        for name, digest in self.node.files.items():
            path = self.path / name
            if not path.is_file() or code_digest(read_bytes(path)) != digest:
                raise ConfigError(
                    f"{path} is not the file that `beer init` put there, so this device would "
                    "train another task than the fleet. Edit the task beside the fleet file, run "
                    "`beer init`, and copy the bundle again. For a setting of this one device, use "
                    "--set task.options.KEY=VALUE."
                )
        return TaskSource.parse(self.node.use, self.path / self.node.folder)

    def plan(self) -> pb.Plan:
        """The newest plan in an admin bundle."""
        return read_plan(self.path / PLAN_FILE)

    def applied_plan(self) -> pb.Plan:
        """The last plan that the admin knows the fleet to have. Release 0.1.0 kept only one."""
        path = self.path / APPLIED_PLAN_FILE
        return read_plan(path) if path.exists() else self.plan()

    def lineage(self) -> list[str]:
        """The hashes of the plans that this admin bundle has written. Release 0.2.0 kept none."""
        if (path := self.path / LINEAGE_FILE).exists():
            return read_lineage(path)
        return [plan_hash(plan) for plan in (self.applied_plan(), self.plan()) if plan.run]

    def knows(self, live: pb.Plan) -> bool:
        """Whether this admin bundle wrote the fleet's plan, or has applied a later one."""
        return plan_hash(live) in self.lineage() or live.revision < self.applied_plan().revision

    def follows(self, plan: pb.Plan) -> bool:
        """Whether this relay bundle was written by a copy of the admin bundle that had `plan`.

        A bundle of release 0.2.0 has no lineage, and is taken to follow any plan.
        """
        return not (self.path / LINEAGE_FILE).exists() or plan_hash(plan) in self.lineage()

    def authority_keys(self) -> KeyPair:
        """The certificate authority, whose key is only in the admin bundle."""
        path = self.path / AUTHORITY_KEY_FILE
        keys = KeyPair(read_bytes(path), self.authority)
        if mismatch(keys, self.authority):  # it would sign what nobody accepts
            raise ConfigError(f"{path} is damaged, or of another fleet. Restore it from a copy.")
        return keys

    def signed_plan(self, name: str = SIGNED_PLAN_FILE) -> tuple[pb.SignedPlan, pb.Plan]:
        """A plan in a relay bundle, as it was signed and opened."""
        self.require_signed_plans()
        signed = read_signed(self.path / name)
        try:
            return signed, open_plan(signed, public_key(self.authority))
        except PayloadError as error:
            raise _damaged(self.path, f"it has {error}") from None

    def require_signed_plans(self) -> None:
        """Refuses an admin's or a relay's bundle of release 0.1.0, with the way to upgrade."""
        if self.manifest.format == 1:
            raise ConfigError(
                f"the bundle {self.path} is from before plans were signed. Run `beer init` again "
                "as you did then, and use the bundle that it writes. Keys and run stay the same."
            )

    def default_state(self) -> Path:
        return user_state_path("beer-flwr") / self.manifest.fleet / self.dns_name


def read_manifest(path: Path, role: Role) -> Manifest:
    """The manifest of the bundle at `path`, which must be of this role."""
    wanted = f"Give the path of the `{_PLACES[role]}` folder that `beer init` wrote."
    if not (path / MANIFEST_FILE).is_file():
        raise ConfigError(f"{path} is not a bundle: it has no {MANIFEST_FILE}. {wanted}")
    with stored_json(path / MANIFEST_FILE, FORMAT, checked_from=3) as document:
        try:
            manifest = Manifest.model_validate(document)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise _damaged(path, f"{key!r} in {MANIFEST_FILE} is missing or wrong") from None
    if manifest.role != role:
        raise ConfigError(f"{path} has the role {manifest.role!r}, not {role!r}. {wanted}")
    if role == "node" and manifest.node is None:
        raise _damaged(path, f"'node' in {MANIFEST_FILE} is missing")
    return manifest


def code_digest(content: bytes) -> str:
    """A hash of a source file that ignores its line ends, which Windows or git may change."""
    lines = content.removeprefix(codecs.BOM_UTF8).splitlines()
    return hashlib.sha256(b"\n".join(lines)).hexdigest()


def _damaged(path: Path, fault: str) -> ConfigError:
    return ConfigError(f"the bundle {path} is unusable: {fault}. Copy it again, whole.")
