"""Steps on the mesh's log: a leader writes it, and nodes and the other relay follow it.

In a step, `at=N` is the position after the log's first N entries.
"""

from functools import cached_property
from typing import Literal

import numpy as np

from beer_flwr.conformance.log_writer import LogWriter
from beer_flwr.conformance.relay.steps.admin import AdminSteps
from beer_flwr.conformance.relay.watch import PlayedNode, StreamParty
from beer_flwr.conformance.script import fill, require, require_equal
from beer_flwr.core.step.clipping import Typical
from beer_flwr.core.step.decision import Proposal
from beer_flwr.core.step.mesh import Common, Sum
from beer_flwr.protocol.log.entries import LogEntry
from beer_flwr.protocol.log.snapshots import head_size, parse_manifest
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import chunks_of
from beer_flwr.wire.codec import decode_recipe


class RelayScript(AdminSteps):
    """Plays a relay's case. It adds the steps on the log to those of its base classes."""

    _snapshot = b""  # the last that was written

    @cached_property
    def writer(self) -> LogWriter:
        recipe = decode_recipe(self.recipes[self.plan.run])
        return LogWriter(
            self.fleet, self.plan, Common(recipe, self.layout, self.task.initial_model())
        )

    @cached_property
    def history(self) -> list[tuple[pb.Position, bytes]]:
        """Each position of the log, with the entry that leads there."""
        return [(self.writer.position, b"")]

    def do_open(self, node: PlayedNode, at: int = -1) -> None:
        """The node opens the term of its view, after the head or on a branch from `at`."""
        del self.history[at % len(self.history) + 1 :]
        self.writer.position = self.history[-1][0]
        opening = self.writer.opening(node.name, node.view.era, self.plan, node.view.recipe)
        self._write(node, self.writer.open(opening, self.plan.revision))

    def do_append(self, node: PlayedNode, count: int = 1) -> None:
        for _ in range(count):
            self._write(node, self.writer.append(self._sum()))

    def do_false_entry(
        self, node: PlayedNode, how: Literal["right", "unsigned", "unlinked"]
    ) -> None:
        """The node sends a round that must not get into the log."""
        _upload(node, "entry", self.writer.forger(how).append(self._sum()).data)

    def do_snapshot(self, node: PlayedNode, ticket: int = 0) -> None:
        """The node sends a snapshot of the head, by default with the ticket in its view."""
        self._snapshot = self.writer.snapshot(ticket or node.view.leading.snapshot)
        _upload(node, "snapshot", self._snapshot)

    def do_follow(self, party: StreamParty, at: int | None = None) -> None:
        """Follows the log from `at`, or else from a position that the log has never had."""
        position = pb.Position(hash=bytes(32)) if at is None else self.history[at][0]
        party.stream.frames["entry"].clear()
        party.stream.send(log=pb.LogFrame(follow=pb.Follow(position=position, entries_only=True)))

    def do_tell_tip(self, **fields: str) -> None:
        """The other relay says how far its own log has come."""
        tip = pb.Tip(run=self.plan.run, base=self.history[0][0], head=self.history[-1][0])
        self.peer.stream.send(log=pb.LogFrame(tip=fill(tip, fields)))

    def do_feed(self) -> None:
        """The other relay sends all its entries."""
        for _, data in self.history[1:]:
            _upload(self.peer, "entry", data)

    async def do_expect_entries(self, party: StreamParty, at: int) -> None:
        """The party has been sent the entries from `at` to the head, and no others."""
        seen, due = party.stream.frames["entry"], [data for _, data in self.history[at + 1 :]]
        expected = f"{len(due)} entries for {party.label}, as they were written"
        await self.until(lambda: len(seen) >= len(due), expected, lambda: len(seen))
        require(seen == due, None, expected, f"{len(seen)} that differ")

    async def do_fetch(self, party: StreamParty, *numbers: int, all: bool = False) -> None:
        """Fetches these parts of the last snapshot, or else what comes before its parts."""
        data, seen = self._snapshot, party.stream.frames["snapshot"]
        manifest = parse_manifest(head := data[: head_size(data)])
        ends = np.cumsum([len(head), *(part.size for part in manifest.parts)])
        due = data if all else b"".join(data[ends[n] : ends[n + 1]] for n in numbers) or head
        fetch = pb.Fetch(ticket=manifest.ticket, parts=numbers, all=all)
        party.stream.send(log=pb.LogFrame(fetch=fetch))
        await self.until(lambda: seen, f"the snapshot's bytes for {party.label}")
        require_equal(seen.pop(0), due, None, f"{len(due)} bytes,")

    def _sum(self) -> Sum:
        """Any sum of the model's size will do, since a relay cannot read it."""
        model = self.writer.common.model
        return Sum(0, (model.x.view(np.uint8),), 1, model.buffers, 0, Typical(), Proposal())

    def _write(self, leader: PlayedNode, entry: LogEntry) -> None:
        """Adds an entry to the log. The subject gets it unless the leader is at the other relay."""
        self.history.append((self.writer.position, entry.data))
        if not leader.is_remote:
            _upload(leader, "entry", entry.data)


def _upload(party: StreamParty, kind: str, data: bytes) -> None:
    for chunk in chunks_of([data], len(data)):
        party.stream.send(log={kind: chunk})
