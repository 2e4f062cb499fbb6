"""A step under [privacy]: its sample, its clipping, its noise and its price."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils import data

from beer_flwr.core.step.settings import Recipe
from beer_flwr.errors import ConfigError, StorageError
from beer_flwr.fleet.ledger import Ledger
from beer_flwr.fleet.schema import PrivacySection
from beer_flwr.tasks.objective import LocalSteps, Objective
from beer_flwr.torch import TorchTask
from tests.torch import private_task

pytest.importorskip("beer_flwr.torch.dpsgd")
from opacus.accountants import RDPAccountant
from opacus.layers import DPLSTM

from beer_flwr.torch.dpsgd import budget, mechanism
from beer_flwr.torch.dpsgd.randomness import normal
from beer_flwr.torch.dpsgd.sampling import Examples

pytestmark = pytest.mark.filterwarnings("ignore:Optimal order")


@pytest.fixture(autouse=True)
def one_count(monkeypatch):
    """So that the tests share their calibrations."""
    monkeypatch.setattr(budget, "normal", torch.zeros)


def recipe(rounds=20):
    return Recipe(True, "none", rounds, 0.1, False, 0, 1, 1, False, 0, False)


def ledger_at(path=None, run="a", **settings):
    ledger = Ledger("node", PrivacySection(**settings), path)
    ledger.open(run)
    return ledger


def by_opacus(history, delta=1e-5):
    accountant = RDPAccountant()
    accountant.history = history
    return accountant.get_epsilon(delta)


def gradient(model, loader, loss=cross_entropy, clip=1.0, **options):
    objective = Objective(TorchTask(model, loader, loss, **options), "node", ledger_at(clip=clip))
    objective.prepare(recipe())
    objective.begin_round(1)
    return objective, objective.gradient(objective.initial, LocalSteps(0.1))[1]


def tokens():
    values = torch.randint(9, (1000, 6), generator=torch.Generator().manual_seed(0))
    return data.DataLoader(data.TensorDataset(values, values[:, 0] % 2), 20)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor, self.inner = nn.Parameter(torch.ones(4)), nn.Linear(4, 4)

    def forward(self, x, *, power):
        return self.inner(x) * self.factor**power


class Mixed(nn.Module):
    """Layers of Opacus's and of its own, one used twice, one tied, one frozen and one unused."""

    def __init__(self):
        super().__init__()
        self.embedding, self.conv = nn.Embedding(9, 4), nn.Conv1d(6, 6, 3, padding=1)
        self.each, self.norm, self.scale = nn.Linear(4, 4), nn.LayerNorm(4), Scale()
        self.lstm = DPLSTM(4, 4, batch_first=True)
        self.twice, self.tied, self.unused = nn.Linear(4, 4), nn.Linear(4, 9), nn.Linear(2, 2)
        self.tied.weight = self.embedding.weight
        self.frozen, self.head = nn.Linear(9, 9).requires_grad_(False), nn.Linear(9, 2)

    def forward(self, x):
        x = self.each(self.conv(self.embedding(x)).relu_()).relu_()
        x = self.scale(self.norm(self.lstm(x)[0][:, -1]), power=2)
        return self.head(self.frozen(self.tied(self.twice(self.twice(x).tanh()))))


@pytest.fixture
def sampled(monkeypatch):
    """The examples that count in each batch. There is no noise."""
    counted, real = [], Examples.batches

    def batches(*arguments):
        for batch, rows, count in real(*arguments):
            counted.append([part[:count] for part in batch])
            yield batch, rows, count

    monkeypatch.setattr(Examples, "batches", batches)
    monkeypatch.setattr(mechanism, "normal", torch.zeros)
    return counted


def clipped_one_by_one(model, inputs, labels, clip):
    trained = [p for _, p in sorted(model.named_parameters()) if p.requires_grad]
    total = 0
    for x, y in zip(inputs, labels, strict=True):
        loss = cross_entropy(model(x[None]), y[None])
        parts = torch.autograd.grad(loss, trained, materialize_grads=True)
        own = torch.cat([part.flatten() for part in parts])
        if own.isfinite().all():
            total = total + own * min(1, clip / own.norm())
    return total.detach().numpy()


@pytest.mark.parametrize("clip", [0.01, 100.0])
def test_each_example_is_clipped_by_itself_and_the_filling_does_not_count(sampled, clip):
    torch.manual_seed(0)
    model = Mixed()
    _, found = gradient(model, tokens(), clip=clip)
    expected = clipped_one_by_one(model, *sampled[0], clip) / 20
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


