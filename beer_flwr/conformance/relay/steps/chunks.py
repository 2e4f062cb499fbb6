"""Steps in which nodes send chunks, right or wrong."""

import os
from copy import copy
from typing import Literal

from beer_flwr.conformance.relay.steps.nodes import NodeSteps
from beer_flwr.conformance.relay.watch import Node
from beer_flwr.conformance.script import QUIET_SECONDS, require, show
from beer_flwr.conformance.streams import cut
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import CHUNK_BYTES
from beer_flwr.wire.codec import decode_recipe
from beer_flwr.wire.parcels import Sizes
from beer_flwr.wire.seal import MOST_SEAL_BYTES

# A relay sees no more of a parcel than its size.
Size = int | Literal["largest"]
Fault = Literal["gap", "serial", "empty", "overlong", "oversize"]
_MAX_QUEUE_BYTES = 64 << 20
_IN_TRANSIT_BYTES = 32 << 20  # in sockets and in gRPC's windows, generously


class ChunkSteps(NodeSteps):
    def do_send(
        self,
        label: str,
        *receivers: str,
        size: Size = 700,
        pieces: int = 0,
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
        chunk = pb.Chunk(grant=pb.Grant(key=3, wraps=os.urandom(68 * wraps)))
        owed = {link: to for link, to in routes.items() if wraps <= 32 or not to.hello.small_frames}
        self._owe(node, chunk, owed)
        self._emit(node, chunk, [*routes], terse=terse)

    def do_trespass(self, label: str, a: str, b: str) -> None:
        """A parcel along the link of two other nodes."""
        node = self.nodes[label]
        [chunk] = self._chunks(node, 700)
        self._emit(node, chunk, [self.nodes[a].link_to(b)])

    def do_forge(self, label: str, receiver: str, fault: Fault) -> None:
        """Sends a good first chunk, which may or may not arrive, and then a wrong one."""
        node = self.nodes[label]
        link = node.link_to(receiver)
        first, last = self._chunks(node, CHUNK_BYTES + 2 if fault == "oversize" else 700, 2)
        last.offset, last.serial = 1 + (fault == "gap"), last.serial + (fault == "serial")
        changed = {"gap": last.data[1:], "empty": b"", "overlong": last.data + b"\0"}
        last.data = changed.get(fault, last.data)
        self._owe(node, first, {link: self.nodes[receiver]})
        self._emit(node, first, [link])
        self._emit(node, last, [link])

    def do_exceed(
        self, label: str, receiver: str, how: Literal["size", "smuggled", "grant"]
    ) -> None:
        """Sends the start of a parcel, or a grant, that is too large and must not arrive."""
        node = self.nodes[label]
        chunk, later = self._chunks(node, 700, 2)
        chunk.size = self._largest(node) + 1
        if how == "smuggled":  # The size goes nowhere, so a careless relay never checks it.
            self._emit(node, chunk, [2**40])
        chunks = {"smuggled": later, "grant": pb.Chunk(grant=pb.Grant(wraps=bytes(CHUNK_BYTES)))}
        self._emit(node, chunks.get(how, chunk), [node.link_to(receiver)])

    async def do_expect_delivery(self) -> None:
        def owed() -> dict[str, int]:
            return {
                p.label: n for p in self.parties.values() if (n := sum(map(len, p.due.values())))
            }

        await self.until(lambda: not owed(), "every chunk", lambda: f"missing: {show(owed())}")

    async def do_flood(self, label: str, receiver: str) -> None:
        """The receiver stops reading, and the sender goes on until the subject holds it back."""
        stream, slow = self.nodes[label].stream, self.nodes[receiver].stream
        slow.reading.clear()
        total, size = 0, 8 * self.layout.size()
        while await self.within(QUIET_SECONDS, lambda: stream.written == stream.sent):
            held_back = total < _MAX_QUEUE_BYTES + _IN_TRANSIT_BYTES
            require(held_back, None, f"it to stop reading {label}", f"it took {total >> 20} MiB")
            self.do_send(label, receiver, size=size)
            total += size
        slow.reading.set()

    def _chunks(self, node: Node, size: Size, pieces: int = 0) -> list[pb.Chunk]:
        node.serial += 1
        body = os.urandom(self._largest(node) if size == "largest" else size)
        return cut(body, node.serial, 3, pieces)

    def _largest(self, node: Node) -> int:
        return Sizes(self.layout, decode_recipe(node.view.recipe)).most_bytes + MOST_SEAL_BYTES

    def _owe(self, sender: Node, chunk: pb.Chunk, routes: dict[int, Node]) -> None:
        for link, receiver in routes.items():
            if not (receiver.is_remote or receiver.stream.may_end):
                receiver.due[sender.name].append(_along(chunk, [link]))
        far = [link for link, receiver in routes.items() if receiver.is_remote]
        if far and not sender.is_remote:
            self.peer.due[sender.name].append(_along(chunk, sorted(far)))

    def _emit(self, node: Node, chunk: pb.Chunk, links: list[int], *, terse: bool = False) -> None:
        chunk = _along(chunk, links)
        if node.is_remote:
            self.peer.stream.send(pb.PeerFrame(forward=pb.Forward(sender=node.name, chunk=chunk)))
        else:
            node.stream.send(pb.NodeFrame(chunk=node.omissions.terse(chunk) if terse else chunk))
            node.omissions.fill_in(chunk)


def _along(chunk: pb.Chunk, links: list[int]) -> pb.Chunk:
    chunk = copy(chunk)
    chunk.links[:] = links
    return chunk
