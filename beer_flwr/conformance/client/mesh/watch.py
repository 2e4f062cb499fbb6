"""The relay's log as a member sees it, and the rules for a member's frames in every case."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.client.mesh.mirror import MeshMirror
from beer_flwr.conformance.client.mesh.neighbours import PlayedParent
from beer_flwr.conformance.client.neighbour import Noise, PlayedNeighbour
from beer_flwr.conformance.client.steps.parcels import ParcelSteps
from beer_flwr.conformance.client.watch import require_unchanged
from beer_flwr.conformance.log_writer import LogWriter
from beer_flwr.conformance.script import Settings, require, require_equal, show
from beer_flwr.protocol.files import MemoryFiles
from beer_flwr.protocol.log.entries import LogEntry
from beer_flwr.protocol.log.store import LogStore
from beer_flwr.protocol.relay.log_feed import Feed
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import SMALL_CHUNK_BYTES
from beer_flwr.wire.parcels import Parcel, decode_delta


class MemberWatch(ParcelSteps[PlayedNeighbour]):
    mirror: MeshMirror
    mirror_type = MeshMirror

    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        super().__init__(case, settings, folder)
        self.writer = LogWriter(self.fleet, self.plan, self.mirror.common)
        self.noise = Noise(1)  # of the log's sums
        self.store = LogStore(MemoryFiles(), self.plan.run)
        unbounded: Any = SimpleNamespace(queued_bytes=0)
        self.feed = Feed(self.store, unbounded, self._send_log, SMALL_CHUNK_BYTES)
        self.positions = [self.writer.position]  # all that the subject can have reached
        self.may_stray = False  # whether the subject has cause to think that its model is wrong
        self.final_term = 0  # in which the log has had a digest of the last round

    @property
    def awaited_round(self) -> int:
        """The round that the subject's last receipted input has gone into."""
        return self.parent.receipts[self.parent.supplied - 1].round if self.parent.supplied else 0

    def forget_process(self) -> None:
        super().forget_process()
        self.inputs: list[Parcel] = []  # the deltas and sums of the subject's process
        self.parent = PlayedParent(self.processes["a"], 0, [])  # the last that it has had

    async def do_expect_call(self) -> None:
        """Takes up the next stream. What the subject has asked for on its last one is void."""
        self.feed.follow(pb.Follow(stop=True))
        await super().do_expect_call()

    def log(self, entry: LogEntry) -> None:
        """Adds an entry to the relay's log, which passes it on if the subject follows."""
        assert self.store.append(entry)
        self.positions.append(self.store.head)
        if entry.message.digest and entry.message.round >= self.mirror.recipe.rounds:
            self.final_term = self.store.head.term
        self.feed.pump()

    def _send_log(self, frame: pb.LogFrame) -> None:
        self.traffic["bytes_received"].append(frame)
        self.call.send(log=frame)

    def _on_log(self, frame: pb.LogFrame) -> None:
        follow, kind = frame.follow, frame.WhichOneof("kind")
        self.traffic["bytes_sent"].append(frame)
        if kind == "fetch":
            self.feed.fetch(frame.fetch)
            return
        require(kind == "follow", "I7", "no writing to the log from one that does not lead", kind)
        if follow.HasField("position"):
            expected = f"a position that it has reached, such as {show(self.positions[-1])}"
            require(follow.position in self.positions, "H2", expected, follow.position)
        elif not follow.stop:
            require(self.may_stray, "A17", "it to hold the leader's model", "it wants a snapshot")
        self.feed.follow(follow)

    def _on_report(self, report: pb.Report) -> None:
        super()._on_report(report)
        reached = max(position.round for position in self.positions)
        require(report.round <= reached, None, f"no round after {reached}", report)
        if report.activity == report.ACTIVITY_FINISHED and report.era == self.view.era:
            expected = "no FINISHED before a matching digest of the last round in this term"
            require(self.final_term == report.era, "H9", expected, report)

    def _on_parcel(self, parcel: Parcel, receivers: list[PlayedNeighbour]) -> None:
        kind, parent = parcel.header.WhichOneof("kind") or "", self.parent
        if kind == "sync":
            return
        head, receipts = getattr(parcel.header, kind), parent.receipts
        seen = f"a {kind} of round {head.round} with the serial {head.serial}"
        require(receivers == [parent], "Y2", "an input for its parent alone", seen)
        require(parent.has_synced, "Y1", "nothing before the parent's Sync", seen)
        serials = [receipt.serial for receipt in receipts]
        if head.serial not in serials:
            require(head.serial > max(serials, default=0), "Y2", "a serial that rises", seen)
            require(parent.supplied == len(receipts), "Y2", "nothing new before the receipt", seen)
            is_due = head.round == self.mirror.round + 1 > self.awaited_round
            require(is_due, None, f"none but the one input for round {self.mirror.round + 1}", seen)
            require(head.round <= self.recipe.rounds, "Y2", "nothing after the last round", seen)
            self._on_input(parcel)
            self.inputs.append(parcel)
            receipts.append(pb.Receipt(serial=head.serial, round=head.round))
            serials.append(head.serial)
        parent.held = serials.index(head.serial) + 1
        require_unchanged(self.inputs[parent.held - 1], parcel, "Y3")

    def _on_input(self, parcel: Parcel) -> None:
        """Checks what the subject sends its parent for the first time."""
        require_equal(parcel.header.WhichOneof("kind"), "delta", "I5", "a member's input to be a")
        self.mirror.publish(decode_delta(parcel))
