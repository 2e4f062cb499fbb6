"""Steps in which nodes send chunks, right or wrong."""

from copy import copy
from typing import Literal

from beer_flwr.conformance.relay.steps.nodes import NodeSteps
from beer_flwr.conformance.relay.watch import Node
from beer_flwr.conformance.script import QUIET_SECONDS, require, show
from beer_flwr.conformance.streams import cut
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import CHUNK_BYTES

# A relay sees no more of a parcel than its size.
Size = int | Literal["largest"]
_SEAL_BYTES = 65_553
_MAX_QUEUE_BYTES = 64 << 20
_IN_TRANSIT_BYTES = 32 << 20  # in sockets and in gRPC's windows, generously


class ChunkSteps(NodeSteps):
    def do_send(
        self,
        label: str,
        *receivers: str,
        size: Size = 700,
        pieces: int | None = None,
        marked: str | None = None,
        terse: bool = False,
        skip: int = 0,
    ) -> None:
        """One parcel. It also names the link that it had to `marked` at the mark, now closed.

        If `terse`, its chunks leave out all that they may. It first lets `skip` serials go unused.
        """
        node = self.nodes[label]
        node.serial += skip
        routes = {node.link_to(name): self.nodes[name] for name in receivers}
        closed = [entry.link for entry in node.marked.neighbours if entry.name == marked]
        for chunk in self._chunks(node, size, pieces):
            self._owe(node, chunk, routes)
            self._emit(node, chunk, [*closed, *routes], terse=terse)

    def do_grant(self, label: str, *receivers: str, terse: bool = False, wraps: int = 1) -> None:
        """One of more than 32 `wraps` must not reach a node that has asked for small frames."""
        node = self.nodes[label]
        routes = {node.link_to(name): self.nodes[name] for name in receivers}
        chunk = pb.Chunk(grant=pb.Grant(key=3, wraps=self._random.randbytes(68 * wraps)))
        owed = {link: to for link, to in routes.items() if wraps <= 32 or not to.small_frames}
        self._owe(node, chunk, owed)
        self._emit(node, chunk, [*routes], terse=terse)

    def do_broadcast(
        self,
        label: str,
        size: Size = 700,
        pieces: int | None = None,
        era: Literal["present", "marked"] = "present",
        terse: bool = False,
    ) -> None:
        """One parcel addressed to an era. Only the present era of a mesh leads anywhere."""
        node = self.nodes[label]
        assert node.view
        routes = {entry.link: self.nodes[entry.name] for entry in node.view.neighbours}
        address = (node.view if era == "present" else node.marked).era
        for chunk in self._chunks(node, size, pieces):
            self._owe(node, chunk, routes if era == "present" and node.view.recipe.mesh else {})
            self._emit(node, chunk, [address], terse=terse)

    def do_trespass(self, label: str, a: str, b: str) -> None:
        """A parcel along the link of two other nodes."""
        node = self.nodes[label]
        [chunk] = self._chunks(node, 700)
        self._emit(node, chunk, [self.nodes[a].link_to(b)])

    def do_forge(self, label: str, receiver: str, fault: str) -> None:
        """A parcel whose last chunk is wrong. The good ones may or may not arrive."""
        node = self.nodes[label]
        link = node.link_to(receiver)
        first, second = self._chunks(node, CHUNK_BYTES + 2 if fault == "oversize" else 700, 2)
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
            case "size" | "smuggled":
                first.size = self._largest(node) + 1
            case "grant":
                first = pb.Chunk(grant=pb.Grant(wraps=bytes(CHUNK_BYTES)))
            case _:
                assert fault == "oversize"
        if fault == "smuggled":  # the size goes nowhere, so a careless relay never checks it
            self._emit(node, first, [2**40])
        elif fault in ("size", "grant"):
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
            self.do_send(label, receiver, size=size)
            total += size
        slow.reading.set()

    def _chunks(self, node: Node, size: Size, pieces: int | None = None) -> list[pb.Chunk]:
        node.serial += 1
        body = self._random.randbytes(self._largest(node) if size == "largest" else size)
        return cut(body, node.serial, 3, pieces)

    def _largest(self, node: Node) -> int:
        """A snapshot, or on the mesh a replay. No case has a run where another is larger."""
        assert node.view
        dense = 4 * self.layout.size()
        return _SEAL_BYTES + (max(dense, 4096) if node.view.recipe.mesh else 2 * dense)

    def _owe(self, sender: Node, chunk: pb.Chunk, routes: dict[int, Node]) -> None:
        for link, receiver in routes.items():
            if receiver.stream and not receiver.stream.may_end:
                receiver.due[sender.name].append(_along(chunk, [link]))
        far = [link for link, receiver in routes.items() if not receiver.stream]
        if far and sender.stream and self.peer:
            self.peer.due[sender.name].append(_along(chunk, sorted(far)))

    def _emit(self, node: Node, chunk: pb.Chunk, links: list[int], *, terse: bool = False) -> None:
        chunk = _along(chunk, links)
        if node.stream:
            node.send(pb.NodeFrame(chunk=node.omissions.terse(chunk) if terse else chunk))
            node.omissions.fill_in(chunk)
        else:
            self._party("peer").send(
                pb.PeerFrame(forward=pb.Forward(sender=node.name, chunk=chunk))
            )


def _along(chunk: pb.Chunk, links: list[int]) -> pb.Chunk:
    chunk = copy(chunk)
    chunk.links[:] = links
    return chunk
