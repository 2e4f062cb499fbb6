"""One node's round less its gradient, on ResNet-18's shapes, in passes over its state."""

import os
import time
import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import combinations
from statistics import fmean, median
from unittest.mock import patch

import numpy as np

from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Layout, Model, Tensor
from beer_flwr.core.random import node_seed
from beer_flwr.core.spectrum import Spectrum
from beer_flwr.core.step.aggregation import Aggregator
from beer_flwr.core.step.mesh import Common, Member
from beer_flwr.core.step.settings import MESH, Preferences, Training, resolve
from beer_flwr.core.step.stages import sgd
from beer_flwr.fleet.certificates import new_key
from beer_flwr.protocol.charter import Roll, sign_plan
from beer_flwr.protocol.connections import NodeConnection
from beer_flwr.protocol.keyring import Keyring
from beer_flwr.protocol.node import outbox
from beer_flwr.protocol.node.exchange import LocalState
from beer_flwr.protocol.node.node import Duty, Node, Work
from beer_flwr.protocol.node.trust import Trust
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire import seal
from beer_flwr.wire.codec import encode_recipe
from beer_flwr.wire.parcels import CHECKSUM_ROUNDS
from beer_flwr.wire.signatures import encode_key
from benchmarks import networks
from benchmarks.fleet import SYNTHETIC, deploy
from benchmarks.results import Result, Timed

STATE_VECTORS, MESH_NODES, MESH_ROUNDS = 5 + 3 * 2, 10, 8
_ERA, _RANK = 1 << 20, 64


def gradient_of(layout: Layout, rng: np.random.Generator) -> np.ndarray:
    """Its singular values fall off as a real one's do, since `lowrank`'s time depends on that."""
    gradient = np.empty(layout.size(), np.float32)
    for tensor in layout.views(gradient).values():
        matrix = tensor.reshape(len(tensor), -1)
        left, right = (rng.standard_normal((n, _RANK), np.float32) for n in matrix.shape)
        matrix[...] = left / np.arange(1, _RANK + 1, dtype=np.float32) ** 0.5 @ right.T
    return gradient


def on_the_mesh(count: int, layout: Layout) -> tuple[float, float]:
    """The seconds of a member's arithmetic in a round, and those that an aggregator adds."""
    recipe = resolve(Training(MESH), Preferences(), count, Spectrum(1, 1), layout)
    nothing, rng = np.zeros(0, np.float32), np.random.default_rng(0)
    common = Common(recipe, layout, Model(np.zeros(layout.size(), np.float32), nothing, {}))
    members = {str(i): Member(common, node_seed(0, i)) for i in range(count)}
    summing = Timed(Aggregator(recipe, layout, node_seed(0, 0)).sum)
    publishing, applying = Timed(Member.publish), Timed(common.apply)
    for round_ in range(1, MESH_ROUNDS + 1):
        deltas = {
            name: publishing(member, gradient_of(layout, rng), nothing, 1)
            for name, member in members.items()
        }
        applying(summing(round_, deltas, 0)[0], sgd(recipe.lr))
    member = publishing.seconds / count + applying.seconds
    return member / MESH_ROUNDS, summing.seconds / MESH_ROUNDS


class Clique:
    """Real nodes of a graph that are all linked, with their frames passed by hand."""

    def __init__(self, count: int, layout: Layout) -> None:
        recipe = resolve(Training("beer"), Preferences(), count, Spectrum(1, 1), layout)
        self._layout, self._rng = layout, np.random.default_rng(0)
        self._seconds = [0.0] * count
        self.nodes = []
        self._streams = [NodeConnection(*[None] * 6) for _ in range(count)]  # as a relay has them
        trusts = _introduced(count)
        for i in range(count):
            model = Model(np.zeros(layout.size(), np.float32), np.zeros(0, np.float32), {})
            view = pb.View(epoch=1, era=_ERA, recipe=encode_recipe(recipe), checkpoint_rounds=1000)
            view.incarnation, view.seed, view.revision = 1, not i, 1
            for j in set(range(count)) - {i}:
                view.neighbours.add(link=_link(i, j), name=str(j), weight=1 / count)
            self.nodes.append(Node(LocalState(str(i), i, layout, model, 0), trusts[i]))
            self.nodes[i].receive_view(view)
        self._settle()

    def round(self) -> float:
        """The mean seconds that a node took."""
        self._seconds = [0.0] * len(self.nodes)
        for i, node in enumerate(self.nodes):
            gradient = gradient_of(self._layout, self._rng)
            with self._timing(i):
                node.begin_round(0)
                assert is_finite(gradient)
                node.submit(Work(gradient), 0)
        self._settle()
        assert all(node.duty() is Duty.COMPUTE for node in self.nodes)
        return fmean(self._seconds)

    def _settle(self) -> None:
        while any([self._turn(i) for i in range(len(self.nodes))]):  # noqa: C419
            pass

    def _turn(self, i: int) -> bool:
        """Whether the node had anything to do."""
        node = self.nodes[i]
        with self._timing(i):
            if steps := node.duty() is Duty.STEP:
                node.step()
            frames = list(iter(node.local.outbox.next_frame, None))
        for frame in frames:
            chunk = pb.NodeFrame.FromString(frame).chunk
            self._streams[i].follow(chunk)
            addresses = set(self._streams[i].links)
            for j, other in enumerate(self.nodes):
                if j != i and _link(i, j) in addresses:
                    chunk.links[:] = [_link(i, j)]
                    relayed = pb.RelayFrame(chunk=chunk).SerializeToString()
                    with self._timing(j):
                        other.receive_chunk(pb.RelayFrame.FromString(relayed).chunk, 0)
        return steps or bool(frames)

    @contextmanager
    def _timing(self, i: int) -> Iterator[None]:
        began = time.process_time()
        yield
        self._seconds[i] += time.process_time() - began


