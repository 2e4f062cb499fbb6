"""A node that has missed the end of its run collects the final model from the relays."""

import asyncio
import logging
import math

from beer_flwr.core.layout import Model
from beer_flwr.errors import BeerError, PayloadError, RunOverError
from beer_flwr.fleet.relays import Target
from beer_flwr.fleet.saved_models import decode_tensors, fitted
from beer_flwr.net.custody import ASKED_SECONDS
from beer_flwr.net.export_calls import download
from beer_flwr.net.host import Host
from beer_flwr.protocol.charter import proven_keys
from beer_flwr.protocol.handover import UNDER_WAY
from beer_flwr.protocol.node import Node
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire import frozen
from beer_flwr.wire.deposits import model_tensors
from beer_flwr.wire.exports import export_head, open_export

log = logging.getLogger(__name__)

_RETRY_SECONDS = 30


def collect_final(host: Host, node: Node, *, patient: bool) -> tuple[Model, bytes]:
    """With its marks. Raises RunOverError if there is none to be had, unless it is `patient`."""
    told, waited = "", False
    while True:
        handover = node.view.handover
        why = (
            "No relay holds its final model for this device. Start a device that finished again, "
            "and then this one, with fleet.deposit left on."
        )
        if handover.is_reader and handover.state != UNDER_WAY:
            try:
                return host.call(_collect(host, node, handover))
            except BeerError as error:
                why = f"Its final model could not be collected: {error}"
        seconds: float = math.inf if handover.state == UNDER_WAY else ASKED_SECONDS
        if waited and handover.state != UNDER_WAY:
            missed = f"{node.seat.name} missed the end of run {node.view.run}. {why}"
            if not patient:
                raise RunOverError(missed)
            if missed != told:
                log.warning("%s", told := missed)
            seconds = _RETRY_SECONDS
        host.wait(lambda each, seen=handover: each.view.handover != seen, seconds)  # type: ignore[misc]
        waited = node.view.handover == handover


async def _collect(host: Host, node: Node, handover: pb.Handover) -> tuple[Model, bytes]:
    failures = []
    for relay in host.relays():
        try:
            return await _collect_at(host, relay, node, handover)
        except BeerError as error:
            failures.append(str(error))
    raise BeerError("; ".join(failures))


async def _collect_at(
    host: Host, relay: Target, node: Node, handover: pb.Handover
) -> tuple[Model, bytes]:
    layout, trust = node.seat.layout, node.trust
    body = await download(host.dialer, relay, pb.CollectRequest(), layout.total_size)
    head = export_head(body)
    sender = proven_keys(handover.proofs, trust.charter).get(head.name)
    last = node.recipe and node.recipe.last_round
    if not sender or (head.run, head.round, head.best) != (trust.charter.run, last, False):
        raise PayloadError(f"{relay.name} has another model than this run's final one")

    def opened() -> tuple[Model, bytes]:
        file = open_export(body, sender, trust.keyring.signer)
        tensors, marks = model_tensors(decode_tensors(file.tobytes(), "the deposit"))
        model = fitted(layout, node.model, tensors, "the deposit")
        if frozen.marks(layout, model.frozen) != marks:
            raise PayloadError("it has other frozen tensors than this device, and leaves them out")
        return model, marks

    final = await asyncio.to_thread(opened)
    log.info("%s missed the end, and takes the final model of %s", node.seat.name, head.name)
    return final