def test_an_example_that_is_not_finite_is_left_out_and_not_counted(sampled):
    model, loader = private_task.model(), private_task.loader(0, 1)
    loader.dataset.tensors[0][::4], loader.dataset.tensors[0][1::4] = torch.nan, 3e38
    objective, found = gradient(model, loader)
    inputs, labels = sampled[0]
    ordinary = inputs[:, 0].abs() < 100
    expected = clipped_one_by_one(model, inputs[ordinary], labels[ordinary], 1)
    assert np.linalg.norm(20 * found - expected) <= (inputs[:, 0] > 100).sum() + 1e-4
    assert objective.bad_batches.count == 0


def test_the_noise_has_its_size_and_no_seed_repeats_it():
    def once():
        torch.manual_seed(0)
        return gradient(nn.Linear(4, 20_000), private_task.loader(0), clip=0.5)

    (objective, first), (_, second) = once(), once()
    [share] = objective.ledger.record.shares
    assert first.std() == pytest.approx(share.noise_multiplier * 0.5 / 20, rel=0.02)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03
    assert (normal(400_000).abs() > 3).double().mean() == pytest.approx(0.0027, rel=0.2)


def test_samples_are_poisson_from_the_samplers_share_and_no_seed_repeats_them():
    own = data.SubsetRandomSampler([*range(100, 200)] * 2)
    examples = Examples(data.DataLoader(range(1000), 10, sampler=own, collate_fn=list))

    def draw(count):
        torch.manual_seed(0)
        batches = examples.batches(0.1, 40)
        return [next(batches) for _ in range(count)]

    batches = draw(3000)
    assert {len(batch) for batch, *_ in batches} == {40}
    samples = [batch[:count] for batch, _, count in batches]
    assert all(len(set(sample)) == len(sample) for sample in samples)
    sizes, seen = [*map(len, samples)], np.bincount(np.concatenate(samples).astype(int))
    assert np.mean(sizes) == pytest.approx(10, abs=0.4) and np.var(sizes) == pytest.approx(9, abs=2)
    assert not seen[:100].any() and len(seen) == 200 and 10 < seen[100:].std() < 24  # no epochs
    assert draw(3) != batches[:3]


class Calls(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.layer, self._forward = nn.Linear(4, 2), forward
        self.register_buffer("seen", torch.zeros(4), persistent=False)
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return self._forward(self, x)


def plain(**parts):
    return Calls(lambda self, x: self.layer(x), **parts)


def trained():
    model = plain()
    model(torch.ones(1, 4)).sum().backward()
    return model


def with_buffer():
    model = plain()
    model.register_buffer("level", torch.zeros(2))
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: plain(norm=nn.BatchNorm1d(4)), "'norm' is a BatchNorm1d.* Use GroupNorm"),
        (lambda: plain(norm=nn.InstanceNorm1d(4, track_running_stats=True)), "Use GroupNorm"),
        (lambda: plain(table=nn.Embedding(3, 3, max_norm=1)), "Leave max_norm out"),
        (lambda: plain(rnn=nn.LSTM(2, 2)), "ModuleValidator.fix"),
        (with_buffer, "'level' would be averaged without the noise"),
        (trained, "has trained already"),
        (lambda: Calls(lambda m, x: m.layer(x - x.mean(0))), "depends on the others in its batch"),
        (lambda: Calls(lambda m, x: m.layer(x - m.seen.add_(x[0]))), "'seen' changes with the"),
        (lambda: Calls(lambda m, x: m.layer(x.repeat(2, 1))[: len(x)]), "must get the whole batch"),
        (lambda: Calls(lambda m, x: x @ m.layer.weight.T), "'layer.weight' does not pass through"),
    ],
)
def test_a_model_that_gets_round_the_noise_is_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        gradient(make(), private_task.loader(0, 1))


def test_a_loss_that_mixes_the_examples_is_refused_and_dropout_is_not():
    def contrastive(output, _):
        return cross_entropy(output @ output.T, torch.arange(len(output)))

    with pytest.raises(ConfigError, match="plain mean of one term for each"):
        gradient(plain(), private_task.loader(0, 1), contrastive)
    gradient(nn.Sequential(nn.Dropout(), plain(), nn.Dropout()), private_task.loader(0, 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: list(private_task.loader(0)), "must be a DataLoader"),
        (lambda: data.DataLoader(private_task.data(0), batch_sampler=[[0]]), "with a batch_size"),
        (lambda: private_task.loader(0, sampler=data.WeightedRandomSampler([1], 1)), "Weighted"),
        (lambda: data.DataLoader([]), "has no data"),
    ],
)
def test_a_loader_that_cannot_be_sampled_is_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        gradient(plain(), make())


