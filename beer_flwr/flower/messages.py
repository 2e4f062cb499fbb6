"""What BeerStrategy and a wrapped app say to each other, as records in Flower's messages."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from google.protobuf.message import DecodeError
from pydantic import Field, TypeAdapter, ValidationError

from beer_flwr.core.recipe import Recipe
from beer_flwr.errors import PayloadError
from beer_flwr.flower.app import without
from beer_flwr.flower.arrays import Schema
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel, Sizes

FORMAT = 1
QUERY = "query.beer"
OWN = "own"  # the name of the parcel in an answer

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
    """Names a node's state: the last order that it carried out, and its public copies then.

    In a simulation, a call that timed out may end later and put another state in its place.
    """

    serial: int
    checksum: int | None = None


@dataclass(frozen=True)
class Join:
    """Comes with the model. The node trains on it, and keeps the result for its first Step."""

    session: str
    serial: int
    schema: Schema
    seat: int
    keys: Keys
    kind: Literal["join"] = "join"


@dataclass(frozen=True)
class Step:
    """Comes with a parcel from each neighbour: a delta, or a snapshot that opens the link.

    A link without a parcel opens between two nodes that have just joined with one model.
    """

    session: str
    serial: int
    round: int
    after: Stamp
    recipe: Recipe
    weight: float
    links: dict[str, float]
    keys: Keys
    kind: Literal["step"] = "step"


@dataclass(frozen=True)
class Evaluate:
    """Of the model that comes with it, or else of the node's own."""

    keys: Keys
    kind: Literal["evaluate"] = "evaluate"


@dataclass(frozen=True)
class Collect:
    after: Stamp
    kind: Literal["collect"] = "collect"


@dataclass(frozen=True)
class Answer:
    """`failure` is one that asking again would not mend, and `reason` tells it."""

    failure: Literal["lost", "diverged", "unusable"] | None = None
    reason: str = ""
    partition: int | None = None
    partitions: int | None = None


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
    """Deflated, so that the zeros of arrays which the app never changes cost next to nothing."""
    body = zlib.compress(b"".join(part.data for part in parcel.parts), level=1)
    data = pb.Chunk(header=parcel.header, data=body).SerializeToString()
    return Array("uint8", (len(data),), "beer.parcel", data)


def unpack(array: Array, sizes: Sizes) -> Parcel:
    try:
        chunk = pb.Chunk.FromString(array.data)
        sizes.check(chunk.header)
        total = sum(chunk.header.sizes)
        body = bytearray(zlib.decompressobj().decompress(chunk.data, total + 1))
    except (DecodeError, zlib.error):
        raise PayloadError("a parcel that cannot be read") from None
    if len(body) != total:
        raise PayloadError("a parcel whose length is not the one in its header")
    ends = np.cumsum(list(chunk.header.sizes), dtype=np.intp)
    return Parcel(chunk.header, np.split(np.frombuffer(body, np.uint8), ends[:-1]))
