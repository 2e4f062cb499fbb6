"""What the hub and a wrapped app say to each other, as records in Flower's messages."""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal, Self

from flwr.app import Array, ArrayRecord, RecordDict
from google.protobuf.message import DecodeError
from pydantic import BaseModel, ValidationError

from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import PayloadError
from beer_flwr.flower.app import Request
from beer_flwr.flower.arrays import Schema
from beer_flwr.flower.grid.coding import head_of, make_head
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel, Sizes, decode_whole

QUERY = "query.beer"
HEAD, _ARRAYS = "beer.head", "beer.arrays"
OWN = "beer.own"  # among the arrays of a response: the node's own parcel


class Head(BaseModel):
    """Our fields in a message. Beside them travel our arrays, and the app's config or metrics."""

    def write(
        self, arrays: Mapping[str, Array] | None = None, records: RecordDict | None = None
    ) -> RecordDict:
        head = make_head(json=self.model_dump_json(exclude_defaults=True))
        return RecordDict({**(records or {}), HEAD: head, _ARRAYS: ArrayRecord(dict(arrays or {}))})

    @classmethod
    def read(cls, content: RecordDict) -> tuple[Self, ArrayRecord, RecordDict]:
        records = RecordDict(dict(content))
        try:
            head = cls.model_validate_json(head_of(records, HEAD)["json"])
            return head, records.array_records.pop(_ARRAYS), records
        except (KeyError, ValidationError):
            raise PayloadError("a message that cannot be read") from None


class Instruction(Head):
    """Asks a node for its partition, to take a step, to evaluate, or to hand in its model.

    The arrays of a node's first step are the `model`. Those under a neighbour's name are its last
    delta, or a snapshot for a new link, unless both ends begin with one model. An evaluation is of
    the model that comes with it, or else of the node's own.
    """

    kind: Literal["hello", "step", "evaluate", "collect"]
    session: str = ""
    serial: int = 0
    after: int | None = None  # the `stamp` of the state that the node must be in
    keys: tuple[str, str] = ("", "")  # of the app's ArrayRecord, and of its count of examples
    mix: bool = False  # whether the neighbours' deltas of the last round come with it
    links: dict[str, float] = {}  # each neighbour's weight
    recipe: Recipe | None = None  # None if it is that of the node's last step
    model: tuple[Schema, int, int] | None = None  # with the node's position, and the model's round
    withheld: list[str] = []  # the arrays that the app leaves out of its replies

    def around(
        self, request: Request, arrays: Mapping[str, Array] | None
    ) -> tuple[str, RecordDict]:
        """The type and content of a message with this instruction and the strategy's request."""
        self.keys = request.arrays_key, request.weighted_by
        return request.message_type, self.write(arrays, request.records)


class Response(Head):
    """A node's reply to an Instruction. Only a `missing` one is worth asking for again."""

    failure: Literal["missing", "lost", "diverged", "unusable"] | None = None
    reason: str = ""
    partition: int | None = None
    partitions: int | None = None
    withheld: list[str] = []


def stamp(serial: int, delta: Parcel) -> int:
    """A checksum of a node's state after a step. A call that timed out may replace that state."""
    return zlib.crc32(delta.parts[0].data, delta.header.delta.checksum ^ serial)


def pack(parcel: Parcel) -> Array:
    data = parcel.whole().SerializeToString()
    return Array("uint8", (len(data),), "beer.parcel", data)


def unpack(array: Array | None, sizes: Sizes, kind: str) -> Parcel:
    whole = pb.Whole()
    with suppress(DecodeError):
        whole = pb.Whole.FromString(array.data if array else b"")
    if whole.header.WhichOneof("kind") != kind:
        raise PayloadError(f"no {kind} that can be read")
    return decode_whole(whole, sizes)
