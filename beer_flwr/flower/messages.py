"""What BeerStrategy and a wrapped app say to each other, as records in Flower's messages."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from google.protobuf.message import DecodeError
from pydantic import Field, TypeAdapter, ValidationError

from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import PayloadError
from beer_flwr.flower.app import without
from beer_flwr.flower.arrays import Schema
from beer_flwr.flower.server_step import ServerStep
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel, Sizes, decode_whole

FORMAT = 2
QUERY = "query.beer"
OWN = "beer.own"  # a node's own parcel: in its answer, or among the senders of a round

_HEAD, _ARRAYS = "beer.head", "beer.arrays"


@dataclass(frozen=True)
class Hello:
    """Asks a node which partition it holds."""

    kind: Literal["hello"] = "hello"


@dataclass(frozen=True)
class Keys:
    arrays: str
    weighted_by: str


@dataclass(frozen=True)
class Stamp:
    """Names a node's state: the last order that it carried out, and what it had published then.

    In a simulation, a call that timed out may end later and put another state in its place.
    """

    serial: int
    checksum: int | None = None

    @classmethod
    def of(cls, serial: int, delta: Parcel) -> "Stamp":
        return cls(serial, zlib.crc32(delta.parts[0].data, delta.header.delta.checksum))


@dataclass(frozen=True)
class Join:
    """Comes with the model. The node trains on it, and keeps the result for its first Step.

    Here and in a Step, a node that is given no `keys` rests in that round.
    """

    session: str
    serial: int
    schema: Schema
    seat: int
    keys: Keys | None
    step: ServerStep | None
    kept: list[str]
    kind: Literal["join"] = "join"


@dataclass(frozen=True)
class Step:
    """Has the node train and publish. `mix` is as in Evaluate, unless that has been answered.

    A link that is new comes with a snapshot, except between two nodes that have just joined with
    one model. On the mesh there are no links, and `restart` says that there are new members.
    """

    session: str
    serial: int
    round: int
    after: Stamp
    recipe: Recipe | None  # None if it is that of the node's last Step
    mix: list[str] | None
    links: dict[str, float]
    restart: bool
    keys: Keys | None
    kind: Literal["step"] = "step"


@dataclass(frozen=True)
class Evaluate:
    """Of the model that comes with it, or else of the node's own, once that is mixed.

    `mix` names the senders of the round's deltas, which come with it, in the order of their sum.
    """

    keys: Keys
    after: Stamp
    mix: list[str] | None = None
    kind: Literal["evaluate"] = "evaluate"


@dataclass(frozen=True)
class Collect:
    """Asks for the integer arrays, and on a graph for the model as in closing."""

    after: Stamp
    kind: Literal["collect"] = "collect"


@dataclass(frozen=True)
class Answer:
    """`failure` is one that asking again would not mend, and `reason` tells it."""

    failure: Literal["lost", "diverged", "unusable"] | None = None
    reason: str = ""
    partition: int | None = None
    partitions: int | None = None
    noisy: bool = False  # its first update is mostly noise
    kept: list[str] | None = None  # the arrays that the app leaves out, when that has changed


Order = Hello | Join | Step | Evaluate | Collect

ORDER: TypeAdapter[Order] = TypeAdapter(Annotated[Order, Field(discriminator="kind")])
ANSWER = TypeAdapter(Answer)


def is_beer(content: RecordDict) -> bool:
    return _HEAD in content.config_records and "beer-format" in content.config_records[_HEAD]


def write(
    head: Order | Answer,
    arrays: Mapping[str, Array] | None = None,
    records: RecordDict | None = None,
) -> RecordDict:
    """`records` are the app's own: its config on the way out, its metrics on the way back."""
    if isinstance(head, Answer):
        text = ANSWER.dump_json(head, exclude_defaults=True)
    else:
        text = ORDER.dump_json(head)
    content = RecordDict({**(records or {})})
    content[_HEAD] = ConfigRecord({"beer-format": FORMAT, "head": text.decode()})
    if arrays:
        content[_ARRAYS] = ArrayRecord(dict(arrays))
    return content


@dataclass(frozen=True)
class Body:
    arrays: ArrayRecord
    records: RecordDict


def read_order(content: RecordDict) -> tuple[Order, Body]:
    return ORDER.validate_json(_head(content)), _body(content)


def read_answer(content: RecordDict) -> tuple[Answer, Body]:
    try:
        return ANSWER.validate_json(_head(content)), _body(content)
    except ValidationError:
        raise PayloadError("an answer that cannot be read") from None


def _head(content: RecordDict) -> str:
    if not is_beer(content) or content.config_records[_HEAD]["beer-format"] != FORMAT:
        raise PayloadError(
            "a message in another format. Install one version of beer-flwr on every machine"
        )
    return str(content.config_records[_HEAD].get("head"))


def _body(content: RecordDict) -> Body:
    arrays = content.array_records.get(_ARRAYS, ArrayRecord())
    return Body(arrays, without(content, _HEAD, _ARRAYS))


def pack(parcel: Parcel) -> Array:
    data = parcel.whole().SerializeToString()
    return Array("uint8", (len(data),), "beer.parcel", data)


def unpack(array: Array | None, sizes: Sizes, kind: str) -> Parcel:
    try:
        whole = pb.Whole.FromString(array.data if array else b"")
    except DecodeError:
        raise PayloadError("a parcel that cannot be read") from None
    if whole.header.WhichOneof("kind") != kind:
        raise PayloadError(f"no {kind}")
    return decode_whole(whole, sizes)
