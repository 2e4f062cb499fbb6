"""Steps of the other relay, whose label is `peer`."""

from collections.abc import Coroutine
from copy import copy
from functools import partial
from typing import Any

from beer_flwr.conformance.relay.steps.nodes import Certificate
from beer_flwr.conformance.relay.steps.views import RelayViewSteps
from beer_flwr.conformance.relay.watch import PlayedNode, StreamParty
from beer_flwr.conformance.script import VERSION, describe, fill, parse, require_equal
from beer_flwr.conformance.streams import ScriptedStream, listen
from beer_flwr.net.channels import SERVICE
from beer_flwr.wire import beer_pb2 as pb

_RECIPE = pb.Recipe(
    tracking=True, closes=True, compressor="sign", rounds=1000, local_steps=1, tracker_interval=1
)


class PeerSteps(RelayViewSteps):
    def do_peer(
        self, certificate: Certificate = "own", version: int = VERSION, revision: int = 5
    ) -> None:
        """Dials the subject as relay-1."""
        call = self._channel(certificate, "relay-1", "relay").stream_stream(f"/{SERVICE}/Peer")()
        self.spawn(self._peer_with(call, version, revision))

    async def do_boot_as_follower(self) -> None:
        """The runner is the coordinator, and the subject dials it."""
        await listen(self, 0, "Peer", self._peer_with)
        await self.do_boot()
        await self.do_expect_peering()

    def _peer_with(
        self, call: Any, version: int = VERSION, revision: int = 5
    ) -> Coroutine[Any, Any, None]:
        stream = self.peer.stream = ScriptedStream(call, pb.PeerFrame)
        stream.send(hello=pb.PeerHello(versions=[version], revision=revision))
        return stream.run(partial(self.watch, self.to_peer, stream))

    async def do_expect_peering(self) -> None:
        await self.until(
            lambda: self.peer.stream.frames["hello"] and not self.peer.stream.may_end,
            "a Peer stream with a PeerHello",
        )

    def do_arrive(self, name: str, layout: str = "task") -> None:
        """A node connects to the other relay."""
        node = self.nodes.get(name) or self.new_node(name)
        node.report, node.view = node.report or {}, pb.View()
        self.peer.stream.send(
            arrival=pb.Arrival(
                name=name,
                session=node.session,
                layout=self._layout(layout),
                credentials=node.keyring.credentials,
            )
        )
        if self.membership.epoch:
            self.take_view(node, self.view_of(node))

    def do_depart(self, name: str) -> None:
        """A node says goodbye to the other relay."""
        session = self.nodes.pop(name).session
        self.peer.stream.send(departure=pb.Departure(name=name, session=session, reason="it left"))

    def do_dismiss(self, node: PlayedNode, code: str) -> None:
        refusal = fill(pb.Refusal(reason="the conformance case says so"), {"code": code})
        self.peer.stream.send(
            dismissal=pb.Dismissal(name=node.name, session=node.session, refusal=refusal)
        )

    def do_coordinate(self, *members: PlayedNode) -> None:
        """Sends a membership of these nodes with their planned links."""
        plan, version = self.plan, self.membership.version + 100
        self.membership = pb.Membership(
            run=plan.run,
            epoch=5000,
            version=version,
            revision=plan.revision,
            term=plan.term,
            members=[
                pb.Member(
                    name=node.name,
                    session=node.session,
                    incarnation=version - 1 - i,
                    seed=not i,
                    credentials=node.keyring.credentials,
                )
                for i, node in enumerate(members)
            ],
            links=[
                pb.Link(id=version - 50 + i, a=a, b=b, weight=weight, parent=a)
                for i, (a, b, weight) in enumerate(self.edges)
                if {a, b} <= {node.name for node in members}
            ],
        )
        if members:
            started = pb.Membership(
                era=version,
                layout=self._layout("task"),
                recipe=self.recipes.get(plan.run, _RECIPE),
                training=plan.training,
                preferences=pb.Preferences(),
            )
            self.membership.MergeFrom(started)
        self.peer.stream.send(membership=self.membership)
        for node in self.nodes.values():
            if node.is_remote:
                node.view = self.view_of(node)

    async def do_expect_served(self, node: PlayedNode) -> None:
        """The node's view is the one that rule R1 makes of the membership."""
        due = self.view_of(node)
        await self.do_expect_view(node, version=due.version)
        seen = copy(node.view)
        for view in (seen, due):
            view.neighbours.sort(key=lambda entry: entry.name)
        require_equal(seen, due, "R1", "the View")

    async def do_expect_frame(self, party: StreamParty, kind: str, **wanted: str) -> None:
        """Takes the first such frame. The kinds of a LogFrame count as kinds of their own."""
        frames = party.stream.frames[kind]
        index = await self.find(
            f"for {party.label}, the frame {kind}",
            wanted,
            lambda: [describe(each) | self._details(party, each) for each in frames],
        )
        del frames[index]

    def _details(self, party: StreamParty, message: object) -> dict[str, object]:
        """What a step may ask of a frame, besides its own numbers and words."""
        match message:
            case pb.Resync(links=links) if isinstance(party, PlayedNode):
                ends = sorted(entry.name for entry in party.view.neighbours if entry.link in links)
                return {"to": ",".join(ends)}
            case pb.Arrival(layout=layout, credentials=credentials):
                right = layout == self._layout("task")
                return {"layout": right, "credentials": bool(credentials.signature)}
            case pb.SignedPlan(charter=charter, plan=plan):
                return describe(parse(pb.Charter, charter)) | {"whole": bool(plan)}
            case pb.Departure(reason=reason):
                return {"reason": bool(reason)}
        return {}
