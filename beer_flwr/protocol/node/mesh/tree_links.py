"""A node's links in the tree of aggregators: deltas and sums go up, and receipts come down.

A child sends one input at a time, and keeps it until the receipt. Without one it sends the input
again, to whichever parent it has by then. So each is summed once, and `G` stays the sum of the
nodes' estimates.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from beer_flwr.core.layout import Payload
from beer_flwr.core.random import Seeds
from beer_flwr.core.step.aggregation import Aggregator, Input
from beer_flwr.core.step.clipping import FEWEST_TO_JUDGE
from beer_flwr.core.step.guard import CLIPPED_NEWS
from beer_flwr.core.step.mesh import Member, Sum
from beer_flwr.core.step.state import NOT_FINITE, Delta
from beer_flwr.errors import DivergedError, PayloadError
from beer_flwr.protocol.node.channel import Channel
from beer_flwr.protocol.node.exchange import LocalState
from beer_flwr.protocol.node.mesh.journal import Journal
from beer_flwr.protocol.node.mesh.summing import Summing
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel, decode_delta, decode_sum, encode_delta, encode_sum

log = logging.getLogger(__name__)


class TreeLink(Channel):
    """The link to the node's parent, or to one of its children."""

    def __init__(self, entry: pb.Neighbour) -> None:
        super().__init__(entry)
        self.is_parent = entry.kin == entry.KIN_PARENT
        self.aggregates = entry.aggregates
        self.has_synced = False  # Nothing goes up until the parent's Sync has come.


@dataclass(frozen=True, eq=False)
class _Unreceipted:
    """An input on its way up. Only the first in the queue has been sent."""

    serial: int
    input: Input
    slow: bool = False


