"""The plans that one copy of the admin bundle has written.

A revision cannot tell two copies apart: an old one outranks the fleet after a few `beer init`.
"""

import hashlib
import json
from collections.abc import Iterable
from copy import copy
from pathlib import Path
from typing import Self

from beer_flwr.fleet.storage import checked_json, damaged, read_versioned
from beer_flwr.wire import beer_pb2 as pb

FORMAT = 2


class Lineage:
    """A set of plans, of which it keeps only short hashes."""

    def __init__(self, marks: Iterable[str] = ()) -> None:
        self._marks = dict.fromkeys(marks)

    @classmethod
    def read(cls, path: Path) -> "Lineage":
        if not isinstance(marks := read_versioned(path, FORMAT, checked_from=2).get("plans"), list):
            raise damaged(path)
        return cls(map(str, marks))

    def __contains__(self, plan: pb.Plan) -> bool:
        return _mark(plan) in self._marks

    def add(self, *plans: pb.Plan) -> Self:
        self._marks |= dict.fromkeys(_mark(plan) for plan in plans if plan.run)
        return self

    def json(self) -> bytes:
        return checked_json({"format": FORMAT, "plans": [*self._marks]})


def _mark(plan: pb.Plan) -> str:
    rest = copy(plan)
    rest.ClearField("roster")  # protobuf keeps a map in no fixed order
    roster = json.dumps(sorted(plan.roster.items())).encode()
    return hashlib.sha256(rest.SerializeToString() + roster).hexdigest()[:16]