def test_a_subclass_with_its_own_gradient_is_refused():
    class Own(TorchTask):
        def gradient(self, parameters):
            return self.gradient_on(self.next_call(), parameters)

    with pytest.raises(ConfigError, match="Own has a gradient"):
        Objective(Own(plain(), private_task.loader(0), cross_entropy), "node", ledger_at())


def begun(ledger, rounds=20, number=1):
    account = budget.Budget(ledger)
    account.begin_round(recipe(rounds), number, 1003, 20)
    return account


@pytest.mark.parametrize(("epsilon", "rounds"), [(3.0, 20), (8.0, 2500)])
def test_the_planned_steps_spend_the_budget_as_opacus_counts(epsilon, rounds):
    account = begun(ledger := ledger_at(epsilon=epsilon), rounds)
    for step in range(1, rounds + 1):
        assert account.spend() and step <= account.share.charged <= step + rounds / 1000
        if step in (1, rounds):
            assert ledger.epsilon == pytest.approx(by_opacus(ledger.history), rel=1e-12)
    assert 0.999 * epsilon < ledger.epsilon <= epsilon
    assert not account.spend()


def test_the_default_delta_is_lowered_for_a_device_with_many_examples(caplog):
    ledger = ledger_at()
    purse = budget.Budget(ledger)
    purse.begin_round(recipe(), 21, 10**7, 10**5)
    assert by_opacus(ledger.history, 1e-7) == pytest.approx(3, abs=0.01)
    assert ledger.epsilon == pytest.approx(by_opacus(ledger.history)) and ledger.epsilon < 2.9
    assert "exposed outright" not in caplog.text


def test_a_small_epsilon_can_be_kept():
    begun(ledger := ledger_at(epsilon=0.05), number=21)
    assert 0.0499 < ledger.epsilon <= 0.05


def test_whatever_the_rounds_become_a_restart_gets_only_the_steps_that_are_left(tmp_path):
    path, taken = tmp_path / "ledger.json", 0
    for rounds in (20, 1, 10**9, 20, 40):
        account = begun(ledger := ledger_at(path), rounds)
        for _ in range(6):
            taken += account.spend()
            assert json.loads(path.read_text())["shares"][0]["charged"] == taken
    assert taken == 20 and ledger.used_up and ledger.epsilon <= 3


def test_a_lost_or_outdated_ledger_pays_for_the_rounds_so_far(tmp_path):
    assert begun(ledger_at(tmp_path / "ledger.json"), number=6).steps_left == 15
    assert begun(ledger_at(tmp_path / "ledger.json"), number=9).steps_left == 12


def test_a_later_run_gets_what_is_left_and_then_none(tmp_path):
    path = tmp_path / "ledger.json"
    first = begun(ledger_at(path), number=11)
    second = begun(ledger := ledger_at(path, "b"), number=21)
    assert second.share.noise_multiplier > first.share.noise_multiplier
    assert [steps for *_, steps in ledger.history] == [1, 10, 20]
    assert 2.9 < by_opacus(ledger.history) <= 3
    with pytest.raises(ConfigError, match=r"earlier runs have spent .* change training.seed"):
        begun(ledger_at(path, "c"))


def test_without_a_sound_ledger_there_is_no_step(tmp_path):
    account = begun(ledger := ledger_at(path := tmp_path / "ledger.json"))
    before, ledger.path = copy.deepcopy(ledger.record), path / "no-folder"
    with pytest.raises(StorageError):
        account.spend()
    assert ledger.record == before and account.steps_left == 20
    for content in ("", '{"format": 1}', path.read_text().replace('d": 0', 'd": -9')):
        path.write_text(content)
        with pytest.raises(ConfigError, match="is damaged"):
            ledger_at(path)


def test_the_count_has_noise(monkeypatch):
    monkeypatch.setattr(budget, "normal", normal)
    counts = [budget.Budget(ledger_at(epsilon=1.0))._counted(500).examples for _ in range(2000)]
    assert np.std(counts) == pytest.approx(50, rel=0.12)
