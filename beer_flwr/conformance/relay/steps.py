"""The steps of the relay cases. Only those named `expect-...` and whole passages wait."""

import socket
from contextlib import suppress
from copy import copy
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, Literal

import grpc
import numpy as np
from google.protobuf.message import Message

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.relay.watch import Node, Party, RelayWatch
from beer_flwr.conformance.script import (
    QUIET_SECONDS,
    Settings,
    describe,
    matches,
    parse,
    refusal,
    require,
    show,
)
from beer_flwr.conformance.streams import (
    UNKNOWN_FIELD,
    UNKNOWN_FRAME,
    Stream,
    cut,
    dial,
    listen,
)
from beer_flwr.core.compressors import make_compressor
from beer_flwr.core.layout import Layout
from beer_flwr.fleet.certificates import KeyPair, issue
from beer_flwr.net.channels import SERVICE
from beer_flwr.protocol.identity import dns_name
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import encode_layout
from beer_flwr.wire.parcels import CHUNK_BYTES, Parcel

Certificate = Literal["own", "none", "foreign", "unlisted", "admin", "node"]
Kind = Literal["sync", "model", "snapshot", "delta"]

_MAX_QUEUE_BYTES = 64 << 20
_IN_TRANSIT_BYTES = 32 << 20  # in sockets and in gRPC's windows, generously


