"""The course of the mesh's eras, and the rules for a client's parcels in them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.client.mesh.mirror import MeshMirror, Past
from beer_flwr.conformance.client.mesh.neighbour import Member
from beer_flwr.conformance.client.mirror import Delta, weight_of
from beer_flwr.conformance.client.watch import NAME, Call, ClientWatch
from beer_flwr.conformance.script import Settings, parse, require, show
from beer_flwr.core.compressors import Compressor
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.parcels import Parcel


def past_rounds(rounds: Sequence[Past]) -> pb.PastRounds:
    return pb.PastRounds(
        rounds=[
            pb.PastRound(deltas=[d.parcel().whole() for d in past.deltas], restarted=past.restarted)
            for past in rounds
        ]
    )


def in_order(deltas: Mapping[str, Delta]) -> list[Delta]:
    return [deltas[name] for name in sorted(deltas)]


class MeshWatch(ClientWatch[Member]):
    mirror: MeshMirror
    mirror_type = MeshMirror
    neighbour_type = Member

    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        super().__init__(case, settings, folder)
        self.own_offer = pb.Offer()  # what the subject has to offer in this era
        self.agreed: pb.Offer | None = None
        self.begun = False  # whether the subject holds the agreed model, and has restarted
        self.replay_failed = False

    def enter_era(self) -> None:
        self.own_offer = self.mirror.held.offer(joining=not self.mirror.has_round)
        self.agreed, self.begun = None, False
        self.published.clear()
        self.read_offers()

    def read_offers(self) -> None:
        """Rule E2, as soon as the subject has been sent every offer."""
        offers = {name: member.offer for name, member in self.neighbours.items()}
        if None in offers.values():
            return
        everyone = sorted((offers | {NAME: self.own_offer}).items())
        votes = [offer for _, offer in everyone if offer and not offer.joining]
        self.agreed = max(votes, key=lambda vote: (vote.round, votes.count(vote)), default=None)
        self.begin_if_level()

    def begin_if_level(self) -> None:
        if self.mirror.held.offer() == self.agreed:
            self.mirror.begin()
            self.begun = True

    def complete_if_heard(self) -> None:
        """The subject has all that its round needs, so the mirror goes on without it."""
        own, members = self.mirror.unsettled, self.neighbours
        if not own or own.round not in self.published:
            return
        if all((m.supplied or 0) >= own.round and not m.broken_rule for m in members.values()):
            deltas = {name: member.delta(own.round) for name, member in members.items()}
            place = sum(name < NAME for name in members)
            self.mirror.complete(in_order(deltas | {NAME: own}), place)

    def _addressed(self, links: list[int]) -> list[Member]:
        if links == [self.view.era]:
            return list(self.neighbours.values())
        return super()._addressed(links)

    def _report(self, call: Call, report: pb.Report) -> None:
        super()._report(call, report)
        if report.activity == report.ACTIVITY_FINISHED and report.era == self.view.era:
            final = self.begun and self.agreed and self.agreed.round == self.recipe.rounds
            require(final, "E10", "no FINISHED before an era agrees on the last round", report)

    def _judge(self, parcel: Parcel, receivers: list[Member]) -> None:
        kind = parcel.header.WhichOneof("kind")
        if kind == "delta":
            self._delta(parcel, receivers)
            return
        for member in receivers:
            (self._sync if kind == "sync" else self._gift)(member, parcel)

    def _sync(self, member: Member, parcel: Parcel) -> None:
        sync, mirror = parcel.header.sync, self.mirror
        offered = sync.HasField("offer") and sync.offer == self.own_offer
        require(offered, "E1", f"the offer {show(self.own_offer)}", sync)
        member.subject_offer, need = sync.offer, sync.WhichOneof("need")
        if need not in ("model", "replay"):
            return
        seen = f"it asks {member.name} for a {need}"
        require(self.agreed, "E2", "no request before it has every offer", seen)
        assert self.agreed
        require(member.offer == self.agreed, "E3", "a donor that has the agreed model", seen)
        require(not self.begun, "E3", "no request, since it holds the agreed model", seen)
        due = "replay" if mirror.has_state and mirror.round < self.agreed.round else "model"
        excused = self.replay_failed and need == "model"
        require(need == due or excused, "E3", f"a request for a {due}", seen)
        self._require_holdings(parcel, "E3")

    def _gift(self, member: Member, parcel: Parcel) -> None:
        mirror, header = self.mirror, parcel.header
        round_ = header.replay.round or header.model.round
        expected = f"a gift of the offered round, {self.own_offer.round}"
        require(round_ == self.own_offer.round, "E4", expected, header)
        if header.HasField("model"):
            self._require_model(member, parcel, mirror.x, mirror.b, "E4")
            return
        packable = member.plain and isinstance(mirror.codec, Compressor)
        require(not packable, "P9", "a Model for a member that cannot inflate", "a Replay")
        seen = _content(parse(pb.PastRounds, parcel.parts[0].tobytes()))
        missed = range(member.held.round + 1, round_ + 1)
        due = _content(past_rounds([mirror.past[t] for t in missed]))
        require(len(seen) == len(due), "E4", f"a replay of {len(due)} rounds", len(seen))
        for t, ours, theirs in zip(missed, due, seen, strict=True):
            require(
                theirs[0] == ours[0], "E4", f"restarted={show(ours[0])} in round {t}", theirs[0]
            )
            expected = f"the {len(ours[1])} deltas of round {t}, in the order of their names"
            require(theirs[1] == ours[1], "E4", expected, f"{len(theirs[1])} that differ")

    def _delta(self, parcel: Parcel, receivers: list[Member]) -> None:
        mirror, round_ = self.mirror, parcel.header.delta.round
        seen = f"delta {round_} for {sorted(n.name for n in receivers)}"
        if isinstance(mirror.codec, Compressor):
            self._require_unpacked(parcel, [mirror.codec.size], receivers)
        if self._is_repeat(parcel, "E8"):
            return
        require(self.begun, "E2", "no delta before it holds the agreed model", seen)
        self._require_free_to_step(seen)
        require(round_ <= self.recipe.rounds, "E10", "no delta after the last round", seen)
        expected = f"no delta after {mirror.round + 1} until each member has sent that round"
        require(round_ == mirror.round + 1, "E7", expected, seen)
        require(len(receivers) == len(self.neighbours), "E7", "a delta for every member", seen)
        mirror.follow(Delta.of(parcel))
        self.published[round_] = parcel
        self.complete_if_heard()


def _content(replay: pb.PastRounds) -> list[tuple[bool, list[object]]]:
    """A checksum may be there or not."""

    def essence(whole: pb.Whole) -> object:
        head, sizes = whole.header.delta, list(whole.header.sizes)
        return head.round, weight_of(head), head.size, head.length, sizes, whole.data

    return [(past.restarted, [*map(essence, past.deltas)]) for past in replay.rounds]
