"""An aggregator's cases: the rules for its sums, receipts and entries, and the steps."""

from pathlib import Path

import numpy as np

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.client.checks import (
    decoded,
    require_bits,
    require_close,
    require_encoding,
)
from beer_flwr.conformance.client.mesh.neighbours import PlayedChild
from beer_flwr.conformance.client.mesh.steps import MemberScript
from beer_flwr.conformance.client.neighbour import PlayedNeighbour
from beer_flwr.conformance.client.recipes import NAME
from beer_flwr.conformance.script import Settings, require, require_equal, show, valid
from beer_flwr.core.compressors import make_codec
from beer_flwr.core.step.aggregation import Aggregator, Input
from beer_flwr.core.step.decision import Proposal
from beer_flwr.core.step.mesh import FADE, Common, Sum
from beer_flwr.fleet.certificates import public_key
from beer_flwr.protocol.log.entries import LogEntry, Term
from beer_flwr.protocol.log.snapshots import SnapshotReader, head_size
from beer_flwr.protocol.node.mesh.state import load_state, state_parts
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel, Sizes, decode_sum


class AggregatorWatch(MemberScript):
    total: Sum  # in the last round that it has written

    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        super().__init__(case, settings, folder)
        self.reference = Aggregator(self.mirror.recipe, self.layout, self.mirror.seed)
        self.backlog = np.zeros_like(self.mirror.model.x)  # its E, by the sums that it has sent
        self.withheld: list[LogEntry] | None = None  # entries that the relay has yet to send back
        self.snapshots: list[int] = []  # the tickets of those that it has written
        self.written: list[bytes] = []  # its entries

    @property
    def children(self) -> list[PlayedChild]:
        return [each for each in self.neighbours.values() if isinstance(each, PlayedChild)]

    def _on_parcel(self, parcel: Parcel, receivers: list[PlayedNeighbour]) -> None:
        header, [child, *_] = parcel.header, receivers
        if not isinstance(child, PlayedChild):
            super()._on_parcel(parcel, receivers)
        elif not header.HasField("sync"):
            require(header.HasField("receipt"), "I2", "only Syncs and receipts for a child", header)
            child.receipts[header.receipt.serial] = header.receipt

    def _on_input(self, parcel: Parcel) -> None:
        if self.view.aggregates:
            require(parcel.header.HasField("sum"), "I5", "a Sum from an aggregator", parcel.header)
            self._on_sum(decode_sum(parcel))
        else:
            super()._on_input(parcel)

    def _on_sum(self, seen: Sum) -> None:
        """The sum must be made of the subject's own delta and all that the children have sent."""
        mirror, round_ = self.mirror, self.mirror.round + 1
        what = f"the sum of round {round_}"
        absent = [child for child in self.children if child.summed == child.supplied]
        for child in absent:
            require(self.view.pace or child.is_slow, "I3", f"it to wait for {child.name}", what)
        own, given = mirror.publish(), [child for child in self.children if child not in absent]
        inputs: dict[str, Input] = {c.name: c.inputs[c.supplied] for c in given} | {NAME: own}
        inputs, fades = dict(sorted(inputs.items())), round_ <= self.view.leading.fade_until
        if len(inputs) < 3:
            self.reference.typical = mirror.common.typical
        due, kept = self.reference.sum(round_, inputs, sum(c.weight for c in absent), fades=fades)
        mirror.member.settle(own, kept[NAME])
        for child in given:
            child.summed, child.kept = child.supplied, kept[child.name]
            child.weight = self.reference.weight_of(inputs[child.name]) * bool(child.kept)

        numbers = [np.array([each.weight, each.fades], np.float32) for each in (seen, due)]
        require_close(numbers[0], numbers[1], None, f"the weight and `fades` of {what}")
        require_equal(seen.proposal, due.proposal, "I4", f"in {what},")
        require_close(seen.buffers, due.buffers, None, f"the buffers of {what}")
        recipe, S = mirror.recipe, np.zeros_like(self.backlog)
        codec = make_codec(recipe.sum_compressor or recipe.compressor, self.layout)
        for name, each in inputs.items():
            payloads = each.payloads if isinstance(each, Sum) else [each.q] * bool(each.q.size)
            codec.add_all(S, payloads, [kept[name]] * len(payloads))
        z = np.float32(recipe.sum_kappa or recipe.kappa) * self.backlog + S
        require_encoding(codec, seen.payloads, z, what, None)
        self.backlog += S - decoded(codec, seen.payloads, S, what)
        self.backlog *= np.float32(FADE if seen.fades else 1)

    def _on_log(self, frame: pb.LogFrame) -> None:
        kind = frame.WhichOneof("kind") or ""
        if kind not in ("entry", "snapshot") or not self.view.HasField("leading"):
            super()._on_log(frame)
            return
        chunk = getattr(frame, kind)
        if kind == "snapshot":
            self._send_log(pb.LogFrame(arrived=chunk.offset + len(chunk.data)))
        if body := self.call.pieces[kind].add(chunk):
            with valid(None, f"a valid {kind}"):
                getattr(self, f"_on_{kind}")(body)

    def _on_entry(self, data: bytes) -> None:
        writer, entry = self.writer, LogEntry.parse(data)
        if data in self.written:  # It sends one again that has not come back yet.
            return
        require(not self.withheld, "I7", "no entry before its last has come back", entry.message)
        expected = f"an entry that follows {show(writer.position)}"
        position = require(entry.after(writer.position), "I7", expected, entry.message)
        entry.require_signed(position, self.own.signer)
        require_equal(position.term, self.view.era, "I6", "the term")
        if opening := entry.opening:
            authority = public_key(self.fleet.authority.certificate)
            writer.term = Term.check(opening, authority, self.plan.run, writer.keys)
            right = writer.term.leader == self.own.signer and opening.recipe == self.recipe
            require(right, "I6", "its own proof and the view's recipe", opening)
            require_equal(opening.restarts, self.view.leading.seed, "I6", "`restarts` to be")
            self.store.go_on_from(writer.position)
            self.feed.resume_at(writer.position)
            self._enter_term(opening)
        if entry.message.sealed:
            require(not self.view.paused, "N4", "no round during a pause", entry.message.round)
            require(position.round <= self.recipe.rounds, "I7", "no round after the last", position)
            sizes = Sizes(self.layout, self.mirror.recipe)
            self.total = writer.term.unseal(entry, writer.position.hash, sizes)
            self._on_sum(self.total)
        else:
            require_equal(entry.message.digest, writer.digest(), "I7", "the digest")
        self.written.append(data)
        if self.withheld is None:
            self._echo(entry)
        else:
            self.withheld.append(entry)

    def _echo(self, entry: LogEntry) -> None:
        """The relay logs the subject's entry, and so sends it back."""
        if entry.message.sealed:
            self.mirror.apply(self.total)
        self.log(entry)
        self.writer.position = self.store.head

    def _on_snapshot(self, data: bytes) -> None:
        """Checks a snapshot against the log's head. Cases ask only while the log stands still."""
        writer, size = self.writer, head_size(data)
        reader = SnapshotReader.check(data[:size], writer.term, writer.keys.salt)
        manifest, body = reader.manifest, np.frombuffer(data[size:], np.uint8).copy()
        require_equal(manifest.position, writer.position, "I8", "the position of the log's head,")
        require_equal(manifest.opening, writer.term.opening, "I8", "the opening of its term,")
        parts = reader.open(range(len(manifest.parts)), body)
        # Its parts may be encoded otherwise, so they are compared by what they stand for.
        load_state(common := Common(self.mirror.recipe, self.layout, self.mirror.model), parts)
        parts |= state_parts(common)
        for name, part in writer.parts().items():
            require_bits(parts.get(name, body[:0]), part, "I8", f"the snapshot's part {name}")
        self.snapshots.append(manifest.ticket)


