"""A node's models for others: exports that the admin pulls, and the deposit at the run's end."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

from beer_flwr.core.layout import Array, Model, Payload
from beer_flwr.errors import BeerError, UnreachableError
from beer_flwr.fleet.shelf import Shelf
from beer_flwr.fleet.storage import tensor_bytes
from beer_flwr.net.export_calls import upload
from beer_flwr.net.host import Host
from beer_flwr.protocol.charter import proven_keys
from beer_flwr.protocol.handover import OPEN, UNDER_WAY, ticket_bytes
from beer_flwr.protocol.node import Node
from beer_flwr.text import size
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.deposits import with_the_model, without_a_large_base
from beer_flwr.wire.exports import seal_export
from beer_flwr.wire.signatures import PublicKey, decode_key

log = logging.getLogger(__name__)

ASKED_SECONDS = 3  # for the coordinator to see a node that has come after the end
_ATTEMPTS, _RETRY_SECONDS = 5, 1

Export = Callable[[Model], Mapping[str, Array]]


class Custody:
    """All but `see_through` runs on the network thread."""

    def __init__(self, host: Host, export: Export) -> None:
        self.shelf: Shelf | None = None
        self.deposited_bytes = 0
        self._host, self._export = host, export
        self._tasks: set[asyncio.Task[None]] = set()
        self._ticket = 0
        self._depositing = self._has_failed = False

    def heard(self, node: Node, frame: pb.RelayFrame) -> None:
        """With the node held, so the model and its round are of one moment."""
        view, handover = node.view, node.view.handover
        if frame.HasField("export_wanted"):
            wanted = frame.export_wanted
            model = None if wanted.round else node.model.copy()
            self._start(self._answer(node, wanted, wanted.round or node.round, model))
            return
        if self.shelf and view.evaluating.judged:
            before = self.shelf.kept
            self.shelf.clear_out(view.evaluating)
            if self.shelf.kept != before:
                node.tell(kept=self.shelf.kept)
        asked = (handover.state, handover.node) == (UNDER_WAY, node.seat.name)
        if asked and node.is_final and handover.ticket != self._ticket:
            self._ticket = handover.ticket
            if not self._depositing:
                self._depositing = True
                self._start(self._deposit(node))

    def see_through(self) -> None:
        """Returns once the fleet needs nothing more of this node's final model."""
        with suppress(BeerError):  # a new run has begun, or the relay has refused the node
            self._host.wait(
                lambda n: self._has_failed or n.view.handover.state != OPEN, ASKED_SECONDS
            )
            self._host.wait(lambda _: not self._depositing)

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

    async def _deposit(self, node: Node) -> None:
        """A node that has lost its stream meanwhile is asked again, under a new ticket."""
        name, ticket = node.seat.name, 0
        try:
            for attempt in range(1, _ATTEMPTS + 1):
                try:
                    ticket = await self._leave_models(node)
                except UnreachableError:
                    if attempt == _ATTEMPTS:
                        raise
                    await asyncio.sleep(attempt * _RETRY_SECONDS)
                if ticket == self._ticket:
                    break
            sent = size(self.deposited_bytes)
            log.info("%s has sent %s more, to leave the model at a relay", name, sent)
        except BeerError as error:
            log.warning("%s could not leave the final model at a relay: %s", name, error)
        finally:
            async with self._host.locked():
                self._depositing, self._has_failed = False, ticket != self._ticket
                node.tell(deposited=ticket, deposits=not self._has_failed)
                self._host.flush()
                self._host.changed.notify_all()

    async def _leave_models(self, node: Node) -> int:
        handover, best, seat = node.view.handover, node.view.evaluating.best, node.seat
        readers = [*proven_keys(handover.proofs, node.trust.charter).values()]

        def sealed(round_: int) -> list[Payload]:
            head = pb.Export(round=round_, challenge=ticket_bytes(handover))
            head.best = round_ != seat.round
            if not (model := self._kept(node, round_) if head.best else seat.model):
                return []
            tensors = without_a_large_base(self._export(model), seat.layout)
            if head.best:
                return _seal(node, head, tensor_bytes(tensors), [])
            tensors = with_the_model(tensors, seat.layout, model, seat.marks)
            return _seal(node, head, tensor_bytes(tensors), readers)

        for round_ in dict.fromkeys([best or seat.round, seat.round]):
            if parts := await asyncio.to_thread(sealed, round_):
                await self._upload(parts)
        return handover.ticket

    async def _upload(self, parts: list[Payload]) -> None:
        failures = []
        for relay in self._host.relays():
            try:
                self.deposited_bytes += await upload(self._host.dialer, relay, parts)
                return
            except UnreachableError as error:
                failures.append(str(error))
        raise UnreachableError("; ".join(failures))


def _seal(node: Node, head: pb.Export, file: bytes, readers: list[PublicKey]) -> list[Payload]:
    """For the admin, and for `readers`."""
    keyring = node.trust.keyring
    head.run, head.name = node.view.run, node.seat.name
    head.certificate = keyring.credentials.certificate
    admin = decode_key(node.trust.charter.admin_key)
    return seal_export(head, file, keyring.signer, [admin, *readers])
