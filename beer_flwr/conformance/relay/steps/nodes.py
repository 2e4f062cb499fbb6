"""Steps on the relay's process and on the streams of nodes."""

import asyncio
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, Literal

from google.protobuf import text_format

from beer_flwr.conformance.catalog import Case
from beer_flwr.conformance.relay.proofs import Proofs
from beer_flwr.conformance.relay.watch import Party, RelayWatch
from beer_flwr.conformance.script import VERSION, Settings, describe, require
from beer_flwr.conformance.streams import UNKNOWN_FIELD, UNKNOWN_FRAME, Omissions, Stream, dial
from beer_flwr.core.layout import Layout
from beer_flwr.fleet.certificates import KeyPair, issue
from beer_flwr.net.channels import SERVICE
from beer_flwr.protocol.keyring import Keyring
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import encode_layout

Certificate = Literal["own", "none", "foreign", "unlisted", "early", "admin", "node"]


class NodeSteps(RelayWatch):
    def __init__(self, case: Case, settings: Settings, folder: Path) -> None:
        super().__init__(case, settings, folder)
        self._address = next(r.address for r in self.stage.relays if r.name == case.subject)
        self._random = Random(1)
        self._suffix = b""

    async def do_boot(self) -> None:
        await self.launch(self._listens, f"a listener on {self._address}")

    async def do_restart(self) -> None:
        """As after a power cut. Every stream is lost."""
        for party in filter(None, [*self.nodes.values(), self.peer]):
            self.do_hang_up(party.label)
        self.subject.kill()
        await self.do_boot()

    def _listens(self) -> bool:
        host, _, port = self._address.partition(":")
        with suppress(OSError), socket.create_connection((host, int(port)), 1):
            return True
        return False

    def do_dial(self, label: str, certificate: Certificate = "own", fresh: bool = False) -> None:
        """Opens a stream, and sends nothing."""
        node = self.new_node(label) if fresh or label not in self.nodes else self.nodes[label]
        node.omissions, node.proofs = Omissions(), Proofs()
        channel = self._channel(self._keys(certificate, node.name, "node"))
        stream = node.stream = Stream(channel.stream_stream(f"/{SERVICE}/Join")(), pb.NodeFrame)
        node.greeted, node.refusal, node.view, node.run = False, None, None, self.plan.run
        self.spawn(stream.run(partial(self.to_node, node, stream)))

    def do_connect(
        self,
        label: str,
        certificate: Certificate = "own",
        fresh: bool = False,
        claim: str | None = None,
        versions: str = str(VERSION),
        layout: str = "task",
        round: int | None = None,
        reports: bool = True,
        batches: bool = False,
        small_frames: bool = False,
        examples: int | None = None,
        credentials: Literal["own", "none", "foreign"] = "own",
        revision: int = 0,
        **preferences: str,
    ) -> None:
        """A stream and a Hello. It reports when it has a view, and on each new incarnation."""
        self.do_dial(label, certificate, fresh)
        node = self.nodes[label]
        node.batches, node.small_frames, node.examples = batches, small_frames, examples
        if reports and (node.report is None or round is not None):
            node.report = pb.Report(round=round or 0)
        wishes = " ".join(f"{key}: {value}" for key, value in preferences.items())
        hello = pb.Hello(
            versions=map(int, versions.split(",")),
            name=claim or node.name,
            session=node.session,
            layout=self._layout(layout),
            preferences=text_format.Parse(wishes, pb.Preferences()),
            batches=batches,
            small_frames=small_frames,
            credentials=node.credentials if credentials == "own" else None,
            revision=revision,
        )
        if claim and claim in self.plan.nodes:  # they are no secret: each neighbour has seen them
            hello.credentials.CopyFrom(self.new_node(claim).credentials)
        if credentials == "foreign":
            keys = self.stage.foreign_keys(node.name, "node")
            hello.credentials.CopyFrom(Keyring(keys.signer, keys.der).credentials)
        hello.MergeFromString(self._suffix)
        node.send(pb.NodeFrame(hello=hello))

    def do_doom(self, *labels: str) -> None:
        """These are about to be refused, in any order."""
        for label in labels:
            self._doom(self.nodes[label])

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
            "hello": pb.NodeFrame(hello=pb.Hello(versions=[VERSION], name=label, session=1)),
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
        self,
        label: str,
        activity: str = "UNSPECIFIED",
        round: int = 0,
        checkpoint: int = 0,
        era: Literal["present", "marked"] = "present",
        seconds: float | None = None,
        overdue: str = "",
        version: Literal["present", "marked"] = "present",
    ) -> None:
        node = self.nodes[label]
        doing = pb.Report.Activity.Value(f"ACTIVITY_{activity}")
        node.report = pb.Report(activity=doing, round=round, checkpoint=checkpoint, seconds=seconds)
        node.report.overdue.extend(filter(None, overdue.split(",")))
        node.report.era = node.marked.era if era == "marked" else 0
        node.report.version = node.marked.version if version == "marked" else 0
        self.send_report(node)

    def do_keep_reporting(self, *labels: str) -> None:
        async def repeat() -> None:
            while True:
                await asyncio.sleep(self.plan.stall_seconds / 4)
                for label in labels:
                    self.send_report(self.nodes[label])

        self.spawn(repeat())

    def do_complain(self, label: str, of: str, violation: bool, link_of: str | None = None) -> None:
        """`link-of` names another node, whose link it complains of."""
        node, link = self.nodes[label], self.nodes[link_of or label].link_to(of)
        complaint = pb.Complaint(link=link, violation=violation, reason="sent nonsense")
        node.report = pb.Report(complaints=[complaint])
        self.send_report(node)
        node.report = pb.Report()

    async def do_expect_refusal(self, label: str, code: str, says: str = "") -> None:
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
        words = party.refusal.reason if party.refusal else ""
        require(says in words.lower(), None, f"a reason with the word {says!r}", repr(words))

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
            case "early":  # of a plan that the subject has yet to get
                return issue(stage.authority, name, role, revision=self.plan.revision + 1)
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
