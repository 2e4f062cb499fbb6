"""A relay's state on disk: the newest plan, and the membership that the coordinator announced."""

import logging
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from beer_flwr.errors import ConfigError
from beer_flwr.fleet.bundle import EARLIER_PLAN_FILE, Bundle
from beer_flwr.fleet.certificates import public_key
from beer_flwr.fleet.storage import checked_json, stored_json, write_atomically
from beer_flwr.protocol.charter import open_plan
from beer_flwr.protocol.identity import coordinator_of
from beer_flwr.protocol.plans import is_under_way
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import last_round

log = logging.getLogger(__name__)

FORMAT = 3


class RelayStore:
    """Reads and writes relay.json, which belongs to one relay of one fleet."""

    def __init__(self, folder: Path, bundle: Bundle) -> None:
        self.path = folder / "relay.json"
        self._bundle = bundle
        self._owner = f"{bundle.name} of fleet {bundle.manifest.fleet}"

    def earlier_plan(self) -> pb.SignedPlan | None:
        """The plan of the run that the bundle's plan would replace, if the relay has no state."""
        if self.path.exists() or not (self._bundle.path / EARLIER_PLAN_FILE).exists():
            return None
        return self._bundle.signed_plan(EARLIER_PLAN_FILE)[0]

    def load(self) -> pb.RelayState:
        """The stored state, with the bundle's plan if that is newer and undoes nothing."""
        state = self._read() if self.path.exists() else pb.RelayState()
        signed, plan = self._bundle.signed_plan()
        is_newer = plan.revision > state.plan.revision
        harm = is_newer and state.plan.run and self._harm_of(plan, state)
        if is_newer and not harm:
            state.signed.CopyFrom(signed)
            state.plan.CopyFrom(plan)
        elif not state.HasField("signed"):
            raise ConfigError(
                f"{self.path} has a plan from before plans were signed, which this bundle does "
                "not go on with. Run `beer init` with the fleet file and the admin bundle of that "
                "plan, and copy this one again."
            )
        elif harm:
            log.warning("the bundle's plan %d waits for `beer apply`: %s", plan.revision, harm)
        if state.membership.run != state.plan.run:
            state.ClearField("membership")
        return state

    def _read(self) -> pb.RelayState:
        with stored_json(self.path, FORMAT, checked_from=3) as document:
            if document.get("owner") != self._owner:
                raise ConfigError(
                    f"{self.path} is the state of {document.get('owner')}, "
                    f"not of {self._owner}. Use another --state."
                )
            if document["format"] == 1:
                return _upgraded(document["state"])
            document["state"].get("membership", {}).pop("handover", None)  # Of release 0.3.0.
            state = json_format.ParseDict(document["state"], pb.RelayState())
            state.plan.CopyFrom(open_plan(state.signed, public_key(self._bundle.authority)))
            return state

    def _harm_of(self, plan: pb.Plan, state: pb.RelayState) -> str:
        """Why the bundle's plan must wait, if so. A restart may do no more than `beer apply`."""
        old, membership = state.plan, state.membership
        # Only the coordinator can be sure that a run has not begun.
        may_lag = self._bundle.name != coordinator_of(old) and not membership.ended
        if plan.run != old.run and (is_under_way(membership) or may_lag):
            return f"it starts a new run, and run {old.run} has not ended."
        if state.HasField("signed") and not self._bundle.follows(old):
            return f"it comes from a copy of the admin bundle that lacks plan {old.revision}."
        return ""

    def save(self, state: pb.RelayState) -> None:
        kept = pb.RelayState(**{f.name: v for f, v in state.ListFields() if f.name != "plan"})
        content = json_format.MessageToDict(kept, preserving_proto_field_name=True)
        document = {"format": FORMAT, "owner": self._owner, "state": content}
        write_atomically(self.path, checked_json(document, indent=None))


def _upgraded(stored: dict[str, Any]) -> pb.RelayState:
    """Parses a state of release 0.1.0, which closed a run in many rounds and had no keys."""
    state = json_format.ParseDict(stored, pb.RelayState(), ignore_unknown_fields=True)
    if old_recipe := stored.get("membership", {}).get("recipe"):
        membership = state.membership
        membership.recipe.closes = "consensus_rounds" in old_recipe
        state.newest_checkpoint = min(state.newest_checkpoint, last_round(membership.recipe))
        if not membership.ended:
            del membership.members[:], membership.links[:]
    return state
