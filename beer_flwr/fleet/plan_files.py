"""Plans on disk: the admin's, which it signs as it sends them, signed ones, and their lineage.

A lineage lists the plans that one copy of the admin bundle has written, by short hashes. A revision
cannot tell two copies apart, since an old one outranks the fleet after a few `beer init`.
"""

import hashlib
import json
from collections.abc import Iterable
from copy import copy
from pathlib import Path

from google.protobuf import json_format
from pydantic import TypeAdapter

from beer_flwr.fleet.storage import checked_json, stored_json
from beer_flwr.wire import beer_pb2 as pb

FORMAT = 2
LINEAGE_FORMAT = 2
SIGNED_FORMAT = 1  # Its signature shows any damage.


def plan_json(plan: pb.Plan) -> bytes:
    document = json_format.MessageToDict(plan, preserving_proto_field_name=True)
    document["roster"] = dict(sorted(plan.roster.items()))  # Protobuf keeps a map in no order.
    return checked_json({"format": FORMAT, **document})


def read_plan(path: Path) -> pb.Plan:
    with stored_json(path, FORMAT, checked_from=2, unversioned=1) as document:
        document.pop("format", None)
        return json_format.ParseDict(document, pb.Plan())


def signed_json(signed: pb.SignedPlan) -> bytes:
    document = {"format": SIGNED_FORMAT, "signed": json_format.MessageToDict(signed)}
    return f"{json.dumps(document)}\n".encode()


def read_signed(path: Path) -> pb.SignedPlan:
    with stored_json(path, SIGNED_FORMAT) as document:
        return json_format.ParseDict(document["signed"], pb.SignedPlan())


def plan_hash(plan: pb.Plan) -> str:
    """The hash that stands for a plan in a lineage."""
    rest = copy(plan)
    rest.ClearField("roster")
    roster = json.dumps(sorted(plan.roster.items())).encode()
    return hashlib.sha256(rest.SerializeToString() + roster).hexdigest()[:16]


def lineage_json(hashes: Iterable[str], *added: pb.Plan) -> bytes:
    plans = dict.fromkeys([*hashes, *map(plan_hash, added)])
    return checked_json({"format": LINEAGE_FORMAT, "plans": [*plans]})


def read_lineage(path: Path) -> list[str]:
    with stored_json(path, LINEAGE_FORMAT, checked_from=2) as document:
        return TypeAdapter(list[str]).validate_python(document["plans"])
