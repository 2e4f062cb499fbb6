import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from beer_flwr.core.layout import Model, Role
from beer_flwr.errors import ConfigError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.net.client.client import Client
from beer_flwr.protocol.node.node import Work
from beer_flwr.tasks.objective import LocalSteps, Objective
from beer_flwr.tasks.stacked import StackedObjective
from beer_flwr.torch import TorchTask
from tests.torch.support import EXACT, Zoo, assert_same, seeded, token_batches, train


def zoo_task(index=0, **options):
    return TorchTask(seeded(Zoo, index), token_batches(index), cross_entropy, **options)


def test_the_layout_has_each_shared_tensor_once():
    task = zoo_task()
    layout = Objective(task, "node").layout
    assert layout == task.flat.layout
    tensors = {tensor.name: tensor for tensor in layout.tensors}
    assert Zoo().state_dict().keys() - tensors.keys() == {
        "second.weight",
        "norm.num_batches_tracked",
    }
    assert [name for name, tensor in tensors.items() if tensor.by_row] == ["embedding.weight"]
    assert task.flat.names(Role.FROZEN) == ["frozen.bias", "frozen.weight", "mask"]
    assert task.flat.names(Role.BUFFER) == ["level", "norm.running_mean", "norm.running_var"]


@pytest.mark.parametrize("local_steps", [1, 3])
def test_tasks_and_loops_are_interchangeable_in_one_fleet(fleet, local_steps):
    def run(task_nodes):
        tasks = [zoo_task(index) for index in range(2)]
        values = {"training.local-steps": local_steps, "training.schedule": "decay"}
        fleet.start(2, 8, EXACT | values | {"training.momentum": 0.5, "fleet.topology": "ring"})
        return fleet.run(lambda i: (as_task if i in task_nodes else as_loop)(i, tasks[i]))

    def as_loop(index, task):
        with fleet.join(index, task.model, optim.SGD(task.model.parameters(), 0.05)) as optimizer:
            train(optimizer, task.model, token_batches(index), cross_entropy)
        return task.model

    def as_task(index, task):
        objective = Objective(task, "node")
        bundle = Bundle.load(fleet.deployment.node_bundle(index), "node")
        options = {"state": None, "preferences": objective.preferences}
        with Client(bundle, objective.layout, objective.initial, **options) as client:
            while round_ := client.next_round():
                lr = round_.recipe.lr * round_.lr_factor
                loss, gradient = objective.gradient(round_.model, LocalSteps(lr, local_steps))
                client.submit(Work(gradient, loss))
        model = Zoo()
        tensors = objective.export(client.model)
        model.load_state_dict({key: torch.tensor(a) for key, a in tensors.items()}, strict=True)
        return model

    for mixed, loop in zip(run({1}), run(set()), strict=True):
        assert_same(mixed, loop, tolerance=1e-5)


def test_evaluation_weighs_examples_and_leaves_the_modes_alone():
    model = seeded(lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4).eval(), nn.Dropout()))
    data = TensorDataset(torch.randn(7, 3), torch.randint(4, (7,)))
    loader = DataLoader(data, batch_size=5)
    task = TorchTask(
        model, loader, cross_entropy, test=loader, evaluate=lambda m: {"training": m.training}
    )
    metrics = task.evaluate(task.initial_parameters())
    assert [part.training for part in model] == [True, False, True]
    scores, labels = model.eval()(data.tensors[0]), data.tensors[1]
    assert metrics == pytest.approx(
        {
            "accuracy": (scores.argmax(1) == labels).sum().item() / 7,
            "loss": cross_entropy(scores, labels).item(),
            "training": False,
        }
    )


@pytest.mark.parametrize(
    ("batch", "loss"),
    [
        ([torch.ones(1, 2), torch.ones(1, 2)], lambda output, target: (output * target).sum()),
        ({"input": torch.ones(1, 2)}, lambda output, batch: (output * batch["input"]).sum()),
        (torch.ones(1, 2), lambda output, batch: (output * batch).sum()),
        ([torch.ones(1, 2)], lambda output, batch: (output * batch).sum()),
    ],
)
def test_kinds_of_batch(batch, loss):
    task = TorchTask(nn.Linear(2, 2), [batch], loss)
    _, gradients = task.gradient(task.initial_parameters())
    assert gradients["weight"].tolist() == [[1, 1], [1, 1]]


