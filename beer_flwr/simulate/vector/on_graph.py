"""Algorithms on a graph. `mix(z)_i` is `sum_j r_ij w_ij (z_j - z_i)`, and `C` is the compressor."""

from collections import defaultdict

import numpy as np

from beer_flwr.core.compressors import Payload
from beer_flwr.core.compressors.packing import may_pack, pack
from beer_flwr.core.kernels import Rows
from beer_flwr.core.layout import Array, Vector
from beer_flwr.core.step.closing import Closing, Mean
from beer_flwr.core.step.guard import sizes_of
from beer_flwr.core.step.links import Learner, Links, allowances, ratios
from beer_flwr.core.step.stages import round_seeds
from beer_flwr.errors import ConfigError
from beer_flwr.protocol.graph import pair, spanning_tree
from beer_flwr.simulate.vector.base import Algorithm, Setup, mean_of, require_finite
from beer_flwr.simulate.vector.objectives import row
from beer_flwr.tasks.objective import LocalSteps


class Gossip(Algorithm):
    """An algorithm whose nodes talk to their neighbours, and close as real nodes do.

    It also rounds as they do, with a flow for each link and sums in the order of the names. One
    summed flow a node would be smaller, but in float32 it drifts.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.learner = Learner(
            setup.recipe, setup.layout, setup.model, seeds=setup.seeds, weight=self.weights
        )
        self.h, self.gamma = self.learner.public.h, setup.recipe.gamma
        names = setup.fleet.names
        self.probes = np.zeros(len(names))  # the sizes of the first gradients
        ends = sorted(
            (own, names[other], other, weight)
            for edge, weight in setup.fleet.topology.weights.items()
            for own, other in (edge, edge[::-1])
        )
        self._owners, self._others = (np.array([e[i] for e in ends], np.intp) for i in (0, 2))
        self._link_weights = np.array([end[3] for end in ends])
        self._firsts = np.searchsorted(self._owners, np.arange(len(names) + 1))
        self._flows = np.zeros((len(ends), self.learner.public.g.shape[-1]), np.float32)

    def links(self) -> Links:
        """Both ends of every edge. A neighbour's copy is a row of its owner's array."""
        public, others = self.learner.public, self._others
        weights = np.asarray(public.weight)
        sizes = self.probes if public.size is None else np.asarray(public.size)
        is_leaf = np.diff(self._firsts)[self._owners] == 1
        arounds = np.broadcast_to(public.length, sizes.shape)[others] * is_leaf
        return Links(
            self._firsts,
            self._link_weights,
            ratios(weights[self._owners], weights[others]),
            Rows(public.h, others),
            Rows(public.g, others),
            Rows(public.buffers, others),
            Rows(self._flows),
            np.maximum(sizes[others], arounds) * allowances(weights[self._owners], weights[others]),
        )

    def count(self, *payloads: Payload | None, senders: Array | bool = True) -> None:
        """Counts a round's bytes. A node that is not among `senders` sends an empty message."""
        sizes = np.zeros((len(payloads), len(self.x)), np.int64)
        for own, rows, compressor in zip(sizes, payloads, self.learner.compressors, strict=False):
            if rows is not None:
                scale_bytes = compressor.scale_bytes
                packs = may_pack(scale_bytes)
                own[:] = [pack(each, scale_bytes).size for each in rows] if packs else rows.shape[1]
        self.setup.traffic.count_deltas(self.round + 1, self.weights, *(sizes * senders).tolist())

    def close(self) -> None:
        setup, h, names = self.setup, self.h, self.setup.fleet.names
        closing, index = Closing(setup.layout), {name: i for i, name in enumerate(names)}
        tree = spanning_tree(pair(names[a], names[b]) for a, b in setup.fleet.topology.edges)
        parents = {index[child]: index[parent] for child, parent in tree.items()}
        children = defaultdict(list)
        for child in sorted(parents, key=names.__getitem__):
            children[parents[child]].append(child)
        root = next(iter(parents.values()))

        means: dict[int, Mean] = {}  # what each node has sent last
        for node in [*reversed(parents), root]:
            below = [(means.pop(child), h[child]) for child in children[node]]
            weight = float(self.weights[node])
            means[node] = closing.gather(row(setup.model, node), weight, h[node], below)
            if node != root:
                setup.traffic.count_mean(means[node], node, [parents[node]])
        for node in [root, *parents]:
            parent, own = parents.get(node, root), h[node] if children[node] else None
            final = closing.adopt(row(setup.model, node), means[parent], h[parent], own)
            means[node], self.drifts[node] = final
            setup.traffic.count_mean(means[node], node, children[node])
        self.round += 1

    def errors(self) -> dict[str, float]:
        return self._errors_of("model", self.x, self.h)

    def _errors_of(self, name: str, private: Vector, public: Vector | None) -> dict[str, float]:
        errors = {f"{name}_consensus": _mean_square(private - mean_of(private, self.weights))}
        if public is not None and self.recipe.compressor != "none":  # else it is rounding alone
            errors[f"{name}_compression"] = _mean_square(public - private)
        return errors


