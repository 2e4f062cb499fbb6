"""One node's round less its gradient: from the neighbours' encoded frames to its own."""

import time
from statistics import fmean, median

import numpy as np

from beer_flwr.core import kernels
from beer_flwr.core.kernels import is_finite
from beer_flwr.core.layout import Layout, Model
from beer_flwr.core.recipe import Spectrum, Training
from beer_flwr.core.step import sgd
from beer_flwr.protocol.node import CHECKSUM_ROUNDS, Node
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import encode_recipe
from benchmarks.results import Result

SIZE, STATE_VECTORS = 11_000_000, 5 + 3 * 2


class Triangle:
    """Three real nodes, with their frames passed by hand. Link `k` is the one opposite node `k`."""

    def __init__(self, size: int) -> None:
        layout, rng = Layout.flat(size), np.random.default_rng(0)
        recipe = encode_recipe(Training().resolve(layout, 3, Spectrum(1, 1)))
        self.targets = rng.standard_normal((3, size), np.float32)
        self.seconds = [0.0] * 3
        self.nodes = []
        for i in range(3):
            model = Model(np.zeros(size, np.float32), np.zeros(0, np.float32), {})
            links = [
                pb.Neighbour(link=3 - i - j, name=str(j), weight=1 / 3) for j in range(3) if j != i
            ]
            view = pb.View(epoch=1, recipe=recipe, incarnation=1, seed=not i, neighbours=links)
            self.nodes.append(Node(str(i), i, layout, model))
            self.nodes[i].receive_view(view)
        while not all(node.ready() for node in self.nodes):
            self._exchange()

    def round(self) -> float:
        """The mean seconds that a node took."""
        self.seconds = [0.0] * 3
        for i, node in enumerate(self.nodes):
            gradient = node.model.x - self.targets[i]
            began = time.perf_counter()
            assert is_finite(gradient) and node.train(gradient, sgd(0.1))
            self.seconds[i] += time.perf_counter() - began
        self._exchange()
        return fmean(self.seconds)

    def _exchange(self) -> None:
        for i, node in enumerate(self.nodes):
            began = time.perf_counter()
            frames = list(iter(node.next_frame, None))
            self.seconds[i] += time.perf_counter() - began
            for frame in frames:
                chunk = pb.NodeFrame.FromString(frame).chunk
                for link in list(chunk.links):
                    chunk.links[:] = [link]
                    relayed, j = pb.RelayFrame(chunk=chunk).SerializeToString(), 3 - i - link
                    began = time.perf_counter()
                    self.nodes[j].receive_chunk(pb.RelayFrame.FromString(relayed).chunk, 0)
                    self.seconds[j] += time.perf_counter() - began


def one_pass(state: np.ndarray) -> float:
    began = time.perf_counter()
    state += 1
    return time.perf_counter() - began


def measure(size: int = SIZE) -> list[Result]:
    triangle, state = Triangle(size), np.ones((STATE_VECTORS, size), np.float32)
    for _ in range(3):  # until every page of the state is in use
        triangle.round()
    pairs = [(triangle.round(), one_pass(state)) for _ in range(CHECKSUM_ROUNDS)]
    ours, baseline = fmean(pair[0] for pair in pairs), median(pair[1] for pair in pairs)
    compiled, kernels.compiled = kernels.compiled, None
    plain = median(triangle.round() for _ in range(3))
    kernels.compiled = compiled
    table = [["", "A round", "Passes"]] + [
        [name, f"{seconds * 1e3:.0f} ms", f"{seconds / baseline:.1f}"]
        for name, seconds in (("As installed", ours), ("NumPy alone", plain))
    ]
    name = f"A round less the gradient, {size / 1e6:g} million parameters"
    figures = f"{ours * 1e3:.0f} ms", f"{baseline * 1e3:.0f} ms for one pass"
    return [Result(name, *figures, ours / baseline, 3, at_most=True, table=table)]
