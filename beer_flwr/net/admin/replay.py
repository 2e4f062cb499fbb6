"""The admin reads the log: it applies a relay's entries to a snapshot, as a device would."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Self

import numpy as np

from beer_flwr.core.layout import Array, Model, Payload, Role
from beer_flwr.core.step.mesh import Common
from beer_flwr.core.step.stages import sgd
from beer_flwr.errors import ConfigError, PayloadError, UnreachableError
from beer_flwr.fleet.certificates import public_key
from beer_flwr.fleet.relays import Target
from beer_flwr.fleet.saved_models import load_by_name
from beer_flwr.net.admin.admin import Admin
from beer_flwr.net.downloads import download, pulled_frames
from beer_flwr.progress import log_bar
from beer_flwr.protocol.log.entries import OPENING_BYTES, LogEntry, Term
from beer_flwr.protocol.log.snapshots import (
    LENGTH_BYTES,
    SnapshotReader,
    head_size,
    marks_of,
    model_digest,
    parse_manifest,
    pieces_of,
)
from beer_flwr.protocol.log_keys import LogKeys
from beer_flwr.protocol.node.mesh.state import load_state, with_tensors
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire import frozen
from beer_flwr.wire.chunks import Collector
from beer_flwr.wire.codec import decode_layout, decode_recipe
from beer_flwr.wire.parcels import Sizes

_LONG_REPLAY_BYTES = 1 << 30  # They take seconds to decode.


class Replay:
    """Follows one relay's log up to a round. Its properties then describe that round."""

    def __init__(
        self, admin: Admin, relay: Target, plan: pb.Plan, status: pb.StatusResponse
    ) -> None:
        self._admin, self._relay, self._run = admin, relay, plan.run
        self._keys = LogKeys.issue(admin.bundle.authority_keys().signer, plan.run, plan.revision)
        self._layout, recipe = decode_layout(status.layout), decode_recipe(status.recipe)
        self._sizes = Sizes(self._layout, recipe)
        x, buffers = (
            np.zeros(self._layout.size(role), np.float32) for role in (Role.TRAINED, Role.BUFFER)
        )
        self._common = Common(recipe, self._layout, Model(x, buffers, {}), 0)
        self._term: Term | None = None

    @property
    def round(self) -> int:
        return self._common.round

    @property
    def tensors(self) -> dict[str, Array]:
        """The model by the layout's names, without frozen tensors that nobody has supplied."""
        return self._common.model.named(self._layout)

    @property
    def is_final(self) -> bool:
        """Whether this is the last round of the recipe that the leader has signed."""
        return bool(self._term and self.round == self._term.recipe.rounds)

    async def up_to(self, round_: int | None, base: Mapping[str, Array]) -> Self:
        """Goes to that round, or else to the log's head. `base` is the run's starting model."""
        name = self._relay.name
        async with self._following(pb.Follow()) as frames:
            while not (tip := (await anext(frames)).log.tip).advice:
                pass
        round_ = tip.head.round if round_ is None else round_
        if not tip.head.term or tip.head.round < round_:
            raise UnreachableError(f"the log at {name} does not reach round {round_:,}.")
        if tip.ticket and tip.snapshot.round <= round_:
            position = await self._load_snapshot(tip.ticket, base)
        elif tip.base.term:
            raise UnreachableError(f"the log at {name} no longer has round {round_:,}.")
        else:
            position, model = tip.base, self._from_base(base, {})
            if model_digest(position.round, self._marks(model)) != position.hash:
                raise _not_the_start()
            self._common = Common(self._common.recipe, self._layout, model, position.round)
        collector, most = Collector(), self._sizes.most_bytes + OPENING_BYTES
        start, each = position.round, self._sizes.model_bytes  # A round updates the whole model.
        async with self._following(pb.Follow(position=position, entries_only=True)) as frames:
            while position.round < round_:
                frame = (await anext(frames)).log
                if frame.tip.advice > frame.tip.ADVICE_ENTRIES:
                    raise UnreachableError(f"the log at {name} has moved on. Try again.")
                if frame.entry.data and (data := collector.add(frame.entry, most)) is not None:
                    before = position.round
                    position = self._apply(LogEntry.parse(data.tobytes()), position)
                    if (round_ - start) * each >= _LONG_REPLAY_BYTES:
                        log_bar(
                            "replaying the log",
                            before - start,
                            position.round - start,
                            round_ - start,
                        )
        return self

    def _following(self, follow: pb.Follow) -> "aclosing[AsyncGenerator[pb.RelayFrame, None]]":
        request = pb.PullRequest(log=pb.LogFrame(follow=follow))
        return aclosing(pulled_frames(self._admin.dialer, self._relay, request))

    async def _load_snapshot(self, ticket: int, base: Mapping[str, Array]) -> pb.Position:
        request = pb.PullRequest(log=pb.LogFrame(fetch=pb.Fetch(ticket=ticket, all=True)))
        most, layout = self._sizes.most_snapshot_bytes, self._layout
        body = await download(self._admin.dialer, self._relay, request, most)
        head = body[: head_size(body[:LENGTH_BYTES].tobytes())].tobytes()
        manifest = parse_manifest(head)
        reader = SnapshotReader.check(head, self._enter(manifest.opening), self._keys.salt)
        present = [number for number, part in enumerate(manifest.parts) if part.size]
        parts = reader.open(present, body[len(head) :])
        needed = {
            n for n, piece in pieces_of(layout).items() if piece.tensor.role is not Role.FROZEN
        }
        if needed <= parts.keys():
            model = with_tensors(layout, self._common.model, parts)
        else:
            model = self._from_base(base, parts)
            marks = self._marks(model)
            wrong = [p.name for p in manifest.parts if p.name in needed and marks[p.name] != p.mark]
            if wrong:
                raise _not_the_start(f" in {wrong[0].partition('/')[2]!r}")
        self._common = Common(reader.term.recipe, layout, model, manifest.position.round)
        load_state(self._common, parts)
        return manifest.position

    def _from_base(self, base: Mapping[str, Array], parts: Mapping[str, Payload]) -> Model:
        """The admin's starting model, with the parts of a partial snapshot in it."""
        if not base:
            raise UnreachableError(
                f"{self._relay.name} has the log, but not the model that the run started from. "
                "Name that model's file with --base."
            )
        layout, zeros = self._layout, self._common.model
        zeros.frozen = {t.name: np.zeros(t.shape, np.float32) for t in layout.select(Role.FROZEN)}
        if not parts:
            return load_by_name(layout, zeros, base, "--base")
        # No file has new layers or rows. The snapshot does, except where all have made them alike.
        start, new = dict(base), []
        for tensor in layout.tensors:
            key = next((key for key in (tensor.name, *tensor.aliases) if key in base), None)
            if key is None:
                new.append(tensor.name)
            elif base[key].size < tensor.size and base[key].dtype.kind == "f":
                padding = 0, tensor.size - base[key].size
                start[tensor.name] = np.pad(base[key].ravel(), padding).reshape(tensor.shape)
        return with_tensors(layout, load_by_name(layout, zeros, start, "--base", new), parts)

    def _marks(self, model: Model) -> dict[str, bytes]:
        layout = self._layout
        return marks_of(layout, model, frozen.marks(layout, model.frozen), self._keys.salt)

    def _apply(self, entry: LogEntry, position: pb.Position) -> pb.Position:
        """Checks and applies the entry after `position`, and returns where it leads."""
        term = self._enter(entry.opening) if entry.opening else self._term
        if not (term and (after := entry.after(position))):
            raise PayloadError("an entry that does not follow the one before")
        entry.require_signed(after, term.leader)
        if entry.opening and entry.opening.restarts:
            self._common = Common(term.recipe, self._layout, self._common.model, self.round)
        self._common.recipe = term.recipe
        if entry.message.sealed:
            self._common.apply(term.unseal(entry, position.hash, self._sizes), sgd(term.recipe.lr))
        return after

    def _enter(self, opening: pb.Opening) -> Term:
        authority = public_key(self._admin.bundle.authority)
        self._term = Term.check(opening, authority, self._run, self._keys)
        if self._term.recipe.own_optimizer:
            raise UnreachableError(
                "the log alone does not give it, without the devices' optimizer."
            )
        return self._term


def _not_the_start(where: str = "") -> ConfigError:
    return ConfigError(
        f"--base is not the model that the run started from, bit for bit{where}. If no file has "
        "that model, set fleet.deposit = true, apply that, and start a device again."
    )
