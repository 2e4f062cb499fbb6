"""Steps of the other relay, whose label is `peer`."""

from copy import copy
from functools import partial
from typing import Any, Literal

from beer_flwr.conformance.relay.steps.nodes import Certificate
from beer_flwr.conformance.relay.steps.views import ViewSteps
from beer_flwr.conformance.relay.watch import Party
from beer_flwr.conformance.script import VERSION, describe, matches, parse, refusal, require, show
from beer_flwr.conformance.streams import Stream, listen
from beer_flwr.net.channels import SERVICE
from beer_flwr.wire import beer_pb2 as pb


class PeerSteps(ViewSteps):
    def do_peer(
        self, certificate: Certificate = "own", versions: str = str(VERSION), revision: int = 5
    ) -> None:
        """Dials the subject as relay-1."""
        channel = self._channel(self._keys(certificate, "relay-1", "relay"))
        stream = Stream(channel.stream_stream(f"/{SERVICE}/Peer")(), pb.PeerFrame)
        peer = self.peer = Party("peer", stream)
        hello = pb.PeerHello(versions=map(int, versions.split(",")), revision=revision)
        peer.send(pb.PeerFrame(hello=hello))
        self.spawn(stream.run(partial(self.to_peer, peer)))

    async def do_boot_as_follower(self) -> None:
        """The runner is the coordinator, and the subject dials it."""

        async def serve(context: Any) -> None:
            stream = Stream(context, pb.PeerFrame)
            peer = self.peer = Party("peer", stream)
            peer.send(pb.PeerFrame(hello=pb.PeerHello(versions=[VERSION], revision=5)))
            await stream.run(partial(self.to_peer, peer))

        stage = self.stage
        keys, authority = stage.keys("relay-0", "relay"), stage.authority.certificate
        server = await listen(stage.relays[0].address, keys, authority, "Peer", serve)
        self.cleanup.push_async_callback(server.stop, None)
        await self.do_boot()
        await self.do_expect_peering()

    async def do_expect_peering(self) -> None:
        def peering() -> bool:
            return bool(self.peer and self.peer.greeted and not self._stream("peer").may_end)

        await self.until(peering, "a Peer stream with a PeerHello")

    def do_arrive(self, name: str, layout: str = "task") -> None:
        """A node connects to the other relay."""
        node = self.nodes.get(name) or self.new_node(name)
        node.report = node.report or pb.Report()
        arrival = pb.Arrival(name=name, session=node.session, layout=self._layout(layout))
        arrival.credentials.CopyFrom(node.credentials)
        self._party("peer").send(pb.PeerFrame(arrival=arrival))
        if self.membership:
            node.view = None
            self.take_view(node, self.view_of(node))

    def do_depart(self, name: str) -> None:
        """It says goodbye there."""
        node = self.nodes.pop(name)
        departure = pb.Departure(name=name, session=node.session, reason="it left")
        self._party("peer").send(pb.PeerFrame(departure=departure))

    def do_coordinate(self, *members: str) -> None:
        """Sends a membership of these nodes with their planned links."""
        version = self.membership.version + 100 if self.membership else 5000
        training = self.plan.training
        fleet = self.membership = pb.Membership(run=self.plan.run, epoch=5000, version=version)
        fleet.revision, fleet.term = self.plan.revision, self.plan.term
        mesh = training.algorithm == "beer-mesh"
        if members:
            fleet.era = version
            fleet.layout.CopyFrom(self._layout("task"))
            fleet.recipe.CopyFrom(
                pb.Recipe(
                    mesh=mesh,
                    tracking=not mesh,
                    closes=not mesh,
                    compressor=training.compressor,
                    rounds=training.rounds,
                    local_steps=1,
                    tracker_interval=1,
                )
            )
            fleet.recipe.CopyFrom(self._recipes.get(fleet.run, fleet.recipe))
            fleet.training.CopyFrom(training)
            fleet.preferences.SetInParent()
        for i, name in enumerate(members):
            session = self.nodes[name].session
            fleet.members.add(name=name, session=session, incarnation=version - 1 - i, seed=not i)
            fleet.members[-1].credentials.CopyFrom(self.nodes[name].credentials)
        for i, (a, b, weight) in enumerate(self.case.edges):
            if a in members and b in members:
                fleet.links.add(
                    id=version - 50 + i, a=a, b=b, weight=weight, parent="" if mesh else a
                )
        self._party("peer").send(pb.PeerFrame(membership=fleet))
        for node in self.nodes.values():
            if not node.stream:
                node.view = self.view_of(node)

    async def do_expect_served(self, label: str) -> None:
        """The node's view is the one that rule R1 makes of the membership."""
        node = self.nodes[label]
        due = self.view_of(node)
        await self.do_expect_view(label, version=str(due.version))
        seen = copy(node.view or pb.View())
        for view in (seen, due):
            view.neighbours.sort(key=lambda entry: entry.name)
        require(seen == due, "R1", show(due), seen)

    def do_overrule(self) -> None:
        """A membership under the present plan that ends the run, from a relay that may not."""
        fleet = pb.Membership(run=self.plan.run, epoch=5000, version=9000, ended=True)
        fleet.revision, fleet.term = self.plan.revision, self.plan.term
        self._party("peer").send(pb.PeerFrame(membership=fleet))

    def do_dismiss(self, name: str, code: str) -> None:
        dismissal = pb.Dismissal(name=name, session=self.nodes[name].session, refusal=refusal(code))
        self._party("peer").send(pb.PeerFrame(dismissal=dismissal))

    def do_send_empty(self, kind: Literal["plan", "arrival"]) -> None:
        """An empty Arrival has a planned name and its credentials, and no layout."""
        frame = pb.PeerFrame()
        getattr(frame, kind).SetInParent()
        if kind == "arrival":
            node = self.new_node(self.plan.nodes[0])
            frame.arrival.name = node.name
            frame.arrival.credentials.CopyFrom(node.credentials)
        self._party("peer").send(frame)

    async def do_expect_frame(self, label: str, kind: str, **wanted: str) -> None:
        """Takes the first such frame. `to=b` is a link, and `code` that of a Dismissal."""
        party = self._party(label)

        def fields(frame: Any) -> dict[str, object]:
            message = getattr(frame, kind)
            extra: dict[str, object] = {}
            if kind == "resync":
                view = self.nodes[label].view or pb.View()
                names = (n.name for n in view.neighbours if n.link in message.links)
                extra["to"] = ",".join(sorted(names))
            elif kind == "arrival":
                extra["layout"] = message.layout == self._layout("task")
                extra["credentials"] = bool(message.credentials.signature)
            elif kind == "plan":
                extra = describe(parse(pb.Charter, message.charter)) | {"whole": bool(message.plan)}
            elif kind == "departure":
                extra["reason"] = bool(message.reason)
            elif kind == "dismissal":
                extra = describe(message.refusal)
            elif kind == "report":
                extra = describe(message.report)
            return describe(message) | extra

        def found() -> list[Any]:
            return [f for f in party.frames if f.HasField(kind) and matches(fields(f), wanted)]

        await self.until(
            found,
            f"for {label}, the frame {kind} {show(wanted)}".strip(),
            lambda: "; ".join(show(fields(f)) for f in party.frames if f.HasField(kind)) or "none",
        )
        party.frames.remove(found()[0])
