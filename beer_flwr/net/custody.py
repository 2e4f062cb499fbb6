"""A node's models for others: the exports that the admin pulls. It runs on the network thread."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from beer_flwr.core.layout import Array, Model, Payload
from beer_flwr.errors import BeerError
from beer_flwr.fleet.shelf import Shelf
from beer_flwr.fleet.storage import tensor_bytes
from beer_flwr.net.host import Host
from beer_flwr.protocol.node import Node
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.exports import seal_export
from beer_flwr.wire.signatures import PublicKey, decode_key

log = logging.getLogger(__name__)

Export = Callable[[Model], Mapping[str, Array]]


class Custody:
    def __init__(self, host: Host, export: Export) -> None:
        self.shelf: Shelf | None = None
        self._host, self._export = host, export
        self._tasks: set[asyncio.Task[None]] = set()

    def heard(self, node: Node, frame: pb.RelayFrame) -> None:
        """With the node held, so the model and its round are of one moment."""
        if frame.HasField("export_wanted"):
            wanted = frame.export_wanted
            model = None if wanted.round else node.model.copy()
            self._start(self._answer(node, wanted, wanted.round or node.round, model))
        elif self.shelf and node.view.evaluating.judged:
            before = self.shelf.kept
            self.shelf.clear_out(node.view.evaluating)
            if self.shelf.kept != before:
                node.tell(kept=self.shelf.kept)

    def _start(self, job: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(job))
        task.add_done_callback(self._tasks.discard)

    def _kept(self, node: Node, round_: int) -> Model | None:
        return self.shelf.get(round_, node.model.frozen) if self.shelf else None

    async def _answer(
        self, node: Node, wanted: pb.ExportWanted, round_: int, model: Model | None
    ) -> None:
        def sealed() -> list[Payload]:
            file, held = b"", model or self._kept(node, round_)
            try:
                file = tensor_bytes(self._export(held)) if held else b""
            except BeerError as error:
                log.error("%s cannot hand over its model: %s", node.seat.name, error)
            return _seal(node, pb.Export(round=round_, challenge=wanted.challenge), file, [])

        parts = await asyncio.to_thread(sealed)
        async with self._host.locked():
            node.seat.outbox.put_export(parts, wanted.pull)
            self._host.flush()


def _seal(node: Node, head: pb.Export, file: bytes, readers: list[PublicKey]) -> list[Payload]:
    """For the admin, and for `readers`."""
    keyring = node.trust.keyring
    head.run, head.name = node.view.run, node.seat.name
    head.certificate = keyring.credentials.certificate
    admin = decode_key(node.trust.charter.admin_key)
    return seal_export(head, file, keyring.signer, [admin, *readers])
