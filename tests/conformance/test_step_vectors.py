"""The golden runs against the specification's listings, with none of the product's arithmetic."""

import math
from statistics import median_high
from types import SimpleNamespace

import numpy as np
import pytest
from google.protobuf import json_format

from beer_flwr.conformance.catalog import vectors
from beer_flwr.wire import beer_pb2 as pb
from tests.conformance.test_vectors import Compressor, bits_of, f32, from_bits

RUNS = {run["name"]: run for run in vectors("step")}
PLACES = np.arange(195)
TENSORS = [5, 120, 70]  # the sizes of the trained ones
ZEROS = np.zeros(195, f32)
FADE = 0.96875


def size(z):
    return (bits_of(math.hypot(*z)) + 0xFFFFF) >> 20


def floats(text):
    return np.frombuffer(bytes.fromhex(text), "<f4")


class Codec:
    def __init__(self, name):
        self.compressor = Compressor({"compressor": name, "layout": "task"})

    def encode(self, z):
        return self.compressor.encode(z, None).hex()

    def decode(self, payload):
        return f32(self.compressor.decode(bytes.fromhex(payload)))


class Node:
    """The conformance task, and section 1.8."""

    def __init__(self, run, index):
        self.recipe = recipe = json_format.ParseDict(run["recipe"], pb.Recipe())
        self.codec = Codec(recipe.compressor)
        self.x, self.b = f32(((7 * PLACES) % 17 - 8) / 8), f32([1, 2, 3, 4])
        self.target = f32(((5 * PLACES + 11 * index) % 23 - 11) / 4)
        self.weight = 10 * (index + 1) if recipe.weigh_examples else 1
        self.m = ZEROS if recipe.damping else None

    def factor(self, t):
        return min(1, 2 * (self.recipe.rounds - t + 1) / self.recipe.rounds)

    def flushes(self, t):
        return t == self.recipe.rounds and self.recipe.long_rounds

    def gradient(self, t, start, buffers, correction=None):
        recipe, rate = self.recipe, self.recipe.lr * self.factor(t)
        at, grad = start, start - self.target
        for k in range(1, recipe.local_steps):
            at = start - f32(rate) * grad
            if correction is not None:
                at = at - f32(rate * k) * correction
            grad = grad + (at - self.target)
        buffers[0], self.s = at[0], size(grad) if recipe.guard else 0
        grad = f32(recipe.outer_lr) * grad
        if recipe.momentum and self.m is not None:
            grad = f32(recipe.momentum) * self.m + f32(1 - recipe.momentum) * grad
        self.m = grad
        return grad

    def delta(self, q, q_g, buffers):
        fields = {"q": q, "q_g": q_g, "buffers": buffers.tobytes().hex()}
        return fields | {"weight": self.weight, "size": self.s}


class GraphNode(Node):
    """Section 2.4. Its neighbours read `public`."""

    def __init__(self, run, index):
        super().__init__(run, index)
        self.tracker = Codec(self.recipe.tracker_compressor or self.recipe.compressor)
        self.public = SimpleNamespace(h=self.x, g=ZEROS, b=self.b.copy())
        self.links = []

    def link(self, node, weight):
        r = min(1, node.weight / self.weight)
        self.links.append(SimpleNamespace(node=node, w=weight, r=r, flow=ZEROS))

    def sends(self, t):
        return (t - 2) % self.recipe.tracker_interval == 0

    def pull(self, name, own):
        return sum(f32(j.r * j.w) * (getattr(j.node.public, name) - own) for j in self.links)

    def mix(self):
        self.x = self.x + f32(self.recipe.gamma) * self.pull("h", self.public.h)
        self.b = self.b + f32(self.recipe.gamma) * self.pull("b", self.b)

    def train(self, t):
        recipe, h, g = self.recipe, self.public.h, self.public.g
        v = self.gradient(t, self.x, self.b)
        for j in self.links if self.sends(t - 1) else ():
            j.flow = j.flow + f32(recipe.tracker_gamma * j.w) * (j.node.public.g - g)
        v = v + sum(f32(j.r) * j.flow for j in self.links)
        q_g = self.tracker.encode(v - g) if self.sends(t) and t > 1 else ""
        if self.sends(t - 1) and recipe.damping:
            v = v + f32(recipe.damping * recipe.tracker_gamma) * self.pull("g", g)
        self.x = self.x - f32(recipe.lr * self.factor(t)) * v
        if not recipe.mix_after:
            self.mix()
        return self.delta(self.codec.encode(self.x - h), q_g, self.b)

    def publish(self, delta):
        public = self.public
        public.h, public.b = public.h + self.codec.decode(delta["q"]), floats(delta["buffers"])
        if delta["q_g"]:
            public.g = public.g + self.tracker.decode(delta["q_g"])


