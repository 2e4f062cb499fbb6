"""Steps on the relay's process and on the streams of nodes."""

import asyncio
import socket
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import grpc

from beer_flwr.conformance.relay.watch import PlayedNode, RelayWatch, StreamParty
from beer_flwr.conformance.script import VERSION, describe, fill, require
from beer_flwr.conformance.streams import UNKNOWN_FIELD, UNKNOWN_FRAME, ScriptedStream
from beer_flwr.core.layout import Layout
from beer_flwr.fleet.certificates import issue, public_key
from beer_flwr.net.channels import SERVICE, SIZE_OPTIONS
from beer_flwr.protocol.identity import Role, dns_name
from beer_flwr.protocol.keyring import Keyring
from beer_flwr.protocol.node.trust import Trust
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import encode_layout

Certificate = Literal["own", "none", "foreign", "unlisted", "early", "admin", "node"]


class NodeSteps(RelayWatch):
    _suffix = b""  # goes behind each Hello

    @property
    def _address(self) -> str:
        return next(relay.address for relay in self.fleet.relays if relay.name == self.case.subject)

    async def do_boot(self) -> None:
        await self.launch(self._listens, f"a listener on {self._address}")

    async def do_restart(self) -> None:
        """Starts the subject again, as after a power cut. Every stream is lost."""
        self.do_hang_up(*self.parties.values())
        self.subject.kill()
        await self.do_boot()

    def do_dial(
        self, label: str, certificate: Certificate = "own", fresh: bool = False
    ) -> PlayedNode:
        """Opens a stream, and sends nothing. A `fresh` node is a new process."""
        node = self.new_node(label) if fresh or label not in self.nodes else self.nodes[label]
        node.trust = Trust(node.name, public_key(self.fleet.authority.certificate), node.keyring)
        call = self._channel(certificate, node.name, "node").stream_stream(f"/{SERVICE}/Join")()
        node.stream = ScriptedStream(call, pb.NodeFrame)
        node.is_remote, node.run, node.view = False, self.plan.run, pb.View()
        self.spawn(node.stream.run(partial(self.watch, self.to_node, node, node.stream)))
        return node

    def do_connect(
        self,
        label: str,
        certificate: Certificate = "own",
        fresh: bool = False,
        claim: str = "",
        versions: str = str(VERSION),
        layout: str = "task",
        credentials: Literal["own", "none", "foreign"] = "own",
        reports: bool = True,
        **fields: str,
    ) -> None:
        """Opens a stream with a Hello. The node reports on its first view and each incarnation.

        The other `fields` go to the Hello, to its preferences, or to the reports.
        """
        node = self.do_dial(label, certificate, fresh)
        keyring = (self.new_node(claim) if claim in self.plan.nodes else node).keyring
        if credentials == "foreign":
            keys = self.fleet.foreign_keys(node.name, "node")
            keyring = Keyring(keys.signer, keys.der)
        node.hello = pb.Hello(
            versions=map(int, versions.split(",")),
            name=claim or node.name,
            session=node.session,
            layout=self._layout(layout),
            credentials=None if credentials == "none" else keyring.credentials,
        )
        for message in (node.hello, node.hello.preferences):
            own = fields.keys() & message.DESCRIPTOR.fields_by_name.keys()
            fill(message, {key: fields.pop(key) for key in own})
        if reports and (node.report is None or fields):
            node.report = fields
        node.hello.MergeFromString(self._suffix)
        node.stream.send(hello=node.hello)

    def do_stop_writing(self, *parties: StreamParty) -> None:
        """These are about to be refused, and gRPC may lose a Refusal to a write that fails."""
        for party in parties:
            party.stream.may_end, party.stream.beating = True, False

    def do_hang_up(self, *parties: StreamParty) -> None:
        for party in parties:
            party.stream.close()

    async def do_goodbye(self, node: PlayedNode) -> None:
        node.stream.send(goodbye=pb.Goodbye(reason="it is done"))
        await self.do_expect_end(node)

    def do_fall_silent(self, node: PlayedNode, deaf: bool = False) -> None:
        """The node stops its heartbeats. A `deaf` one goes on, as if it had read nothing."""
        node.stream.beating, node.stream.acknowledging = deaf, False

    def do_frame(self, party: StreamParty, kind: str, **fields: str) -> None:
        """Sends a frame of this kind, with these fields alone."""
        party.stream.send(**{kind: fill(getattr(party.stream.outgoing(), kind), fields)})

    def do_misbehave(self, node: PlayedNode, how: Literal["garbage", "hello", "huge"]) -> None:
        """Sends a frame that does not parse, its Hello again, or a frame that is too large."""
        frames = {
            "garbage": b"\xff\xff\xff",
            "hello": pb.NodeFrame(hello=node.hello).SerializeToString(),
            "huge": pb.NodeFrame(report=pb.Report(run="x" * (1 << 20))).SerializeToString(),
        }
        node.stream.send_bytes(frames[how])

    def do_speak_newer(self, *nodes: PlayedNode) -> None:
        """These send a frame of an unknown kind, and each later Hello has an unknown field."""
        self._suffix = UNKNOWN_FIELD
        for node in nodes:
            node.stream.send_bytes(UNKNOWN_FRAME)

    def do_report(self, node: PlayedNode, **fields: str) -> None:
        """Reports these fields from now on. `marked` stands for the value in the marked view."""
        node.report = {
            key: getattr(node.marked, key) if word == "marked" else word
            for key, word in fields.items()
        }
        self.send_report(node)

    def do_keep_reporting(self, *nodes: PlayedNode) -> None:
        async def repeat() -> None:
            while True:
                await asyncio.sleep(min(1, self.plan.stall_seconds / 4))
                for node in nodes:
                    self.send_report(self.nodes[node.label])  # It may be a new process by now.

        self.spawn(repeat())

    def do_complain(
        self, node: PlayedNode, of: PlayedNode, violation: bool, link_of: PlayedNode | None = None
    ) -> None:
        """The node complains once of its link to a neighbour, or of the `link-of` another node."""
        link = (link_of or node).link_to(of)
        self.do_report(node, complaints=f'{{link: {link} violation: {violation} reason: "junk"}}')
        node.report = {}

    async def do_expect_refusal(self, party: StreamParty, code: str, says: str = "") -> None:
        frames, expected = party.stream.frames, f"a Refusal with CODE_{code} for {party.label}"
        self.do_stop_writing(party)
        # The coordinator's own refusals may follow a Welcome.
        unwelcome = code in ("IDENTITY", "VERSION") and not frames["welcome"]
        await self.until(
            lambda: party.stream.ended or (unwelcome and frames["welcome"]),
            f"{expected}, and then the end of the stream",
            lambda: next(iter(frames["refusal"]), "no Refusal"),
        )
        seen = "a Welcome" if unwelcome and frames["welcome"] else "an end without a Refusal"
        refusal = require(frames["refusal"], None, expected, seen)[0]
        require(describe(refusal)["code"] == code, None, expected, refusal)
        require(says in refusal.reason.lower(), None, f"a reason with the word {says!r}", refusal)

    async def do_expect_end(self, node: PlayedNode, unwelcomed: bool = False) -> None:
        node.stream.may_end = True
        wrong = node.stream.frames["welcome"] if unwelcomed else []
        await self.until(
            lambda: node.stream.ended or wrong,
            f"the end of the stream of {node.label}",
            lambda: "it is open",
            allow=1.5 * node.silence,
        )
        require(not wrong, None, f"no Welcome for {node.label}", "a Welcome")

    async def do_expect_heartbeats(self, node: PlayedNode, number: int) -> None:
        """Requires so many heartbeats, within twice the time that they are due in."""
        beats, seconds = node.stream.frames["heartbeat"], 2 * number * node.silence / 4
        beats.clear()
        in_time = await self.within(seconds, lambda: len(beats) >= number)
        counts = [beat.received for beat in beats]
        expected = f"{number} heartbeats in {seconds:g} s, which count the frames read"
        require(in_time and counts[-1] > counts[0], None, expected, counts)

    def _listens(self) -> bool:
        host, _, port = self._address.partition(":")
        with suppress(OSError), socket.create_connection((host, int(port)), 1):
            return True
        return False

    def _channel(self, certificate: Certificate, name: str, role: Role) -> Any:
        """A new channel to the subject, for a caller with a right or a wrong certificate."""
        fleet = self.fleet
        keys = {
            "own": fleet.keys(name, role),
            "foreign": fleet.foreign_keys(name, role),
            "unlisted": issue(fleet.authority, name, role),
            "early": issue(fleet.authority, name, role, revision=self.plan.revision + 1),
            "admin": fleet.keys("admin", "admin"),
            "node": fleet.keys("a", "node"),
        }.get(certificate)
        own = (keys.key, keys.certificate) if keys else ()
        options = [
            *SIZE_OPTIONS,
            ("grpc.ssl_target_name_override", dns_name(self.case.subject, "relay")),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            ("grpc.http2.bdp_probe", 0),  # The window stays small, so that not reading is felt.
        ]
        credentials = grpc.ssl_channel_credentials(fleet.authority.certificate, *own)
        channel = grpc.aio.secure_channel(self._address, credentials, options)
        self.cleanup.push_async_callback(channel.close, None)
        return channel

    def _layout(self, kind: str) -> pb.Layout:
        tensors = self.layout.tensors
        layouts = {
            "task": self.layout,
            "other": Layout(tensors[1:]),
            "empty": Layout(()),
            "repeated": Layout((*tensors, tensors[-1])),
            "vast": Layout.flat(2**31),
        }
        return encode_layout(layouts[kind])
