"""Steps on the mesh's log: a leader writes it, and nodes and the other relay follow it."""

from copy import copy
from functools import cached_property
from typing import Literal

import numpy as np

from beer_flwr.conformance.author import Author
from beer_flwr.conformance.relay.steps.peer import PeerSteps
from beer_flwr.conformance.script import fill, require, show
from beer_flwr.core.step.clipping import Typical
from beer_flwr.core.step.decision import Proposal
from beer_flwr.core.step.mesh import Common, Sum
from beer_flwr.protocol.log.entries import LogEntry
from beer_flwr.protocol.log.snapshots import head_size, parse_manifest
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import chunks_of
from beer_flwr.wire.codec import decode_recipe


class LogSteps(PeerSteps):
    """`at=N` is the position after the log's first N entries."""

    _snapshot = b""  # the last that was written

    @cached_property
    def author(self) -> Author:
        [recipe] = self._recipes.values()
        common = Common(decode_recipe(recipe), self.layout, self.task.initial_model())
        return Author(self.stage, self.plan, common)

    @cached_property
    def history(self) -> list[tuple[pb.Position, bytes]]:
        """Each position of the log, with the entry that leads there."""
        return [(self.author.position, b"")]

    def do_open(self, label: str, at: int = -1) -> None:
        """The node opens the term of its view, after the head or on a branch from `at`."""
        view, author = self.nodes[label].view, self.author
        del self.history[at % len(self.history) + 1 :]
        author.position = self.history[-1][0]
        opening = author.opening(self.nodes[label].name, view.era, self.plan, view.recipe)
        self._write(label, author.open(opening, self.plan.revision))

    def do_append(self, label: str, count: int = 1) -> None:
        for _ in range(count):
            self._write(label, self.author.append(self._sum()))

    def do_false_entry(self, label: str, how: Literal["right", "unsigned", "unlinked"]) -> None:
        """The node sends a round that must not get into the log."""
        forger = copy(self.author)
        if how == "unsigned":
            forger.signer = self.stage.keys("admin", "admin").signer
        elif how == "unlinked":
            forger.check()
        self._upload(label, "entry", forger.append(self._sum()).data)

    def do_snapshot(self, label: str, ticket: int = 0) -> None:
        """The node sends one of the head. By default it has the ticket that its view asks for."""
        self._snapshot = self.author.snapshot(ticket or self.nodes[label].view.leading.snapshot)
        self._upload(label, "snapshot", self._snapshot)

    def do_follow(self, label: str, at: int | None = None, stop: bool = False) -> None:
        """Without `at` it names a position that the log has never had."""
        position = pb.Position(hash=bytes(32)) if at is None else self.history[at][0]
        self.parties[label].collected["entry"].clear()
        self._send_log(label, follow=pb.Follow(position=position, stop=stop, entries_only=True))

    def do_tell_tip(self, **fields: str) -> None:
        """The other relay says how far its own log has come."""
        tip = pb.Tip(run=self.plan.run, base=self.history[0][0], head=self.history[-1][0])
        self._send_log("peer", tip=fill(tip, fields))

    def do_feed(self, at: int) -> None:
        """The other relay sends its entries from there on."""
        for _, data in self.history[at + 1 :]:
            self._upload("peer", "entry", data)

    async def do_expect_entries(self, label: str, at: int) -> None:
        """It has been sent the entries from there to the head, and no others."""
        seen = self.parties[label].collected["entry"]
        due = [data for _, data in self.history[at + 1 :]]
        expected = f"{len(due)} entries for {label}, as they were written"
        await self.until(lambda: len(seen) >= len(due), expected, lambda: len(seen))
        require(seen == due, None, expected, f"{len(seen)} that differ")

    async def do_fetch(self, label: str, *numbers: int, all: bool = False) -> None:
        """It asks for these parts of the last snapshot, or for what comes before them."""
        data, seen = self._snapshot, self.parties[label].collected["snapshot"]
        manifest = parse_manifest(head := data[: head_size(data)])
        ends = np.cumsum([len(head), *(part.size for part in manifest.parts)])
        due = data if all else b"".join(data[ends[n] : ends[n + 1]] for n in numbers) or head
        self._send_log(label, fetch=pb.Fetch(ticket=manifest.ticket, parts=numbers, all=all))
        await self.until(lambda: seen, f"the snapshot's bytes for {label}")
        require(seen[0] == due, None, f"{len(due)} bytes, {show(due)}", seen.pop())

    def _sum(self) -> Sum:
        """A relay cannot read it, so only its size counts."""
        model = self.author.common.model
        return Sum(0, (model.x.view(np.uint8),), 1, model.buffers, 0, Typical(), Proposal())

    def _write(self, label: str, entry: LogEntry) -> None:
        """A leader at the other relay writes to that one's log."""
        self.history.append((self.author.position, entry.data))
        if not self.nodes[label].is_remote:
            self._upload(label, "entry", entry.data)

    def _upload(self, label: str, kind: str, data: bytes) -> None:
        for chunk in chunks_of([data], len(data)):
            self._send_log(label, **{kind: chunk})

    def _send_log(self, label: str, **kind: object) -> None:
        frame = pb.PeerFrame if label == "peer" else pb.NodeFrame
        self.parties[label].stream.send(frame(log=pb.LogFrame(**kind)))  # type: ignore[arg-type]
