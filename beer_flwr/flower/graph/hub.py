"""The server's side of a graph, which carries each delta to the sender's neighbours.

Rounds are synchronous here, so both ends of a link open, reweigh and close it in the same round.
The hub follows every delta, so it catches a bad one before a node does, and always has a model.
"""

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from logging import INFO, WARNING

import numpy as np
from flwr.app import Array, ArrayRecord, Message
from flwr.common import log

from beer_flwr.core.layout import Model, Role
from beer_flwr.core.step.closing import Closing
from beer_flwr.core.step.settings import Preferences, Recipe, Training, require_examples, resolve
from beer_flwr.core.step.state import Compressors, PublicCopy
from beer_flwr.errors import PayloadError, TaskError
from beer_flwr.flower.app import Request
from beer_flwr.flower.arrays import Arrays, Schema, from_record, to_record
from beer_flwr.flower.graph.membership import GraphMembership
from beer_flwr.flower.graph.messages import OWN, QUERY, Instruction, Response, pack, stamp, unpack
from beer_flwr.flower.graph.transport import Contents, Transport
from beer_flwr.report.averages import mean_model
from beer_flwr.text import counted
from beer_flwr.wire.parcels import Sizes, decode_mean, encode_snapshot, follow_delta


@dataclass
class NodeRecord:
    """What the hub knows of one node of the graph."""

    name: str  # a new one at each join, so that no link outlives a restart
    public: PublicCopy
    stamp: int | None = None  # of its state, once it has taken a step
    recipe: Recipe | None = None  # that it has been sent
    links: dict[str, float] = field(default_factory=dict)  # of its last step
    inbox: dict[str, Array] | None = None  # its neighbours' last deltas, until it has had them


