"""With the user's own Opacus optimizer, nothing leaves a node before its noise."""

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from beer_flwr.errors import ConfigError
from beer_flwr.net.client.client import Client
from tests.torch.scripts import Script
from tests.torch.support import ALONE, assert_same, line, seeded, slope, train

opacus = pytest.importorskip("opacus")
pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")


def private(model, index=0, noise=1.0, clip=0.01, **options):
    engine, loader = opacus.PrivacyEngine(), DataLoader(TensorDataset(*line(index)[0]), 16)
    return engine, *engine.make_private(
        module=model,
        optimizer=optim.SGD(model.parameters(), 0.3),
        data_loader=loader,
        noise_multiplier=noise,
        max_grad_norm=clip,
        noise_generator=torch.Generator().manual_seed(index),
        poisson_sampling=False,
        **options,
    )


@pytest.mark.parametrize("local_steps", [1, 3])
def test_a_node_submits_what_opacus_makes_of_its_gradients_and_no_loss(
    fleet, monkeypatch, local_steps
):
    def loop(model, optimizer, batches):
        for x, y in batches:
            optimizer.zero_grad()
            mse_loss(model(x), y).backward()
            optimizer.step(lambda: torch.tensor(1.0))
            yield torch.cat([model._module.bias.grad, model._module.weight.grad[0]])

    def submit(client, work, real=Client.submit):
        submitted.append((torch.tensor(work.gradient), work.loss))
        real(client, work)

    _, expected, optimizer, loader = private(seeded(lambda: nn.Linear(1, 1)))
    noisy = torch.stack(list(loop(expected, optimizer, list(loader) * 4 * local_steps)))
    submitted = []
    monkeypatch.setattr(Client, "submit", submit)
    fleet.start(1, 4, ALONE | {"training.local-steps": local_steps})
    engine, model, optimizer, loader = private(seeded(lambda: nn.Linear(1, 1)))
    with fleet.join(0, model, optimizer) as optimizer:
        list(loop(model, optimizer, optimizer.batches(loader)))
    gradients, losses = zip(*submitted, strict=True)
    torch.testing.assert_close(torch.stack(gradients), noisy.view(4, local_steps, 2).sum(1))
    assert losses == (None,) * 4
    assert engine.accountant.history == [(1.0, 1.0, 4 * local_steps)]
    assert fleet.deployment.model(0).keys() == {"weight", "bias"}


def test_a_bad_example_a_metric_and_a_write_to_the_model_leave_no_trace(fleet):
    fleet.start(1, 5, ALONE)
    _, model, optimizer, loader = private(nn.Linear(1, 1))
    loader.dataset.tensors[0][3] = torch.nan
    with fleet.join(0, model, optimizer, evaluate=lambda _: {"accuracy": 0.5}) as optimizer:
        for x, y in optimizer.batches(loader):
            optimizer.zero_grad()
            (loss := mse_loss(model(x), y)).backward()
            model._module.bias.data += 1000
            optimizer.step(loss=loss)
    assert abs(fleet.deployment.model(0)["bias"]) < 10
    assert fleet.deployment.summary(0)["nodes"][0]["health"]["skipped_batches"] == 0
    [told] = fleet.deployment.status()["nodes"]
    assert told["loss"] is None and told["evaluation"] is None


def test_private_nodes_learn_one_model(fleet):
    models = [seeded(lambda: nn.Linear(1, 1), seed) for seed in range(2)]
    fleet.start(2, 60)

    def node(index):
        _, model, optimizer, loader = private(models[index], index, noise=0.05, clip=10.0)
        with fleet.join(index, model, optimizer) as optimizer:
            train(optimizer, model, loader)

    fleet.run(node)
    assert_same(*models)
    assert slope(models[0]) == pytest.approx(2, abs=0.1)


def test_a_step_that_opacus_skips_is_no_round_and_the_accountant_is_kept(fleet):
    fleet.start(1, 5)
    for until in (2, None):
        engine, model, optimizer, loader = private(nn.Linear(1, 1))
        with fleet.join(0, model, optimizer) as optimizer:
            optimizer.keep(accountant=engine.accountant)
            optimizer.signal_skip_step()
            train(optimizer, model, loader, until=optimizer.round)
            assert optimizer.round == (0 if until else 2)
            train(optimizer, model, loader, until=until)
    assert sum(steps for *_, steps in engine.accountant.history) == 5


def test_each_way_round_the_noise_is_refused(fleet):
    fleet.start(1, 5)
    _, model, optimizer, loader = private(nn.Linear(1, 1))
    inner = optimizer.original_optimizer
    with pytest.raises(ConfigError, match="without noise"), fleet.join(0, model, inner):
        pass
    with fleet.join(0, model, optimizer):
        [(x, y)] = loader
        mse_loss(model(x), y).backward()
        with pytest.raises(ConfigError, match="without noise"):
            inner.step()
    model._module.register_buffer("level", torch.zeros(2))
    with (
        pytest.raises(ConfigError, match="'level' would be averaged without the noise"),
        fleet.join(0, model, optimizer),
    ):
        pass


CRASHES = """
import os, sys, torch
from beer_flwr.torch import join
from tests.torch.support import train
from tests.torch.test_opacus import private

bundle, state, keeps = sys.argv[1:]
engine, model, optimizer, loader = private(torch.nn.Linear(1, 1))
with join(bundle, model, optimizer, state=state) as optimizer:
    if keeps == "True":
        optimizer.keep(accountant=engine.accountant)
    train(optimizer, model, loader, until=7)
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize(
    ("keeps", "algorithm", "resumed"),  # from its checkpoint, or from the log
    [(True, "beer", 5), (False, "beer", 5), (False, "beer-mesh", 7)],
)
def test_the_accountant_counts_what_was_sent_before_a_crash(fleet, keeps, algorithm, resumed):
    deployment = fleet.deployment
    fleet.start(1, 12, {"fleet.checkpoint-rounds": 5, "training.algorithm": algorithm})
    (deployment.folder / "loop.py").write_text(CRASHES)
    arguments = deployment.node_bundle(0), deployment.state("node-0"), keeps
    Script(deployment, deployment.folder, "loop.py", *arguments).ends(-9)
    engine, model, optimizer, loader = private(nn.Linear(1, 1))
    with fleet.join(0, model, optimizer) as optimizer:
        if keeps:
            optimizer.keep(accountant=engine.accountant)
        assert optimizer.round == resumed
        train(optimizer, model, loader)
    assert engine.accountant.history == [(1.0, 1.0, 7 + 12 - resumed)]


def test_a_scripts_seed_gives_away_neither_the_noise_nor_the_samples(fleet):
    def run():
        fleet.start(1, 1)
        torch.manual_seed(0)
        plain, points = nn.Linear(1, 1), torch.linspace(-1, 1, 200)[:, None]
        model, inner, loader = opacus.PrivacyEngine().make_private(
            module=plain,
            optimizer=optim.SGD(plain.parameters(), 0.3),
            data_loader=DataLoader(TensorDataset(points, points), 100),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
        )
        with fleet.join(0, model, inner) as optimizer:
            for x, y in optimizer.batches(loader):
                (0 * mse_loss(model(x), y)).backward()
                optimizer.step()
        return x.tolist(), (plain.weight.item(), plain.bias.item())

    (sample, noisy), (other_sample, other_noisy) = run(), run()
    assert sample != other_sample and noisy != other_noisy
