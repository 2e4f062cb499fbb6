"""The bound that epsilon rests on: one example moves the clipped sum by at most `clip`.

A neighbouring sample has one row replaced by one that does not count, as the mechanism fills up
its batches. Whatever mixes the examples must be refused, for any examples that the trial draws.
"""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

from beer_flwr.errors import ConfigError
from beer_flwr.torch import TorchTask
from tests.torch.test_dpsgd import ledger_at, one_count, recipe  # noqa: F401

pytest.importorskip("beer_flwr.torch.privacy")
from opacus.layers import DPLSTM, DPMultiheadAttention

from beer_flwr.torch.privacy import mechanism, sampling

pytestmark = pytest.mark.filterwarnings("ignore:Optimal order", "ignore:There is a performance")

EXAMPLES, BATCH = 1003, 20


class Net(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.head, self._forward = nn.Linear(4, 2), forward
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return self.head(self._forward(self, x))


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor, self.inner = nn.Parameter(torch.ones(4)), nn.Linear(4, 4)

    def forward(self, x, *, power):
        return self.inner(x) * self.factor**power


class Mixed(nn.Module):
    """It has a layer of its own, one used twice, one tied, one frozen and one unused."""

    def __init__(self):
        super().__init__()
        self.embedding, self.conv = nn.Embedding(9, 4), nn.Conv1d(6, 6, 3, padding=1)
        self.each, self.norm, self.scale = nn.Linear(4, 4), nn.LayerNorm(4), Scale()
        self.twice, self.tied, self.unused = nn.Linear(4, 4), nn.Linear(4, 9), nn.Linear(2, 2)
        self.tied.weight = self.embedding.weight
        self.frozen, self.head = nn.Linear(9, 9).requires_grad_(False), nn.Linear(9, 2)

    def forward(self, x):
        x = self.each(self.conv(self.embedding(x)).relu_()).relu_()
        x = self.scale(self.norm(x.mean(1)), power=2)
        return self.head(self.frozen(self.tied(self.twice(self.twice(x).tanh()))))


def points(*shape, dtype=torch.float32):
    return lambda: torch.randn(*shape or (4,)).to(dtype)


def tokens(shortest=6, longest=6):
    return lambda: torch.randint(1, 9, (np.random.randint(shortest, longest + 1),))


def padded(examples):
    inputs, labels = zip(*examples, strict=True)
    return pad_sequence(inputs, batch_first=True), torch.tensor(labels)


def then_head(*layers):
    """Whatever the layers give is cut to four values."""
    return Net(lambda m, x: m.body(x).flatten(1)[:, :4].tanh(), body=nn.Sequential(*layers))


def bag(*after, **options):
    def mean(m, x):
        return m.words(x).sum(1) / (x != 0).sum(1, keepdim=True)

    return Net(mean, words=nn.Sequential(nn.Embedding(9, 4, **options), *after))


def attention(m, x):
    return m.layer(x, x, x)[0].mean(1)


IMAGE = points(2, 4, 4)
ACCEPTED = {
    "linear": (lambda: then_head(nn.Linear(4, 4, bias=False)), points()),
    "linear over a sequence": (lambda: then_head(nn.Linear(4, 2)), points(2, 4)),
    "bilinear": (lambda: Net(lambda m, x: m.two(x, x), two=nn.Bilinear(4, 4, 4)), points()),
    **{
        f"convolution with {mode} padding": (
            lambda mode=mode: then_head(nn.Conv2d(2, 2, 3, padding=1, padding_mode=mode)),
            IMAGE,
        )
        for mode in ("zeros", "circular", "reflect", "replicate")
    },
    "grouped": (lambda: then_head(nn.Conv1d(2, 4, 2, 1, "same", 2, groups=2)), points(2, 5)),
    "volume": (lambda: then_head(nn.Conv3d(1, 2, 2, stride=2)), points(1, 4, 4, 2)),
    "transposed": (lambda: then_head(nn.ConvTranspose2d(2, 2, 2), nn.PReLU()), IMAGE),
    "group norm": (lambda: then_head(nn.GroupNorm(1, 2)), IMAGE),
    "instance norm": (lambda: then_head(nn.InstanceNorm2d(2, affine=True)), IMAGE),
    "layer and RMS norm": (lambda: then_head(nn.LayerNorm(4), nn.RMSNorm(4)), points()),
    "padding_idx": (lambda: bag(padding_idx=0), tokens(3, 8)),
    "sparse": (lambda: bag(padding_idx=0, sparse=True), tokens(3, 8)),
    **{
        f"bag by {mode}": (
            lambda mode=mode: then_head(nn.EmbeddingBag(9, 4, mode=mode, padding_idx=0)),
            tokens(3, 8),
        )
        for mode in ("mean", "sum", "max")
    },
    "tied and reused": (Mixed, tokens()),
    "Opacus's LSTM": (
        lambda: Net(lambda m, x: m.rnn(x)[0][:, -1], rnn=DPLSTM(4, 4, batch_first=True)),
        points(3, 4),
    ),
    "Opacus's attention": (
        lambda: Net(attention, layer=DPMultiheadAttention(4, 2, batch_first=True)),
        points(3, 4),
    ),
}


class Steps:
    """The mechanism's clipped sums, without noise, for the samples that a test chooses."""

    def __init__(self, monkeypatch, model, draw, clip=1.0, loss=cross_entropy, **options):
        self.examples = [(draw(), number % 2) for number in range(EXAMPLES)]
        self.model, self.clip = model, clip
        loader = data.DataLoader(self.examples, BATCH, collate_fn=options.get("collate", padded))
        self.task = TorchTask(model, loader, loss)
        self.task.make_private(ledger := ledger_at(clip=clip)).begin_round(recipe(), 1)
        self.rows = sampling.rows_for(ledger.record)
        self.sample = self.examples[: self.rows]
        monkeypatch.setattr(mechanism, "normal", self._no_noise)
        monkeypatch.setattr(
            sampling.Examples, "batches", lambda *_: iter(lambda: self._batch, "never")
        )
        self.sum(self.sample)

    def _no_noise(self, count):
        """The sum is added to this in place, so it is seen before it is rounded to any type."""
        self._totals.append(torch.zeros(count, dtype=torch.float64))
        return self._totals[-1]

    def sum(self, sample, filling=()):
        counts = torch.tensor([row not in filling for row in range(len(sample))])
        self._batch, self._totals = (padded(sample), counts), []
        torch.manual_seed(0)  # Others may know a script's seed.
        self.task.gradient(self.task.initial_parameters())
        return BATCH * torch.cat(self._totals).numpy()

    def shift(self, example):
        """How far one more example moves the sum, in units of `clip`."""
        moved = self.sum([example, *self.sample[1:]]) - self.sum(self.sample, filling=[0])
        return np.linalg.norm(moved) / self.clip

    def by_autograd(self, sample):
        trained = [*self.task.flat.trained.values()]
        total = 0
        for inputs, labels in (padded([example]) for example in sample):
            loss = cross_entropy(self.model(inputs), labels)
            parts = torch.autograd.grad(loss, trained, materialize_grads=True)
            own = torch.cat([part.to_dense().flatten() for part in parts])
            total = total + own * min(1, 0.999 * self.clip / own.norm())
        return total.numpy()


@pytest.fixture(autouse=True)
def seeds():
    torch.manual_seed(0)
    np.random.seed(0)


def outliers(draw):
    usual = draw()
    if usual.is_floating_point():
        return [usual * factor for factor in (1, 1e-30, 1e3, 1e25, torch.inf, torch.nan)]
    ragged = len({len(draw()) for _ in range(50)}) > 1
    return [usual, usual[:1].repeat(len(usual)), *[usual.repeat(40)] * ragged]


@pytest.mark.parametrize("name", ACCEPTED)
def test_each_layer_keeps_the_bound_and_has_autograds_gradient(monkeypatch, name):
    make, draw = ACCEPTED[name]
    steps = Steps(monkeypatch, make(), draw, clip=0.8)
    expected = steps.by_autograd(steps.sample[2:])
    found = steps.sum(steps.sample, filling=[0, 1])
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)
    assert 0.1 < max(steps.shift((outlier, 1)) for outlier in outliers(draw)) <= 1


