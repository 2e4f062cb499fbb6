"""Steps of the other relay, whose label is `peer`."""

from collections.abc import Coroutine
from copy import copy
from functools import partial
from typing import Any

from beer_flwr.conformance.relay.steps.nodes import Certificate
from beer_flwr.conformance.relay.steps.views import ViewSteps
from beer_flwr.conformance.relay.watch import Party
from beer_flwr.conformance.script import VERSION, describe, matches, parse, refusal, require, show
from beer_flwr.conformance.streams import Stream, listen
from beer_flwr.net.channels import SERVICE
from beer_flwr.wire import beer_pb2 as pb

_RECIPE = pb.Recipe(
    tracking=True, closes=True, compressor="sign", rounds=1000, local_steps=1, tracker_interval=1
)


class PeerSteps(ViewSteps):
    def do_peer(
        self, certificate: Certificate = "own", versions: str = str(VERSION), revision: int = 5
    ) -> None:
        """Dials the subject as relay-1."""
        call = self._channel(certificate, "relay-1", "relay").stream_stream(f"/{SERVICE}/Peer")()
        self.spawn(self._peer_with(call, [*map(int, versions.split(","))], revision))

    async def do_boot_as_follower(self) -> None:
        """The runner is the coordinator, and the subject dials it."""
        server = await listen(
            self.stage, 0, "Peer", lambda call: self._peer_with(call, [VERSION], 5)
        )
        self.cleanup.push_async_callback(server.stop, None)
        await self.do_boot()
        await self.do_expect_peering()

    def _peer_with(
        self, call: Any, versions: list[int], revision: int
    ) -> Coroutine[Any, Any, None]:
        self.peer = Party("peer", Stream(call, pb.PeerFrame))
        self.peer.stream.send(
            pb.PeerFrame(hello=pb.PeerHello(versions=versions, revision=revision))
        )
        return self.peer.stream.run(partial(self.to_peer, self.peer))

    async def do_expect_peering(self) -> None:
        await self.until(
            lambda: self.peer.greeted and not self.peer.stream.may_end,
            "a Peer stream with a PeerHello",
        )

    def do_arrive(self, name: str, layout: str = "task") -> None:
        """A node connects to the other relay."""
        node = self.nodes.get(name) or self.new_node(name)
        node.report, node.view = node.report or {}, pb.View()
        arrival = pb.Arrival(
            name=name,
            session=node.session,
            layout=self._layout(layout),
            credentials=node.keyring.credentials,
        )
        self.peer.stream.send(pb.PeerFrame(arrival=arrival))
        if self.membership.epoch:
            self.take_view(node, self.view_of(node))

    def do_depart(self, name: str) -> None:
        """It says goodbye there."""
        node = self.nodes.pop(name)
        departure = pb.Departure(name=name, session=node.session, reason="it left")
        self.peer.stream.send(pb.PeerFrame(departure=departure))

    def do_coordinate(self, *members: str) -> None:
        """Sends a membership of these nodes with their planned links."""
        plan, version = self.plan, self.membership.version + 100
        fleet = self.membership = pb.Membership(
            run=plan.run, epoch=5000, version=version, revision=plan.revision, term=plan.term
        )
        if members:
            started = pb.Membership(
                era=version,
                layout=self._layout("task"),
                recipe=self._recipes.get(plan.run, _RECIPE),
                training=plan.training,
                preferences=pb.Preferences(),
            )
            fleet.MergeFrom(started)
        for i, node in enumerate(self.nodes[name] for name in members):
            fleet.members.add(
                name=node.name,
                session=node.session,
                incarnation=version - 1 - i,
                seed=not i,
                credentials=node.keyring.credentials,
            )
        for i, (a, b, weight) in enumerate(self.edges):
            if a in members and b in members:
                fleet.links.add(id=version - 50 + i, a=a, b=b, weight=weight, parent=a)
        self.peer.stream.send(pb.PeerFrame(membership=fleet))
        for node in self.nodes.values():
            if node.is_remote:
                node.view = self.view_of(node)

    async def do_expect_served(self, label: str) -> None:
        """The node's view is the one that rule R1 makes of the membership."""
        node = self.nodes[label]
        due = self.view_of(node)
        await self.do_expect_view(label, version=str(due.version))
        seen = copy(node.view)
        for view in (seen, due):
            view.neighbours.sort(key=lambda entry: entry.name)
        require(seen == due, "R1", show(due), seen)

    def do_overrule(self) -> None:
        """A membership under the present plan that ends the run, from a relay that may not."""
        fleet = pb.Membership(run=self.plan.run, epoch=5000, version=9000, ended=True)
        fleet.revision, fleet.term = self.plan.revision, self.plan.term
        self.peer.stream.send(pb.PeerFrame(membership=fleet))

    def do_dismiss(self, name: str, code: str) -> None:
        dismissal = pb.Dismissal(name=name, session=self.nodes[name].session, refusal=refusal(code))
        self.peer.stream.send(pb.PeerFrame(dismissal=dismissal))

    def do_send_empty_plan(self) -> None:
        self.peer.stream.send(pb.PeerFrame(plan=pb.SignedPlan()))

    async def do_expect_frame(self, label: str, kind: str, **wanted: str) -> None:
        """Takes the first such frame. `to=b` is a link, and `code` that of a Dismissal."""
        party = self.parties[label]

        def seen() -> dict[int, dict[str, object]]:
            return {
                index: describe(getattr(frame, kind)) | self._details(label, frame)
                for index, frame in enumerate(party.frames)
                if frame.HasField(kind)
            }

        found = await self.until(
            lambda: [index for index, fields in seen().items() if matches(fields, wanted)],
            f"for {label}, the frame {kind} {show(wanted)}".strip(),
            lambda: "; ".join(map(show, seen().values())) or "none",
        )
        del party.frames[found[0]]

    def _details(self, label: str, frame: Any) -> dict[str, object]:
        """What a step may ask of a frame, besides its own numbers and words."""
        match frame.WhichOneof("kind"):
            case "resync":
                ends = (
                    n for n in self.nodes[label].view.neighbours if n.link in frame.resync.links
                )
                return {"to": ",".join(sorted(n.name for n in ends))}
            case "arrival":
                right = frame.arrival.layout == self._layout("task")
                return {"layout": right, "credentials": bool(frame.arrival.credentials.signature)}
            case "plan":
                charter = parse(pb.Charter, frame.plan.charter)
                return describe(charter) | {"whole": bool(frame.plan.plan)}
            case "departure":
                return {"reason": bool(frame.departure.reason)}
            case "dismissal":
                return describe(frame.dismissal.refusal)
            case "log":
                tip, kind = frame.log.tip, frame.log.WhichOneof("kind")
                return describe(tip) | {
                    "has": kind,
                    "head": tip.head.round,
                    "base": tip.base.round,
                }
            case "report":
                return describe(frame.report.report)
        return {}
