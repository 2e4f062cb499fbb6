"""What a relay has proven to a node on one stream, and whether that bears out a view."""

from collections.abc import Mapping

from beer_flwr.conformance.script import Failure, require, show
from beer_flwr.errors import PayloadError
from beer_flwr.protocol.charter import open_charter, proven_entry, signer_of
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.signatures import PublicKey


class Proofs:
    def __init__(self) -> None:
        self.charter = pb.Charter()
        self._knows_its_links = False
        self._wrapping_keys: dict[tuple[str, int], bytes] = {}  # by name and session

    def take_plan(self, signed: pb.SignedPlan, authority: PublicKey) -> None:
        try:
            charter = open_charter(signed, authority)
        except PayloadError as error:
            raise Failure("a plan as the admin signed it", str(error), "U1") from None
        least = self.charter.revision
        require(charter.revision >= least, "U4", f"no plan before {least}", charter.revision)
        if charter.revision > least:
            self.charter, self._knows_its_links, self._wrapping_keys = charter, False, {}

    def take_introduction(self, introduction: pb.Introduction, own_name: str) -> None:
        try:
            entry = proven_entry(introduction.proof, self.charter)
            if entry.key or entry.fingerprint:
                signer_of(entry, introduction.credentials)
                key = introduction.credentials.wrapping_key
                self._wrapping_keys[entry.name, introduction.session] = key
            else:
                self._knows_its_links |= entry.name == own_name
        except PayloadError as error:
            raise Failure("an Introduction that the plan bears out", str(error), "U3") from None

    def require_for(self, view: pb.View, wrapping_keys: Mapping[int, bytes]) -> None:
        """`wrapping_keys` are the true ones, by session."""
        due = {"run": self.charter.run, "revision": self.charter.revision}
        seen = {"run": view.run, "revision": view.revision}
        require(seen == due, "U1", f"a View of the last plan sent, {show(due)}", seen)
        if view.neighbours and not self.charter.complete:
            expected = "an Introduction of the node's own neighbours"
            require(self._knows_its_links, "U3", expected, "a View without one")
        for entry in view.neighbours:
            key = self._wrapping_keys.get((entry.name, entry.session), b"")
            expected = f"an Introduction of the present process of {entry.name}"
            require(key == wrapping_keys.get(entry.session), "U3", expected, "a View without one")
