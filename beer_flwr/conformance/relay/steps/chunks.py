"""Steps in which nodes send chunks, right or wrong."""

from copy import copy
from typing import Literal

import numpy as np

from beer_flwr.conformance.relay.steps.nodes import NodeSteps
from beer_flwr.conformance.relay.watch import Node
from beer_flwr.conformance.script import QUIET_SECONDS, require, show
from beer_flwr.conformance.streams import cut
from beer_flwr.core.compressors import make_codec
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import CHUNK_BYTES, Parcel

Kind = Literal[
    "sync", "request", "model", "snapshot", "delta", "packed", "pass", "probe", "mean", "replay"
]
_MAX_QUEUE_BYTES = 64 << 20
_IN_TRANSIT_BYTES = 32 << 20  # in sockets and in gRPC's windows, generously


class ChunkSteps(NodeSteps):
    def do_send(
        self,
        label: str,
        *receivers: str,
        kind: Kind = "delta",
        pieces: int | None = None,
        marked: str | None = None,
    ) -> None:
        """One parcel. It also names the link that it had to `marked` at the mark, now closed."""
        node = self.nodes[label]
        routes = {node.link_to(name): self.nodes[name] for name in receivers}
        closed = [entry.link for entry in node.marked.neighbours if entry.name == marked]
        for chunk in self._chunks(node, kind, pieces):
            self._owe(node, chunk, routes)
            self._emit(node, chunk, [*closed, *routes])

    def do_broadcast(
        self,
        label: str,
        kind: Kind = "delta",
        pieces: int | None = None,
        era: Literal["present", "marked"] = "present",
    ) -> None:
        """One parcel addressed to an era. Only the present era of a mesh leads anywhere."""
        node = self.nodes[label]
        assert node.view
        routes = {entry.link: self.nodes[entry.name] for entry in node.view.neighbours}
        for chunk in self._chunks(node, kind, pieces):
            self._owe(node, chunk, routes if era == "present" and node.view.recipe.mesh else {})
            self._emit(node, chunk, [(node.view if era == "present" else node.marked).era])

    def do_misfit(self, label: str, receiver: str, kind: Kind) -> None:
        """A parcel of a kind that does not travel in this run."""
        node = self.nodes[label]
        self._emit(node, self._chunks(node, kind)[0], [node.link_to(receiver)])

    def do_trespass(self, label: str, a: str, b: str) -> None:
        """A parcel along the link of two other nodes."""
        node = self.nodes[label]
        [chunk] = self._chunks(node, "delta")
        self._emit(node, chunk, [self.nodes[a].link_to(b)])

    def do_forge(self, label: str, receiver: str, fault: str) -> None:
        """A parcel whose last chunk is wrong. The good ones may or may not arrive."""
        node = self.nodes[label]
        link = node.link_to(receiver)
        first, second = self._chunks(node, "snapshot" if fault == "oversize" else "delta", 2)
        match fault:
            case "gap":
                second.offset += 1
                second.data = second.data[1:]
            case "serial":
                second.serial += 1
            case "empty":
                second.data = b""
            case "overlong":
                second.data += b"\0"
            case "oversize":
                second.data = second.data[: CHUNK_BYTES + 1]
            case "sizes" | "smuggled":
                first.header.sizes[0] += 1
            case "header":
                first.header.CopyFrom(pb.Header(sync=pb.Sync(offer=pb.Offer(digest=bytes(300)))))
                first.data = b""
            case _:
                assert fault == "export"
                first.header.CopyFrom(pb.Header(sizes=[1], export=pb.Export()))
        if fault == "smuggled":  # the header goes nowhere, so a careless relay never checks it
            self._emit(node, first, [2**40])
        elif fault in ("sizes", "header", "export"):
            second = first
        else:
            self._owe(node, first, {link: self.nodes[receiver]})
            self._emit(node, first, [link])
        self._emit(node, second, [link])

    async def do_expect_delivery(self) -> None:
        def owed() -> dict[str, int]:
            parties = filter(None, [*self.nodes.values(), self.peer, self.admin])
            return {p.label: n for p in parties if (n := sum(map(len, p.due.values())))}

        await self.until(lambda: not owed(), "every chunk", lambda: f"missing: {show(owed())}")

    async def do_flood(self, label: str, receiver: str) -> None:
        """The receiver stops reading, and the sender goes on until the subject holds it back."""
        node, stream, slow = self.nodes[label], self._stream(label), self._stream(receiver)
        slow.reading.clear()
        total, size = 0, 8 * self.layout.size()
        while await self.within(QUIET_SECONDS, lambda: stream.written == stream.sent):
            limit = _MAX_QUEUE_BYTES + _IN_TRANSIT_BYTES
            expected = f"the subject to stop reading from {node.name}"
            require(total < limit, None, expected, f"it took {total >> 20} MiB")
            self.do_send(label, receiver, kind="snapshot")
            total += size
        slow.reading.set()

    def _chunks(self, node: Node, kind: Kind, pieces: int | None = None) -> list[pb.Chunk]:
        dense = 4 * self.layout.size()
        assert node.view
        recipe = node.view.recipe
        payload = make_codec(recipe.compressor, self.layout).size
        tracker = make_codec(recipe.tracker_compressor or recipe.compressor, self.layout).size
        tracker *= recipe.tracking
        header, sizes = {
            "sync": (pb.Header(sync=pb.Sync(ask=True, delta=3)), []),
            "request": (pb.Header(sync=pb.Sync(model=pb.Holdings())), [0]),
            "model": (pb.Header(model=pb.Model(round=2)), [dense, 0, 0, 0]),
            "snapshot": (pb.Header(snapshot=pb.Snapshot(round=2)), [dense, dense, 0]),
            "delta": (
                pb.Header(delta=pb.Delta(round=3, checksum=5)),
                [payload, tracker, 0],
            ),
            "packed": (pb.Header(delta=pb.Delta(round=3)), [payload - 1, tracker // 2, 0]),
            "pass": (pb.Header(delta=pb.Delta(round=3)), [0, 0, 0]),
            "probe": (pb.Header(probe=pb.Probe(size=1040)), []),
            "mean": (pb.Header(mean=pb.Mean(era=1, weight=2)), [dense + 3, 0]),
            "replay": (pb.Header(replay=pb.Replay(round=3)), [dense]),
        }[kind]
        parts = (np.frombuffer(self._random.randbytes(size), np.uint8) for size in sizes)
        parcel = Parcel.of(header, *parts)
        node.serial += 1
        return cut(parcel, node.serial, pieces) if pieces else [*parcel.chunks(node.serial)]

    def _owe(self, sender: Node, chunk: pb.Chunk, routes: dict[int, Node]) -> None:
        for link, receiver in routes.items():
            if receiver.stream and not receiver.stream.may_end:
                receiver.due[sender.name].append(_along(chunk, [link]))
        far = [link for link, receiver in routes.items() if not receiver.stream]
        if far and sender.stream and self.peer:
            self.peer.due[sender.name].append(_along(chunk, sorted(far)))

    def _emit(self, node: Node, chunk: pb.Chunk, links: list[int]) -> None:
        chunk = _along(chunk, links)
        if node.stream:
            node.send(pb.NodeFrame(chunk=chunk))
        else:
            self._party("peer").send(
                pb.PeerFrame(forward=pb.Forward(sender=node.name, chunk=chunk))
            )


def _along(chunk: pb.Chunk, links: list[int]) -> pb.Chunk:
    chunk = copy(chunk)
    chunk.links[:] = links
    return chunk