@pytest.mark.parametrize("name", ["linear", "convolution with circular padding", "tied and reused"])
@pytest.mark.parametrize("precision", ["autocast", "bfloat16", "float16", "float64", "medium"])
def test_the_bound_holds_in_any_precision(monkeypatch, name, precision):
    make, draw = ACCEPTED[name]
    dtype = getattr(torch, precision) if "float" in precision else torch.float32

    def example():
        return values.to(dtype) if (values := draw()).is_floating_point() else values

    torch.set_float32_matmul_precision("medium" if precision == "medium" else "highest")
    try:
        with torch.autocast("cpu") if precision == "autocast" else nullcontext():
            steps = Steps(monkeypatch, make().to(dtype), example, clip=0.01)
            shifts = [steps.shift((outlier, 1)) for outlier in outliers(example)]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 0.9 < max(shifts) <= 1


def test_a_large_sum_of_like_gradients_is_not_rounded_under_autocast(monkeypatch):
    with torch.autocast("cpu"):
        steps = Steps(monkeypatch, nn.Linear(200, 2), lambda: torch.rand(200))
        steps.sample = [(inputs, 0) for inputs, _ in steps.examples]
        assert 0.99 < steps.shift(steps.sample[0]) <= 1


def test_dropout_is_accepted_also_where_examples_are_padded(monkeypatch):
    steps = Steps(monkeypatch, bag(nn.Dropout(), padding_idx=0), tokens(3, 8), clip=0.01)
    assert 0.99 < steps.shift(steps.sample[0]) <= 1