class Hub:
    """Runs a graph's rounds.

    `model` is the mean of the nodes' public copies, and after `close` that of their real models.
    """

    def __init__(
        self,
        training: Training,
        schema: Schema,
        initial: Arrays,
        membership: GraphMembership,
        transport: Transport,
    ) -> None:
        self.round = self.nodes = 0  # `nodes` is the fleet's size at its largest
        self.model, self.transport, self._is_closed = schema.model(initial), transport, False
        self._training, self._schema, self._membership = training, schema, membership
        self._session, self._serials = secrets.token_hex(8), count(1)
        self._members: dict[int, NodeRecord] = {}  # in the order of their positions
        self._withheld: list[str] = []

    def drifts(self) -> list[float]:
        """How far each node is from `model`, over the norm of that."""
        x, copies = self.model.x.astype(np.float64), [m.public.h for m in self._members.values()]
        return [float(np.linalg.norm(h - x) / (np.linalg.norm(x) or 1)) for h in copies]

    def arrays(self, without: Iterable[str] = ()) -> Arrays:
        """The model as the app has it, less the arrays that are named."""
        named = self.model.named(self._schema.layout)
        return self._schema.for_app(named, without={*self._withheld, *without})

    def train(self, requests: Mapping[int, Request]) -> list[Message]:
        """Takes one round, and returns replies that hold the nodes' metrics.

        A node that `requests` lacks has come since the strategy looked, and gets the first.
        """
        self.round += 1
        for _ in range(2):  # if a round loses every node, all may join again
            self._update_members()
            if replies := self._step(requests):
                log(INFO, "BEER: Relayed the deltas of %s", counted(len(replies), "node"))
                if self.round == self._training.rounds:
                    self.close()
                return replies
        label, cause = self._membership.last_failure
        if cause.failure == "diverged":
            raise self._recipe.diverged(label, self.round, cause.reason, "the app's learning rate")
        raise TaskError(f"no node could train in round {self.round}. {label}: {cause.reason}")

    def evaluate(self, requests: Mapping[int, Request]) -> list[Message]:
        """Has each node evaluate its own model. After the last round, that is the mean model."""
        contents, replies = {}, []
        final = self._is_closed and to_record(self.arrays(self._schema.names(Role.FROZEN)))
        for node in filter(self._members.__contains__, requests):
            member, request = self._members[node], requests[node]
            mix = not final and member.inbox is not None
            head = Instruction(kind="evaluate", after=member.stamp, mix=mix)
            contents[node] = head.around(request, final or member.inbox)
        for node, (response, _, reply) in self.transport.ask("evaluation", contents).items():
            if response.failure:
                label = self._membership.label(node)
                log(WARNING, "BEER: %s did not evaluate: %s", label, response.reason)
            else:
                self._members[node].inbox = None
                replies.append(reply)
        return [reply for reply in replies if reply.content]

    def close(self) -> None:
        """Collects the nodes' own models. The public copy stands in for that of one that fails."""
        if self._is_closed:
            return
        layout, counters, self._is_closed = self._schema.layout, None, True
        contents = {
            node: (QUERY, Instruction(kind="collect", after=member.stamp).write())
            for node, member in self._members.items()
        }
        for node, (_, arrays, _) in self.transport.ask("closing", contents).items():
            public = self._members[node].public
            try:
                parcel = unpack(arrays.pop(OWN), Sizes(layout, self._recipe), "mean")
                own = Model(public.h.copy(), public.buffers.copy(), {})
                Closing(layout).adopt(own, decode_mean(parcel), public.h, None)
                public.h, public.buffers = own.x, own.buffers
                counters = counters or self._schema.integers(from_record(arrays))
            except (PayloadError, KeyError, ValueError):
                log(WARNING, "BEER: %s did not hand in its model.", self._membership.label(node))
        self.model = replace(self._mean(), frozen={**self.model.frozen, **(counters or {})})

    def _update_members(self) -> None:
        """Brings the members, and the recipe for their graph, up to date for this round."""
        membership, positions = self._membership, self._membership.positions
        membership.update(self.round)
        # The recipe's gamma follows the graph, which grows with the fleet.
        graph, app = membership.topology, Preferences(lr=1.0, app=True)
        recipe = resolve(self._training, app, graph.nodes, graph.spectrum, self._schema.layout)
        self._recipe = replace(recipe, closes=True)
        self._members = {
            node: self._members.get(node) or self._joining(node)
            for node in sorted(positions, key=positions.__getitem__)
        }

    def _joining(self, node: int) -> NodeRecord:
        if self.round > 1:
            log(INFO, "BEER: %s joins in round %d.", self._membership.label(node), self.round)
        g = np.zeros(self.model.x.size * self._recipe.tracking, np.float32)
        public = PublicCopy(self.round - 1, self.model.x.copy(), g, self.model.buffers, 1.0)
        return NodeRecord(f"beer.{self._membership.positions[node]}.{next(self._serials)}", public)

    def _step(self, requests: Mapping[int, Request]) -> list[Message]:
        """Has all members train, drops those that fail, and returns the others' replies."""
        serial, deltas, replies = next(self._serials), {}, []
        answers = self.transport.ask("training", self._instructions(serial, requests))
        for node, (response, arrays, reply) in answers.items():
            try:
                self._follow(node, arrays, serial)
            except PayloadError as error:
                cause = response if response.failure else Response(reason=f"it sent {error}")
                self._membership.drop(node, cause, self.round)
                del self._members[node]
            else:
                deltas[self._members[node].name], self._withheld = arrays[OWN], response.withheld
                replies.append(reply)
        for member in self._members.values():
            member.inbox = {name: deltas[name] for name in member.links if name in deltas}
        if replies:
            self.model, self.nodes = self._mean(), max(self.nodes, len(replies))
            require_examples(
                self.round > 1 or float(m.public.weight) for m in self._members.values()
            )
        return replies

    def _follow(self, node: int, arrays: ArrayRecord, serial: int) -> None:
        """Applies a member's delta to the hub's copy of it, or raises a PayloadError."""
        member, layout = self._members[node], self._schema.layout
        delta = unpack(arrays.get(OWN), Sizes(layout, self._recipe), "delta")
        is_due = delta.header.delta.round == self.round
        if not (
            is_due and follow_delta(member.public, delta, Compressors.of(self._recipe, layout))
        ):
            raise PayloadError("a delta that does not follow from its last")
        if member.stamp is not None:  # one that fails right after each join stays barred longer
            self._membership.backoff.forgive(node)
        member.stamp = stamp(serial, delta)

    def _mean(self) -> Model:
        copies = [member.public for member in self._members.values()]
        vectors = ({"x": copy.h, "buffers": copy.buffers} for copy in copies)
        mean, _ = mean_model(vectors, [float(copy.weight) for copy in copies])
        return Model(**mean, frozen=self.model.frozen)

    def _instructions(self, serial: int, requests: Mapping[int, Request]) -> Contents:
        """Each member's instruction to take a step, with all that it lacks for that."""
        positions, usual, contents = self._membership.positions, next(iter(requests.values())), {}
        at = {positions[node]: member for node, member in self._members.items()}
        links = self._membership.links()
        for node, member in self._members.items():
            own = links[positions[node]]
            snapshots = {
                peer.name: pack(encode_snapshot(peer.public))
                for peer in map(at.__getitem__, own)
                if peer.name not in member.links and (peer.stamp, member.stamp) != (None, None)
            }
            head = Instruction(
                kind="step",
                session=self._session,
                serial=serial,
                after=member.stamp,
                mix=member.inbox is not None,
                links={at[position].name: own[position] for position in sorted(own)},
                recipe=None if self._recipe == member.recipe else self._recipe,
            )
            arrays = snapshots | (member.inbox or {})
            if member.stamp is None:  # in float32, since the app's own types may be too narrow
                head.model = self._schema, positions[node], self.round - 1
                head.withheld = self._withheld
                arrays |= to_record(self.model.named(self._schema.layout))
            contents[node] = head.around(requests.get(node, usual), arrays)
            member.links, member.recipe = head.links, self._recipe
        return contents
