"""The admin reads the log: it applies a relay's entries to a snapshot, as a device would."""

from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass

import numpy as np

from beer_flwr.core.layout import Array, Layout, Model, Role
from beer_flwr.core.step.mesh import Common
from beer_flwr.core.step.stages import sgd
from beer_flwr.errors import ConfigError, PayloadError, UnreachableError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.certificates import public_key
from beer_flwr.fleet.relays import Target
from beer_flwr.fleet.saved_models import fitted
from beer_flwr.net.channels import Dialer
from beer_flwr.net.downloads import download, pulled_frames
from beer_flwr.protocol.log.entries import OPENING_BYTES, LogEntry, Term
from beer_flwr.protocol.log.snapshots import (
    LENGTH_BYTES,
    TENSOR,
    SnapshotReader,
    head_size,
    marks_of,
    model_digest,
    parse_manifest,
)
from beer_flwr.protocol.log_keys import LogKeys
from beer_flwr.protocol.node.mesh.state import load_state, with_tensors
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire import frozen
from beer_flwr.wire.chunks import Collector
from beer_flwr.wire.codec import decode_layout, decode_recipe
from beer_flwr.wire.parcels import Sizes


@dataclass(frozen=True)
class Replayed:
    round: int
    tensors: dict[str, Array]  # By the layout's names, less a frozen base that is not to be had.
    is_final: bool  # By the recipe that the leader has signed.


class Replay:
    """`base` has the tensors of the starting model, for a log that has no snapshot of them."""

    def __init__(
        self,
        bundle: Bundle,
        dialer: Dialer,
        plan: pb.Plan,
        status: pb.StatusResponse,
        base: Mapping[str, Array],
    ) -> None:
        self._dialer, self._run, self._base = dialer, plan.run, base
        self._authority = public_key(bundle.authority)
        self._keys = LogKeys.issue(bundle.authority_keys().signer, plan.run, plan.revision)
        self._layout, self._recipe = decode_layout(status.layout), decode_recipe(status.recipe)
        self._sizes = Sizes(self._layout, self._recipe)

    async def up_to(self, relay: Target, round_: int | None) -> Replayed:
        """The model of that round, or else the newest that the relay has."""
        request = pb.PullRequest(log=pb.LogFrame(follow=pb.Follow()))
        async with aclosing(pulled_frames(self._dialer, relay, request)) as frames:
            while not (tip := (await anext(frames)).log.tip).advice:
                pass
        round_ = tip.head.round if round_ is None else round_
        if not tip.head.term or tip.head.round < round_:
            raise UnreachableError(f"the log at {relay.name} does not reach round {round_:,}.")
        if tip.ticket and tip.snapshot.round <= round_:
            common, position, term = await self._from_snapshot(relay, tip.ticket)
        elif not tip.base.term:
            common, position, term = self._from_base(relay, tip.base), tip.base, None
        else:
            raise UnreachableError(f"the log at {relay.name} no longer has round {round_:,}.")
        if position.round < round_:
            common, term = await self._apply_entries(relay, common, position, term, round_)
        is_final = bool(term and common.round == term.recipe.rounds)
        return Replayed(common.round, common.model.named(self._layout), is_final)

    async def _from_snapshot(self, relay: Target, ticket: int) -> tuple[Common, pb.Position, Term]:
        request = pb.PullRequest(log=pb.LogFrame(fetch=pb.Fetch(ticket=ticket, all=True)))
        body = await download(self._dialer, relay, request, self._sizes.most_snapshot_bytes)
        head = body[: head_size(body[:LENGTH_BYTES].tobytes())].tobytes()
        manifest = parse_manifest(head)
        reader = SnapshotReader.check(head, self._term(manifest.opening), self._keys.salt)
        present = [number for number, part in enumerate(manifest.parts) if part.size]
        parts, layout = reader.open(present, body[len(head) :]), self._layout
        if any(TENSOR + t.name not in parts for t in layout.tensors if t.role is not Role.FROZEN):
            raise PayloadError("a snapshot of another model")
        model = with_tensors(layout, _zeros(layout), parts)
        common = Common(reader.term.recipe, layout, model, manifest.position.round)
        load_state(common, parts)
        return common, manifest.position, reader.term

    def _from_base(self, relay: Target, start: pb.Position) -> Common:
        if not self._base:
            raise UnreachableError(
                f"{relay.name} has the log, but not the model that the run started from. "
                "Name that model's file with --base."
            )
        layout = self._layout
        own = _zeros(layout)
        own.frozen = {t.name: np.zeros(t.shape, np.float32) for t in layout.select(Role.FROZEN)}
        model = fitted(layout, own, self._base, "--base")
        marks = marks_of(layout, model, frozen.marks(layout, model.frozen), self._keys.salt)
        if model_digest(start.round, marks) != start.hash:
            raise ConfigError(
                "--base is not the model that the run started from, bit for bit. If no file has "
                "that model, set fleet.deposit = true, apply that, and start a device again."
            )
        return Common(self._recipe, layout, model, start.round)

    async def _apply_entries(
        self, relay: Target, common: Common, position: pb.Position, term: Term | None, last: int
    ) -> tuple[Common, Term | None]:
        follow, collector = pb.Follow(position=position, entries_only=True), Collector()
        request = pb.PullRequest(log=pb.LogFrame(follow=follow))
        async with aclosing(pulled_frames(self._dialer, relay, request)) as frames:
            while position.round < last:
                frame = (await anext(frames)).log
                if frame.tip.advice > frame.tip.ADVICE_ENTRIES:
                    raise UnreachableError(f"the log at {relay.name} has moved on. Try again.")
                most = self._sizes.most_bytes + OPENING_BYTES
                if not frame.entry.data or (data := collector.add(frame.entry, most)) is None:
                    continue
                entry = LogEntry.parse(data.tobytes())
                term = self._term(entry.opening) if entry.opening else term
                if not (term and (after := entry.after(position))):
                    raise PayloadError("an entry that does not follow the one before")
                entry.require_signed(after, term.leader)
                if entry.opening and entry.opening.restarts:
                    common = Common(term.recipe, self._layout, common.model, common.round)
                common.recipe = term.recipe
                if entry.message.sealed:
                    common.apply(
                        term.unseal(entry, position.hash, self._sizes), sgd(term.recipe.lr)
                    )
                position = after
        return common, term

    def _term(self, opening: pb.Opening) -> Term:
        term = Term.check(opening, self._authority, self._run, self._keys)
        if term.recipe.own_optimizer:
            raise UnreachableError(
                "the log alone does not give it, without the devices' optimizer."
            )
        return term


def _zeros(layout: Layout) -> Model:
    x, buffers = (np.zeros(layout.size(role), np.float32) for role in (Role.TRAINED, Role.BUFFER))
    return Model(x, buffers, {})
