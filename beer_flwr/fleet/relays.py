"""Which relay each address of a fleet file is, and where to look for a relay."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import count

from beer_flwr.protocol.identity import server_names
from beer_flwr.wire import beer_pb2 as pb

_EARLIER_ADDRESSES = 2


@dataclass(frozen=True)
class Target:
    """One address at which to try a relay."""

    name: str
    address: str
    server_name: str  # that its certificate must have


def name_relays(addresses: Sequence[str], old: Sequence[pb.RelayAddress]) -> list[pb.RelayAddress]:
    """Gives each address its relay. A known address keeps the one it had. A new address takes
    one whose address has gone, which has then moved, or else a new name."""
    stayed = {relay.address: relay for relay in old if relay.address in addresses}
    moved = (relay for relay in old if relay.address not in stayed)
    numbers = count(max((number_of(relay.name) + 1 for relay in old), default=0))
    relays = []
    for address in addresses:
        known = stayed.get(address) or next(moved, None)
        relay = copy(known) if known else pb.RelayAddress(name=f"relay-{next(numbers)}")
        earlier = [each for each in (relay.address, *relay.earlier_addresses) if each != address]
        relay.earlier_addresses[:] = [*filter(None, earlier)][:_EARLIER_ADDRESSES]
        relay.address = address
        relays.append(relay)
    return relays


def number_of(relay: str) -> int:
    """The number in a relay's name, such as 2 for relay-2."""
    return int(relay.rpartition("-")[2])


def targets(relay: pb.RelayAddress) -> Iterator[Target]:
    """A relay's present address, and then its earlier ones."""
    for address in (relay.address, *relay.earlier_addresses):
        yield Target(relay.name, address, server_names(relay)[-1])


def dial_order(
    relays: Sequence[pb.RelayAddress], own: Sequence[pb.RelayAddress] = ()
) -> list[Target]:
    """The addresses to try in order: the relays' present ones, and then those that they have left.

    `own` is a bundle's list. An address that only it has may be this machine's way to that relay.
    """
    present, earlier = [], []
    for relay in relays:
        now, *before = targets(relay)
        known = {each.address for each in (now, *before)}
        local = [each.address for each in own if each.name == relay.name]
        present += [Target(now.name, each, now.server_name) for each in local if each not in known]
        present.append(now)
        earlier += before
    return present + earlier
