"""A TorchTask with the user's optimizer rehearses what `join` will do."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim
from torch.nn.functional import mse_loss

from beer_flwr.errors import ConfigError
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.net.client.training import TaskNode
from beer_flwr.torch import TorchTask
from tests.simulate.vector.problems import finished, simulation
from tests.torch.support import ALONE, train

TASK = {"task.use": f"{__file__}:make"}


def parts(index, norm=False):
    generator = torch.Generator().manual_seed(index)
    model = nn.Sequential(nn.BatchNorm1d(3) if norm else nn.Tanh(), nn.Linear(3, 2))
    for p in model.parameters():
        nn.init.normal_(p, generator=generator)
    loader = [tuple(torch.randn(8, n, generator=generator) + index for n in (3, 2))]
    return model, loader, optim.AdamW(model.parameters(), 0.05, weight_decay=0.1)


def make(node):
    model, loader, optimizer = parts(node.index, node.options.get("norm"))
    own = {} if node.options.get("plain") else {"optimizer": optimizer, "max_grad_norm": 2.0}
    return TorchTask(model, loader, mse_loss, **own)


def as_loop(fleet, index, norm=False):
    model, loader, optimizer = parts(index, norm)
    with fleet.join(index, model, optimizer, max_grad_norm=2.0) as optimizer:
        train(optimizer, model, loader)
    return load_file(fleet.deployment.out(index) / "model.safetensors")


class Stops(TaskNode):
    at = None

    def stepped(self, progress, model):
        if progress.round == self.at:
            raise InterruptedError


def as_task(fleet, index, stop_at=None, overrides=()):
    bundle = Bundle.load(fleet.deployment.node_bundle(index), "node")
    node = Stops(bundle, state=fleet.deployment.state(bundle.name), overrides=overrides)
    node.at = stop_at
    with node.client:
        node.train()
    return tensors(node.objective.export(node.client.model))


def tensors(arrays):
    return {key: torch.tensor(array) for key, array in arrays.items()}


@pytest.mark.parametrize("topology", ["complete", "ring"])
@pytest.mark.parametrize(("local_steps", "norm"), [(1, False), (3, False), (3, True)])
def test_loops_real_tasks_and_the_vector_engine_agree(fleet, topology, local_steps, norm):
    values = TASK | {"fleet.topology": topology, "training.local-steps": local_steps}
    values |= {"task.options.norm": norm, "training.compressor": "none"}
    fleet.start(2, 6, values)
    expected, _ = fleet.run(lambda index: as_loop(fleet, index, norm))
    fleet.start(2, 6, values)
    mixed = fleet.run(lambda i: as_loop(fleet, i, norm) if i else as_task(fleet, i))
    run = finished(values | {"fleet.nodes": 2, "training.rounds": 6})
    vector = tensors(run.objectives.export(0, run.mean_model()))
    assert not torch.allclose(expected["1.bias"], parts(0, norm)[0][1].bias, atol=0.05)
    for model in (*mixed, vector):
        torch.testing.assert_close(model, expected, rtol=0, atol=1e-5)


def test_a_server_with_the_optimizer_is_central_training():
    model, loader, optimizer = parts(0)
    for _ in range(5):
        optimizer.zero_grad()
        sum(mse_loss(model(x), y) / 2 for x, y in loader + parts(1)[1]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
    values = {"training.algorithm": "fedavg", "training.schedule": "constant"}
    run = finished(TASK | values | {"fleet.nodes": 2, "training.rounds": 5})
    trained = tensors(run.objectives.export(0, run.mean_model()))
    torch.testing.assert_close(trained, dict(model.state_dict()))
    with pytest.raises(ConfigError, match="'squarm' has a descent of its own"):
        simulation(TASK | {"training.algorithm": "squarm"})


def test_the_optimizers_state_is_in_a_tasks_checkpoints(fleet):
    fleet.start(1, 8, TASK | ALONE)
    expected = as_task(fleet, 0)
    fleet.start(1, 8)
    with pytest.raises(InterruptedError):
        as_task(fleet, 0, stop_at=3)
    torch.testing.assert_close(as_task(fleet, 0), expected, rtol=0, atol=0)


def test_a_mesh_refuses_a_node_that_would_descend_otherwise(fleet):
    plain = ["task.options.plain=true"]
    for first, second, message in (([], plain, "plain SGD"), (plain, [], "a PyTorch optimizer")):
        fleet.start(1, 8, TASK)
        with pytest.raises(InterruptedError):
            as_task(fleet, 0, 3, first)
        with pytest.raises(ConfigError, match=f"node-0 descends by {message}, but this run"):
            as_task(fleet, 0, None, second)
    with pytest.raises(ConfigError, match="must descend alike"):
        as_loop(fleet, 0)


def test_what_only_a_loop_can_run_is_refused():
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

    model, loader, optimizer = parts(0)
    for options, message in (
        ({"optimizer": Wrapper(optimizer)}, "Wrapper wraps another"),
        ({"optimizer": optimizer, "local": "1.bias"}, "'1.bias' is trained and local"),
        ({"max_grad_norm": 1}, "Pass `optimizer`"),
    ):
        with pytest.raises(ConfigError, match=message):
            TorchTask(model, loader, mse_loss, **options)
    optim.lr_scheduler.StepLR(optimizer, 2)
    with pytest.raises(ConfigError, match="has a scheduler"):
        TorchTask(model, loader, mse_loss, optimizer=optimizer)
