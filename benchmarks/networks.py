"""The torch models that the benchmarks train."""

import torch
from torch import nn
from torch.nn import functional

CONTEXT, WORDS = 32, 20_000


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))


def quickstart() -> nn.Module:
    """The network of Flower's PyTorch quickstart, for grey pictures of 28 by 28."""
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(256, 120), nn.ReLU()),
        *(nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5, stride=2, padding=2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def resnet() -> nn.Module:
    """With BatchNorm. It shrinks the picture early, so that a CPU can train it."""
    return nn.Sequential(
        *(_convolution(1, 32, 2), _convolution(32, 64, 2), _convolution(64, 128, 2)),
        *(_convolution(128, 384, 2), _Residual(384)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(384, 10)),
    )


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class _Residual(nn.Sequential):
    def __init__(self, width):
        super().__init__(_convolution(width, width), _convolution(width, width))

    def forward(self, features):
        return features + super().forward(features)


def bag_of_words() -> nn.Module:
    embedding = nn.EmbeddingBag(WORDS, 32)
    nn.init.normal_(embedding.weight, std=0.1)
    return nn.Sequential(embedding, nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))


class Transformer(nn.Module):
    """It predicts the next byte."""

    def __init__(self, width=64):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(_Block(width), _Block(width))
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, text):
        return self.out(self.blocks(self.bytes(text) + self.places.weight)).flatten(0, 1)


class _Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )

    def forward(self, features: torch.Tensor):
        heads = self.project(features).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        features = features + self.merge(attended.transpose(1, 2).flatten(2))
        return features + self.feed(features)


def resnet18(classes=1000) -> nn.Module:
    """The usual one, of 11.7 million parameters."""
    stem = nn.Conv2d(3, 64, 7, 2, padding=3, bias=False), nn.BatchNorm2d(64), nn.ReLU()
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        *(*stem, nn.MaxPool2d(3, 2, padding=1), *map(_BasicBlock, widths, widths[1:])),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes)),
    )


class _BasicBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            _convolution(inputs, outputs, stride), *_convolution(outputs, outputs)[:2]
        )
        narrowing = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential(*narrowing * (stride > 1))

    def forward(self, features):
        return functional.relu(self.body(features) + self.shortcut(features))