def decode_closing(text, h):
    payload = np.frombuffer(bytes.fromhex(text), "u1")
    k = np.repeat(payload[:3], TENSORS).astype(np.uint32)
    u = payload[3:].reshape(4, -1).T.copy().view("<u4").ravel()
    cut = (h.view(np.uint32) + ((1 << k) >> 1)) >> k
    return ((cut + ((u >> 1) ^ (0 - (u & 1)))) << k).view(f32), k


@pytest.mark.parametrize("name", ["graph", "graph-with-long-rounds"])
def test_a_run_on_a_graph_is_as_specified(name):
    run = RUNS[name]
    nodes = {each: GraphNode(run, index) for index, each in enumerate(run["nodes"])}
    for link in run["links"]:
        nodes[link["a"]].link(nodes[link["b"]], link["weight"])
        nodes[link["b"]].link(nodes[link["a"]], link["weight"])
    for t, deltas in enumerate(run["rounds"], 1):
        assert [node.train(t) for node in nodes.values()] == deltas
        for node, delta in zip(nodes.values(), deltas, strict=True):
            node.publish(delta)
        for node in nodes.values():
            if node.recipe.mix_after:
                node.mix()

    total, y, c = 0, ZEROS, np.zeros(4, f32)  # the tree is a path, whose root is the first node
    for node, mean in reversed([*zip(nodes.values(), run["means"], strict=True)]):
        share, total = f32(total / (total + node.weight)), total + node.weight
        exact, c = node.x + share * (y - node.x), node.b + share * (c - node.b)
        y, k = decode_closing(mean["payload"], node.public.h)
        assert (abs(y - exact) <= abs(exact) * 2.0 ** (k - 23.0)).all()
        assert (mean["buffers"], mean["weight"]) == (c.tobytes().hex(), total)
    assert {"x": y.tobytes().hex(), "buffers": c.tobytes().hex()} == run["final"]


class Member(Node):
    """Section 1.10."""

    def __init__(self, run, index):
        super().__init__(run, index)
        self.G = self.g = self.e = ZEROS
        self.w = self.W = self.peak = 0

    def publish(self, t):
        recipe, start, buffers, correction = self.recipe, self.x, self.b.copy(), None
        if self.w and recipe.ahead:
            start = start - f32(recipe.ahead * recipe.lr / self.w) * self.e
        if self.w and self.W:
            correction = self.G / f32(recipe.local_steps * max(self.W, self.peak / 2))
            correction = correction - f32(1 / (recipe.local_steps * self.w)) * self.g
        self.w = self.weight
        new = f32(self.w) * self.gradient(t, start, buffers, correction)
        new = f32(self.factor(t)) * (new - self.g)
        self.e = self.e + new
        k = recipe.ahead if self.flushes(t) and recipe.ahead else recipe.kappa
        payload = self.codec.encode(f32(1 - k) * new + f32(k) * self.e)
        self.q = self.codec.decode(payload)
        self.e, self.g = self.e - self.q, self.g + f32(recipe.beta) * self.q
        return self.delta(payload, "", buffers)

    def settle(self, kept):
        if kept < 1:
            self.g = self.g + f32(self.recipe.beta * (kept - 1)) * self.q
            self.e = f32(kept) * self.e

    def advance(self, t, total):
        Q = sum(map(self.codec.decode, total["payloads"]), ZEROS)
        self.W = W = total["weight"]
        self.peak, v = max(self.peak, W), Q
        if W:
            v = (Q + f32(self.factor(t) * (W / max(W, self.peak / 2))) * self.G) / f32(W)
            self.G = self.G + f32(self.recipe.beta) * Q
        self.x = self.x - f32(self.recipe.lr) * v
        self.b = floats(total["buffers"]) if total["buffers"] else self.b
        if total["fades"]:
            self.G, self.g = f32(FADE) * self.G, f32(FADE) * self.g
            self.peak = float(f32(FADE * self.peak))