def _introduced(count: int) -> list[Trust]:
    authority, names = new_key(), [str(i) for i in range(count)]
    keyrings = [Keyring(new_key(), b"") for _ in names]
    plan = pb.Plan(revision=1, nodes=names)
    plan.keys.extend(encode_key(each.signer.public_key()) for each in keyrings)
    plan.edges.extend(pb.Edge(a=a, b=b) for a, b in combinations(range(count), 2))
    trusts, roll = [], Roll(plan)
    for name, keyring in zip(names, keyrings, strict=True):
        trusts.append(trust := Trust(name, authority.public_key(), keyring))
        trust.offer(sign_plan(plan, authority))
        for other, theirs in zip(names, keyrings, strict=True):
            proof = roll.key_proof(other)
            trust.introduce(pb.Introduction(proof=proof, credentials=theirs.credentials))
    return trusts


def _link(i: int, j: int) -> int:
    return 1000 * max(i, j) + min(i, j)


def one_pass(state: np.ndarray) -> float:
    began = time.process_time()
    state += 1
    return time.process_time() - began


def timed(clique: Clique, state: np.ndarray) -> tuple[float, float]:
    """The seconds of a round, and of one pass over `state`."""
    for _ in range(3):  # until every page of the state is in use
        clique.round()
    pairs = [(clique.round(), one_pass(state)) for _ in range(CHECKSUM_ROUNDS)]
    return fmean(pair[0] for pair in pairs), median(pair[1] for pair in pairs)


def sealing_seconds(clique: Clique) -> float:
    """What a round's cutting, encrypting and decrypting take a node."""
    seconds = 0.0

    def timing(function, *arguments):
        nonlocal seconds
        began = time.process_time()
        result = function(*arguments)
        seconds += time.process_time() - began
        return result

    with (
        patch.object(outbox, "seal", lambda *given: iter(timing(list, seal.seal(*given)))),
        patch.object(seal, "decrypt", partial(timing, seal.decrypt)),
    ):
        clique.round()
    return seconds / len(clique.nodes)


def through_processes(size: int, nodes: int = 3, compressor: str = "sign") -> float:
    """The CPU seconds that a round adds to a real client on a ring, less the task's gradient."""
    settings = {"task.use": SYNTHETIC, "task.options.size": size, "fleet.nodes": nodes}
    settings |= {"fleet.topology": "ring", "fleet.pace": "slowest", "fleet.checkpoint-rounds": 999}
    totals = []
    for rounds in (CHECKSUM_ROUNDS, 5 * CHECKSUM_ROUNDS):
        with deploy(settings | {"training.rounds": rounds, "training.compressor": compressor}) as f:
            before = sum(os.times()[2:4])
            f.train()  # It waits for the clients, whose time is then counted, but not the relay.
            totals.append((sum(os.times()[2:4]) - before) / nodes)
    x = np.ones(size, np.float32)
    gradient = min(timeit.repeat(lambda: x - 1, number=1, repeat=5))
    return (totals[1] - totals[0]) / (4 * CHECKSUM_ROUNDS) - gradient


def by_compressor() -> list[Result]:
    sign, results = through_processes(10**6, 4), []
    for compressor in ("gsgd:5", "topk:10%"):
        seconds = through_processes(10**6, 4, compressor)
        name = f"A round on a ring of four, a million values, `{compressor}`"
        figures = f"{seconds * 1e3:.1f} ms", f"{sign * 1e3:.1f} ms for `sign`"
        results.append(Result(name, *figures, seconds / sign, 1, at_most=True))
    return results


def measure() -> list[Result]:
    shapes = (p.shape for p in networks.resnet18().parameters())
    layout = Layout.of(Tensor(str(index), tuple(shape)) for index, shape in enumerate(shapes))
    state = np.ones((STATE_VECTORS, layout.size()), np.float32)
    clique = Clique(3, layout)
    on_a_graph, baseline = timed(clique, state)
    sealing = median(sealing_seconds(clique) for _ in range(3)) / on_a_graph
    del clique, state
    member, aggregator = on_the_mesh(MESH_NODES, layout)

    def passes(name: str, seconds: float, target: float) -> Result:
        figures = f"{seconds * 1e3:.0f} ms", f"{baseline * 1e3:.0f} ms for one pass"
        return Result(name, *figures, seconds / baseline, target, at_most=True)

    return [
        passes("A member's round less the gradient", member, 1.5),
        passes(f"What an aggregator of {MESH_NODES} adds", aggregator, 1.5),
        passes("A round less the gradient on a graph, degree 2", on_a_graph, 2.5),
        Result.within("Sealing's share of that", sealing, 0.03, "{:.1%}".format),
        passes("The same through real processes", through_processes(layout.size()), 4),
        *by_compressor(),
    ]
