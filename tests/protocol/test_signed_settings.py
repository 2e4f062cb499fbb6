"""A node must accept every recipe that an honest coordinator can make of a signed plan."""

import random
from dataclasses import fields

from beer_flwr.core.layout import Layout
from beer_flwr.core.spectrum import Spectrum
from beer_flwr.core.step.settings import MESH, NODE_ALGORITHMS, Preferences, Training, resolve
from beer_flwr.protocol.signed_settings import require_signed

CHOICES = {
    "lr": [0.0, 0.1],
    "schedule": ["decay", "constant"],
    "gamma": [0.3],
    "momentum": [0.0, 0.7],
    "weighting": ["examples", "uniform"],
    "consensus_rounds": [0, 5],
    "tracker_interval": [2],
    "outer_lr": [2.0],
    "damping": [0.0, 0.5],
    "guard": [0.0, 5.0],
    "ahead": [0.0, 0.3],
}


def test_what_resolve_makes_of_a_training_is_accepted():
    draw = random.Random(0)
    flags = [each.name for each in fields(Preferences) if each.default is False]
    for _ in range(500):
        algorithm = draw.choice([*NODE_ALGORITHMS])
        compressors = [None, "none", "topk:3", *["lowrank", "lowrank:20%"] * (algorithm == MESH)]
        training = Training(
            algorithm=algorithm,
            compressor=draw.choice(compressors),
            rounds=draw.choice([1, 600]),
            local_steps=draw.choice([1, 4]),
            **{key: draw.choice([None, *values]) for key, values in CHOICES.items()},
        )
        preferences = Preferences(0.2, 0.5, **{flag: draw.random() < 0.5 for flag in flags})
        nodes, layout = draw.choice([1, 2, 9]), Layout.flat(draw.choice([10, 5000]))
        require_signed(resolve(training, preferences, nodes, Spectrum(0.5, 1), layout), [training])
