"""Steps on the relay's process and on the streams of nodes."""

import asyncio
import socket
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from beer_flwr.conformance.relay.watch import RelayWatch
from beer_flwr.conformance.script import VERSION, describe, fill, require
from beer_flwr.conformance.streams import UNKNOWN_FIELD, UNKNOWN_FRAME, Omissions, Stream, dial
from beer_flwr.core.layout import Layout
from beer_flwr.fleet.certificates import issue, public_key
from beer_flwr.net.channels import SERVICE
from beer_flwr.protocol.identity import Role
from beer_flwr.protocol.keyring import Keyring
from beer_flwr.protocol.node.trust import Trust
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import encode_layout

Certificate = Literal["own", "none", "foreign", "unlisted", "early", "admin", "node"]


class NodeSteps(RelayWatch):
    _suffix = b""  # goes behind each Hello

    @property
    def _address(self) -> str:
        return next(relay.address for relay in self.stage.relays if relay.name == self.case.subject)

    async def do_boot(self) -> None:
        await self.launch(self._listens, f"a listener on {self._address}")

    async def do_restart(self) -> None:
        """As after a power cut. Every stream is lost."""
        for label in self.parties:
            self.do_hang_up(label)
        self.subject.kill()
        await self.do_boot()

    def _listens(self) -> bool:
        host, _, port = self._address.partition(":")
        with suppress(OSError), socket.create_connection((host, int(port)), 1):
            return True
        return False

    def do_dial(self, label: str, certificate: Certificate = "own", fresh: bool = False) -> None:
        """Opens a stream, and sends nothing. A `fresh` node is a new process."""
        node = self.new_node(label) if fresh or label not in self.nodes else self.nodes[label]
        node.trust = Trust(node.name, public_key(self.stage.authority.certificate), node.keyring)
        channel = self._channel(certificate, node.name, "node")
        node.stream = Stream(channel.stream_stream(f"/{SERVICE}/Join")(), pb.NodeFrame)
        node.is_remote, node.greeted, node.run = False, False, self.plan.run
        node.view, node.omissions, node.frames = pb.View(), Omissions(), []
        self.spawn(node.stream.run(partial(self.to_node, node, node.stream)))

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
        self.do_dial(label, certificate, fresh)
        node = self.nodes[label]
        keyring = (self.new_node(claim) if claim in self.plan.nodes else node).keyring
        if credentials == "foreign":
            keys = self.stage.foreign_keys(node.name, "node")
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
        node.stream.send(pb.NodeFrame(hello=node.hello))

    def do_doom(self, *labels: str) -> None:
        """These are about to be refused. They stop writing, since gRPC may else lose a Refusal."""
        for label in labels:
            self.parties[label].stream.may_end, self.parties[label].stream.beating = True, False

    def do_hang_up(self, label: str) -> None:
        self.parties[label].stream.close()

    async def do_goodbye(self, label: str) -> None:
        self.nodes[label].stream.send(pb.NodeFrame(goodbye=pb.Goodbye(reason="it is done")))
        await self.do_expect_end(label)

    def do_fall_silent(self, label: str, deaf: bool = False) -> None:
        """A `deaf` node goes on beating, as if it had read nothing."""
        stream = self.nodes[label].stream
        stream.beating, stream.acknowledging = deaf, False

    def do_misbehave(self, label: str, how: Literal["garbage", "hello", "beat", "huge"]) -> None:
        frames: dict[str, pb.NodeFrame | bytes] = {
            "garbage": b"\xff\xff\xff",
            "hello": pb.NodeFrame(hello=pb.Hello(versions=[VERSION], name=label, session=1)),
            "beat": pb.NodeFrame(heartbeat=pb.Heartbeat()),
            "huge": pb.NodeFrame(report=pb.Report(run="x" * (1 << 20))),
        }
        self.nodes[label].stream.send(frames[how])

    def do_speak_newer(self, *labels: str) -> None:
        """A frame of an unknown kind from each, and from now on an unknown field in each Hello."""
        self._suffix = UNKNOWN_FIELD
        for label in labels:
            self.nodes[label].stream.send(UNKNOWN_FRAME)

    def do_report(self, label: str, **fields: str) -> None:
        """The value `marked` stands for the field's value in the marked view."""
        node = self.nodes[label]
        node.report = {
            key: str(getattr(node.marked, key)) if word == "marked" else word
            for key, word in fields.items()
        }
        self.send_report(node)

    def do_keep_reporting(self, *labels: str) -> None:
        async def repeat() -> None:
            while True:
                await asyncio.sleep(min(1, self.plan.stall_seconds / 4))
                for label in labels:
                    self.send_report(self.nodes[label])

        self.spawn(repeat())

    def do_complain(self, label: str, of: str, violation: bool, link_of: str | None = None) -> None:
        """`link-of` names another node, whose link it complains of."""
        node, link = self.nodes[label], self.nodes[link_of or label].link_to(of)
        complaint = f'{{link: {link} violation: {violation} reason: "sent nonsense"}}'
        self.do_report(label, complaints=complaint)
        node.report = {}

    async def do_expect_refusal(self, label: str, code: str, says: str = "") -> None:
        party, expected = self.parties[label], f"a Refusal with CODE_{code} for {label}"
        self.do_doom(label)
        # The coordinator's own refusals may follow a Welcome.
        unwelcome = code in ("IDENTITY", "VERSION") and not party.greeted and label != "peer"
        await self.until(
            lambda: party.stream.ended or (unwelcome and party.greeted),
            f"{expected}, and then the end of the stream",
            lambda: next(iter(party.got("refusal")), "no Refusal"),
        )
        seen = "a Welcome" if unwelcome and party.greeted else "an end without a Refusal"
        refusal = require(party.got("refusal"), None, expected, seen)[0]
        require(describe(refusal)["code"] == code, None, expected, refusal)
        require(says in refusal.reason.lower(), None, f"a reason with the word {says!r}", refusal)

    async def do_expect_end(self, label: str, unwelcomed: bool = False) -> None:
        node = self.nodes[label]
        node.stream.may_end = True
        await self.until(
            lambda: node.stream.ended or (unwelcomed and node.greeted),
            f"the end of the stream of {label}",
            lambda: "it is open",
            allow=1.5 * node.silence,
        )
        require(not (unwelcomed and node.greeted), None, f"no Welcome for {label}", "a Welcome")

    async def do_expect_heartbeats(self, label: str, number: int) -> None:
        """Within twice the time that they are due in."""
        node = self.nodes[label]
        earlier, seconds = len(node.got("heartbeat")), 2 * number * node.silence / 4
        await self.within(seconds, lambda: len(node.got("heartbeat")) >= earlier + number)
        counts = [beat.received for beat in node.got("heartbeat")[earlier:]]
        expected = f"{number} heartbeats in {seconds:g} s, which count the frames read"
        require(len(counts) >= number and counts[-1] > counts[0], None, expected, counts)

    def _channel(self, certificate: Certificate, name: str, role: Role) -> Any:
        stage = self.stage
        keys = {
            "own": stage.keys(name, role),
            "none": None,
            "foreign": stage.foreign_keys(name, role),
            "unlisted": issue(stage.authority, name, role),
            "early": issue(stage.authority, name, role, revision=self.plan.revision + 1),
            "admin": stage.keys("admin", "admin"),
            "node": stage.keys("a", "node"),
        }
        channel = dial(
            self._address, self.case.subject, keys[certificate], stage.authority.certificate
        )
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
