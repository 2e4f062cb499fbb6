"""Steps on keys, and steps in which a relay tampers with what a neighbour sends."""

from copy import copy
from typing import Literal

from beer_flwr.conformance.client.sealing import Process, plaintext
from beer_flwr.conformance.client.steps.exports import ExportSteps
from beer_flwr.conformance.client.steps.parcels import Kind, ParcelSteps
from beer_flwr.conformance.client.steps.plans import PlanSteps
from beer_flwr.conformance.client.watch import N
from beer_flwr.conformance.script import require
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel

Tampering = Literal["bit", "serial", "size", "era", "sender"]
FalseKey = Literal["lost", "unsigned", "earlier", "other-plan"]


class SealSteps(ParcelSteps[N], PlanSteps[N], ExportSteps[N]):
    async def do_expect_new_key(self) -> None:
        """It answers each neighbour under a key that nobody held before the last view."""
        await self.do_probe()
        for name, neighbour in self.neighbours.items():
            assert neighbour.process.subject_key
            number, secret = neighbour.process.subject_key
            expected = f"a new key for {name}"
            require(secret not in self.earlier_secrets, "Q3", expected, f"key {number} again")

    def do_forget_key(self, name: str) -> None:
        """As if the subject's grant had been lost."""
        self.neighbours[name].process.subject_key = None

    def do_rekey(self, name: str) -> None:
        self.neighbours[name].process.rekey()

    def do_restart(self, name: str) -> None:
        """A new process of that node, on a new link. Its serials and keys count from the start."""
        self.processes[name] = Process(self.stage.keys(name, "node"))
        self.do_reopen(name)

    def do_tamper(self, name: str, how: Tampering) -> None:
        """A delta of the round that is due, which the neighbour has not sealed so."""
        neighbour = self.neighbours[name]
        self._grant_if_owed(neighbour)
        process = copy(neighbour.process)
        if how == "sender":
            other = next(n for n in self.neighbours.values() if n is not neighbour)
            process.secret = other.process.secret
        [chunk] = process.seal(self._invented(neighbour), self.sealed_era + (how == "era"))
        if how == "bit":
            chunk.data = bytes([chunk.data[0] ^ 1]) + chunk.data[1:]
        elif how == "serial":
            chunk.serial += 1000
        elif how == "size":
            chunk.size = 2**40
        neighbour.inbox.clear()
        self._deliver(neighbour.link, chunk)

    def do_false_key(self, name: str, how: FalseKey) -> None:
        """A delta of the round that is due, under a key that the subject must not hold."""
        neighbour = self.neighbours[name]
        self._grant_if_owed(neighbour)
        process = copy(neighbour.process)
        process.rekey()
        if how == "unsigned":
            process.keys = self.stage.keys("relay-0", "relay")
        elif how == "earlier":
            process.number -= 2
        if how != "lost":
            grant = process.grant(self.wrapping_key, self.plan.revision - (how == "other-plan"))
            self._deliver(neighbour.link, pb.Chunk(grant=grant))
        neighbour.inbox.clear()
        self._deliver(neighbour.link, *process.seal(self._invented(neighbour), self.sealed_era))

    def do_misroute(self, name: str) -> None:
        """A Sync that needs all deltas again, which the neighbour sent along another link."""
        neighbour = self.neighbours[name]
        self._grant_if_owed(neighbour)
        text = plaintext(Parcel.of(pb.Header(sync=pb.Sync(offer=neighbour.offer, delta=1))), 99)
        neighbour.inbox.clear()
        self._deliver(neighbour.link, *neighbour.process.seal(text, self.sealed_era))

    def do_replay(self, name: str) -> None:
        """Its last parcel again, byte for byte."""
        neighbour = self.neighbours[name]
        neighbour.inbox.clear()
        self._deliver(neighbour.link, *neighbour.last_chunks)

    async def do_expect_no(self, name: str, kind: Kind) -> None:
        await self.do_wait()
        for parcel in self.neighbours[name].inbox:
            expected = f"no {kind.title()} for {name}"
            require(not parcel.header.HasField(kind), None, expected, parcel.header)

    def _invented(self, neighbour: N) -> bytes:
        assert neighbour.supplied is not None
        return plaintext(neighbour.invent(neighbour.supplied + 1).parcel(), neighbour.link)
