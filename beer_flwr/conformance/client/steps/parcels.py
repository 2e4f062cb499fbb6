"""Steps in which a neighbour sends a parcel or waits for one, or a relay tampers with one."""

from copy import copy
from typing import Literal

import numpy as np

from beer_flwr.conformance.client.process import Process
from beer_flwr.conformance.client.steps.plans import PlanSteps
from beer_flwr.conformance.client.watch import N
from beer_flwr.conformance.script import QUIET_SECONDS, describe, matches, require, show
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import cut_small
from beer_flwr.wire.parcels import Parcel
from beer_flwr.wire.seal import Key


class ParcelSteps(PlanSteps[N]):
    # Sending

    def do_sync(self, name: str, ask: bool = False) -> None:
        neighbour = self.neighbours[name]
        neighbour.inbox.clear()
        self._post(neighbour, Parcel.of(pb.Header(sync=neighbour.sync(ask=ask))))

    def do_next(self, name: str) -> None:
        """Sends the delta or the receipt that is due from this neighbour."""
        neighbour = self.neighbours[name]
        neighbour.supplied += 1
        self._post(neighbour, neighbour.parcel(neighbour.supplied))

    def do_repeat(self, name: str, number: int) -> None:
        """Sends one again, as a new parcel."""
        self._post(self.neighbours[name], self.neighbours[name].parcel(number))

    def do_stray(self, name: str, number: int, serial: int = 0, link: int = 0) -> None:
        """Sends a well-formed one with other values, which the subject has to drop."""
        neighbour = self.neighbours[name]
        chunks = self._seal(neighbour, neighbour.invent(number), serial=serial)
        self._deliver(link or neighbour.link, *chunks)

    def do_malform(self, name: str, how: Literal["kind", "sizes", "long"]) -> None:
        """Sends the one that is due without a kind, with false sizes, or with a byte too many."""
        neighbour = self.neighbours[name]
        parcel = neighbour.invent(neighbour.supplied + 1)
        if how == "kind":
            parcel.header.ClearField(parcel.header.WhichOneof("kind") or "sync")
        elif how == "sizes":
            parcel.header.sizes.append(1 << 20)
        else:
            first, *rest = parcel.parts or [np.zeros(0, np.uint8)]
            parcel = Parcel.of(parcel.header, np.append(first, np.uint8(0)), *rest)
        neighbour.broken_rule = "L14"
        self._post(neighbour, parcel)

    def do_cut(self, name: str, pieces: int) -> None:
        """Seals the one that is due into this many chunks, for `piece` to send."""
        neighbour = self.neighbours[name]
        self._seal(neighbour, neighbour.parcel(neighbour.supplied + 1), pieces=pieces)

    def do_piece(self, name: str, *indices: int, completes: bool = False) -> None:
        neighbour = self.neighbours[name]
        neighbour.supplied += completes
        self._deliver(neighbour.link, *(neighbour.last_chunks[index] for index in indices))

    # Waiting

    async def do_expect(self, name: str, kind: str, **wanted: str) -> None:
        """Takes a parcel that came since the neighbour's last Sync, and all like it before."""
        inbox = self.neighbours[name].inbox

        def seen() -> dict[int, dict[str, object]]:
            return {i: _describe(p.header) for i, p in enumerate(inbox) if p.header.HasField(kind)}  # type: ignore[arg-type]

        found = await self.until(
            lambda: [index for index, fields in seen().items() if matches(fields, wanted)],
            f"a {kind.title()} for {name} {show(wanted)}".strip(),
            lambda: "; ".join(map(show, seen().values())) or f"no {kind.title()}",
        )
        inbox[:] = [p for i, p in enumerate(inbox) if i > found[0] or i not in seen()]

    async def do_expect_no(self, name: str, kind: str) -> None:
        await self.do_wait()
        for parcel in self.neighbours[name].inbox:
            right = parcel.header.WhichOneof("kind") != kind
            require(right, None, f"no {kind.title()} for {name}", parcel.header)

    async def do_expect_ask(self, name: str) -> None:
        """The subject repairs the link. On a graph, it must still need the delta that is due."""
        need = "none" if self.recipe.mesh else str(self.neighbours[name].supplied + 1)
        await self.do_expect(name, "sync", ask="true", need=need)

    async def do_probe(self) -> None:
        """The answers to these Syncs show that the subject has read all before them."""
        for name, neighbour in self.neighbours.items():
            if not neighbour.broken_rule:
                self.do_sync(name, ask=True)
                frames = self.call.sent
                await self.do_expect(name, "sync")
                self.call.answered = frames

    async def do_hold(self) -> None:
        """Gives the subject time to take a step that it must not take."""
        await self.do_probe()
        await self.do_wait()

    async def do_wait(self) -> None:
        await self.within(QUIET_SECONDS)

    # Keys

    async def do_expect_new_key(self) -> None:
        """The subject answers each neighbour under a key that nobody held before the last view."""
        await self.do_probe()
        for name, neighbour in self.neighbours.items():
            key = neighbour.process.subject_key
            fresh = key and key.secret not in self.earlier_secrets
            require(fresh, "Q3", f"a new key for {name}", "an earlier one")

    def do_forget_key(self, name: str) -> None:
        """The neighbour acts as if the subject's grant had been lost."""
        self.processes[name].subject_key = None

    def do_rekey(self, name: str) -> None:
        self.processes[name].rekey()

    def do_restart(self, name: str) -> None:
        """The node has a new process, on a new link. Its serials and keys count from the start."""
        self.processes[name] = Process(self.stage.keys(name, "node"))
        self.do_reopen(name)

    # Tampering

    def do_tamper(self, name: str, how: Literal["bit", "serial", "size", "sender", "link"]) -> None:
        """Delivers what the neighbour has not sealed so, or has sealed for another link."""
        neighbour, forger = self._forger(name)
        parcel = self._addressed(neighbour.invent(neighbour.supplied + 1), neighbour.link)
        if how == "sender":
            forger.keyring.key = Key(
                forger.keyring.key.number, self.processes["b"].keyring.key.secret
            )
        elif how == "link":  # If the subject took this, it would send its deltas again.
            sync = neighbour.sync(ask=False)
            sync.MergeFrom(pb.Sync() if self.recipe.mesh else pb.Sync(delta=1))
            sync.holds = 0
            parcel = self._addressed(Parcel.of(pb.Header(sync=sync)), 99)
        [chunk] = forger.seal(parcel)
        chunk.data = bytes([chunk.data[0] ^ (how == "bit")]) + chunk.data[1:]
        chunk.serial += 1000 * (how == "serial")
        chunk.size = 2**40 * (how == "size")
        self._deliver(neighbour.link, chunk)

    def do_false_key(
        self, name: str, how: Literal["lost", "unsigned", "earlier", "other-plan"]
    ) -> None:
        """Delivers the parcel that is due under a key that the subject must not hold."""
        neighbour, forger = self._forger(name)
        forger.keyring.key = Key(forger.keyring.key.number + (-1 if how == "earlier" else 1))
        if how == "unsigned":
            forger.keyring.signer = self.stage.keys("relay-0", "relay").signer
        if how != "lost":
            revision = self.plan.revision - (how == "other-plan")
            self._deliver(neighbour.link, forger.grant(self.own, revision))
        parcel = self._addressed(neighbour.invent(neighbour.supplied + 1), neighbour.link)
        self._deliver(neighbour.link, *forger.seal(parcel))

    def do_replay(self, name: str) -> None:
        """Delivers the neighbour's last parcel again, byte for byte."""
        neighbour = self.neighbours[name]
        neighbour.inbox.clear()
        self._deliver(neighbour.link, *neighbour.last_chunks)

    def _forger(self, name: str) -> tuple[N, Process]:
        """The neighbour, and a copy of its process whose key may be changed."""
        neighbour = self.neighbours[name]
        self._grant_if_owed(neighbour)
        neighbour.inbox.clear()
        forger = copy(neighbour.process)
        forger.keyring = copy(forger.keyring)
        return neighbour, forger

    async def _await_delta(self, round_: int) -> None:
        await self.until(
            lambda: round_ in self.published,
            f"delta {round_}",
            lambda: f"no delta. Its last report: {show(self.call.report)}",
        )

    def _post(self, neighbour: N, parcel: Parcel) -> None:
        self._deliver(neighbour.link, *self._seal(neighbour, parcel))

    def _seal(self, neighbour: N, parcel: Parcel, **how: int) -> list[pb.Chunk]:
        self._grant_if_owed(neighbour)
        addressed = self._addressed(parcel, neighbour.link)
        neighbour.last_chunks = neighbour.process.seal(addressed, **how)
        return neighbour.last_chunks

    def _addressed(self, parcel: Parcel, link: int) -> Parcel:
        parcel.header.links[:] = [link]  # The seal leaves this out of a delta.
        return parcel

    def _grant_if_owed(self, neighbour: N) -> None:
        if neighbour.process.owes_grant:
            neighbour.process.owes_grant = False
            self._deliver(neighbour.link, neighbour.process.grant(self.own, self.plan.revision))

    def _deliver(self, link: int, *chunks: pb.Chunk) -> None:
        for chunk in chunks:
            chunk.links[:] = [link]
            for piece in cut_small(chunk) if self.call.hello.small_frames else [chunk]:
                self.traffic["bytes_received"].append(piece)
                self._send(chunk=piece)


def _describe(header: pb.Header) -> dict[str, object]:
    sync, need = header.sync, header.sync.WhichOneof("need") or "none"
    return describe(getattr(header, header.WhichOneof("kind") or "")) | {
        "offer": sync.offer.round if sync.HasField("offer") else "none",
        "need": sync.delta if need == "delta" else need,
    }
