"""The golden vectors of the step, for generate-vectors: whole runs of three nodes."""

from dataclasses import replace

from google.protobuf import json_format

from beer_flwr.core.compressors.packing import unpack
from beer_flwr.core.random import node_seed
from beer_flwr.core.step.aggregation import Aggregator
from beer_flwr.core.step.clipping import Typical
from beer_flwr.core.step.closing import Closing
from beer_flwr.core.step.links import Learner, Links, Neighbour
from beer_flwr.core.step.mesh import Common, Member
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.stages import sgd
from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.conformance import Conformance
from beer_flwr.tasks.objective import LocalSteps, Objective
from beer_flwr.wire.codec import encode_recipe
from beer_flwr.wire.parcels import encode_size

NAMES = ["a", "b", "c"]
OPTIONS = {"extras": True}
PATH = [(0, 1, 0.3), (1, 2, 0.2)]  # the first end is the parent
RESTING = {3: (1, 2)}  # on the mesh, by round. So most of the weight is missing
FADING = (2, 4)

BASE = {"rounds": 5, "lr": 0.1, "decay": True, "seed": 7, "own_optimizer": False}
SHORT = {"compressor": "sign", "local_steps": 1, "outer_lr": 1, "weigh_examples": False}
LONG = {"compressor": "quant:4", "local_steps": 3, "outer_lr": 1.25, "weigh_examples": True}
LONG |= {"long_rounds": True}
GRAPH = BASE | {"mesh": False, "tracking": True, "gamma": 0.7, "tracker_gamma": 0.5, "closes": True}
MESH = BASE | {"mesh": True, "momentum": 0, "beta": 0.1}
RECIPES = {
    "graph": Recipe(**GRAPH, **SHORT, momentum=0.9, damping=1.4, guard=3),
    "graph-with-long-rounds": Recipe(
        **GRAPH,
        **LONG,
        momentum=0,
        mix_after=True,
        tracker_compressor="quant:2",
        tracker_interval=2,
    ),
    "mesh": Recipe(**MESH, **SHORT, kappa=0.5, sum_compressor="sign", sum_kappa=0.75, guard=3),
    "mesh-with-long-rounds": Recipe(**MESH, **LONG, kappa=1, ahead=0.8),
    "mesh-that-clips": Recipe(**MESH | {"rounds": 6}, **LONG, kappa=1, guard=0.8),
}


def hexadecimal(array):
    return "" if array is None else array.tobytes().hex()


def described(delta):
    parts = {"q": delta.q, "q_g": delta.q_g, "buffers": delta.buffers}
    numbers = {"weight": delta.weight, "size": encode_size(delta.size)}
    return {key: hexadecimal(part) for key, part in parts.items()} | numbers


class Fleet:
    def __init__(self, recipe):
        self.recipe = recipe
        tasks = [Conformance(NodeInfo(name, i, 3, options=OPTIONS)) for i, name in enumerate(NAMES)]
        self.objectives = [Objective(task, "") for task in tasks]
        self.layout = tasks[0].layout
        self.models = [task.initial_model() for task in tasks]
        self.weights = [float(recipe.weight("", task.num_examples)) for task in tasks]
        self.seeds = [node_seed(recipe.seed, i) for i in range(3)]

    def gradient(self, i, round_, model, correction=None):
        recipe = self.recipe
        steps = LocalSteps(recipe.lr * recipe.lr_factor(round_), recipe.local_steps, correction)
        return self.objectives[i].gradient(model, steps)[1]

    def on_a_graph(self):
        recipe, rounds, descend = self.recipe, [], sgd(self.recipe.lr)
        nodes = [
            Learner(recipe, self.layout, model, seeds=seed, weight=weight)
            for model, seed, weight in zip(self.models, self.seeds, self.weights, strict=True)
        ]
        ends = [{} for _ in nodes]
        for a, b, weight in PATH:
            for own, far in ((a, b), (b, a)):
                ends[own][far] = Neighbour(weight, nodes[far].public.snapshot())

        def links(i):
            return Links.of(nodes[i].public, list(ends[i].values()))

        for t in range(1, recipe.rounds + 1):
            deltas = [
                node.train(links(i), self.gradient(i, t, node.model), self.weights[i], descend)
                for i, node in enumerate(nodes)
            ]
            for i, node in enumerate(nodes):
                for far, neighbour in ends[i].items():
                    neighbour.public.absorb(deltas[far], node.compressors)
                if recipe.mix_after:
                    node.mix(links(i))
            rounds.append([*map(described, deltas)])
        return {"rounds": rounds, "means": self.close(nodes)}

    def close(self, nodes):
        closing, children, means = Closing(self.layout), [], []
        for node in reversed(nodes):
            mean = closing.gather(node.model, node.public.weight, node.public.h, children)
            children = [(mean, node.public.h)]
            payload = hexadecimal(unpack(mean.payload, closing.size))
            means.insert(
                0, {"payload": payload, "buffers": hexadecimal(mean.buffers), "weight": mean.weight}
            )
        closing.adopt(self.models[0], *children[0], None)
        return means

    def on_the_mesh(self):
        recipe, rounds, sums = self.recipe, [], []
        common = Common(recipe, self.layout, self.models[0])
        members = [Member(common, seed) for seed in self.seeds]
        aggregator = Aggregator(recipe, self.layout, self.seeds[0])
        for t in range(1, recipe.rounds + 1):
            deltas = {}
            for i, member in enumerate(members):
                start = member.start()
                gradient = self.gradient(i, t, start, member.correction())
                weight = self.weights[i] * (i not in RESTING.get(t, ()))
                deltas[NAMES[i]] = member.publish(gradient, start.buffers, weight)
            total, kept = aggregator.sum(t, deltas, 0, fades=t in FADING)
            # Without the typical size no sender limits its gradient, which is its own choice.
            common.apply(replace(total, typical=Typical()), sgd(recipe.lr))
            aggregator.fade(total.fades)
            for name, member in zip(NAMES, members, strict=True):
                member.settle(deltas[name], kept[name])
                member.fade()
            rounds.append([*map(described, deltas.values())])
            sums.append(
                {
                    "payloads": [*map(hexadecimal, total.payloads)],
                    "buffers": hexadecimal(total.buffers),
                    "weight": total.weight,
                    "fades": total.fades,
                    "kept": [*kept.values()],
                }
            )
        return {"rounds": rounds, "sums": sums}


def step_vectors():
    for name, recipe in RECIPES.items():
        fleet = Fleet(recipe)
        run = fleet.on_the_mesh() if recipe.mesh else fleet.on_a_graph()
        links = [
            {"a": NAMES[a], "b": NAMES[b], "weight": w, "parent": NAMES[a]} for a, b, w in PATH
        ]
        final = fleet.models[0]
        yield {
            "name": name,
            "recipe": json_format.MessageToDict(
                encode_recipe(recipe), preserving_proto_field_name=True
            ),
            "options": OPTIONS,
            "nodes": NAMES,
            "links": [] if recipe.mesh else links,
            **run,
            "final": {"x": hexadecimal(final.x), "buffers": hexadecimal(final.buffers)},
        }
