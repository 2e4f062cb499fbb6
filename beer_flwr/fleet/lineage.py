"""The plans that one copy of the admin bundle has written.

A revision cannot tell two copies apart: an old one outranks the fleet after a few `beer init`.
"""

import hashlib
import json
from copy import copy
from pathlib import Path

from beer_flwr.fleet.storage import checked_json, damaged, read_versioned
from beer_flwr.wire import beer_pb2 as pb

FORMAT = 2


class Lineage:
    def __init__(self, *plans: pb.Plan) -> None:
        self._marks: list[str] = []
        self.add(*plans)

    @classmethod
    def read(cls, path: Path) -> "Lineage":
        lineage, marks = cls(), read_versioned(path, FORMAT, checked_from=2).get("plans")
        if not isinstance(marks, list):
            raise damaged(path)
        lineage._marks = marks
        return lineage

    def __contains__(self, plan: pb.Plan) -> bool:
        return _mark(plan) in self._marks

    def add(self, *plans: pb.Plan) -> None:
        for plan in plans:
            if plan.run and (mark := _mark(plan)) not in self._marks:
                self._marks.append(mark)

    def json(self) -> bytes:
        return checked_json({"format": FORMAT, "plans": self._marks})


def _mark(plan: pb.Plan) -> str:
    rest = copy(plan)
    rest.ClearField("roster")  # protobuf keeps a map in no fixed order
    roster = json.dumps(sorted(plan.roster.items())).encode()
    return hashlib.sha256(rest.SerializeToString() + roster).hexdigest()[:16]
