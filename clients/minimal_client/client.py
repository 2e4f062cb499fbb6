"""A BEER client that follows docs/protocol.md and imports nothing from beer_flwr.

Usage: python client.py BUNDLE. Comments name the rules of the specification.
"""

import contextlib
import itertools
import json
import queue
import secrets
import sys
import threading
import time
from pathlib import Path

import grpc
import numpy as np
from google.protobuf.json_format import ParseDict
from node import Node
from seal import Keys
from task import Task
from trust import Trust
from wire import Violation, pb


class Client:
    def __init__(self, bundle):
        self.manifest = manifest = json.loads((bundle / "bundle.json").read_bytes())
        if manifest["format"] > 3:
            sys.exit("this bundle is of a later format")  # B1
        if manifest["node"].get("privacy"):
            sys.exit("this client has no differential privacy, which the bundle asks for")  # B3
        files = [(bundle / name).read_bytes() for name in ("ca.pem", "key.pem", "cert.pem")]
        self.credentials = grpc.ssl_channel_credentials(*files)  # T1
        trust, keys = Trust(manifest, files[0]), Keys(*files[1:])
        self.node = node = Node(manifest, Task(manifest["node"]), trust, keys)
        session = 1 + secrets.randbelow(2**64 - 1)
        self.hello = pb.Hello(
            versions=[3], name=node.name, session=session, layout=node.task.layout, batches=True
        )
        self.hello.never_aggregates = True
        self.hello.credentials.CopyFrom(keys.credentials)
        self.silence, self.duplicate_since = 10.0, None

    def targets(self):  # T1, S8
        """Each address to try, with the name that the certificate there must have."""
        charter, relays = self.node.trust.charter, self.manifest["relays"]
        relays = [ParseDict(each, pb.RelayAddress(), ignore_unknown_fields=True) for each in relays]
        for relay in (
            charter.relays if charter.revision > self.manifest.get("revision", 0) else relays
        ):
            prefix = f"key-{relay.renewals[-1]}." if relay.renewals else ""
            for address in (relay.address, *relay.earlier_addresses):
                yield address, f"{prefix}{relay.name}.relay.beer"

    def run(self):
        turns = itertools.count()
        while True:  # S7
            targets = list(self.targets())
            address, self.relay = targets[next(turns) % len(targets)]
            options = [
                ("grpc.ssl_target_name_override", self.relay),
                ("grpc.use_local_subchannel_pool", 1),  # or gRPC's own backoff outlasts `grace`
                ("grpc.enable_http_proxy", 0),
            ]
            with grpc.secure_channel(address, self.credentials, options) as channel:
                try:
                    self.converse(channel)
                finally:
                    self.node.outbox.put(None)
                    self.node.disconnect()
            if self.node.is_over:
                return self.node.final  # N8, N9
            time.sleep(0.2)

    def converse(self, channel):
        node, inbox = self.node, queue.SimpleQueue()
        join = channel.stream_stream(
            "/beer.v1.RelayService/Join", pb.NodeFrame.SerializeToString, pb.RelayFrame.FromString
        )
        self.hello.revision = node.trust.charter.revision
        node.outbox.put(pb.NodeFrame(hello=self.hello))  # S1
        call = join(iter(node.outbox.get, None))
        threading.Thread(target=read, args=(call, inbox), daemon=True).start()
        received, heard, beaten = 0, time.monotonic(), time.monotonic()
        while not node.is_over:
            try:
                frame = inbox.get(timeout=0 if node.ready() else 0.1)
            except queue.Empty:
                if time.monotonic() - heard > self.silence:  # S5
                    return
            else:
                received, heard = received + 1, time.monotonic()
                if frame is None or not self.on_frame(frame):
                    return
            if node.ready():
                node.exchange.step()  # a long gradient would need a thread of its own (S4)
            if due := received and time.monotonic() - beaten >= self.silence / 4:  # S4
                node.outbox.put(pb.NodeFrame(heartbeat=pb.Heartbeat(received=received)))
                beaten = time.monotonic()
            node.report(due)

    def on_frame(self, frame):
        """Whether the stream goes on."""
        match frame.WhichOneof("kind"):  # V3
            case "welcome":
                self.silence = frame.welcome.silence_seconds
            case "batch":  # S12
                return all(map(self.on_frame, frame.batch.frames))
            case "heartbeat":
                self.duplicate_since = None
            case "plan":
                self.node.on_plan(frame.plan)
                return self.relay in {name for _, name in self.targets()}  # T1
            case "introduction":
                self.node.trust.introduce(frame.introduction)
            case "export_wanted":
                self.node.export(frame.export_wanted)
            case "view":
                self.node.on_view(frame.view)
            case "chunk":
                self.node.on_chunk(frame.chunk)
            case "log":
                self.node.on_log(frame.log)
            case "resync":
                self.node.resync(frame.resync.links)
            case "refusal":  # S7, S9
                code = frame.refusal.code
                if code == pb.Refusal.CODE_DUPLICATE:
                    self.duplicate_since = self.duplicate_since or time.monotonic()
                    if time.monotonic() - self.duplicate_since < 1.5 * self.silence:
                        return False
                if code != pb.Refusal.CODE_UNAVAILABLE:
                    sys.exit(f"refused: {frame.refusal.reason!r}")
                return False
        return True


def read(call, inbox):
    with contextlib.suppress(grpc.RpcError):
        for frame in call:
            inbox.put(frame)
    inbox.put(None)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python client.py BUNDLE")
    np.seterr(all="ignore")  # `finite` checks instead
    try:
        finished = Client(Path(sys.argv[1])).run()
    except Violation:  # in its own state
        sys.exit("it diverged")  # A11
    sys.exit(0 if finished else "the run ended without this node")
