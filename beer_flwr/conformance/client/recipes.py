"""The fleet and the recipe that a case runs."""

from google.protobuf import json_format

from beer_flwr.conformance.catalog import Case
from beer_flwr.core.layout import Layout
from beer_flwr.core.spectrum import Spectrum
from beer_flwr.core.step.settings import Preferences, Training, resolve
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.codec import encode_recipe

NAME, INDEX, NODES, SEED = "subject", 1, 4, 7

# These are pinned, so that no change of a default changes a case. `none` shows each value.
_COMMON = {
    "compressor": "none",
    "rounds": 40,
    "lr": 0.1,
    "local_steps": 1,
    "outer_lr": 1,
    "tracker_interval": 1,
    "seed": SEED,
}
_GRAPH = {"tracking": True, "gamma": 0.6, "tracker_gamma": 0.5, "momentum": 0.7, "closes": True}
_MESH = {"mesh": True, "beta": 0.2, "kappa": 0.5}


def recipe_of(case: Case, layout: Layout) -> pb.Recipe:
    mesh = case.profile != "graph"
    if case.defaults is None:
        pinned = _COMMON | (_MESH if mesh else _GRAPH)
        return json_format.ParseDict(pinned | case.recipe, pb.Recipe())
    training = Training("beer-mesh" if mesh else "beer", seed=SEED, **case.defaults)
    ring = Spectrum(2 / 3, 4 / 3)
    return encode_recipe(resolve(training, Preferences(), NODES, ring, layout))
