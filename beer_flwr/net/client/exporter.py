"""A node's models for others: those that the admin pulls, and the run's results for its relay."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from beer_flwr.core.layout import Array, Model, Payload
from beer_flwr.errors import BeerError, PayloadError, RunOverError
from beer_flwr.fleet.evaluated_models import EvaluatedModels
from beer_flwr.fleet.relays import Target
from beer_flwr.fleet.saved_models import decode_tensors, load_by_name
from beer_flwr.fleet.storage import tensor_bytes
from beer_flwr.net.client.host import Host
from beer_flwr.net.downloads import download, first_answer
from beer_flwr.protocol.charter import proven_entry
from beer_flwr.protocol.node.node import Node
from beer_flwr.protocol.results import BEST, FINAL
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire import frozen
from beer_flwr.wire.exports import export_head, most_export_bytes, open_export, seal_export
from beer_flwr.wire.model_files import ModelFile
from beer_flwr.wire.signatures import decode_key

log = logging.getLogger(__name__)

_ASKED_SECONDS = 3  # For a relay to hear what a node holds, and to ask for it.
_RETRY_SECONDS = 30


class Exporter:
    """Answers a relay's requests for a model, on the network thread.

    Only `wait_for_deposit` runs on the training thread.
    """

    def __init__(self, host: Host, export: Callable[[Model], Mapping[str, Array]]) -> None:
        self.evaluated: EvaluatedModels | None = None
        self._host, self._export = host, export
        self._tasks: set[asyncio.Task[None]] = set()
        self._answered: list[pb.ExportWanted] = []

    def heard(self, node: Node, frame: pb.RelayFrame) -> None:
        """Starts the exports that a frame asks for. The node is held, so its model is at rest."""
        if frame.HasField("export_wanted"):
            self._start(node, frame.export_wanted)
            return
        if self.evaluated and self.evaluated.prune(node.view):
            node.tell(kept=self.evaluated.kept)
        for wanted in node.view.results.wanted:
            if wanted not in self._answered:
                self._start(node, wanted)
        self._answered = [*node.view.results.wanted]

    def wait_for_deposit(self) -> None:
        """After the run's end, waits until the relay needs no result from this node."""
        with suppress(BeerError):  # A new run has begun, or the relay has refused the node.
            self._host.wait(
                lambda node: node.view.results.under_way or not node.view.results.lacking,
                _ASKED_SECONDS,
            )
            self._host.wait(lambda node: not node.view.results.wanted)

    def _start(self, node: Node, wanted: pb.ExportWanted) -> None:
        """Answers in the background. Round 0 is the newest, and an earlier one is on disk."""
        is_final = node.is_final and wanted.round == node.round
        model = node.model if is_final else None if wanted.round else node.model.copy()
        task = asyncio.create_task(self._answer(node, wanted, wanted.round or node.round, model))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _answer(
        self, node: Node, wanted: pb.ExportWanted, round_: int, model: Model | None
    ) -> None:
        parts = await asyncio.to_thread(self._seal, node, wanted, round_, model)
        async with self._host.locked():
            if parts:
                node.local.outbox.put_export(parts, wanted.pull)
            elif wanted in node.view.results.wanted:
                node.tell(deposits=False)
            self._host.flush()

    def _seal(
        self, node: Node, wanted: pb.ExportWanted, round_: int, model: Model | None
    ) -> list[Payload]:
        """The export's parts. Without that model, the admin gets an empty file, the relay none."""
        local, trust, is_result = node.local, node.trust, wanted.pull in (FINAL, BEST)
        if not model and self.evaluated:
            model = self.evaluated.get(round_, local.model.frozen)
        if is_result and not model and wanted not in node.view.results.wanted:
            return []  # A later evaluation has just beaten that model.
        try:
            if not model:
                raise BeerError(f"it no longer keeps round {round_}")
            tensors = self._export(model)
        except BeerError as error:
            log.warning("%s cannot hand over its model: %s", local.name, error)
            model, tensors = None, {}
        head = pb.Export(
            name=local.name,
            certificate=trust.keyring.credentials.certificate,
            run=node.view.run,
            round=round_,
            challenge=wanted.challenge,
        )
        readers = [decode_key(trust.charter.admin_key)]
        if is_result:
            if not model:
                return []
            head.best, head.in_log = round_ != local.round, wanted.in_log
            file = ModelFile.of(tensors, local.layout, model, local.marks, in_log=wanted.in_log)
            tensors = file.content
            if keys := trust.log_keys:
                head.revision = keys.revision
                readers.append(keys.reader(keys.revision).public_key())
        return seal_export(
            head, tensor_bytes(tensors) if model else b"", trust.keyring.signer, readers
        )


def collect_final(host: Host, node: Node, *, patient: bool) -> tuple[Model, bytes]:
    """The final model and its marks, for a node that has missed the end and has no log to follow.

    Raises RunOverError if no relay has them, unless it is `patient`.
    """
    told = ""
    host.wait(lambda _: node.view.results.HasField("signer"), _ASKED_SECONDS)
    while True:
        host.wait(lambda _: not node.view.results.under_way)
        why = "no relay holds its final model"
        if node.view.results.HasField("signer"):
            try:
                return host.call(
                    first_answer(host.plans.relays(), partial(_collect_at, host, node))
                )
            except BeerError as error:
                why = f"its final model could not be collected: {error}"
        missed = (
            f"{node.local.name} missed the end of run {node.view.run}, and {why}. Set "
            "fleet.deposit = true, start a device that finished again, and then this one."
        )
        if not patient:
            raise RunOverError(missed)
        if missed != told:
            log.warning("%s", told := missed)
        host.wait(lambda _, seen=node.view: node.view.results != seen.results, _RETRY_SECONDS)  # type: ignore[misc]


async def _collect_at(host: Host, node: Node, relay: Target) -> tuple[Model, bytes]:
    assert node.recipe
    layout, trust, last = node.local.layout, node.trust, node.recipe.last_round
    request, keys = pb.PullRequest(round=last), trust.log_keys
    body = await download(host.dialer, relay, request, most_export_bytes(layout.total_size))
    head, signer = export_head(body), proven_entry(node.view.results.signer, trust.charter)
    if (head.run, head.round, head.best, head.in_log) != (trust.charter.run, last, False, False):
        raise PayloadError("a result without that model's values")
    if not signer.key or (node.recipe.mesh and signer.may_not_aggregate):
        raise PayloadError(f"a result of {signer.name}, which may leave none")
    # Release 0.3.0 sealed it for the certificates of the devices that were absent.
    has_key = keys and 0 < head.revision <= keys.revision
    reader = keys.reader(head.revision) if keys and has_key else trust.keyring.signer

    def opened() -> tuple[Model, bytes]:
        content = open_export(body, decode_key(signer.key), reader).tobytes()
        file = ModelFile(decode_tensors(content, "the result"))
        model = load_by_name(layout, node.model, file.model_tensors(), "the result")
        if frozen.marks(layout, model.frozen) != file.frozen_marks:
            raise PayloadError("a result that lacks its frozen tensors, and this device has others")
        return model, file.frozen_marks

    final = await asyncio.to_thread(opened)
    log.info("%s missed the end, and takes the final model of %s", node.local.name, signer.name)
    return final
