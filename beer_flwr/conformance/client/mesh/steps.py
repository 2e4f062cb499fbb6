"""The steps of a member's cases."""

from copy import copy
from dataclasses import replace
from itertools import cycle
from typing import Literal

import numpy as np

from beer_flwr.conformance.client.mesh.neighbours import PlayedParent, noisy_sum
from beer_flwr.conformance.client.mesh.watch import MemberWatch
from beer_flwr.conformance.client.neighbour import PlayedNeighbour, golden
from beer_flwr.conformance.client.steps.stream import SILENCE
from beer_flwr.conformance.script import fill, require_equal
from beer_flwr.conformance.streams import UNKNOWN_FIELD
from beer_flwr.core.layout import Role
from beer_flwr.core.step.decision import Proposal
from beer_flwr.protocol.charter import Roll
from beer_flwr.protocol.log.entries import TERM_SHIFT
from beer_flwr.protocol.log.snapshots import head_size
from beer_flwr.protocol.log.store import INCOMING
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import SMALL_CHUNK_BYTES, chunks_of
from beer_flwr.wire.parcels import decode_delta


class MemberScript(MemberWatch):
    # Whole passages

    async def do_start(self, parent: str, silence: float = SILENCE) -> None:
        """The subject is admitted to a new log, and sends its delta for round 1."""
        await self.do_accept(silence)
        self.do_admit(parent)
        await self.do_open(self.parent)
        await self.do_train(1)

    async def do_open(self, parent: PlayedNeighbour) -> None:
        """The parent answers the subject's first Sync."""
        await self.do_expect_ask(parent)
        self.do_sync(parent)

    async def do_train(self, to: int) -> None:
        """Goes on until the parent holds the subject's input for round `to`."""
        while True:
            self.do_entry(count=self.awaited_round - self.mirror.round)
            await self.until(
                lambda: self.parent.held > self.parent.supplied,
                f"its input for round {self.mirror.round + 1}",
                lambda: self.call.report,
            )
            if self.parent.receipts[-1].round >= to:
                return
            await self.do_receipt()

    async def do_train_all(self) -> None:
        """Goes on until the log has the last round."""
        await self.do_train(self.recipe.rounds)
        await self.do_receipt()
        self.do_entry()

    async def do_finish(self) -> None:
        """Plays what is left of the run."""
        await self.do_train_all()
        self.do_check()
        await self.do_expect_finished()

    async def do_expect_finished(self) -> None:
        """The digest in its report shows that the subject has the leader's model, to the bit."""
        if self.view.incarnation:
            await self.do_expect_report(activity="FINISHED", round=self.recipe.rounds)
        await self.until_reported(lambda report: report.digest, "a digest")
        require_equal(self.call.report.digest, self.writer.digest(), "A17", "the leader's digest")

    # Views

    def do_admit(self, *names: str, seed: bool = False) -> None:
        """Starts a new incarnation, and the log unless it has begun."""
        if not self.view.era:
            self.do_term()
        super().do_admit(*names)

    def do_view(self, **fields: str) -> None:
        """Changes the view. Under a new plan, a new term comes first."""
        if self.view.era and self.view.era >> TERM_SHIFT != self.plan.revision:
            self.do_term()
        super().do_view(**fields)

    def do_false_log_key(self, name: str) -> None:
        """A new plan comes with a wrong key, and under it a view with a link to `name`."""
        self.plan.revision += 1
        signed, process = self._signed(self.plan), self.processes[name]
        signed.log_key = bytes(16)
        self.call.send(plan=signed)
        self.call.send(introduction=process.introduction(Roll(self.plan)))
        self._false_view(name, process.session, self.plan, "H1")

    # Receipts

    async def do_receipt(self, **fields: str) -> None:
        """The parent sends the receipt that is due, with these fields.

        It waits for the subject to enter the log's term, since an opening voids earlier receipts.
        """
        await self.do_expect_report(era=self.store.head.term)
        receipt = fill(self.parent.receipts[-1], fields)
        if receipt.kept > 1:
            self.parent.broken_rule = "Y4"
        elif receipt.HasField("kept"):
            self.mirror.member.settle(decode_delta(self.inputs[-1]), receipt.kept)
        self.do_next(self.parent)

    def do_lose(self) -> None:
        """The parent acts as if the subject's last input had been lost."""
        self.parent.held = 0

    # The log

    def do_term(self, opens: bool = True, restarts: bool = False) -> None:
        """The view names a new term. If its leader `opens` it, the opening follows."""
        self.view.era = 1 + max(self.view.era, self.plan.revision << TERM_SHIFT)
        self.view.recipe.CopyFrom(self.recipe)
        self.do_view()
        if opens and not self.view.HasField("leading"):
            self.do_opening(restarts)

    def do_opening(self, restarts: bool = False) -> None:
        """Opens the view's term. The leaders take turns, so that each term has a new signer."""
        leader = "za"[self.view.era % 2]
        opening = self.writer.opening(leader, self.view.era, self.plan, self.recipe)
        opening.restarts = restarts or not self.store.head.term
        self.store.go_on_from(self.writer.position)
        self.positions.append(self.writer.position)
        self._enter_term(opening)
        self.log(self.writer.open(opening, self.plan.revision))

    def do_entry(
        self, count: int = 1, weight: float | None = None, idle: int = 0, fades: bool = False
    ) -> None:
        """Logs so many rounds of noise. By default their weight changes a little each time."""
        for _ in range(count):
            usual = self.mirror.weight * (3 + self.mirror.round % 3)
            total = noisy_sum(self.noise, self.mirror, usual if weight is None else weight)
            self.mirror.apply(total := replace(total, proposal=Proposal(idle=idle), fades=fades))
            self.log(self.writer.append(total))

    def do_check(self) -> None:
        self.log(self.writer.check())

    def do_golden(self) -> None:
        """Puts the golden vectors of the recipe's compressor into the log from now on."""
        self.noise.golden = cycle(golden(self.recipe.compressor, valid=True).values())

    def do_false_entry(self, how: str) -> None:
        """The relay sends a round that is not in the log.

        It is `unsigned`, `unlinked`, `altered` or `unsealed`, or has this invalid golden vector.
        """
        total = noisy_sum(self.noise, self.mirror, 3)
        if how not in ("unsigned", "unlinked", "altered", "unsealed"):
            total = replace(total, payloads=(golden(self.recipe.compressor, valid=False)[how],))
        data = self.writer.forger(how).append(total).data
        # What is added to an altered entry is an unknown field, so only its signature tells.
        self._send_entry(data[:-64] + UNKNOWN_FIELD * (how == "altered") + data[-64:])

    async def do_false_opening(
        self, how: Literal["foreign", "proof", "unsigned", "leader", "term", "recipe", "run"]
    ) -> None:
        """The view names a new term, and the relay sends an opening for it that must not count."""
        self.do_term(opens=False)
        forger, plan = copy(self.writer), copy(self.plan)
        plan.run = "decaf" if how == "run" else plan.run
        opening = forger.opening(
            "Y" if how == "leader" else "b",  # The case's plan does not let Y aggregate.
            self.view.era + (how == "term") * (1 << TERM_SHIFT),
            plan,
            self.recipe,
            "foreign" if how == "foreign" else "right",
        )
        opening.recipe.lr *= 2 if how == "recipe" else 1
        if how in ("proof", "unsigned"):
            keys = self.fleet.keys("relay-0", "relay")
            forger.signer, own = keys.signer, pb.Entry(name="b", key=self.fleet.point(keys))
            opening.proof.entry = own.SerializeToString() if how == "proof" else opening.proof.entry
        await self.do_expect_report(following="CAUGHT_UP")
        self._send_entry(forger.open(opening, plan.revision).data)
        await self.do_probe()  # However slow the subject is, it has then read the opening.
        await self.do_wait()

    # Snapshots

    def do_other_model(self, round: int = 0, frozen: bool = False) -> None:
        """The leader's model now differs in one tensor. With a `round`, no log leads there."""
        model, self.may_stray = self.mirror.model, True
        model.x[:5] += np.float32(0.5)
        if frozen:
            model.frozen = self.layout.views(self.noise.vector(3), Role.FROZEN)
        if round:
            self.mirror.round = self.mirror.common.round = round
            self.writer.position = self.writer.start()

    def do_snapshot(
        self, whole: bool = True, fault: Literal["", "unsigned", "altered"] = ""
    ) -> None:
        """The relay gets a snapshot of the log's head."""
        data = bytearray(self.writer.forger(fault).snapshot(self._draw(), whole=whole))
        data[head_size(bytes(data))] ^= fault == "altered"  # in the first tensor
        self.store.files.append(INCOMING, bytes(data))
        self.store.adopt_snapshot()
        self.feed.tell()

    async def _probe(self, neighbour: PlayedNeighbour) -> None:
        """A child need not answer a Sync, so it is sent a Resync."""
        self.do_resync(neighbour)
        self.call.answered = self.call.sent
        await self.do_expect_ask(neighbour)
        self.do_sync(neighbour)

    def _enter_term(self, opening: pb.Opening) -> None:
        """Follows an opening. It voids the receipts, since the last leader may have lost a sum."""
        self.mirror.common.recipe = self.mirror.recipe
        if opening.restarts:
            self.mirror.restart(opening.term)
            self.writer.common = self.mirror.common
        for receipt in self.parent.receipts[: self.parent.supplied]:
            receipt.round = 0

    def _send_entry(self, data: bytes) -> None:
        for chunk in chunks_of([data], len(data), SMALL_CHUNK_BYTES):
            self._send_log(pb.LogFrame(entry=chunk))

    def _new_neighbour(self, name: str, link: int) -> PlayedNeighbour:
        """A new parent. What the last one has not receipted is still due."""
        last = self.parent
        self.parent = PlayedParent(self.processes[name], link, last.receipts)
        self.parent.supplied = last.supplied
        return self.parent

    def _resume(self) -> None:
        self.view.paused = ""
        self.do_term()