def test_a_padding_row_of_zeros_gets_no_noise_and_hides_the_padding_after_any_step(monkeypatch):
    steps = Steps(monkeypatch, model := bag(padding_idx=0), tokens(3, 8), clip=0.01)
    model.words[0].weight.data[0] = 0.5  # A lossy compressor could leave this.
    assert steps.shift((tokens(200, 200)(), 0)) <= 1
    monkeypatch.setattr(mechanism, "normal", torch.ones)
    _, noisy = steps.task.gradient(steps.task.initial_parameters())
    assert not noisy["words.0.weight"][0].any() and noisy["words.0.weight"][1:].all()


def test_a_layer_that_is_frozen_within_a_step_gets_no_gradient(monkeypatch):
    steps = Steps(monkeypatch, model := then_head(nn.Linear(4, 4), nn.LayerNorm(4)), points())
    model.register_forward_pre_hook(lambda *_: model.body[1].requires_grad_(False) and None)
    assert steps.sum(steps.sample).size == 30  # The two linear layers have so many values.


def test_several_backward_passes_over_a_batch_are_clipped_together(monkeypatch):
    def twice(output, labels):
        cross_entropy(output, labels).backward(retain_graph=True)
        return cross_entropy(output, labels)

    steps = Steps(monkeypatch, nn.Linear(4, 2), points(), clip=0.01, loss=twice)
    assert 0.99 < steps.shift(steps.sample[0]) <= 1


def test_a_gradient_that_is_not_finite_counts_as_zero(monkeypatch):
    steps = Steps(monkeypatch, then_head(nn.Conv2d(2, 2, 3)), IMAGE)
    assert steps.shift((IMAGE() * torch.nan, 0)) < 1e-5


def test_padding_that_no_trial_has_seen_is_refused(monkeypatch):
    steps = Steps(monkeypatch, bag(), tokens())
    with pytest.raises(ConfigError, match=r"another shape .* pad all examples to one length"):
        steps.shift((tokens(200, 200)(), 0))


def with_buffer(forward, persistent=False):
    model = Net(forward)
    model.register_buffer("seen", torch.zeros(4), persistent=persistent)
    return model


def with_memory(m, x):
    x, m.last = x + getattr(m, "last", 0), x[0]
    return x


def with_own_generator(m, x):
    return x + torch.tensor(np.random.default_rng().random(4)).float()