def test_examples_are_counted_from_the_loader():
    data = TensorDataset(torch.zeros(10, 2))
    loaders = [DataLoader(data, 4), DataLoader(data, 4, sampler=SubsetRandomSampler([1, 2])), [1]]
    counts = [TorchTask(nn.Linear(2, 2), each, cross_entropy).num_examples for each in loaders]
    assert counts == [10, 2, None]


def test_a_loss_for_each_example_is_refused():
    task = TorchTask(Zoo(), token_batches(0), nn.CrossEntropyLoss(reduction="none"))
    with pytest.raises(ConfigError, match=r"one number, not shape \(16,\)"):
        task.gradient(task.initial_parameters())


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def network(layer=nn.Linear):
    model = nn.Sequential(layer(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 4))
    model[0].requires_grad_(False)
    model[3].weight = model[2].weight
    return model


def small_task(index, layer=nn.Linear, penalty=0.0):
    """Each node has its own frozen weights, loss and shuffle, and a last batch of its own size."""
    model = seeded(lambda: network(layer), index)
    data = TensorDataset(torch.randn(5 + index, 3), torch.randint(4, (5 + index,)))

    def loss(output, target):
        value = (index + 1) * cross_entropy(output, target)
        return value + penalty * model[4].weight.square().sum() if penalty else value

    return TorchTask(model, DataLoader(data, batch_size=4, shuffle=True), loss)


@pytest.mark.parametrize(
    ("options", "vectorized"), [({}, True), ({"layer": Branching}, False), ({"penalty": 1}, False)]
)
def test_the_stack_gives_what_each_node_would(options, vectorized, caplog):
    caplog.set_level("INFO", "beer_flwr")
    tasks, twins = ([small_task(index, **options) for index in range(3)] for _ in range(2))
    own = [task.initial_parameters() for task in tasks]
    frozen = {name: own[0][name] for name in tasks[0].roles}
    stacked = {name: np.stack([each[name] for each in own]) for name in own[0]} | frozen
    stack = TorchTask.stack(tasks)
    for _ in range(3):
        losses, gradients = stack.gradient(stacked)
        for index, twin in enumerate(twins):
            loss, expected = twin.gradient(own[index] | frozen)
            assert losses[index] == pytest.approx(loss, rel=1e-5)
            assert gradients.keys() == expected.keys()
            for name, gradient in expected.items():
                assert gradients[name][index] == pytest.approx(gradient, abs=1e-5)
    assert ("nodes take turns" not in caplog.text) == vectorized


def test_the_vector_engine_runs_one_forward_pass_with_a_dropout_mask_for_each_node():
    def objective():
        layers = nn.Embedding(9, 4), nn.Conv1d(4, 8, 2), nn.Dropout(), nn.Flatten()
        model = nn.Sequential(*layers, nn.Linear(24, 2))
        model.register_forward_hook(lambda *_: passes.append(1))
        batch = torch.tensor([[1, 2, 3, 4]]), torch.tensor([1])
        return Objective(TorchTask(model, [batch], cross_entropy), "node")

    passes, objectives = [], [seeded(objective) for _ in range(3)]
    models = Model(np.tile(objectives[0].initial.x, (3, 1)), np.zeros((3, 0), np.float32), {})
    losses, gradients = StackedObjective.of(objectives).gradient(models, LocalSteps(0.1))
    assert len(passes) == 1
    assert len(set(losses)) == 3 and gradients.any(axis=1).all()


def test_modules_that_differ_or_keep_state_are_not_stacked():
    assert TorchTask.stack([zoo_task(0), zoo_task(1)]) is None
    models = [nn.Sequential(nn.Linear(2, 2), nn.Dropout(p)) for p in (0.1, 0.5)]
    assert TorchTask.stack([TorchTask(model, [], cross_entropy) for model in models]) is None
