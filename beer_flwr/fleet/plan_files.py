"""Plans on disk: the admin's, which it signs as it sends them, and signed ones."""

import json
from pathlib import Path

from google.protobuf import json_format

from beer_flwr.fleet.storage import damaged, read_text, read_versioned
from beer_flwr.wire import beer_pb2 as pb

SIGNED_FORMAT = 1


def plan_json(plan: pb.Plan) -> bytes:
    text = json_format.MessageToJson(plan, preserving_proto_field_name=True, sort_keys=True)
    return f"{text}\n".encode()


def read_plan(path: Path) -> pb.Plan:
    try:
        return json_format.Parse(read_text(path), pb.Plan())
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