class AggregatorScript(AggregatorWatch):
    parent_name = ""  # All other neighbours are children.

    async def do_lead(self, *children: str) -> None:
        """The subject leads a new term. It seeds the log if that is empty."""
        self.view.leading.CopyFrom(pb.Leading(seed=not self.view.era, floor=self.store.head.round))
        self.view.aggregates, self.parent_name = True, ""
        self.do_term(opens=False)
        (self.do_links if self.view.incarnation else self.do_admit)(*children)
        await self.do_expect_opening()

    async def do_expect_opening(self) -> None:
        await self.until(lambda: self.store.head.term == self.view.era, "an opening")
        self.view.leading.seed = False

    def do_aggregate(self, parent: str, *children: str) -> None:
        """The subject is admitted as an aggregator between these."""
        self.view.aggregates, self.parent_name = True, parent
        self.do_admit(parent, *children)

    def do_demote(self, parent: str) -> None:
        """The subject is an ordinary member again, and takes its backlog out of its estimate."""
        self.view.aggregates, self.parent_name = False, parent
        self.view.ClearField("leading")
        self.mirror.member.take_over(self.backlog)
        self.do_links(parent)

    def do_propose(self, child: PlayedChild, idle: int = 0, behind: int = 0, lr: float = 0) -> None:
        """The child's deltas have this proposal from now on."""
        child.proposal = Proposal({"lr": lr} if lr else {}, idle, behind)

    async def do_sum(self, *senders: PlayedChild, count: int = 1) -> None:
        """These children, or else all, send what they have not sent yet, and get their receipts."""
        children = senders or self.children
        for _ in range(count):
            round_ = self.mirror.round + 1
            for child in children:
                if child.summed == child.supplied:
                    self.do_next(child)
            await self.until(
                lambda: all(c.supplied == c.summed and c.summed in c.receipts for c in children),
                f"a sum of round {round_}, and a receipt for each child",
                lambda: self.call.report,
            )
            for child in children:
                receipt = child.receipts[child.supplied]
                kept = receipt.kept if receipt.HasField("kept") else 1
                require_equal(receipt.round, round_, "I2", "a receipt for round")
                expected = f"a receipt for {child.name} that keeps {child.kept:.4g}"
                require(np.isclose(kept, child.kept, rtol=1e-3), "G7", expected, receipt)
            if self.parent_name:
                await self.do_train(round_)
                await self.do_receipt()
                self.do_entry()

    def do_withhold(self) -> None:
        """The relay does not send the subject's next entry back, until `echo` or `drop`."""
        self.withheld = []

    def do_echo(self) -> None:
        entries, self.withheld = self.withheld or [], None
        for entry in entries:
            self._echo(entry)

    def do_drop(self) -> None:
        """The entry that was withheld is lost, so its sum goes back into the subject's backlog."""
        self.backlog += decoded(
            self.mirror.common.codec, self.total.payloads, self.backlog, "a sum"
        )
        self.withheld = None

    async def do_expect_snapshot(self, ticket: int) -> None:
        await self.until(lambda: ticket in self.snapshots, f"a snapshot with the ticket {ticket}")

    def _new_neighbour(self, name: str, link: int) -> PlayedNeighbour:
        if name == self.parent_name:
            return super()._new_neighbour(name, link)
        return PlayedChild(self.processes[name], link, self.mirror)
