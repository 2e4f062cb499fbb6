"""A device's newest signed plan, which it keeps across restarts and finds its relays by."""

import logging
from pathlib import Path

from beer_flwr.errors import ConfigError, StorageError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.certificates import identify, public_key
from beer_flwr.fleet.plan_files import read_signed, signed_json
from beer_flwr.fleet.relays import Target, dial_order
from beer_flwr.fleet.storage import write_atomically
from beer_flwr.protocol.keyring import Keyring
from beer_flwr.protocol.node.trust import Trust

log = logging.getLogger(__name__)


class PlanStore:
    """Holds the node's `trust`, and stores the plan in it. A failure to load or store is logged."""

    def __init__(self, bundle: Bundle, state: Path | None) -> None:
        keyring = Keyring(bundle.keys.signer, bundle.keys.der)
        issued = identify(bundle.keys.certificate).issued
        self.trust = Trust(bundle.name, public_key(bundle.authority), keyring, issued)
        self._bundle = bundle
        self._path = state and state / f"plan-{bundle.manifest.fleet}.json"

    def load(self) -> None:
        try:
            if self._path and self._path.exists():
                self.trust.offer(read_signed(self._path))
        except ConfigError as error:
            log.warning("%s takes its plan from the relay: %s", self._bundle.name, error)

    def store(self) -> None:
        try:
            if self._path:
                write_atomically(self._path, signed_json(self.trust.signed), private=True)
        except StorageError as error:
            log.error("%s: %s A restart would forget the newest plan.", self._bundle.name, error)

    def relays(self) -> list[Target]:
        """The addresses to try, with those of the node's home relay first."""
        own, charter = self._bundle.relays, self.trust.charter
        if charter.revision <= self._bundle.manifest.revision:
            return dial_order(own, own)
        home = self._bundle.node.index % len(charter.relays)
        return dial_order([*charter.relays[home:], *charter.relays[:home]], own)