class TreeLinks:
    """Sends the node's inputs up. While it aggregates, it also takes its children's."""

    def __init__(self, local: LocalState, member: Member, journal: Journal, seed: Seeds) -> None:
        self.links: dict[int, TreeLink] = {}
        self.summing: Summing | None = None  # While the node aggregates.
        self.delta_round = 0  # The round that its last delta has gone into.
        self.sum_round = 0  # Likewise for its last sum.
        self._local, self._member, self._journal, self._seed = local, member, journal, seed
        self._upward: deque[_Unreceipted] = deque()
        self._serial = 0
        self._named: set[str] = set()  # The children that its log has called clipped.

    @property
    def parent(self) -> TreeLink | None:
        return next((link for link in self.links.values() if link.is_parent), None)

    @property
    def is_delta_pending(self) -> bool:
        own = self.summing and self.summing.children[self._local.name].held
        return bool(own) or any(isinstance(each.input, Delta) for each in self._upward)

    @property
    def is_sum_pending(self) -> bool:
        return bool(self._upward)

    def follow(self, old_view: pb.View) -> None:
        """Takes up the links and the role that the node's view gives it."""
        view, old, name = self._local.view, self.links, self._local.name
        entries = sorted(view.neighbours, key=lambda entry: entry.name)
        self.links = {entry.link: old.get(entry.link) or TreeLink(entry) for entry in entries}
        if view.era != old_view.era and self._upward and isinstance(self._upward[-1].input, Delta):
            self._journal.expect_receipt(view.era, self._upward[-1].input.round)
        if self.summing and not view.aggregates:
            self._stop_summing(self.summing)
        if view.aggregates and not self.summing:
            common = self._member.common
            self.summing = Summing(Aggregator(common.recipe, common.layout, self._seed))
            self.summing.admit(name, 0)
        if not (summing := self.summing):
            return
        summing.present = {name}
        for entry in (each for each in entries if not self.links[each.link].is_parent):
            link = self.links[entry.link]
            summing.present.add(entry.name)
            if entry.link not in old or entry.name not in summing.children:
                summing.admit(entry.name, entry.session)
            if link.aggregates != entry.aggregates:
                link.aggregates = entry.aggregates
                self._sync(link)
        aggregating = {link.peer for link in self.links.values() if link.aggregates}
        for peer, child in summing.children.items():
            if isinstance(child.held, Sum) and peer not in aggregating:
                child.held, child.serial = None, 0  # The child takes it back.
        while view.HasField("leading") and self._upward:
            self._keep(self._upward.popleft(), summing)

    def greet(self, links: Iterable[int], *, repair: bool) -> None:
        for link in map(self.links.__getitem__, sorted(links)):
            self._sync(link, ask=repair or link.is_parent)

    def receive(self, link: TreeLink, parcel: Parcel) -> None:
        header = parcel.header
        match header.WhichOneof("kind"), link.is_parent:
            case "sync", True:
                link.has_synced = True
                if self._upward and self._upward[0].serial != header.sync.holds:
                    self._send_first()
            case "sync", False if header.sync.evaluating_seconds:
                self.announce_evaluation(link.peer, header.sync.evaluating_seconds)
            case "sync", False if header.sync.ask:
                self._sync(link)
            case "receipt", True if (
                self._upward and self._upward[0].serial == header.receipt.serial
            ):
                link.progressed()
                self._settle(self._upward.popleft().input, header.receipt)
                self._send_first()
            case "delta", False:
                self._hold(link, header.delta.serial, decode_delta(parcel), slow=header.delta.slow)
            case "sum", False if link.aggregates:
                self._hold(link, header.sum.serial, decode_sum(parcel), slow=False)

    def publish(self, delta: Delta, *, slow: bool) -> None:
        """Hands the node's own delta to its aggregator, which may be the node itself."""
        if self.summing:
            self.summing.hold(self._local.name, 0, delta, slow=slow)
        else:
            self.send_up(delta, slow=slow)

    def announce_evaluation(self, name: str, seconds: int) -> None:
        """Has all aggregators from here up wait longer for the node itself, or for that child."""
        if self.summing:
            self.summing.children[name].evaluating_seconds = seconds
        if self.parent:
            self._send(Parcel.of(pb.Header(sync=pb.Sync(evaluating_seconds=seconds))), self.parent)

    def send_up(self, input_: Input, *, slow: bool = False) -> None:
        """Queues a delta or a sum for the parent, and keeps it until the receipt."""
        self._serial += 1
        self._upward.append(_Unreceipted(self._serial, input_, slow))
        if isinstance(input_, Delta):
            self._journal.expect_receipt(self._local.view.era, input_.round, input_.q)
        if len(self._upward) == 1:
            self._send_first()

    def sum(self, round_: int, pass_on: Callable[[Sum], None], *, fades: bool) -> None:
        """Makes the round's sum and sends its receipts, unless a child's input is invalid."""
        summing, own = self.summing, self._local.name
        assert summing
        inputs, summing.aggregator.has_parent = summing.inputs(), bool(self.parent)
        if len(inputs) < FEWEST_TO_JUDGE:
            summing.aggregator.typical = self._member.common.typical
        try:
            total, kept = summing.sum(round_, fades=fades)
        except PayloadError as error:
            if (name := [*inputs][error.index]) == own:
                raise DivergedError(NOT_FINITE) from None
            summing.children[name].held = None
            for link in self._links_to([name]):
                link.accuse(error)
            return
        for name, each in inputs.items():
            if name != own:
                self._journal.add(_payloads(each), -kept[name])
        self._journal.add(total.payloads, 1)
        if own in inputs:
            self._settle(inputs[own], summing.children[own].receipt, journaled=False)
        self._name_clipped([name for name, share in kept.items() if share < 1 and name != own])
        self.sum_round = round_
        pass_on(total)
        self.send_receipts(inputs)

    def send_receipts(self, names: Iterable[str]) -> None:
        assert self.summing
        for link in self._links_to(names):
            self._send(Parcel.of(pb.Header(receipt=self.summing.children[link.peer].receipt)), link)

    def take_back(self, total: Sum) -> None:
        """Returns a sum that has not got into the log to this aggregator's backlog."""
        assert self.summing
        self.summing.aggregator.take_back(total)
        self._journal.add(total.payloads, -1)

    def begin_term(self, round_: int) -> None:
        """Stops waiting for rounds after this one, which the last leader may never have written."""
        self.delta_round = self.sum_round = 0
        if self.summing:
            self.summing.begin_term(round_, self._local.name)

    def drop_pending(self) -> None:
        """Forgets all that waits to be summed, since all estimates begin from zero."""
        self._upward.clear()
        if self.summing:
            self.summing.aggregator.E = self.summing.children[self._local.name].held = None

    def _hold(self, link: TreeLink, serial: int, input_: Input, *, slow: bool) -> None:
        """Keeps a child's new input for the next sum, and answers a repeat with its receipt."""
        if not self.summing:
            return
        child = self.summing.children[link.peer]
        if serial == child.serial and child.receipt:
            self.send_receipts([link.peer])
        elif serial > child.serial:
            link.progressed()
            self.summing.hold(link.peer, serial, input_, slow=slow)

    def _settle(self, input_: Input, receipt: pb.Receipt | None, *, journaled: bool = True) -> None:
        """Acts on an input's receipt. A delta that never left the node is not `journaled`."""
        assert receipt
        if isinstance(input_, Sum):
            self.sum_round = receipt.round
            return
        kept = receipt.kept if receipt.HasField("kept") else 1.0
        if not 0 <= kept <= 1:
            raise PayloadError(f"a receipt that keeps {kept} of a delta")
        self._member.settle(input_, kept)
        if journaled:
            self._journal.settle(input_.q, kept)
        self._local.note(self._member.standing_after(kept))
        self.delta_round = receipt.round

    def _keep(self, pending: _Unreceipted, summing: Summing) -> None:
        """Takes back an input that was on its way up, since it will get no receipt."""
        if isinstance(pending.input, Sum):
            self.take_back(pending.input)
        else:
            self._journal.settle(pending.input.q, 0)
            summing.hold(self._local.name, 0, pending.input, slow=pending.slow)

    def _stop_summing(self, summing: Summing) -> None:
        """Gives up the role. The children send their inputs to their next parent."""
        for pending in [each for each in self._upward if isinstance(each.input, Sum)]:
            self._upward.remove(pending)
            self._keep(pending, summing)
        if (backlog := summing.aggregator.E) is not None:
            self._member.take_over(backlog)
        self.summing, own = None, summing.children[self._local.name]
        del self._local.health.clipped_members[:]
        if own.held:
            self.send_up(own.held, slow=own.is_slow)

    def _send_first(self) -> None:
        parent = self.parent
        if not (parent and parent.has_synced and self._upward):
            return
        first = self._upward[0]
        if isinstance(first.input, Sum):
            parcel = encode_sum(first.input, first.serial)
        else:
            parcel = encode_delta(first.input)
            parcel.header.delta.serial, parcel.header.delta.slow = first.serial, first.slow
        self._send(parcel, parent)

    def _sync(self, link: TreeLink, *, ask: bool = False) -> None:
        child = None if link.is_parent or not self.summing else self.summing.children[link.peer]
        holds = child.serial if child and child.held else 0
        self._send(Parcel.of(pb.Header(sync=pb.Sync(ask=ask, holds=holds))), link)

    def _name_clipped(self, names: list[str]) -> None:
        self._local.health.clipped_members[:] = names
        for name in sorted(set(names) - self._named):
            log.warning("%s %s", name, CLIPPED_NEWS)
            self._named.add(name)

    def _links_to(self, names: Iterable[str]) -> list[TreeLink]:
        wanted = set(names)
        return [link for link in self.links.values() if link.peer in wanted and not link.is_parent]

    def _send(self, parcel: Parcel, link: TreeLink) -> None:
        self._local.outbox.put(parcel, [link.id])


def _payloads(input_: Input) -> tuple[Payload, ...]:
    return input_.payloads if isinstance(input_, Sum) else (input_.q,)
