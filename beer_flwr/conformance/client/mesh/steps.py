"""The steps of the cases on the mesh."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.client.mesh.mirror import Held
from beer_flwr.conformance.client.mesh.neighbour import Member
from beer_flwr.conformance.client.mesh.watch import MeshWatch, in_order, replay_body
from beer_flwr.conformance.client.mirror import Delta
from beer_flwr.conformance.client.steps.parcels import ParcelSteps
from beer_flwr.conformance.client.steps.views import ViewSteps
from beer_flwr.conformance.client.watch import NAME
from beer_flwr.conformance.script import Settings
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel


class MeshScript(MeshWatch, ViewSteps[Member], ParcelSteps[Member]):
    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        super().__init__(case, settings, folder)
        self._cut_round: list[Delta] = []  # every delta of the round that this era cut short

    # Whole passages

    async def do_start(self, *names: str) -> None:
        """The subject seeds a fleet of these members, and publishes round 1."""
        await self.do_accept()
        self.do_admit(*names, seed=True)
        for name in names:
            self.do_offer(name, joining=True)
        await self.do_train(1)

    async def do_meet(self) -> None:
        """Each member that has not offered yet offers the subject's own model."""
        for name, member in self.neighbours.items():
            await self._await_offer(member)
            if member.offer is None:
                self.do_offer(name)

    async def do_train(self, to: int) -> None:
        """Until the subject has published round `to`. It then waits for the others'."""
        while True:
            await self._await_delta(round_ := min(to, self.mirror.round + 1))
            if round_ == to:
                return
            self._supply(round_)

    async def do_train_all(self) -> None:
        await self.do_train(self.recipe.rounds)
        self._supply(self.recipe.rounds)
        await self.do_expect_report(activity="TRAINED", round=str(self.recipe.rounds))

    async def do_finish(self) -> None:
        """The offer of the final era shows that the subject has the right model, to the bit."""
        await self.do_train_all()
        self.do_links(*self.neighbours)
        await self.do_meet()
        await self.do_expect_report(activity="FINISHED", round=str(self.recipe.rounds))

    # Eras

    def do_links(self, *names: str) -> None:
        """A new era with these members, and new links to all of them."""
        own, members = self.mirror.unsettled, self.neighbours
        if own and self.begun and not any(member.broken_rule for member in members.values()):
            deltas = {name: member.delta(own.round) for name, member in members.items()}
            self._cut_round = in_order(deltas | {NAME: own})
        self._close(*members)
        self.closed_links.add(self.view.era)
        super().do_links(*names)
        self.enter_era()

    def do_offer(
        self,
        name: str,
        model: Literal["same", "behind", "ahead", "other"] = "same",
        round: int | None = None,
        like: str | None = None,
        joining: bool = False,
        need: str = "none",
    ) -> None:
        """`ahead` has completed the round that was cut short. `like` names another member."""
        member, mirror = self.neighbours[name], self.mirror
        held = replace(mirror.held, round=self.own_offer.round if round is None else round)
        if like:
            held = self.neighbours[like].held
        elif model == "behind":
            held = mirror.before
        elif model == "ahead":
            held = mirror.outcome(self._cut_round)[0]
        elif model == "other":
            held = Held(held.round, *(member.noise(v.size) for v in (held.x, held.b, held.frozen)))
        member.held, member.offer = held, held.offer(joining=joining)
        member.supplied = 0 if joining else held.round
        if held.round > self.recipe.rounds:
            member.broken_rule = "L14"
        else:
            self.read_offers()
        if self.agreed:
            for each in self.neighbours.values():
                each.supplied = max(each.supplied or 0, self.agreed.round)
        self.do_sync(name, need)

    async def do_give(
        self,
        kind: Literal["model", "replay"],
        asked: Literal["model", "replay"] | None = None,
        fault: Literal["", "digest", "garbage"] = "",
    ) -> None:
        """From whichever member the subject has asked."""
        donor, mirror = await self._await_request(asked or kind), self.mirror
        held = donor.held
        if kind == "model":
            x = held.x + np.float32(1) if fault else held.x
            self._post(donor, self._model_parcel(held.round, x, held.b, held.frozen))
        else:
            body = np.frombuffer(b"\xff" if fault else replay_body(self._cut_round), np.uint8)
            self._post(donor, Parcel.of(pb.Header(replay=pb.Replay(round=held.round)), body))
        if fault:
            donor.broken_rule = "E6" if kind == "model" else "E5"
            return
        if kind == "model":
            mirror.hold(held.round, held.x, held.b)
            mirror.frozen = held.frozen
        else:
            mirror.complete(self._cut_round)
            self.replayed = True
        self.begin_if_level()

    async def _await_offer(self, member: Member) -> None:
        await self.until(lambda: member.subject_offer, f"an offer for {member.name}")

    async def _await_request(self, need: Literal["model", "replay"]) -> Member:
        def asked() -> list[Member]:
            members = self.neighbours.values()
            return [m for m in members if any(p.header.sync.HasField(need) for p in m.inbox)]

        await self.until(asked, f"a Sync that needs a {need}")
        donor = asked()[0]
        donor.inbox.clear()
        return donor

    def _post(self, neighbour: Member, parcel: Parcel) -> None:
        super()._post(neighbour, parcel)
        self.complete_if_heard()