def hidden_at_first():
    model = Net(
        lambda m, x: x + m.b(m.a(x.mean(0).expand_as(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 4)
    )
    for p in (*model.a.parameters(), *model.b.parameters()):
        nn.init.zeros_(p)
    return model


def trained():
    model = nn.Linear(4, 2)
    model(torch.ones(1, 4)).sum().backward()
    return model


def by_offsets(m, x):
    return m.bag(x.flatten(), torch.arange(len(x)) * x.shape[1])


def contrastive(output, _):
    return cross_entropy(output @ output.T, torch.arange(len(output)))


def standardized(examples):
    inputs, labels = padded(examples)
    return inputs / inputs.std(), labels


MIXES = "depends on the others in its batch"
REFUSED = {
    "batch norm": (lambda: then_head(nn.BatchNorm1d(4)), "'body.0' is a BatchNorm1d.* GroupNorm"),
    "statistics": (lambda: then_head(nn.InstanceNorm1d(4, track_running_stats=True)), "GroupNorm"),
    "max_norm": (lambda: bag(max_norm=1), "Leave max_norm out"),
    "frequency": (lambda: bag(scale_grad_by_freq=True), "Leave scale_grad_by_freq out"),
    "LSTM": (lambda: then_head(nn.LSTM(4, 4)), "ModuleValidator.fix"),
    "shared buffer": (lambda: with_buffer(None, True), "'seen' would be averaged without"),
    "changing buffer": (lambda: with_buffer(lambda m, x: x - m.seen.add_(x[0])), "'seen' changes"),
    "trained": (trained, "has trained already"),
    "centred": (lambda: Net(lambda m, x: x - x.mean(0)), MIXES),
    "slightly": (lambda: Net(lambda m, x: x + x.roll(1, 0) / 10), MIXES),
    "by the largest": (lambda: Net(lambda m, x: x / x.abs().max()), MIXES),
    "over the batch": (lambda: Net(lambda m, x: m.f(x).softmax(0), f=nn.Linear(4, 4)), MIXES),
    "functional": (lambda: Net(lambda m, x: functional.batch_norm(x, *[None] * 4, True)), MIXES),
    "behind zeros": (hidden_at_first, MIXES),
    "memory": (lambda: Net(with_memory), "Carry no state"),
    "own generator": (lambda: Net(with_own_generator), "torch's global generator"),
    "repeated": (
        lambda: Net(lambda m, x: m.f(x.repeat(2, 1))[::2], f=nn.Linear(4, 4)),
        "whole batch",
    ),
    "outside": (
        lambda: Net(lambda m, x: x @ m.f.weight, f=nn.Linear(4, 4)),
        "'f.weight' belongs to no",
    ),
    "offsets": (lambda: Net(by_offsets, bag=nn.EmbeddingBag(9, 4)), "offsets join", tokens()),
    "unmasked": (bag, "pad all examples to one length", tokens(27, 32)),
    "unmasked with dropout": (lambda: bag(nn.Dropout()), "one length", tokens(27, 32)),
    "contrastive": (lambda: nn.Linear(4, 2), MIXES, points(), {"loss": contrastive}),
    "root": (
        lambda: nn.Linear(4, 2),
        MIXES,
        points(),
        {"loss": lambda *pair: cross_entropy(*pair).sqrt()},
    ),
    "class weights": (
        lambda: nn.Linear(4, 3),
        "With class weights",
        points(),
        {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 1.0, 50.0]))},  # The third does not occur.
    ),
    "ignored label": (
        lambda: nn.Linear(4, 2),
        "ignored labels",
        points(),
        {"loss": nn.CrossEntropyLoss(ignore_index=7)},
    ),
    "collate_fn": (lambda: nn.Linear(4, 2), MIXES, points(), {"collate": standardized}),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_can_break_the_bound_is_refused_every_time(monkeypatch, name):
    def refused(make, message, draw=None, options=None):
        with pytest.raises(ConfigError, match=message):
            Steps(monkeypatch, make(), draw or points(), **options or {})

    for seed in range(5):
        generator = torch.Generator().manual_seed(seed)
        monkeypatch.setattr(sampling, "uniform", lambda n, g=generator: torch.rand(n, generator=g))
        refused(*REFUSED[name])
    assert functional.dropout(torch.ones(99)).min() == 0  # The trial has left nothing behind.
