"""One node's round less its gradient: from the others' encoded frames to its own."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations
from unittest.mock import patch
from statistics import fmean, median

import numpy as np

from beer_flwr.core import kernels
from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Layout, Model, Tensor
from beer_flwr.core.spectrum import Spectrum
from beer_flwr.core.step.settings import MESH, Preferences, Training, resolve
from beer_flwr.fleet.certificates import new_key
from beer_flwr.protocol.charter import Roll, sign_plan
from beer_flwr.protocol.exchange import Seat
from beer_flwr.protocol.keyring import Keyring
from beer_flwr.protocol.node import Duty, Node, Work
from beer_flwr.protocol.trust import Trust
from beer_flwr.protocol.connections import NodeConnection
from beer_flwr.wire import seal
from beer_flwr.wire.signatures import encode_key
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import encode_recipe
from beer_flwr.wire.parcels import CHECKSUM_ROUNDS
from benchmarks.results import Result

MATRICES, SHAPE = 11, (512, 2048)
STATE_VECTORS, MESH_NODES = 5 + 3 * 2, 10
_ERA, _RANK = 1 << 20, 64


class Clique:
    """Real nodes that are all linked, with their frames passed by hand."""

    def __init__(self, algorithm: str, count: int, layout: Layout) -> None:
        recipe = resolve(Training(algorithm), Preferences(), count, Spectrum(1, 1), layout)
        self._layout, self._rng = layout, np.random.default_rng(0)
        self._seconds = [0.0] * count
        self._nodes, self.sealing = [], 0.0
        self._streams = [NodeConnection(*[None] * 5) for _ in range(count)]  # as a relay has them
        trusts = _introduced(count)
        for i in range(count):
            model = Model(np.zeros(layout.size(), np.float32), np.zeros(0, np.float32), {})
            view = pb.View(epoch=1, era=_ERA, recipe=encode_recipe(recipe), checkpoint_rounds=1000)
            view.incarnation, view.seed, view.revision = 1, not i, 1
            for j in set(range(count)) - {i}:
                view.neighbours.add(link=_link(i, j), name=str(j), weight=1 / count)
            self._nodes.append(Node(Seat(str(i), i, layout, model, 0), trusts[i]))
            self._nodes[i].receive_view(view)
        self._settle()

    def round(self) -> float:
        """The mean seconds that a node took."""
        self._seconds = [0.0] * len(self._nodes)
        for i, node in enumerate(self._nodes):
            gradient = self._gradient()
            with self._timing(i):
                node.begin_round(0)
                assert is_finite(gradient)
                node.submit(Work(gradient), 0)
        self._settle()
        assert all(node.duty() is Duty.COMPUTE for node in self._nodes)
        return fmean(self._seconds)

    def _gradient(self) -> np.ndarray:
        """Its singular values fall off as a real one's do, since `lowrank`'s time depends on it."""
        gradient = np.empty(self._layout.size(), np.float32)
        for matrix in self._layout.views(gradient).values():
            left, right = (self._rng.standard_normal((n, _RANK), np.float32) for n in matrix.shape)
            matrix[...] = left / np.arange(1, _RANK + 1, dtype=np.float32) ** 0.5 @ right.T
        return gradient

    def _settle(self) -> None:
        while any([self._turn(i) for i in range(len(self._nodes))]):  # noqa: C419
            pass

    def _turn(self, i: int) -> bool:
        """Whether the node had anything to do."""
        node = self._nodes[i]
        with self._timing(i):
            if steps := node.duty() is Duty.STEP:
                node.step()
            frames = list(iter(node.seat.outbox.next_frame, None))
        for frame in frames:
            chunk = pb.NodeFrame.FromString(frame).chunk
            self._streams[i].follow(chunk)
            addresses = set(chunk.links)
            for j, other in enumerate(self._nodes):
                if j != i and addresses & {_ERA, _link(i, j)}:
                    chunk.links[:] = [_link(i, j)]
                    relayed = pb.RelayFrame(chunk=chunk).SerializeToString()
                    with self._timing(j):
                        other.receive_chunk(pb.RelayFrame.FromString(relayed).chunk, 0)
        return steps or bool(frames)

    @contextmanager
    def _timing(self, i: int) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[i] += time.perf_counter() - began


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
    began = time.perf_counter()
    state += 1
    return time.perf_counter() - began


def timed(clique: Clique, state: np.ndarray) -> tuple[float, float]:
    """The seconds of a round, and of one pass over `state`."""
    for _ in range(3):  # until every page of the state is in use
        clique.round()
    pairs = [(clique.round(), one_pass(state)) for _ in range(CHECKSUM_ROUNDS)]
    return fmean(pair[0] for pair in pairs), median(pair[1] for pair in pairs)


def measure(matrices: int = MATRICES, shape: tuple[int, int] = SHAPE) -> list[Result]:
    layout = Layout.of(Tensor(str(index), shape) for index in range(matrices))
    state = np.ones((STATE_VECTORS, layout.size()), np.float32)
    mesh = timed(Clique(MESH, MESH_NODES, layout), state)[0]
    triangle = Clique("beer", 3, layout)
    graph, baseline = timed(triangle, state)
    compiled, kernels.chosen = kernels.chosen, kernels.Kernels()
    plain = median(triangle.round() for _ in range(3))
    kernels.chosen = compiled
    table = [["", "A round", "Passes"]] + [
        [name, f"{seconds * 1e3:.0f} ms", f"{seconds / baseline:.1f}"]
        for name, seconds in (
            (f"`beer-mesh`, {MESH_NODES} nodes", mesh),
            ("`beer`, degree 2", graph),
            ("The same in NumPy alone", plain),
        )
    ]
    name = f"A round on a graph less the gradient, {layout.size() / 1e6:.3g} million parameters"
    figures = f"{graph * 1e3:.0f} ms", f"{baseline * 1e3:.0f} ms for one pass"
    return [Result(name, *figures, graph / baseline, 3, at_most=True, table=table)]
