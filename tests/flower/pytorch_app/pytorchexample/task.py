import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Conv2d(1, 40, 3), nn.BatchNorm2d(40), nn.ReLU(), nn.Flatten(), nn.Linear(640, 3)
        )


def load_data(partition_id, size=None):
    """Noisy copies of three pictures. Each partition has mostly one of them."""
    pictures = torch.randn(3, 1, 6, 6, generator=torch.Generator().manual_seed(99))
    rng = torch.Generator().manual_seed(partition_id)
    labels = torch.randint(3, (size or 32 * (partition_id + 1),), generator=rng)
    if not size:
        labels[::2] = partition_id % 3
    images = pictures[labels] + torch.randn(len(labels), 1, 6, 6, generator=rng) / 2
    return DataLoader(TensorDataset(images, labels), batch_size=16, shuffle=True)


def train(net, loader, epochs, lr):
    optimizer = torch.optim.SGD(net.parameters(), lr=lr, momentum=0.9)
    net.train()
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(net(images), labels)
            loss.backward()
            optimizer.step()
    return loss.item()


@torch.no_grad()
def test(net, loader):
    images, labels = loader.dataset.tensors
    logits = net.eval()(images)
    accuracy = (logits.argmax(1) == labels).float().mean()
    return nn.functional.cross_entropy(logits, labels).item(), accuracy.item()
