from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beer_flwr.core.layout import Layout, Role, Tensor
from beer_flwr.core.step.settings import Training
from beer_flwr.core.topology import named_topology
from beer_flwr.errors import PayloadError
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire import codec, frozen
from beer_flwr.wire.parcels import Sizes
from tests.support.lockstep import recipe_for

RING = named_topology("ring", 3)


def test_settings_and_layouts_survive_the_wire():
    layout = Layout.of([Tensor("e", (9, 4), by_row=True), Tensor("b", (), Role.BUFFER)])
    assert codec.decode_layout(codec.encode_layout(layout)) == layout
    for training in (
        Training("beer-mesh"),
        Training("beer", lr=0.0, momentum=0.0, consensus_rounds=0),
    ):
        recipe = recipe_for(training, RING, layout)
        assert codec.decode_training(codec.encode_training(training)) == training
        assert codec.decode_recipe(codec.encode_recipe(recipe)) == recipe


@given(
    st.lists(
        st.builds(
            pb.Tensor,
            name=st.text(max_size=2),
            shape=st.lists(st.sampled_from([0, 1, 3, 2**15, 2**31 - 1, 2**63]), max_size=3),
            role=st.sampled_from([0, 1, 1, 1, 2, 3, 9]),
            by_row=st.booleans(),
        ),
        max_size=3,
    ),
    st.sampled_from(["sign", "quant:4", "randk:50%", "topk:3", "topsign:1", "lowrank"]),
)
def test_any_layout_is_refused_or_costs_a_relay_no_memory(tensors, compressor):
    with suppress(PayloadError):
        layout = codec.decode_layout(pb.Layout(tensors=tensors))
        algorithm = "beer-mesh" if compressor == "lowrank" else "beer"
        Sizes(layout, recipe_for(Training(algorithm, compressor), RING, layout))
        assert 0 < layout.size() <= 2**31 - 1
        assert "block_starts" not in vars(layout)


def test_a_peers_words_stay_on_one_line():
    assert codec.printable("a\nb\x1b[31m") == "a\\nb\\x1b[31m"


def test_only_the_frozen_tensors_that_differ_travel():
    layout = Layout.of(Tensor(name, (size,), Role.FROZEN) for name, size in [("a", 9000), ("b", 3)])
    ours = {"a": np.ones(9000, np.float32), "b": np.float32([1, 2, 3])}
    marks = frozen.marks(layout, ours)
    theirs = np.frombuffer(frozen.marks(layout, ours | {"b": np.zeros(3)}), np.uint8)

    part = frozen.encode_frozen(layout, ours, marks, theirs)
    assert part.size == 13
    assert {k: v.tolist() for k, v in frozen.decode_frozen(layout, part).items()} == {
        "b": [1, 2, 3]
    }
    assert not frozen.encode_frozen(layout, ours, marks, np.frombuffer(marks, np.uint8)).size
    with pytest.raises(PayloadError, match="not those of the tensors"):
        frozen.decode_frozen(layout, part[:-4])
