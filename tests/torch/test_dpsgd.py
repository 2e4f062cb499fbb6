"""A step under [privacy]: its sample, its noise and its price."""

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

pytest.importorskip("beer_flwr.torch.privacy")
from opacus.accountants import RDPAccountant

from beer_flwr.torch.privacy import budget
from beer_flwr.torch.privacy.randomness import normal
from beer_flwr.torch.privacy.sampling import Examples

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
    samples = [np.array(batch)[counts].tolist() for batch, counts in batches]
    assert all(len(set(sample)) == len(sample) for sample in samples)
    sizes, seen = [*map(len, samples)], np.bincount(np.concatenate(samples).astype(int))
    assert np.mean(sizes) == pytest.approx(10, abs=0.4) and np.var(sizes) == pytest.approx(9, abs=2)
    assert not seen[:100].any() and len(seen) == 200 and 10 < seen[100:].std() < 24  # no epochs
    assert [batch for batch, _ in draw(3)] != [batch for batch, _ in batches[:3]]
    in_each_row = torch.stack([counts for _, counts in batches]).float().mean(0)
    assert in_each_row.tolist() == pytest.approx([0.25] * 40, abs=0.05)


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
        gradient(private_task.model(), make())


def test_a_subclass_with_its_own_gradient_is_refused():
    class Own(TorchTask):
        def gradient(self, parameters):
            return self.gradient_on(self.next_batch(), parameters)

    with pytest.raises(ConfigError, match="Own has a gradient"):
        Objective(
            Own(private_task.model(), private_task.loader(0), cross_entropy), "node", ledger_at()
        )


def begun(ledger, rounds=20, number=1):
    account = budget.PrivacyBudget(ledger)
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
    purse = budget.PrivacyBudget(ledger)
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
    counts = [
        budget.PrivacyBudget(ledger_at(epsilon=1.0))._counted(500).examples for _ in range(2000)
    ]
    assert np.std(counts) == pytest.approx(50, rel=0.12)
