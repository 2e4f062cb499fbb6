"""Steps in which nodes send chunks, right or wrong."""

import os
from copy import copy
from typing import Literal

from beer_flwr.conformance.relay.steps.nodes import NodeSteps
from beer_flwr.conformance.relay.watch import PlayedNode
from beer_flwr.conformance.script import QUIET_SECONDS, require, show
from beer_flwr.conformance.streams import cut
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import CHUNK_BYTES
from beer_flwr.wire.codec import decode_recipe
from beer_flwr.wire.parcels import Sizes
from beer_flwr.wire.seal import MOST_SEAL_BYTES

# A relay sees no more of a parcel than its size.
Size = int | Literal["largest"]
_MAX_QUEUE_BYTES = 64 << 20
_IN_TRANSIT_BYTES = 32 << 20  # in sockets and in gRPC's windows, generously


class ChunkSteps(NodeSteps):
    def do_send(
        self,
        node: PlayedNode,
        *receivers: PlayedNode,
        size: Size = 700,
        pieces: int = 0,
        marked: str = "",
        omit: str = "",
        skip: int = 0,
    ) -> None:
        """Sends one parcel, after it has let `skip` serials go unused.

        It also names the closed link that the node had to `marked` at the mark. The first chunk
        leaves out the fields in `omit`, and the later ones then leave out all that they may.
        """
        node.serial += skip
        closed = [entry.link for entry in node.marked.neighbours if entry.name == marked]
        for chunk in self._chunks(node, size, pieces):
            self._owe(node, chunk, *receivers)
            self._emit(node, chunk, *closed, *map(node.link_to, receivers), omit=omit)
            omit = omit and "links,serial"

    def do_grant(
        self, node: PlayedNode, *receivers: PlayedNode, wraps: int = 1, omit: str = ""
    ) -> None:
        """Sends a grant. One of over 32 `wraps` must not reach a node that wants small frames."""
        chunk = pb.Chunk(grant=pb.Grant(key=3, wraps=os.urandom(68 * wraps)))
        self._owe(
            node, chunk, *(to for to in receivers if wraps <= 32 or not to.hello.small_frames)
        )
        self._emit(node, chunk, *map(node.link_to, receivers), omit=omit)

    def do_trespass(self, node: PlayedNode, a: PlayedNode, b: PlayedNode) -> None:
        """Sends a parcel along the link of two other nodes."""
        self._emit(node, self._chunks(node, 700)[0], a.link_to(b))

    def do_forge(
        self,
        node: PlayedNode,
        receiver: PlayedNode,
        fault: Literal["gap", "serial", "empty", "overlong", "oversize"],
    ) -> None:
        """Sends a good first chunk, which may or may not arrive, and then a wrong one."""
        first, last = self._chunks(node, CHUNK_BYTES + 2 if fault == "oversize" else 700, 2)
        last.offset, last.serial = 1 + (fault == "gap"), last.serial + (fault == "serial")
        changed = {"gap": last.data[1:], "empty": b"", "overlong": last.data + b"\0"}
        last.data = changed.get(fault, last.data)
        self._owe(node, first, receiver)
        self._emit(node, first, node.link_to(receiver))
        self._emit(node, last, node.link_to(receiver))

    def do_exceed(
        self, node: PlayedNode, receiver: PlayedNode, how: Literal["size", "smuggled", "grant"]
    ) -> None:
        """Sends the start of a parcel, or a grant, that is too large and must not arrive."""
        chunk, later = self._chunks(node, 700, 2)
        chunk.size = self._largest(node) + 1
        if how == "smuggled":  # The size goes nowhere, so a careless relay never checks it.
            self._emit(node, chunk, 2**40)
        chunks = {"smuggled": later, "grant": pb.Chunk(grant=pb.Grant(wraps=bytes(CHUNK_BYTES)))}
        self._emit(node, chunks.get(how, chunk), node.link_to(receiver))

    async def do_expect_delivery(self) -> None:
        def owed() -> dict[str, int]:
            return {
                p.label: n for p in self.parties.values() if (n := sum(map(len, p.due.values())))
            }

        await self.until(lambda: not owed(), "every chunk", lambda: f"missing: {show(owed())}")

    async def do_flood(self, node: PlayedNode, receiver: PlayedNode) -> None:
        """The receiver stops reading, and the sender goes on until the subject holds it back."""
        receiver.stream.reading = False
        total, size = 0, 8 * self.layout.size()
        while await self.within(QUIET_SECONDS, lambda: node.stream.written == node.stream.sent):
            fits = total < _MAX_QUEUE_BYTES + _IN_TRANSIT_BYTES
            require(fits, None, f"it to stop reading {node.label}", f"it took {total >> 20} MiB")
            self.do_send(node, receiver, size=size)
            total += size
        receiver.stream.reading = True

    def _chunks(self, node: PlayedNode, size: Size, pieces: int = 0) -> list[pb.Chunk]:
        """The node's next parcel, of random bytes."""
        node.serial += 1
        body = os.urandom(self._largest(node) if size == "largest" else size)
        return cut(body, node.serial, 3, pieces)

    def _largest(self, node: PlayedNode) -> int:
        return Sizes(self.layout, decode_recipe(node.view.recipe)).most_bytes + MOST_SEAL_BYTES

    def _owe(self, sender: PlayedNode, chunk: pb.Chunk, *receivers: PlayedNode) -> None:
        """Notes that the subject has to pass the chunk on to these, or to their relay."""
        for to in receivers:
            if not (to.is_remote or to.stream.may_end):
                to.due[sender.name].append(_along(chunk, sender.link_to(to)))
        far = sorted(sender.link_to(to) for to in receivers if to.is_remote)
        if far and not sender.is_remote:
            self.peer.due[sender.name].append(_along(chunk, *far))

    def _emit(self, node: PlayedNode, chunk: pb.Chunk, *links: int, omit: str = "") -> None:
        """Sends the chunk from the node, or through the other relay if the node is there."""
        chunk = _along(chunk, *links)
        for field in filter(None, omit.split(",")):
            chunk.ClearField(field)  # type: ignore[arg-type]
        if node.is_remote:
            self.peer.stream.send(forward=pb.Forward(sender=node.name, chunk=chunk))
        else:
            node.stream.send(chunk=chunk)


def _along(chunk: pb.Chunk, *links: int) -> pb.Chunk:
    chunk = copy(chunk)
    chunk.links[:] = links
    return chunk
