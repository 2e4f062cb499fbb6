"""What a node believes: the newest plan that the admin has signed, and not a relay's word."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

from beer_flwr.errors import PayloadError
from beer_flwr.protocol.charter import open_charter, proven_entry, signer_of
from beer_flwr.protocol.keyring import Keyring, Peer
from beer_flwr.protocol.log.entries import Term
from beer_flwr.protocol.log_keys import LogKeys
from beer_flwr.protocol.signed_settings import signed_recipe
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import printable
from beer_flwr.wire.signatures import PublicKey

log = logging.getLogger(__name__)

_LOGGED_REASONS = 20


class Trust:
    """Checks what a relay says against the plan. The caller should keep `signed` on disk."""

    def __init__(self, name: str, authority: PublicKey, keyring: Keyring, issued: int = 0) -> None:
        """`issued` is the revision of the node's certificate. No earlier plan has this node."""
        self.keyring = keyring
        self.signed, self.charter = pb.SignedPlan(), pb.Charter()
        self.rejected, self.rejection = 0, ""
        self.authority, self._name, self._issued = authority, name, issued
        self.log_keys: LogKeys | None = None  # Of the newest plan that it has had them for.
        self._logged: set[str] = set()
        # Under the present charter:
        self.own_proof: pb.Proof | None = None  # It shows the node's key, and comes once it leads.
        self._recipe: pb.Recipe | None = None  # This one has been checked. Most views repeat it.
        self._planned: set[str] = set()  # The node's planned neighbours.
        self._introduced: dict[tuple[str, int], tuple[Peer, pb.Entry]] = {}  # By name and session.

    @property
    def salt(self) -> bytes:
        """The salt of the log's marks, which only a node on the mesh asks for."""
        assert self.log_keys
        return self.log_keys.salt

    def offer(self, signed: pb.SignedPlan) -> int:
        """Adopts a newer plan. Returns by how many revisions it is ahead, or behind."""
        with self._rejecting():
            charter = open_charter(signed, self.authority)
            if not self.charter.revision and charter.revision < self._issued:
                raise PayloadError(f"plan {charter.revision}, which is older than this node")
            ahead = charter.revision - self.charter.revision
            if ahead > 0:
                self.signed, self.charter = deepcopy(signed), charter
                self.own_proof, self._recipe, self._planned = None, None, set()
                self._introduced = {}
            elif ahead < 0:
                self.reject(f"plan {charter.revision}, though plan {self.charter.revision} exists")
            if ahead >= 0 and signed.log_key:
                keys = LogKeys.unwrap(signed.log_key, self.keyring.signer, self.authority, charter)
                self.log_keys = keys or self.log_keys
            return ahead
        return 0

    def introduce(self, introduction: pb.Introduction) -> None:
        with self._rejecting():
            entry = proven_entry(introduction.proof, self.charter)
            if entry.key and entry.name == self._name:
                self.own_proof = introduction.proof
            elif entry.key or entry.fingerprint:
                credentials = introduction.credentials
                peer = self.keyring.peer(credentials.wrapping_key, signer_of(entry, credentials))
                self._introduced[entry.name, introduction.session] = peer, entry
            elif entry.name == self._name:
                self._planned = set(entry.neighbours)

    def neighbours(self, view: pb.View) -> dict[str, Peer] | None:
        """The view's neighbours by name, or None if the plan does not allow that view."""
        with self._rejecting():
            charter = self.charter
            if not charter.revision or (view.run, view.revision) != (charter.run, charter.revision):
                raise PayloadError("a view under another plan than the newest")
            if view.HasField("recipe") and view.recipe != self._recipe:
                signed_recipe(view.recipe, charter)
                self._recipe = deepcopy(view.recipe)
            has_key = self.log_keys and self.log_keys.revision == charter.revision
            if view.recipe.mesh and view.incarnation and not (has_key or view.ended):
                raise PayloadError("a place on the mesh without the key to its log")
            return self._allowed_neighbours(view)
        return None

    def term(self, opening: pb.Opening) -> Term:
        """Checks an opening of the log. Raises PayloadError if the plans do not allow it."""
        assert self.log_keys
        return Term.check(opening, self.authority, self.charter.run, self.log_keys)

    def _allowed_neighbours(self, view: pb.View) -> dict[str, Peer]:
        """The view's neighbours by name. Raises PayloadError if the plan does not allow one."""
        peers: dict[str, Peer] = {}
        for each in view.neighbours:
            known = self._introduced.get((each.name, each.session))
            if not known or each.name in peers or each.name == self._name:
                raise PayloadError(f"the neighbour {each.name}, which the plan does not show")
            peers[each.name], entry = known
            sums = each.aggregates or (view.recipe.mesh and each.kin == each.KIN_PARENT)
            if sums and entry.may_not_aggregate:
                raise PayloadError(f"the aggregator {each.name}, which the plan does not allow")
        is_bridged = self.charter.bridge and not self._planned <= peers.keys()
        if not (self.charter.complete or is_bridged) and (others := peers.keys() - self._planned):
            raise PayloadError(f"a link to {min(others)}, which the plan does not allow")
        return peers

    def reject(self, what: object) -> None:
        self.rejected, self.rejection = self.rejected + 1, printable(str(what))
        if self.rejection not in self._logged and len(self._logged) < _LOGGED_REASONS:
            self._logged.add(self.rejection)
            log.warning("%s rejects what came from its relay: %s", self._name, self.rejection)

    @contextmanager
    def _rejecting(self) -> Iterator[None]:
        try:
            yield
        except PayloadError as error:
            self.reject(error)
