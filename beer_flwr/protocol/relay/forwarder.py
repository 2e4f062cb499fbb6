"""Passing chunks on along the current links, to this relay's nodes and to other relays."""

from collections.abc import Mapping

from beer_flwr.protocol.connections import NodeConnection, PeerConnection, Stream
from beer_flwr.protocol.identity import violation
from beer_flwr.protocol.relay.directory import Directory
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import cut_small

# A grant cannot be cut into small frames, so one that is longer than any honest grant is dropped.
_GRANT_BYTES, _GRANT_BYTES_A_LINK = 4 << 10, 128


class Forwarder:
    """Routes chunks under one membership. Its methods return the streams that they wrote to."""

    def __init__(
        self,
        directory: Directory,
        nodes: Mapping[str, NodeConnection],
        peers: Mapping[str, PeerConnection],
    ) -> None:
        self._directory, self._nodes, self._peers = directory, nodes, peers
        # A node sends along the same links round after round.
        self._last_routes: dict[str, tuple[list[int], dict[int, str]]] = {}

    def from_node(self, node: NodeConnection, chunk: pb.Chunk) -> list[Stream]:
        node.follow(chunk)
        chunk.DiscardUnknownFields()  # They would get around the limits on size.
        if chunk.pull:
            if admin := node.pulls.get(chunk.pull):
                admin.send(pb.RelayFrame(chunk=chunk))
            return [admin] if admin else []

        directory = self._directory
        links, routes = self._last_routes.get(node.name, (None, {}))
        if links != node.links:
            routes = self._route(node)
            self._last_routes[node.name] = node.links, routes
        # A link that has just closed, or that the node heard of first, is nobody's fault.
        if not routes or directory.sessions.get(node.name) != node.session:
            return []
        # On every chunk, since the first may have gone nowhere.
        if node.size > directory.most_bytes and not chunk.HasField("grant"):
            most = directory.most_bytes
            raise violation(f"a parcel of {node.size} bytes, where the model allows {most}")

        streams = self._deliver(chunk, routes)
        for peer in self._peers.values():
            if far := [link for link, receiver in routes.items() if receiver in peer.nodes]:
                chunk.links[:] = far
                peer.stream.send(pb.PeerFrame(forward=pb.Forward(sender=node.name, chunk=chunk)))
                streams.append(peer.stream)
        return streams

    def from_peer(self, sender: str, chunk: pb.Chunk) -> list[Stream]:
        ends = {link: self._directory.far_end(link, sender) for link in chunk.links}
        return self._deliver(chunk, {link: end for link, end in ends.items() if end})

    def resync_neighbours_of(self, name: str) -> None:
        """Tells the neighbours here of a node that has just become reachable.

        Whatever they sent it until now is lost.
        """
        for neighbour in self._directory.neighbours.get(name, []):
            if node := self._nodes.get(neighbour.name):
                node.stream.send(pb.RelayFrame(resync=pb.Resync(links=[neighbour.link])))

    def _route(self, node: NodeConnection) -> dict[int, str]:
        """The receiver along each current link that the node has named."""
        directory, routes = self._directory, {}
        for link in node.links:
            if receiver := directory.far_end(link, node.name):
                routes[link] = receiver
            elif link in directory.ends:
                a, b = directory.ends[link]
                raise violation(f"a message for a non-neighbour, along the link of {a} and {b}")
        return routes

    def _deliver(self, chunk: pb.Chunk, routes: dict[int, str]) -> list[Stream]:
        chunk.links[:] = [0]
        frame, directory = pb.RelayFrame(chunk=chunk), self._directory
        links, streams = frame.chunk.links, []
        for link, name in routes.items():
            node = self._nodes.get(name)
            if node and directory.sessions.get(name) == node.session:
                links[0] = link
                if node.small_frames:
                    _send_small(frame, node.stream, len(directory.neighbours[name]))
                else:
                    node.stream.send(frame)
                streams.append(node.stream)
        return streams


def _send_small(frame: pb.RelayFrame, stream: Stream, links: int) -> None:
    """Sends a chunk to a node with so many links, whose buffer takes only a few kilobytes."""
    if not frame.chunk.HasField("grant"):
        for piece in cut_small(frame.chunk):
            stream.send(pb.RelayFrame(chunk=piece))
    elif frame.chunk.ByteSize() <= _GRANT_BYTES + _GRANT_BYTES_A_LINK * links:
        stream.send(frame)
