"""A node played by hand over real gRPC, for saying what the real client never would."""

import queue

import grpc

from beer_flwr.core.layout import Layout
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.net.channels import SERVICE
from beer_flwr.protocol.keyring import Keyring
from beer_flwr.wire import VERSIONS
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import encode_layout
from tests.support.processes import PATIENCE


def secure_channel(path, role, *, certificate=True):
    bundle = Bundle.load(path, role)
    keys = (bundle.keys.key, bundle.keys.certificate) if certificate else ()
    options = [
        ("grpc.ssl_target_name_override", "relay-0.relay.beer"),
        ("grpc.enable_http_proxy", 0),
    ]
    credentials = grpc.ssl_channel_credentials(bundle.authority, *keys)
    return grpc.secure_channel(bundle.manifest.relays[0].address, credentials, options)


class RawNode:
    def __init__(self, path, role="node", method="Join"):
        self.name = path.name
        keys = Bundle.load(path, role).keys
        self._credentials = Keyring(keys.signer, keys.der).credentials
        self.channel = secure_channel(path, role)
        self._frames = queue.Queue(8)
        self._incoming = pb.RelayFrame if method == "Join" else pb.PeerFrame
        call = self.channel.stream_stream(f"/{SERVICE}/{method}")
        self.call = call(iter(self._frames.get, None), timeout=PATIENCE)
        self.view = None
        self._received = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def send(self, raw=None, **frame):
        """Whether the stream still takes frames."""
        data = pb.NodeFrame(**frame).SerializeToString() if raw is None else raw
        while self.call.is_active():
            try:
                self._frames.put(data, timeout=0.1)
                return True
            except queue.Full:
                continue
        return False

    def hello(self, size=40, **changes):
        layout = encode_layout(Layout.flat(size))
        hello = {"versions": VERSIONS, "name": self.name, "session": 7, "layout": layout}
        hello["credentials"] = self._credentials
        self.send(hello=pb.Hello(**hello | changes))

    def expect(self, kind, condition=lambda _: True):
        for frame in map(self._incoming.FromString, self.call):
            self._received += 1
            if frame.HasField(kind) and condition(getattr(frame, kind)):
                return getattr(frame, kind)
            assert not frame.HasField("refusal"), frame
            if frame.HasField("heartbeat"):
                self.send(heartbeat=pb.Heartbeat(received=self._received))
        raise AssertionError(f"the stream ended before a {kind}")

    def join(self, size=40):
        """Becomes a member, and returns its links."""
        self.hello(size)
        run = self.expect("view").run
        self.send(report=pb.Report(run=run, activity=pb.Report.ACTIVITY_JOINING))
        self.view = self.expect("view", lambda view: view.neighbours)
        return [neighbour.link for neighbour in self.view.neighbours]
