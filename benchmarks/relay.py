"""Deliveries a second of `beer relay`, and of a bare grpc.aio forwarder with the same TLS.

Clients on a ring each send a 13 kB message once they have both neighbours' last one. They share
the machine with the relay, so deliveries are also counted per second of the relay's own CPU.
"""

import asyncio
import sys
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median

import grpc
import psutil

from beer_flwr.core.compressors import make_compressor
from beer_flwr.core.layout import Layout
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.provision import bundle_path
from beer_flwr.fleet.relays import targets
from beer_flwr.net.channels import SERVICE, Dialer
from beer_flwr.protocol.keyring import Keyring
from beer_flwr.wire import VERSIONS
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import encode_layout
from benchmarks.fleet import Deployed, deploy
from benchmarks.results import Result

LAYOUT = Layout.flat(41_600)
PART = make_compressor("sign", LAYOUT).size
SECONDS, REPEATS = 4, 3


async def bare_forwarder(bundle: Bundle, address: str, count: int) -> None:
    """It parses nothing but the first frame, checks nothing, and queues without bound."""
    queues: dict[int, asyncio.Queue[bytes]] = defaultdict(asyncio.Queue)

    async def join(_: object, context: grpc.aio.ServicerContext) -> None:
        index = int(pb.NodeFrame.FromString(await context.read()).hello.name.partition("-")[2])

        async def write() -> None:
            while True:
                await context.write(await queues[index].get())

        writer = asyncio.create_task(write())
        while (data := await context.read()) is not grpc.aio.EOF:
            for step in (-1, 1):
                queues[(index + step) % count].put_nowait(data)
        writer.cancel()

    server = grpc.aio.server()
    handlers = {"Join": grpc.stream_stream_rpc_method_handler(join)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    keys = [(bundle.keys.key, bundle.keys.certificate)]
    server.add_secure_port(address, grpc.ssl_server_credentials(keys, bundle.authority, True))
    await server.start()
    await server.wait_for_termination()


class Load:
    def __init__(self, fleet: Deployed, *, bare: bool) -> None:
        self._fleet, self._bare = fleet, bare
        self._deliveries = self._flowing = 0

    async def run(self, relay: psutil.Process) -> tuple[float, float]:
        """Deliveries for each second of wall time, and of the relay's CPU time."""
        async with AsyncExitStack() as channels:
            clients = []
            for name in self._fleet.fleet.names:
                bundle = Bundle.load(bundle_path(self._fleet.folder, "node", name), "node")
                dialer = Dialer(bundle)
                channel = dialer.channel(next(targets(bundle.relays[0])))
                await (await channels.enter_async_context(channel)).channel_ready()
                clients.append(self._client(dialer, channel, bundle))
            tasks = [asyncio.create_task(client) for client in clients]
            while self._flowing < len(tasks):
                for task in (await asyncio.wait(tasks, timeout=0.5))[0]:
                    task.result()
            marks = []
            for pause in (1, SECONDS):
                await asyncio.sleep(pause)
                marks.append((self._deliveries, time.monotonic(), sum(relay.cpu_times()[:2])))
            assert not any(task.done() for task in tasks), "a client lost its stream"
            for task in tasks:
                task.cancel()
        count, wall, cpu = (after - before for before, after in zip(*marks, strict=True))
        return count / wall, count / cpu

    async def _client(self, dialer: Dialer, channel: grpc.aio.Channel, bundle: Bundle) -> None:
        call = dialer.stream(channel, "Join")
        hello = pb.Hello(
            versions=VERSIONS, name=bundle.name, session=1, layout=encode_layout(LAYOUT)
        )
        hello.credentials.CopyFrom(Keyring(bundle.keys.signer, bundle.keys.der).credentials)
        await call.write(pb.NodeFrame(hello=hello).SerializeToString())
        links = [] if self._bare else await _join(call)
        chunk = pb.Chunk(links=links, data=bytes(2 * PART))
        message = pb.NodeFrame(chunk=chunk).SerializeToString()
        self._flowing += 1
        while True:
            await call.write(message)
            for _ in range(2):
                while len(await call.read()) < 2 * PART:
                    pass  # a heartbeat
                self._deliveries += 1


async def _join(call: grpc.aio.StreamStreamCall) -> list[int]:
    received = 0
    while True:
        frame, received = pb.RelayFrame.FromString(await call.read()), received + 1
        if frame.view.neighbours:
            return [neighbour.link for neighbour in frame.view.neighbours]
        answer = pb.NodeFrame(heartbeat=pb.Heartbeat(received=received))
        if frame.HasField("view"):
            report = pb.Report(run=frame.view.run, activity=pb.Report.ACTIVITY_JOINING)
            answer = pb.NodeFrame(report=report)
        await call.write(answer.SerializeToString())


def rates(count: int, *, bare: bool) -> tuple[float, float]:
    with deploy({"fleet.nodes": count, "fleet.topology": "ring"}) as fleet:
        if bare:
            bundle = bundle_path(fleet.folder, "relay", "relay-0")
            relay = fleet.start(
                "bare", sys.executable, "-m", __name__, bundle, fleet.address, count
            )
        else:
            relay = fleet.relay()
        return asyncio.run(Load(fleet, bare=bare).run(relay))


def measure() -> list[Result]:
    results = []
    for count in (10, 500):
        runs = [(*rates(count, bare=False), *rates(count, bare=True)) for _ in range(REPEATS)]
        ours, ours_cpu, bare, bare_cpu = map(median, zip(*runs, strict=True))
        for unit, a, b in (("second", ours, bare), ("CPU second", ours_cpu, bare_cpu)):
            name = f"Relay deliveries a {unit}, {count} clients"
            results.append(Result(name, f"{a:,.0f}", f"{b:,.0f} bare", a / b, 0.8))
    return results


if __name__ == "__main__":
    path, listen, clients = sys.argv[1:]
    asyncio.run(bare_forwarder(Bundle.load(Path(path), "relay"), listen, int(clients)))
