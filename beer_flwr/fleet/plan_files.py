"""Plans on disk: the admin's, which it signs as it sends them, and signed ones."""

import json
from pathlib import Path

from google.protobuf import json_format

from beer_flwr.fleet.storage import checked_json, damaged, read_versioned
from beer_flwr.wire import beer_pb2 as pb

FORMAT = 2
SIGNED_FORMAT = 1  # Its signature shows any damage.


def plan_json(plan: pb.Plan) -> bytes:
    document = json_format.MessageToDict(plan, preserving_proto_field_name=True)
    document["roster"] = dict(sorted(plan.roster.items()))  # Protobuf keeps a map in no order.
    return checked_json({"format": FORMAT, **document})


def read_plan(path: Path) -> pb.Plan:
    document = read_versioned(path, FORMAT, checked_from=2, unversioned=1)
    document.pop("format", None)
    try:
        return json_format.ParseDict(document, pb.Plan())
    except json_format.ParseError:
        raise damaged(path) from None


def signed_json(signed: pb.SignedPlan) -> bytes:
    document = {"format": SIGNED_FORMAT, "signed": json_format.MessageToDict(signed)}
    return f"{json.dumps(document)}\n".encode()


def read_signed(path: Path) -> pb.SignedPlan:
    document = read_versioned(path, SIGNED_FORMAT)
    try:
        return json_format.ParseDict(document["signed"], pb.SignedPlan())
    except (json_format.ParseError, KeyError):
        raise damaged(path) from None
