"""What a round of the mesh decides from its members' proposals."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beer_flwr.core.layout import Layout, Model, Tensor
from beer_flwr.core.step.decision import Decision, Proposal, changes, combine, decide
from beer_flwr.core.step.settings import Preferences, Training, resolve
from beer_flwr.core.step.state import Delta
from beer_flwr.errors import PayloadError
from beer_flwr.wire.parcels import decode_delta, encode_delta
from tests.support.lockstep import Mesh

SETTINGS = st.dictionaries(st.sampled_from("abc"), st.sampled_from([-1.0, 0.5, 3.0]))


@pytest.mark.parametrize(
    ("behind", "counted", "leader"),
    [
        ([0, 0, 0], [True, True, True], 1),
        ([4, 2, 2], [True, True, True], 2),
        ([0, 5, 1], [False, True, True], 3),
        ([0, 0, 0], [False, False, False], 9),
    ],
)
def test_the_counted_member_that_has_missed_the_fewest_rounds_leads(behind, counted, leader):
    proposals = [Proposal({"lr": n}, behind=missed) for n, missed in enumerate(behind, 1)]
    assert decide({"lr": 9, "eps": 1}, combine(proposals, counted)).settings == {
        "lr": leader,
        "eps": 1,
    }
    below = combine(proposals[:2], counted[:2])
    assert combine([below, proposals[2]], [True, counted[2]]) == combine(proposals, counted)


def test_a_leader_without_changes_keeps_the_settings():
    assert decide({"lr": 9}, combine([Proposal(), Proposal({"lr": 1})], [True] * 2)).settings == {
        "lr": 9
    }


def test_a_tensor_is_idle_only_if_it_is_so_everywhere():
    proposals = [Proposal(idle=0b0111), Proposal(idle=0b1101)]
    assert combine(proposals, [True, False]).idle == 0b0101


@given(SETTINGS, SETTINGS, st.integers(0, 2**70), st.integers(0, 2**40))
def test_a_proposal_crosses_the_wire_and_gives_the_wanted_settings(last, wanted, idle, behind):
    proposal = Proposal(changes(last, wanted), idle, behind)
    received = decode_delta(encode_delta(replace(Delta.passing(1, 1), proposal=proposal))).proposal
    assert received == proposal and bool(proposal.changes) == (last != wanted)
    assert decide(last, received) == Decision(wanted, idle)


def test_an_idle_tensor_gets_no_direction_and_loses_none_of_its_gradients():
    layout, nothing = Layout.of(Tensor(name, (40, 40)) for name in "ab"), np.zeros(0, np.float32)
    training = Training(algorithm="beer-mesh", compressor="lowrank:50%", rounds=1000)
    recipe = resolve(training, Preferences(own_optimizer=True), 1, None, layout)
    mesh = Mesh(recipe, layout, Model(np.ones(layout.size(), np.float32), nothing, {}), 1)
    [member], draw, gradients, directions = mesh.members, np.random.default_rng(0), [], []
    for round_ in range(31):
        gradient, idle = draw.standard_normal(layout.size(), np.float32), bool(round_ % 3)
        layout.views(gradient)["a"] *= not idle
        gradients.append(gradient.copy())
        delta = replace(member.publish(gradient, nothing, 1), proposal=Proposal(idle=int(idle)))
        total, _ = mesh.aggregator.sum(round_ + 1, {"a": delta}, 0)
        mesh.common.apply(total, lambda x, v, factor: directions.append(v.copy()))
        assert layout.views(directions[-1])["a"].any() != idle
    assert np.abs(member.e).max() > 0.5
    np.testing.assert_allclose(sum(directions) + member.e, sum(gradients), atol=1e-4)


def test_a_setting_that_is_not_finite_is_the_senders_fault():
    parcel = encode_delta(replace(Delta.passing(1, 1), proposal=Proposal({"lr": np.inf})))
    with pytest.raises(PayloadError, match="not finite"):
        decode_delta(parcel)