class RelayScript(RelayWatch):
    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        super().__init__(case, settings, folder)
        self._address = next(r.address for r in self.stage.relays if r.name == case.subject)
        self._random = Random(1)
        self._suffix = b""

    # The process

    async def do_boot(self) -> None:
        await self.launch(self._listens, f"a listener on {self._address}")

    async def do_restart(self) -> None:
        """As after a power cut. Every stream is lost."""
        for label in self.nodes:
            self.do_hang_up(label)
        self.subject.kill()
        await self.do_boot()

    def _listens(self) -> bool:
        host, _, port = self._address.partition(":")
        with suppress(OSError), socket.create_connection((host, int(port)), 1):
            return True
        return False

    # Nodes and their streams

    def do_dial(self, label: str, certificate: Certificate = "own", fresh: bool = False) -> None:
        """Opens a stream, and sends nothing. `a2` is another process with the bundle of `a`."""
        if fresh or label not in self.nodes:
            self.nodes[label] = Node(label, name=label.rstrip("0123456789"))
        node = self.nodes[label]
        channel = self._channel(self._keys(certificate, node.name, "node"))
        stream = node.stream = Stream(channel.stream_stream(f"/{SERVICE}/Join")(), pb.NodeFrame)
        node.greeted, node.refusal, node.view = False, None, None
        self.spawn(stream.run(partial(self.to_node, node, stream)))

    def do_connect(
        self,
        label: str,
        certificate: Certificate = "own",
        fresh: bool = False,
        claim: str | None = None,
        versions: str = "1",
        layout: str = "task",
        round: int | None = None,
        reports: bool = True,
    ) -> None:
        """A stream and a Hello. It reports when it has a view, and on each new incarnation."""
        self.do_dial(label, certificate, fresh)
        node = self.nodes[label]
        if reports and (node.report is None or round is not None):
            node.report = pb.Report(round=round or 0)
        hello = pb.Hello(
            versions=map(int, versions.split(",")),
            name=claim or node.name,
            session=node.session,
            layout=self._layout(layout),
        )
        hello.MergeFromString(self._suffix)
        node.send(pb.NodeFrame(hello=hello))

    def do_hang_up(self, label: str) -> None:
        if stream := self._party(label).stream:
            stream.close()

    async def do_goodbye(self, label: str) -> None:
        self.nodes[label].send(pb.NodeFrame(goodbye=pb.Goodbye(reason="it is done")))
        await self.do_expect_end(label)

    def do_fall_silent(self, label: str, deaf: bool = False) -> None:
        """A `deaf` node goes on beating, as if it had read nothing."""
        stream = self._stream(label)
        stream.beating, stream.acknowledging = deaf, False

    def do_misbehave(self, label: str, how: Literal["garbage", "hello", "beat", "huge"]) -> None:
        frames: dict[str, pb.NodeFrame | bytes] = {
            "garbage": b"\xff\xff\xff",
            "hello": pb.NodeFrame(hello=pb.Hello(versions=[1], name=label, session=1)),
            "beat": pb.NodeFrame(heartbeat=pb.Heartbeat()),
            "huge": pb.NodeFrame(report=pb.Report(run="x" * (1 << 20))),
        }
        self.nodes[label].send(frames[how])

    def do_speak_newer(self, *labels: str) -> None:
        """A frame of an unknown kind from each, and from now on an unknown field in each Hello."""
        self._suffix = UNKNOWN_FIELD
        for label in labels:
            self.nodes[label].send(UNKNOWN_FRAME)

    def do_report(
        self, label: str, activity: str = "UNSPECIFIED", round: int = 0, checkpoint: int = 0
    ) -> None:
        node = self.nodes[label]
        doing = pb.Report.Activity.Value(f"ACTIVITY_{activity}")
        node.report = pb.Report(activity=doing, round=round, checkpoint=checkpoint)
        self.send_report(node)

    def do_complain(self, label: str, of: str, violation: bool, link_of: str | None = None) -> None:
        """`link-of` names another node, whose link it complains of."""
        node, link = self.nodes[label], self.nodes[link_of or label].link_to(of)
        complaint = pb.Complaint(link=link, violation=violation, reason="sent nonsense")
        node.report = pb.Report(complaints=[complaint])
        self.send_report(node)
        node.report = pb.Report()

    async def do_expect_refusal(self, label: str, code: str) -> None:
        party = self._party(label)
        self._doom(party)

        def admitted() -> bool:  # the coordinator's own refusals may follow a Welcome
            return party.greeted and code in ("IDENTITY", "VERSION") and not was_greeted

        was_greeted = party.greeted or party is self.peer
        await self.until(
            lambda: self._stream(label).ended or admitted(),
            f"a Refusal with CODE_{code} for {label}, and then the end of the stream",
            lambda: party.refusal or "no Refusal",
        )
        seen = party.refusal or ("a Welcome" if admitted() else "an end without a Refusal")
        right = party.refusal and describe(party.refusal)["code"] == code
        require(right, None, f"a Refusal with CODE_{code} for {label}", seen)

    async def do_expect_end(self, label: str, unwelcomed: bool = False) -> None:
        node = self.nodes[label]
        stream = self._stream(label)
        stream.may_end = True
        await self.until(
            lambda: stream.ended or (unwelcomed and node.greeted),
            f"the end of the stream of {label}",
            lambda: "it is open",
            allow=1.5 * node.silence,
        )
        require(not (unwelcomed and node.greeted), None, f"no Welcome for {label}", "a Welcome")

    async def do_expect_heartbeats(self, label: str, number: int) -> None:
        """Within twice the time that they are due in."""
        node = self.nodes[label]
        node.heartbeats.clear()
        seconds = 2 * number * node.silence / 4
        await self.within(seconds, lambda: len(node.heartbeats) >= number)
        counts = [beat.received for beat in node.heartbeats]
        expected = f"{number} heartbeats in {seconds:g} s, which count the frames read"
        require(len(counts) >= number and counts[-1] > counts[0], None, expected, counts)

    # Views

    def do_mark(self) -> None:
        """`incarnation`, `links` and `epoch` are now `same` or `new` against these views."""
        for node in self.nodes.values():
            node.marked = node.view or pb.View()

    async def do_expect_view(self, *labels: str, **wanted: str) -> None:
        for node in map(self.nodes.__getitem__, labels):
            await self.until(
                partial(_has_view, node, wanted),
                f"a View for {node.label} {show(wanted)}".strip(),
                partial(_seen_view, node, wanted),
                allow=min(5, self.plan.grace_seconds),
            )

    async def do_hold(self, *labels: str, **wanted: str) -> None:
        """For a while these views must stay so, and no chunk must come that is not owed."""
        await self.do_expect_view(*labels, **wanted)
        nodes = [self.nodes[label] for label in labels]
        await self.within(QUIET_SECONDS, lambda: not all(_has_view(n, wanted) for n in nodes))
        for node in nodes:
            expected = f"the View of {node.label} to keep {show(wanted)}"
            require(_has_view(node, wanted), None, expected, _seen_view(node, wanted))

    async def do_expect_recipe(self, label: str, **wanted: str) -> None:
        await self.do_expect_view(label, member="true")
        recipe = describe((self.nodes[label].view or pb.View()).recipe)
        require(matches(recipe, wanted), None, f"a Recipe with {show(wanted)}", recipe)

    def do_expect_weights(self, label: str, most: float) -> None:
        weights = [entry.weight for entry in (self.nodes[label].view or pb.View()).neighbours]
        fit = min(weights) > 0 and sum(weights) <= most + 1e-12
        require(fit, None, f"positive weights at {label} that sum to at most {most}", weights)

    async def do_start(self) -> None:
        """Boots the subject, and has every planned node admitted with its planned links."""
        await self.do_boot()
        for name in self.plan.nodes:
            self.do_connect(name)
        await self.do_expect_fleet()

    async def do_expect_fleet(self) -> None:
        for name in self.plan.nodes:
            others = [b if a == name else a for a, b, _ in self.case.edges if name in (a, b)]
            await self.do_expect_view(name, neighbours=",".join(sorted(others)), paused="false")
        self.do_mark()

    # Chunks

    def do_send(
        self,
        label: str,
        *receivers: str,
        kind: Kind = "delta",
        pieces: int | None = None,
        marked: str | None = None,
    ) -> None:
        """One parcel. It also names the link that it had to `marked` at the mark, now closed."""
        node = self.nodes[label]
        routes = {node.link_to(name): self.nodes[name] for name in receivers}
        closed = [entry.link for entry in node.marked.neighbours if entry.name == marked]
        for chunk in self._chunks(node, kind, pieces):
            self._owe(node, chunk, routes)
            self._emit(node, chunk, [*closed, *routes])

    def do_trespass(self, label: str, a: str, b: str) -> None:
        """A parcel along the link of two other nodes."""
        node = self.nodes[label]
        [chunk] = self._chunks(node, "delta")
        self._emit(node, chunk, [self.nodes[a].link_to(b)])

    def do_forge(self, label: str, receiver: str, fault: str) -> None:
        """A parcel whose last chunk is wrong. The good ones may or may not arrive."""
        node = self.nodes[label]
        link = node.link_to(receiver)
        first, second = self._chunks(node, "snapshot" if fault == "oversize" else "delta", 2)
        match fault:
            case "gap":
                second.offset += 1
                second.data = second.data[1:]
            case "serial":
                second.serial += 1
            case "empty":
                second.data = b""
            case "overlong":
                second.data += b"\0"
            case "oversize":
                second.data = second.data[: CHUNK_BYTES + 1]
            case "sizes" | "smuggled":
                first.header.sizes[0] += 1
            case "header":
                first.header.CopyFrom(pb.Header(sync=pb.Sync(offer=pb.Offer(digest=bytes(300)))))
                first.data = b""
            case _:
                assert fault == "export"
                first.header.CopyFrom(pb.Header(sizes=[1], export=pb.Export()))
        if fault == "smuggled":  # the header goes nowhere, so a careless relay never checks it
            self._emit(node, first, [2**40])
        elif fault in ("sizes", "header", "export"):
            second = first
        else:
            self._owe(node, first, {link: self.nodes[receiver]})
            self._emit(node, first, [link])
        self._emit(node, second, [link])

    async def do_expect_delivery(self) -> None:
        def owed() -> dict[str, int]:
            parties = filter(None, [*self.nodes.values(), self.peer, self.admin])
            return {p.label: n for p in parties if (n := sum(map(len, p.due.values())))}

        await self.until(lambda: not owed(), "every chunk", lambda: f"missing: {show(owed())}")

    async def do_flood(self, label: str, receiver: str) -> None:
        """The receiver stops reading, and the sender goes on until the subject holds it back."""
        node, stream, slow = self.nodes[label], self._stream(label), self._stream(receiver)
        slow.reading.clear()
        total, size = 0, 8 * self.layout.size()
        while await self.within(QUIET_SECONDS, lambda: stream.written == stream.sent):
            limit = _MAX_QUEUE_BYTES + _IN_TRANSIT_BYTES
            expected = f"the subject to stop reading from {node.name}"
            require(total < limit, None, expected, f"it took {total >> 20} MiB")
            self.do_send(label, receiver, kind="snapshot")
            total += size
        slow.reading.set()

    def _chunks(self, node: Node, kind: Kind, pieces: int | None = None) -> list[pb.Chunk]:
        dense = 4 * self.layout.size()
        payload = make_compressor(self.plan.training.compressor, self.layout).size
        header, sizes = {
            "sync": (pb.Header(sync=pb.Sync(ask=True, delta=3)), []),
            "model": (pb.Header(model=pb.Model(round=2)), [dense, 0, 0]),
            "snapshot": (pb.Header(snapshot=pb.Snapshot(round=2)), [dense, dense, 0]),
            "delta": (pb.Header(delta=pb.Delta(round=3, checksum=5)), [payload, payload, 0]),
        }[kind]
        parts = (np.frombuffer(self._random.randbytes(size), np.uint8) for size in sizes)
        parcel = Parcel.of(header, *parts)
        node.serial += 1
        return cut(parcel, node.serial, pieces) if pieces else [*parcel.chunks(node.serial)]

    def _owe(self, sender: Node, chunk: pb.Chunk, routes: dict[int, Node]) -> None:
        for link, receiver in routes.items():
            if receiver.stream and not receiver.stream.may_end:
                receiver.due[sender.name].append(_along(chunk, [link]))
        far = [link for link, receiver in routes.items() if not receiver.stream]
        if far and sender.stream and self.peer:
            self.peer.due[sender.name].append(_along(chunk, sorted(far)))

    def _emit(self, node: Node, chunk: pb.Chunk, links: list[int]) -> None:
        chunk = _along(chunk, links)
        if node.stream:
            node.send(pb.NodeFrame(chunk=chunk))
        else:
            self._party("peer").send(
                pb.PeerFrame(forward=pb.Forward(sender=node.name, chunk=chunk))
            )

    # The other relay, whose label is `peer`

    def do_peer(self, certificate: Certificate = "own", versions: str = "1") -> None:
        """Dials the subject as relay-1."""
        channel = self._channel(self._keys(certificate, "relay-1", "relay"))
        stream = Stream(channel.stream_stream(f"/{SERVICE}/Peer")(), pb.PeerFrame)
        peer = self.peer = Party("peer", stream)
        peer.send(pb.PeerFrame(hello=pb.PeerHello(versions=map(int, versions.split(",")))))
        self.spawn(stream.run(partial(self.to_peer, peer)))

    async def do_boot_as_follower(self) -> None:
        """The runner is the coordinator, and the subject dials it."""

        async def serve(context: Any) -> None:
            stream = Stream(context, pb.PeerFrame)
            peer = self.peer = Party("peer", stream)
            peer.send(pb.PeerFrame(hello=pb.PeerHello(versions=[1])))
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
        node = self.nodes.setdefault(name, Node(name, name=name, report=pb.Report()))
        arrival = pb.Arrival(name=name, session=node.session, layout=self._layout(layout))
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
        """Sends the plan, and a membership of these nodes with their planned links."""
        version = self.membership.version + 100 if self.membership else 5000
        training = self.plan.training
        fleet = self.membership = pb.Membership(run=self.plan.run, epoch=5000, version=version)
        if members:
            fleet.layout.CopyFrom(self._layout("task"))
            fleet.recipe.CopyFrom(
                pb.Recipe(
                    tracking=True,
                    compressor=training.compressor,
                    closing_compressor="none",
                    rounds=training.rounds,
                    gamma=training.gamma,
                    local_steps=1,
                )
            )
            fleet.mean_examples = 12.5
        for i, name in enumerate(members):
            session = self.nodes[name].session
            fleet.members.add(name=name, session=session, incarnation=version - 1 - i, seed=not i)
        for i, (a, b, weight) in enumerate(self.case.edges):
            if a in members and b in members:
                fleet.links.add(id=version - 50 + i, a=a, b=b, weight=weight)
        peer = self._party("peer")
        peer.send(pb.PeerFrame(plan=self.plan))
        peer.send(pb.PeerFrame(membership=fleet))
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

    def do_dismiss(self, name: str, code: str) -> None:
        dismissal = pb.Dismissal(name=name, session=self.nodes[name].session, refusal=refusal(code))
        self._party("peer").send(pb.PeerFrame(dismissal=dismissal))

    def do_usurp(self) -> None:
        self._party("peer").send(pb.PeerFrame(membership=pb.Membership(run="usurped", epoch=1)))

    async def do_expect_frame(self, label: str, kind: str, **wanted: str) -> None:
        """Takes the first such frame. `to=b` is a link, and `code` that of a Dismissal."""
        party = self._party(label)

        def fields(frame: Any) -> dict[str, object]:
            message = getattr(frame, kind)
            extra: dict[str, object] = {}
            if kind == "resync":
                view = self.nodes[label].view or pb.View()
                extra["to"] = ",".join(n.name for n in view.neighbours if n.link in message.links)
            elif kind == "arrival":
                extra["layout"] = message.layout == self._layout("task")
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

    # The admin

    async def do_expect_status(self, label: str, **wanted: str) -> None:
        """Asks again until the coordinator has taken in what the node has sent."""
        for _ in range(round(self.settings.timeout / QUIET_SECONDS) + 1):
            status = parse(pb.StatusResponse, await self._ask("Status", pb.StatusRequest(), "own"))
            names = [node.name for node in status.nodes]
            require(sorted(names) == self.plan.nodes, None, f"the nodes {self.plan.nodes}", names)
            node = status.nodes[names.index(label)]
            seen = describe(node.report) | describe(status) | describe(node)
            seen["neighbours"] = ",".join(sorted(node.neighbours))
            if matches(seen, wanted):
                return
            await self.within(QUIET_SECONDS)
        require(False, None, f"the status of {label} to have {show(wanted)}", seen)

    async def do_status_is_denied(self, certificate: Certificate) -> None:
        await self._ask("Status", pb.StatusRequest(), certificate, denied=True)

    async def do_apply(
        self,
        revision: int,
        outcome: Literal["changed", "unchanged", "denied"],
        revoke: str | None = None,
        run: str | None = None,
        replace_run: bool = False,
        certificate: Certificate = "own",
    ) -> None:
        plan = copy(self.plan)
        plan.revision, plan.run = revision, run or plan.run
        if revoke:
            del plan.roster[dns_name(revoke, "node")]
        if outcome == "changed":
            for node in self.nodes.values():
                if run or node.name == revoke:
                    self._doom(node)
            self.plan = plan
        request = pb.ApplyRequest(plan=plan, replace_run=replace_run)
        answer = await self._ask("Apply", request, certificate, denied=outcome == "denied")
        changes = list(parse(pb.ApplyResponse, answer).changes)
        require(bool(changes) == (outcome == "changed"), None, f"a plan that is {outcome}", changes)

    def do_pull(self, name: str, certificate: Certificate = "own") -> None:
        """The stream's label is `admin`."""
        channel = self._channel(self._keys(certificate, "admin", "admin"))
        request = pb.PullRequest(node=name).SerializeToString()
        stream = Stream(channel.unary_stream(f"/{SERVICE}/Pull")(request), pb.NodeFrame)
        self.admin = Party("admin", stream)
        self.spawn(stream.run(partial(self.to_admin, self.admin)))

    async def do_export(self, label: str) -> None:
        """Answers an ExportWanted, after sending an export that nobody asked for."""
        node = self.nodes[label]

        def numbers() -> list[int]:
            return [f.export_wanted.pull for f in node.frames if f.export_wanted.pull]

        await self.until(numbers, f"an ExportWanted for {label}, with a nonzero number")
        for number in (numbers()[0] + 1, numbers()[0]):
            body = np.frombuffer(self._random.randbytes(100), np.uint8)
            node.serial += 1
            for chunk in cut(Parcel.of(pb.Header(export=pb.Export(round=4)), body), node.serial, 3):
                chunk.pull = number
                node.send(pb.NodeFrame(chunk=chunk))
                if number == numbers()[0]:
                    self._party("admin").due[""].append(chunk)

    async def _ask(
        self, method: str, request: Message, certificate: Certificate, *, denied: bool = False
    ) -> bytes:
        channel = self._channel(self._keys(certificate, "admin", "admin"))
        call = channel.unary_unary(f"/{SERVICE}/{method}")(request.SerializeToString())
        code = self.spawn(call.code())
        await self.until(code.done, f"an answer to {method}")
        due = grpc.StatusCode.PERMISSION_DENIED if denied else grpc.StatusCode.OK
        require(code.result() == due, None, f"{method} to end with {due.name}", code.result().name)
        return b"" if denied else bytes(await call)

    # Plumbing

    def _party(self, label: str) -> Party:
        return {"peer": self.peer, "admin": self.admin}.get(label) or self.nodes[label]

    def _stream(self, label: str) -> Stream:
        stream = self._party(label).stream
        assert stream
        return stream

    def _doom(self, party: Party) -> None:
        """It stops writing, since gRPC may lose a Refusal to a write that fails."""
        assert party.stream
        party.stream.may_end, party.stream.beating = True, False

    def _channel(self, keys: KeyPair | None) -> Any:
        channel = dial(self._address, self.case.subject, keys, self.stage.authority.certificate)
        self.cleanup.push_async_callback(channel.close, None)
        return channel

    def _keys(self, certificate: Certificate, name: str, role: Any) -> KeyPair | None:
        stage = self.stage
        match certificate:
            case "own":
                return stage.keys(name, role)
            case "foreign":
                return stage.foreign_keys(name, role)
            case "unlisted":
                return issue(stage.authority, name, role)
            case "admin":
                return stage.keys("admin", "admin")
            case "node":
                return stage.keys("a", "node")
        return None

    def _layout(self, kind: str) -> pb.Layout:
        layout = encode_layout(self.layout)
        match kind:
            case "other":
                layout.tensors[0].shape[0] += 1
            case "empty":
                del layout.tensors[:]
            case "repeated":
                layout.tensors.append(layout.tensors[-1])
            case "vast":
                layout = encode_layout(Layout.flat(2**31))
            case _:
                assert kind == "task"
        return layout


def _along(chunk: pb.Chunk, links: list[int]) -> pb.Chunk:
    chunk = copy(chunk)
    chunk.links[:] = links
    return chunk


def _has_view(node: Node, wanted: dict[str, str]) -> bool:
    return node.view is not None and matches(_describe(node, node.view), wanted)


def _seen_view(node: Node, wanted: dict[str, str]) -> object:
    if node.view is None:
        return "no View"
    return {key: value for key, value in _describe(node, node.view).items() if key in wanted}


def _describe(node: Node, view: pb.View) -> dict[str, object]:
    links, old = ({entry.link for entry in v.neighbours} for v in (view, node.marked))
    return describe(view) | {
        "member": bool(view.incarnation),
        "neighbours": ",".join(sorted(entry.name for entry in view.neighbours)) or "none",
        "paused": bool(view.paused),
        "epoch": "same" if view.epoch == node.marked.epoch else "new",
        "incarnation": "same" if view.incarnation == node.marked.incarnation else "new",
        "links": "same" if links <= old else "new",
    }
