"""Steps in which a neighbour sends a parcel or waits for one, or a relay tampers with one.

A neighbour's parcels are numbered, and the one after the last that it has sent is *due*.
"""

from copy import copy
from typing import Literal

import numpy as np

from beer_flwr.conformance.client.neighbour import PlayedNeighbour, golden
from beer_flwr.conformance.client.process import Process
from beer_flwr.conformance.client.steps.plans import PlanSteps
from beer_flwr.conformance.client.watch import N
from beer_flwr.conformance.script import QUIET_SECONDS, Fields, describe, require, show
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import cut_small
from beer_flwr.wire.parcels import Parcel
from beer_flwr.wire.seal import Key


class ParcelSteps(PlanSteps[N]):
    # Sending

    def do_set(self, neighbour: N, **traits: float | bool) -> None:
        """Changes attributes of the neighbour, and so what it sends from now on."""
        vars(neighbour).update(traits)

    def do_sync(self, neighbour: N, ask: bool = False) -> None:
        neighbour.inbox.clear()
        self._post(neighbour, Parcel.of(pb.Header(sync=neighbour.sync(ask=ask))))

    def do_next(self, neighbour: N) -> None:
        """Sends the delta or the receipt that is due."""
        neighbour.supplied += 1
        self._post(neighbour, neighbour.parcel(neighbour.supplied))

    def do_repeat(self, neighbour: N, number: int) -> None:
        """Sends an earlier delta or receipt again, as a new parcel."""
        self._post(neighbour, neighbour.parcel(number))

    def do_stray(self, neighbour: N, number: int, serial: int = 0, link: int = 0) -> None:
        """Sends a well-formed delta or receipt with other values, which the subject has to drop."""
        chunks = self._seal(neighbour, neighbour.invent(number), serial=serial)
        self._deliver(link or neighbour.link, *chunks)

    def do_malform(self, neighbour: N, how: str, rule: str = "L14") -> None:
        """Sends the parcel that is due in a form that the subject has to complain of.

        It has no `kind`, has false `sizes`, is a byte too `long`, or else has the invalid golden
        vector of this name as its payload.
        """
        parcel = neighbour.invent(neighbour.supplied + 1)
        first, *rest = parcel.parts or [np.zeros(0, np.uint8)]
        if how == "kind":
            parcel.header.ClearField(parcel.header.WhichOneof("kind") or "sync")
        elif how == "sizes":
            parcel.header.sizes.append(1 << 20)
        elif how == "long":
            parcel = Parcel.of(parcel.header, np.append(first, np.uint8(0)), *rest)
        else:
            payload = golden(self.recipe.compressor, valid=False)[how]
            parcel = Parcel.of(parcel.header, payload, *rest)
        neighbour.broken_rule = rule
        self._post(neighbour, parcel)

    def do_cut(self, neighbour: N, pieces: int) -> None:
        """Seals the parcel that is due into this many chunks, for `piece` to send."""
        self._seal(neighbour, neighbour.parcel(neighbour.supplied + 1), pieces=pieces)

    def do_piece(self, neighbour: N, *indices: int, completes: bool = False) -> None:
        neighbour.supplied += completes
        self._deliver(neighbour.link, *(neighbour.last_chunks[index] for index in indices))

    # Waiting

    async def do_expect(self, neighbour: N, kind: str, **wanted: object) -> None:
        """Takes a parcel that came since the neighbour's last Sync, and all of its kind before."""
        index = await self.find(
            f"a {kind.title()} for {neighbour.name}",
            wanted,
            lambda: [_describe(header, kind) for header in neighbour.inbox[kind]],
        )
        del neighbour.inbox[kind][: index + 1]

    async def do_expect_no(self, neighbour: N, kind: str) -> None:
        await self.do_wait()
        seen = "; ".join(map(show, neighbour.inbox[kind]))
        require(not seen, None, f"no {kind.title()} for {neighbour.name}", seen)

    async def do_expect_ask(self, neighbour: N) -> None:
        """The subject repairs the link. On a graph, it must still need the delta that is due."""
        need = "none" if self.recipe.mesh else neighbour.supplied + 1
        await self.do_expect(neighbour, "sync", ask=True, need=need)

    async def do_probe(self) -> None:
        """Makes the subject answer along each link, which shows that it has read all before."""
        for neighbour in self.neighbours.values():
            if not neighbour.broken_rule:
                await self._probe(neighbour)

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

    def do_forget_key(self, neighbour: N) -> None:
        """The neighbour acts as if the subject's grant had been lost."""
        neighbour.process.subject_key = None

    def do_rekey(self, neighbour: N) -> None:
        neighbour.process.rekey()

    def do_restart(self, name: str) -> None:
        """The node has a new process, on a new link. Its serials and keys count from the start."""
        self.processes[name] = Process(name, self.fleet.keys(name, "node"))
        self.do_reopen(name)

    # Tampering

    def do_tamper(
        self, neighbour: N, how: Literal["bit", "serial", "size", "sender", "link"]
    ) -> None:
        """Delivers what the neighbour has not sealed so, or has sealed for another link."""
        forger, parcel = self._forger(neighbour), neighbour.invent(neighbour.supplied + 1)
        if how == "sender":
            secret = self.processes["b"].keyring.key.secret
            forger.keyring.key = Key(forger.keyring.key.number, secret)
        elif how == "link":  # If the subject took this, it would send its deltas again.
            sync = neighbour.sync(ask=False)
            sync.MergeFrom(pb.Sync() if self.recipe.mesh else pb.Sync(delta=1))
            sync.holds = 0
            parcel = Parcel.of(pb.Header(sync=sync))
        [chunk] = forger.seal(parcel, 99 if how == "link" else neighbour.link)
        chunk.data = bytes([chunk.data[0] ^ (how == "bit")]) + chunk.data[1:]
        chunk.serial += 1000 * (how == "serial")
        chunk.size = 2**40 * (how == "size")
        self._deliver(neighbour.link, chunk)

    def do_false_key(
        self, neighbour: N, how: Literal["lost", "unsigned", "earlier", "other-plan"]
    ) -> None:
        """Delivers the parcel that is due under a key that the subject must not hold."""
        forger, parcel = self._forger(neighbour), neighbour.invent(neighbour.supplied + 1)
        forger.rekey(-1 if how == "earlier" else 1)
        if how == "unsigned":
            forger.keyring.signer = self.fleet.keys("relay-0", "relay").signer
        if how != "lost":
            revision = self.plan.revision - (how == "other-plan")
            self._deliver(neighbour.link, forger.grant(self.own, revision))
        self._deliver(neighbour.link, *forger.seal(parcel, neighbour.link))

    def do_replay(self, neighbour: N) -> None:
        """Delivers the neighbour's last parcel again, byte for byte."""
        neighbour.inbox.clear()
        self._deliver(neighbour.link, *neighbour.last_chunks)

    async def _probe(self, neighbour: N) -> None:
        self.do_sync(neighbour, ask=True)
        self.call.answered = self.call.sent
        await self.do_expect(neighbour, "sync")

    def _forger(self, neighbour: PlayedNeighbour) -> Process:
        """A copy of the neighbour's process, whose key may be changed."""
        self._grant_if_owed(neighbour)
        neighbour.inbox.clear()
        forger = copy(neighbour.process)
        forger.keyring = copy(forger.keyring)
        return forger

    def _post(self, neighbour: PlayedNeighbour, parcel: Parcel) -> None:
        """Seals a parcel of the neighbour, and delivers it."""
        self._deliver(neighbour.link, *self._seal(neighbour, parcel))

    def _seal(self, neighbour: PlayedNeighbour, parcel: Parcel, **how: int) -> list[pb.Chunk]:
        self._grant_if_owed(neighbour)
        neighbour.last_chunks = neighbour.process.seal(parcel, neighbour.link, **how)
        return neighbour.last_chunks

    def _grant_if_owed(self, neighbour: PlayedNeighbour) -> None:
        if neighbour.process.owes_grant:
            neighbour.process.owes_grant = False
            self._deliver(neighbour.link, neighbour.process.grant(self.own, self.plan.revision))

    def _deliver(self, link: int, *chunks: pb.Chunk) -> None:
        for chunk in chunks:
            chunk.links[:] = [link]
            for piece in cut_small(chunk) if self.call.hello.small_frames else [chunk]:
                self.traffic["bytes_received"].append(piece)
                self.call.send(chunk=piece)


def _describe(header: pb.Header, kind: str) -> Fields:
    sync, need = header.sync, header.sync.WhichOneof("need") or "none"
    return describe(getattr(header, kind)) | {
        "offer": sync.offer.round if sync.HasField("offer") else "none",
        "need": sync.delta if need == "delta" else need,
    }
