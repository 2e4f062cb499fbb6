import torch
from torch.utils.data import (
    DataLoader,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from beer_flwr.torch import TorchTask


def counts(data, **options):
    return TorchTask(torch.nn.Linear(1, 3), DataLoader(data, **options), None).label_counts


def test_a_task_counts_the_labels_that_its_loader_draws_from():
    x = torch.zeros(4, 1)
    data = TensorDataset(x, torch.tensor([0, 0, 1, 2]))
    assert counts(data, shuffle=True) == {0: 2, 1: 1, 2: 1}
    assert counts(Subset(data + data, [0, 3, 7])) == {0: 1, 2: 2}
    assert counts(data, sampler=SubsetRandomSampler([1, 2])) == {0: 1, 1: 1}
    images = type("Images", (list,), {"targets": [5, 5, 6]})(x[:3])
    assert counts(Subset(images, range(1, 3))) == {5: 1, 6: 1}
    for unknown in (TensorDataset(x, x[:, 0]), TensorDataset(x), [*x]):
        assert counts(unknown) is None
    assert counts(data, sampler=[0, 1]) == {0: 2}
    assert counts(data, sampler=WeightedRandomSampler([1, 1, 1, 9], 4)) is None