class RealNodes(Gossip):
    """`beer`, `gt`, `choco` and `dsgd`: the step of the real node, in core/step/links.py."""

    _v: Vector | None = None

    def step(self, lr: float) -> None:
        self._v = None  # The new gradients take its memory.
        self._v = self.gradients(self.local_steps())  # The step turns them into its direction.
        if not self.round:
            self.probes = sizes_of(self._v)
        delta = self.learner.train(self.links(), self._v, self.weights, self.descend_each)
        if self.recipe.mix_after:
            self.learner.mix(self.links())
        self.count(delta.q, delta.q_g)
        self.standings = self.learner.guard.standings

    def errors(self) -> dict[str, float]:
        v, m, g = self._v, self.learner.average.m, self.learner.public.g
        if v is None or not self.recipe.tracking:
            return super().errors()
        if self.recipe.damping and m is not None:
            v = m.copy()  # the direction is not quite the tracker
            self.links().advance_flows(v, g, 0)
        return super().errors() | self._errors_of("tracker", v, g)


class Baseline(Gossip):
    """An algorithm on a graph that only this engine runs."""

    def __init__(self, setup: Setup) -> None:
        if setup.objectives.preferences.own_optimizer:
            raise ConfigError(
                f"{setup.fleet.training.algorithm!r} has a descent of its own, so it cannot run "
                "the task's optimizer. Leave out the one or the other."
            )
        super().__init__(setup)

    def mix(self, z: Vector) -> Vector:
        total = np.zeros_like(z)
        self.learner.public.weight = self.weights
        self.links().pull(total, z, Rows(z, self._others), 1)
        return total

    def compress(self, z: Vector, senders: Array | bool = True) -> Vector:
        compressor = self.learner.compressors.model
        seeds = round_seeds(self.setup.seeds, self.round + 1)
        payloads = compressor.encode(require_finite(z), seeds)
        self.count(payloads, senders=senders)
        return compressor.decode(payloads)

    def share_buffers(self) -> None:
        if (buffers := self.setup.model.buffers).size:
            buffers += self.gamma * self.mix(buffers)


class DeepSqueeze(Baseline):
    """x -= lr * grad;  c = C(x + e);  e += x - c;  x += gamma * mix(c)"""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.e = np.zeros_like(self.x)

    def step(self, lr: float) -> None:
        self.x -= lr * self.direction()
        c = self.compress(self.x + self.e)
        self.e += self.x - c
        self.x += self.gamma * self.mix(c)
        self.share_buffers()

    def errors(self) -> dict[str, float]:
        return self._errors_of("model", self.x, None)  # it has no public copy


class Squarm(Baseline):
    """For each local step:  u = momentum * u + grad;  x -= lr * (momentum * u + grad)

    Then:  h += C(x - h) where |x - h|^2 > threshold * lr^2;  x += gamma * mix(h)
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.u = np.zeros_like(self.x)

    def step(self, lr: float) -> None:
        momentum, threshold = self.recipe.momentum, self.setup.fleet.file.training.squarm_threshold
        for _ in range(self.recipe.local_steps):
            gradient = self.gradients(LocalSteps(lr))
            self.u = momentum * self.u + gradient
            self.x -= lr * (momentum * self.u + gradient)
        lag = self.x - self.h
        senders = np.square(lag).sum(axis=1) > threshold * lr * lr
        self.h += senders[:, None] * self.compress(lag, senders)
        self.x += self.gamma * self.mix(self.h)
        self.share_buffers()


def _mean_square(z: Vector) -> float:
    return float(np.square(z).sum(dtype=np.float64)) / len(z)