MESH = ["mesh", "mesh-with-long-rounds", "mesh-that-clips"]


@pytest.mark.parametrize("name", MESH)
def test_the_members_of_a_mesh_step_as_specified(name):
    run = RUNS[name]
    for index in range(3):
        member = Member(run, index)
        for t, (deltas, total) in enumerate(zip(run["rounds"], run["sums"], strict=True), 1):
            if deltas[index]["weight"]:
                delta = member.publish(t)
                assert abs(delta.pop("size") - deltas[index]["size"]) <= 1
                assert delta.items() <= deltas[index].items()
                member.settle(total["kept"][index])
            member.advance(t, total)
        assert {"x": member.x.tobytes().hex(), "buffers": member.b.tobytes().hex()} == run["final"]


def judge(node, t, deltas, strikes):
    """The guard of section 3.2, in a round in which all have news. It updates `strikes`."""
    weights = [delta["weight"] for delta in deltas]
    lengths = [value(size(node.codec.decode(each["q"]))) / each["weight"] for each in deltas]
    S = median_high(value(delta["size"]) for delta in deltas)
    L, N = value(size([median_high(lengths)])), median_high(weights)
    most = 3 if node.recipe.long_rounds else 20
    for j, (weight, length) in enumerate(zip(weights, lengths, strict=True)):
        limit = node.recipe.guard * max(S * node.factor(t), L) * math.sqrt(max(1, weight / N))
        kept = min(1, limit / length) ** 2
        if kept >= 0.5:
            strikes[j] = max(0, strikes[j] - 1)
        else:
            strikes[j] = strikes[j] + 1 if strikes[j] + 1 < most else 2 * most
        yield kept if strikes[j] < most else 0


def value(code):
    return float(from_bits(code << 20))


@pytest.mark.parametrize("name", MESH)
def test_the_sums_of_a_mesh_are_as_specified(name):
    run, E, strikes = RUNS[name], ZEROS, [0, 0, 0]
    node = Node(run, 0)
    codec, recipe = node.codec, node.recipe
    for t, (deltas, total) in enumerate(zip(run["rounds"], run["sums"], strict=True), 1):
        if node.recipe.guard and all(delta["weight"] for delta in deltas):
            assert total["kept"] == pytest.approx([*judge(node, t, deltas, strikes)])
        else:
            strikes = [max(0, count - 1) for count in strikes]
        terms = [*zip(total["kept"], deltas, strict=True)]
        S = sum(f32(kept) * codec.decode(delta["q"]) for kept, delta in terms if delta["q"])
        k = recipe.beta if node.flushes(t) else recipe.sum_kappa or 1
        left, E = S + f32(k) * E, f32(1 - k) * E
        for payload in total["payloads"]:  # each encodes what those before it have left
            assert payload == codec.encode(left)
            left = left - codec.decode(payload)
        assert total["weight"] == sum(delta["weight"] for kept, delta in terms if kept)
        E = (E + left) * f32(FADE if total["fades"] else 1)
    assert (min(min(total["kept"]) for total in run["sums"]) < 1) == (name == "mesh-that-clips")
