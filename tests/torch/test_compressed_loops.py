"""Loops that users really write, under the default compression."""

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy, softplus
from torch.nn.utils import clip_grad_norm_

from tests.torch.support import seeded

TRUTH = torch.randn(24, 6, generator=torch.Generator().manual_seed(0))


def examples(node, size=32):
    """Endless batches of six classes. Each node's inputs lean towards one class."""
    generator = torch.Generator().manual_seed(10 + node)
    while True:
        inputs = torch.randn(size, 24, generator=generator) + 0.3 * TRUTH[:, node]
        yield inputs, (inputs @ TRUTH).argmax(1)


def network():
    return nn.Sequential(nn.Linear(24, 40), nn.ReLU(), nn.Linear(40, 6))


def accuracy(model):
    inputs, labels = next(examples(4, 2000))
    return (model(inputs).argmax(1) == labels).float().mean().item()


def steps(optimizer, model, batches, before_step=lambda: None):
    for inputs, labels in optimizer.batches(batches):
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        before_step()
        optimizer.step()
        yield optimizer.round


def test_rare_huge_gradients_cost_no_more_than_their_step_if_they_are_clipped(fleet):
    def spoiled(node):
        for count, (inputs, labels) in enumerate(examples(node)):
            if count % 23 == 5 + 9 * node:
                inputs[0], labels[0] = 3000 * inputs[0], (labels[0] + 1) % 6
            yield inputs, labels

    def run(batches, in_loop=float("inf"), **options):
        def node(index):
            model = models[index]
            adam = optim.AdamW(model.parameters(), 0.005)
            with fleet.join(index, model, adam, **options) as optimizer:
                clip = lambda: clip_grad_norm_(model.parameters(), in_loop)  # noqa: E731
                list(steps(optimizer, model, batches(index), clip))

        models = [seeded(network) for _ in range(2)]
        fleet.start(2, 150)
        fleet.run(node)
        return accuracy(models[0])

    clean = run(examples)
    assert clean > 0.85
    assert run(spoiled, in_loop=1.0) > clean - 0.03
    assert run(spoiled, max_grad_norm=1.0) > clean - 0.03


@pytest.mark.parametrize("local_steps", [1, 3])
def test_a_layer_that_is_frozen_later_stays_to_the_bit(fleet, local_steps):
    def node(index):
        model, frozen = network(), None
        with fleet.join(index, model, optim.AdamW(model.parameters(), 0.01)) as optimizer:
            for done in steps(optimizer, model, examples(index)):
                model[0].requires_grad_(done < 15)
                # With local steps the module is a little ahead of the fleet's model until then.
                if done == 15 + (local_steps > 1) and frozen is None:
                    frozen, head = model[0].weight.clone(), model[2].bias.clone()
                assert frozen is None or torch.equal(model[0].weight, frozen)
        assert not torch.equal(model[2].bias, head)

    fleet.start(2, 30, {"training.local-steps": local_steps})
    fleet.run(node)


def test_on_a_graph_a_frozen_layer_only_comes_to_agree_with_the_neighbours(fleet):
    def node(index):
        model = network()
        with fleet.join(index, model, optim.AdamW(model.parameters(), 0.01)) as optimizer:
            for done in steps(optimizer, model, examples(index)):
                model[0].requires_grad_(done < 15)
        return optimizer.state[model[0].weight]["step"], optimizer.state[model[2].weight]["step"]

    fleet.start(3, 30, {"fleet.topology": "ring"})
    assert fleet.run(node) == [(15, 30)] * 3


def test_a_node_follows_a_thawed_group_that_its_own_loop_has_yet_to_add(fleet):
    """Node 1 restarts after the thaw, and its loop never adds the group."""
    models = [seeded(network, seed) for seed in range(3)]

    def train(index, model, until=None):
        held, adam = {}, optim.Adam(model[2].parameters(), 0.01)
        model[0].requires_grad_(False)
        with fleet.join(index, model, adam, trained=["0.*"]) as optimizer:
            for done in steps(optimizer, model, examples(index)):
                held[done] = model[0].weight.tolist()
                if done == 10:
                    thawed = model[0].requires_grad_().parameters()
                    optimizer.add_param_group({"params": thawed, "lr": 0.003})
                if done == until:
                    break
        return held

    def node(index):
        return train(1, models[1], 14) | train(1, models[2]) if index else train(0, models[0])

    fleet.start(2, 24)
    first, second = fleet.run(node)
    assert first == second and first[1] == first[10] != first[11]


class Centred(nn.Module):
    """It sets itself from its first batch, as ActNorm does."""

    def __init__(self):
        super().__init__()
        self.shift, self.is_set = nn.Parameter(torch.zeros(24)), False

    def forward(self, inputs):
        if not self.is_set:
            self.shift.data, self.is_set = -inputs.mean(0), True
        return inputs + self.shift


def test_a_layer_that_sets_itself_from_its_first_batch_gives_one_model(fleet):
    def node(index):
        model = nn.Sequential(Centred(), network())
        with fleet.join(index, model, optim.Adam(model.parameters(), 0.01)) as optimizer:
            return [model[0].shift.clone() for _ in steps(optimizer, model, examples(index))]

    fleet.start(3, 12)
    first, *others = fleet.run(node)
    assert torch.allclose(first[0], -next(examples(0))[0].mean(0), atol=0.011)
    for other in others:
        torch.testing.assert_close(other[1:], first[1:], rtol=0, atol=0)


def test_a_critic_that_steps_more_often_than_its_generator(fleet):
    def pair():
        sizes = {"maker": (4, 2), "critic": (2, 1)}
        return nn.ModuleDict(
            {
                name: nn.Sequential(nn.Linear(n, 24), nn.LeakyReLU(0.2), nn.Linear(24, m))
                for name, (n, m) in sizes.items()
            }
        )

    def node(index):
        gan, generator = models[index], torch.Generator().manual_seed(index)
        making, judging = (
            optim.Adam(part.parameters(), 0.005, (0.5, 0.99)) for part in gan.values()
        )
        with fleet.join(index, gan, [making, judging]) as optimizer:
            for _ in optimizer.batches([None]):
                noise = torch.randn(64, 6, generator=generator)
                real, fake = noise[:, :2] / 2 + torch.tensor([3, index]), gan.maker(noise[:, 2:])
                judging.zero_grad()
                (
                    softplus(-gan.critic(real)) + softplus(gan.critic(fake.detach()))
                ).mean().backward()
                judging.step()
                if optimizer.round % 3 == 0:
                    making.zero_grad()
                    softplus(-gan.critic(fake)).mean().backward()
                    making.step()
        return [
            each.state[part[0].bias]["step"]
            for each, part in zip((making, judging), gan.values(), strict=True)
        ]

    models = [seeded(pair) for _ in range(2)]
    fleet.start(2, 360)
    assert fleet.run(node) == [[120, 360]] * 2
    made = models[0].maker(torch.randn(2000, 4)).mean(0)
    assert made.tolist() == pytest.approx([3, 0.5], abs=0.4)
