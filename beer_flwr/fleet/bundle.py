"""A bundle: the read-only folder that one device, relay or admin needs."""

import codecs
import hashlib
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import json_format
from platformdirs import user_state_path
from pydantic import BaseModel, Field, JsonValue, ValidationError

from beer_flwr.errors import ConfigError
from beer_flwr.fleet.certificates import KeyPair, identify, mismatch
from beer_flwr.fleet.storage import read_bytes, read_versioned
from beer_flwr.fleet.task_source import TaskSource
from beer_flwr.protocol.identity import Role, dns_name
from beer_flwr.wire import beer_pb2 as pb

FORMAT = 2

MANIFEST_FILE = "bundle.json"
PLAN_FILE = "plan.json"
AUTHORITY_FILE = "ca.pem"
AUTHORITY_KEY_FILE = "ca-key.pem"
CERTIFICATE_FILE = "cert.pem"
KEY_FILE = "key.pem"
TASK_FOLDER = "task"

_PLACES = {"node": "nodes/NAME", "relay": "relays/NAME", "admin": "admin"}


class RelayAddress(BaseModel):
    name: str
    address: str


class NodeSettings(BaseModel):
    index: int
    count: int
    seed: int
    use: str
    folder: str = TASK_FOLDER  # what `use` is relative to
    options: dict[str, JsonValue]
    task_digest: str = ""
    files: dict[str, str] = {}  # the `code_digest` of each file of the task, by its path


class Manifest(BaseModel):
    format: int = FORMAT
    fleet: str = Field(pattern=r"^[0-9a-f]+$")
    role: Role
    name: str
    relays: list[RelayAddress] = Field(min_length=1)  # for a node, its home relay first
    node: NodeSettings | None = None


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest
    authority: bytes
    keys: KeyPair

    @classmethod
    def load(cls, path: Path | str, role: Role) -> "Bundle":
        path = Path(path).expanduser().resolve()
        wanted = f"Name the folder {_PLACES[role]} that `beer init` wrote."
        if not (path / MANIFEST_FILE).is_file():
            raise ConfigError(f"{path} is not a bundle: it has no {MANIFEST_FILE}. {wanted}")
        try:
            manifest = Manifest.model_validate(read_versioned(path / MANIFEST_FILE, FORMAT))
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise _damaged(path, f"{key!r} in {MANIFEST_FILE} is missing or wrong") from None
        if manifest.role != role:
            raise ConfigError(f"{path} has the role {manifest.role!r}, not {role!r}. {wanted}")
        authority = read_bytes(path / AUTHORITY_FILE)
        keys = KeyPair(read_bytes(path / KEY_FILE), read_bytes(path / CERTIFICATE_FILE))
        if fault := mismatch(keys, authority):
            raise _damaged(path, fault)
        return cls(path, manifest, authority, keys)

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def dns_name(self) -> str:
        return dns_name(self.name, self.manifest.role)

    @property
    def node(self) -> NodeSettings:
        if self.manifest.node is None:
            raise _damaged(self.path, f"'node' in {MANIFEST_FILE} is missing")
        return self.manifest.node

    def require_own_certificate(self) -> None:
        """For a relay, which has nobody to tell it. A relay checks the others."""
        holder = identify(self.keys.certificate).dns_name
        if holder != self.dns_name:
            raise _damaged(self.path, f"its certificate is for {holder}, not {self.dns_name}")

    def require_task(self, digest: str) -> None:
        if digest and self.node.task_digest not in ("", digest):
            raise ConfigError(
                f"the bundle {self.path} has another task or seed than the fleet's run. Copy it "
                "again from where `beer init` last wrote it, or `beer apply` if it is newer."
            )

    def task(self) -> TaskSource:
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
        try:
            return json_format.Parse(
                read_bytes(self.path / PLAN_FILE).decode("utf-8-sig"), pb.Plan()
            )
        except (json_format.ParseError, UnicodeDecodeError):
            raise _damaged(self.path, f"{PLAN_FILE} is damaged") from None

    def default_state(self) -> Path:
        return user_state_path("beer-flwr") / self.manifest.fleet / self.dns_name


def code_digest(content: bytes) -> str:
    """A copy by way of Windows or git may have other line ends, and is still the same code."""
    lines = content.removeprefix(codecs.BOM_UTF8).splitlines()
    return hashlib.sha256(b"\n".join(lines)).hexdigest()


def _damaged(path: Path, fault: str) -> ConfigError:
    return ConfigError(f"the bundle {path} is unusable: {fault}. Copy it again, whole.")
