"""The steps of the cases on the mesh."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.client.mesh.mirror import Held, Past
from beer_flwr.conformance.client.mesh.neighbour import Member
from beer_flwr.conformance.client.mesh.watch import MeshWatch, in_order, past_rounds
from beer_flwr.conformance.client.steps.seals import SealSteps
from beer_flwr.conformance.client.watch import NAME
from beer_flwr.conformance.script import Settings
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel


class MeshScript(MeshWatch, SealSteps[Member]):
    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        super().__init__(case, settings, folder)
        self._missed: list[Past] = []  # the rounds that a member who is `ahead` has completed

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

    # Members that are late or broken

    def do_pass(self, name: str, rests: bool = False) -> None:
        """Its next delta is a pass."""
        member = self.neighbours[name]
        assert member.supplied is not None
        member.pass_round(member.supplied + 1, 0 if rests else member.examples)
        self.do_delta(name)

    def do_scale(self, name: str, q: float = 1, buffers: float = 1) -> None:
        """Its next deltas have so many times the usual values, and an honest length."""
        member = self.neighbours[name]
        member.scale, member.buffer_scale = q, buffers

    # Eras

    def do_links(self, *names: str) -> None:
        """A new era with these members, and new links to all of them."""
        self._cut_short()
        self._close(*self.neighbours)
        self.closed_links.add(self.view.era)
        super().do_links(*names)
        self.enter_era()

    def do_set_aside(self, rounds: int) -> None:
        """The others complete the subject's round, and then so many more in an era without it."""
        self._cut_short()
        for i in range(rounds):
            t = self.mirror.round + 2 + i
            deltas = {name: member.invent(t) for name, member in self.neighbours.items()}
            self._missed.append(Past(not i, in_order(deltas)))
        self.do_evict()

    def _cut_short(self) -> None:
        own, members = self.mirror.unsettled, self.neighbours
        if own and self.begun and not any(member.broken_rule for member in members.values()):
            deltas = {name: member.delta(own.round) for name, member in members.items()}
            self._missed = [Past(self.mirror.restarted, in_order(deltas | {NAME: own}))]
        self.begun = False

    def do_offer(
        self,
        name: str,
        model: Literal["same", "behind", "ahead", "other"] = "same",
        round: int | None = None,
        like: str | None = None,
        joining: bool = False,
        need: str = "none",
    ) -> None:
        """`ahead` has completed the rounds that the subject missed. `like` names another member."""
        member, mirror = self.neighbours[name], self.mirror
        held = replace(mirror.held, round=self.own_offer.round if round is None else round)
        if like:
            held = self.neighbours[like].held
        elif model == "behind":
            t = mirror.round - 1 if round is None else round
            held = Held(t, *mirror.models[t], mirror.frozen)
        elif model == "ahead":
            held = mirror.outcome(self._missed)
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
        fault: Literal["", "digest", "garbage"] = "",
    ) -> None:
        """From whichever member the subject has asked. A model answers either need."""
        donor, mirror = await self._await_request({kind, "replay"}), self.mirror
        held = donor.held
        if kind == "model":
            x = held.x + np.float32(1) if fault else held.x
            self._post(donor, self._model_parcel(held.round, x, held.b, held.frozen))
        else:
            data = b"\xff" if fault else past_rounds(self._missed).SerializeToString()
            body, self.replay_failed = np.frombuffer(data, np.uint8), bool(fault)
            self._post(donor, Parcel.of(pb.Header(replay=pb.Replay(round=held.round)), body))
        if fault:
            donor.broken_rule = "E6" if kind == "model" else "E5"
            return
        if kind == "model":
            mirror.adopt(held)
        else:
            mirror.replay(self._missed)
        self.begin_if_level()

    async def _await_offer(self, member: Member) -> None:
        await self.until(lambda: member.subject_offer, f"an offer for {member.name}")

    async def _await_request(self, needs: set[str]) -> Member:
        def asked() -> list[Member]:
            return [
                member
                for member in self.neighbours.values()
                if needs & {parcel.header.sync.WhichOneof("need") for parcel in member.inbox}
            ]

        await self.until(asked, f"a Sync that needs a {' or a '.join(sorted(needs))}")
        donor = asked()[0]
        donor.inbox.clear()
        return donor

    def _post(self, neighbour: Member, parcel: Parcel) -> None:
        super()._post(neighbour, parcel)
        self.complete_if_heard()
