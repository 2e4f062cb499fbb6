"""A relay on the network: gRPC streams in, the relay state machine in the middle."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing, contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from beer_flwr.errors import BeerError, StorageError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.certificates import identify, public_key
from beer_flwr.fleet.folder_files import FolderFiles
from beer_flwr.fleet.relay_state import RelayStore
from beer_flwr.fleet.relays import Target, dial_order, number_of
from beer_flwr.fleet.storage import lock_folder, writing
from beer_flwr.net.addresses import is_loopback
from beer_flwr.net.channels import CLAIMED_NAME, SERVICE, SIZE_OPTIONS, Dialer, describe
from beer_flwr.net.downloads import pulled_frames
from beer_flwr.net.pipe import Pipe, until_one_ends
from beer_flwr.net.ports import cannot_listen, wait_for_port
from beer_flwr.net.relay.streams import UNREACHED, serve_node, serve_peer, serve_pull
from beer_flwr.protocol.identity import Identity, Refuse, dns_name
from beer_flwr.protocol.relay.admin_service import AdminService
from beer_flwr.protocol.relay.relay import EPOCHS, Relay
from beer_flwr.protocol.results import FILE_NAMES
from beer_flwr.wire import beer_pb2 as pb

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
_REDIAL_SECONDS = 0.5
_LAST_RETRY_SECONDS = 10
_SERVER_OPTIONS = [
    *SIZE_OPTIONS,
    ("grpc.so_reuseport", 0),  # else a second relay would silently share the port
    ("grpc.enable_channelz", 0),
    ("grpc.max_concurrent_streams", 4),
    ("grpc.max_connection_idle_ms", 60_000),
]

Context = Any  # grpc.aio.ServicerContext, over bytes


class RelayServer:
    """A relay with its state folder. It takes the folder's lock until `run` has ended."""

    def __init__(self, bundle: Bundle, state: Path, *, insecure: bool = False) -> None:
        self._bundle = bundle
        self._insecure = insecure
        self._dialer = Dialer(bundle, insecure=insecure)
        self._lock = lock_folder(state)
        self._store = RelayStore(state, bundle)
        self._failure: StorageError | None = None
        for name in FILE_NAMES.values():  # Release 0.3.0 kept them beside the state.
            with writing(state), suppress(FileNotFoundError):
                (state / "log").mkdir(exist_ok=True)
                (state / name).replace(state / "log" / name)
        self.relay = Relay(
            bundle.name,
            self._store.load(),
            authority=public_key(bundle.authority),
            store=self._save,
            draw_epoch=lambda: secrets.choice(EPOCHS),
            files=FolderFiles(state / "log", guard=self._stopping_on_failure),
            now=time.monotonic(),
            earlier=self._store.earlier_plan(),
        )
        self._admin_service = AdminService(self.relay)

    async def run(self, listen: str | None, stop: asyncio.Event) -> None:
        """Serves until `stop` is set, or until the state can no longer be stored."""
        if not await wait_for_port(listen := listen or self._default_address(), stop):
            return
        server = grpc.aio.server(handlers=[self._handlers()], options=_SERVER_OPTIONS)
        checks = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        await checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        address = self._bind(server, listen)
        await server.start()
        log.info(
            "%s listens on %s %s, for run %s",
            self.relay.name,
            address,
            "in plaintext" if self._insecure else "with mutual TLS",
            self.relay.state.plan.run,
        )
        try:
            # Of any two relays, the later one dials.
            dialers = map(self._keep_dialing, range(number_of(self.relay.name)))
            await until_one_ends(self._tick(), self._keep_copying_results(), *dialers, stop.wait())
        finally:
            await server.stop(None)
            self._lock.release()

    def _save(self, state: pb.RelayState) -> None:
        with self._stopping_on_failure(self._store.path):
            self._store.save(state)

    @contextmanager
    def _stopping_on_failure(self, path: Path) -> Iterator[None]:
        """Has the next tick end the relay if the block cannot write, whoever catches the error."""
        try:
            with writing(path):
                yield
        except StorageError as error:
            self._failure = StorageError(f"{error} Make room, and start the relay again.")
            raise self._failure from None

    async def _tick(self) -> None:
        while self._failure is None:
            self.relay.tick(time.monotonic())
            await asyncio.sleep(_TICK_SECONDS)
        raise self._failure

    def _default_address(self) -> str:
        own = next(r.address for r in self._bundle.manifest.relays if r.name == self._bundle.name)
        # Any other name may be that of a router in front of this machine.
        return own if is_loopback(own) else f"[::]:{own.rpartition(':')[2]}"

    def _bind(self, server: grpc.aio.Server, address: str) -> str:
        keys = self._bundle.keys
        try:
            if self._insecure:
                port = server.add_insecure_port(address)
            else:
                credentials = grpc.ssl_server_credentials(
                    [(keys.key, keys.certificate)], self._bundle.authority, require_client_auth=True
                )
                port = server.add_secure_port(address, credentials)
        except RuntimeError:
            raise cannot_listen(address) from None
        return f"{address.rpartition(':')[0]}:{port}"

    def _handlers(self) -> grpc.GenericRpcHandler:
        handlers: dict[str, Any] = {
            "Join": grpc.stream_stream_rpc_method_handler(self._join),
            "Peer": grpc.stream_stream_rpc_method_handler(self._peer),
            "Pull": grpc.unary_stream_rpc_method_handler(self._pull, pb.PullRequest.FromString),
            "Status": self._admin_call(self._admin_service.status, pb.StatusRequest),
            "Apply": self._admin_call(self._admin_service.apply, pb.ApplyRequest),
        }
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    def _identify(self, context: Context) -> Identity:
        if self._insecure:
            return Identity(dict(context.invocation_metadata()).get(CLAIMED_NAME, ""), None)
        return identify(context.auth_context()["x509_pem_cert"][0])

    async def _join(self, _: Iterable[bytes], context: Context) -> None:
        await serve_node(self.relay, context, self._identify(context))

    async def _peer(self, _: Iterable[bytes], context: Context) -> None:
        await serve_peer(self.relay, context, self._identify(context))

    async def _pull(self, request: pb.PullRequest, context: Context) -> None:
        pipe = Pipe(context, pb.NodeFrame, pb.RelayFrame, self.relay.silence_seconds)
        await serve_pull(self._admin_service, pipe, self._identify(context), request)

    def _admin_call(
        self, answer: Callable[[Identity, Any, float], Message], kind: type[Message]
    ) -> Any:
        async def handle(request: bytes, context: Context) -> bytes:
            identity = self._identify(context)
            try:
                return answer(
                    identity, kind.FromString(request), time.monotonic()
                ).SerializeToString()
            except (Refuse, DecodeError, StorageError) as error:
                log.warning("refused %s: %s", identity.name, error)
                await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
                raise

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _keep_copying_results(self) -> None:
        """Copies an ended run's results from the other relays, so that they outlast those."""
        relay, failures = self.relay, 0
        while True:
            await asyncio.sleep(min(_REDIAL_SECONDS * 2 ** (failures // 20), _LAST_RETRY_SECONDS))
            failures = min(failures + 1, 100) * bool(relay.results.lacking)
            peers = [each for each in relay.state.plan.relays if each.name in relay.peers]
            for target in dial_order(peers):
                for kind, round_ in relay.results.lacking.items():
                    with suppress(BeerError):
                        await self._copy_result(target, kind, round_)
                    relay.results.is_copying = False

    async def _copy_result(self, source: Target, kind: int, round_: int) -> None:
        request, results = pb.PullRequest(round=round_), self.relay.results
        async with aclosing(pulled_frames(self._dialer, source, request)) as frames:
            async for frame in frames:
                results.is_copying = True
                if frame.HasField("chunk") and results.take(kind, frame.chunk):
                    return

    async def _keep_dialing(self, number: int) -> None:
        """Keeps up a stream to the relay with this number, while the plan lists it."""
        told: dict[Target, str] = {}
        while True:
            listed = [r for r in self.relay.state.plan.relays if number_of(r.name) == number]
            for target in dial_order(listed):
                with suppress(StorageError):
                    trouble = await self._dial(target)
                    if trouble and trouble != told.get(target):
                        log.warning("no peering with %s: %s", describe(target), trouble)
                    told[target] = trouble
            await asyncio.sleep(_REDIAL_SECONDS)

    async def _dial(self, target: Target) -> str:
        """Serves one stream to another relay. Returns why the two never became peers, if so."""
        async with self._dialer.channel(target) as channel:
            call = self._dialer.stream(channel, "Peer")
            # TLS has checked the name. The one who dials cannot see the certificate.
            identity = Identity(dns_name(target.name, "relay"), None)
            trouble = await serve_peer(self.relay, call, identity)
            if trouble == UNREACHED and call.done():
                return await self._dialer.explain(target, await call.details())
            return trouble
