"""Problems that were written after the defaults were fixed. Never tune a default on these."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize, poisson_nll_loss

from benchmarks.zoo.networks import accuracy
from benchmarks.zoo.problem import TEST_SITE, Problem, fixed, mlp


class Sorting(Problem):
    """A transformer sorts eight digits, under AdamW with one step a round."""

    nodes, rounds, steps, test_batch = 3, 250, 0, 2000

    def __init__(self):
        super().__init__()
        self.digits, self.places = nn.Embedding(10, 32), nn.Parameter(torch.randn(8, 32))
        self.layer = nn.TransformerEncoderLayer(32, 4, 96, dropout=0, batch_first=True)
        self.out = nn.Linear(32, 10)

    def draw(self, site, size):
        digits = torch.randint(10, (size, 8))
        return digits, digits.sort().values.flatten()

    def logits(self, digits):
        return self.out(self.layer(self.digits(digits) + self.places)).flatten(0, 1)

    def loss(self, digits, wanted):
        return cross_entropy(self.logits(digits), wanted)

    def score(self, digits, wanted):
        return accuracy(self.logits(digits), wanted)

    def optimizer(self):
        return torch.optim.AdamW(self.parameters(), 0.01, fused=True)


class Topics(Problem):
    """Non-negative matrix factorization of word counts, by multiplicative updates."""

    rounds, batch, test_batch = 15, 200, 500
    truth = (2 * fixed(21, 12, 600)).softmax(1)

    def __init__(self):
        super().__init__()
        self.register_buffer("topics", torch.rand(12, 600) / 300)

    def draw(self, site, size):
        favourites = 0 if site == TEST_SITE else fixed(400 + site, 12)
        mixtures = (2 * torch.randn(size, 12) + favourites).softmax(1)
        return (torch.poisson(300 * mixtures @ self.truth),)

    def mixtures(self, counts):
        mixtures = torch.ones(len(counts), 12)
        for _ in range(20):
            mixtures *= (
                counts / (mixtures @ self.topics + 1e-9) @ self.topics.T / self.topics.sum(1)
            )
        return mixtures

    def fit(self, site):
        [counts] = self.draw(site, self.batch)
        mixtures = self.mixtures(counts)
        ratios = counts / (mixtures @ self.topics + 1e-9)
        self.topics *= mixtures.T @ ratios / mixtures.sum(0)[:, None]

    def loss(self, counts):
        rates = self.mixtures(counts) @ self.topics
        return (counts.xlogy(counts / rates) - counts + rates).mean()


class QLearning(Problem):
    """A table of action values for 1,500 states, of which each site visits some more often."""

    rounds, steps, batch = 30, 8, 2000
    rewards = fixed(22, 1500, 4)
    successors = torch.randint(1500, (1500, 4), generator=torch.Generator().manual_seed(23))

    def __init__(self):
        super().__init__()
        self.register_buffer("values", torch.zeros(1500, 4))

    def draw(self, site, size):
        visits = torch.ones(1500) if site == TEST_SITE else fixed(500 + site, 1500).exp()
        return (torch.multinomial(visits, size, replacement=True),)

    def fit(self, site):
        for _ in range(self.steps):
            pairs = (4 * self.draw(site, self.batch)[0] + torch.randint(4, (self.batch,))).unique()
            ahead = self.values[self.successors.view(-1)[pairs]].amax(1)
            targets = self.rewards.view(-1)[pairs] + torch.randn(len(pairs)) + 0.8 * ahead
            self.values.view(-1)[pairs] += 0.3 * (targets - self.values.view(-1)[pairs])

    def loss(self, states):
        """What the greedy policy falls short of a reward of 2 in each of ten moves."""
        total = 0
        for _ in range(10):
            actions = self.values[states].argmax(1)
            total, states = total + self.rewards[states, actions], self.successors[states, actions]
        return 2 - total.mean() / 10


class Clicks(Problem):
    """A Poisson regression on hashed features, as one long vector under Adagrad."""

    rounds, steps, batch = 200, 0, 256
    truth, frequencies = 0.3 * fixed(24, 20_000), 1 / torch.arange(3.0, 20_003)

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(20_000))

    def draw(self, site, size):
        features = torch.multinomial(self.frequencies, 10 * size, replacement=True).view(size, 10)
        return features, torch.poisson(self.truth[features].sum(1).exp())

    def loss(self, features, clicks):
        return poisson_nll_loss(self.weights[features].sum(1), clicks, full=True)

    def optimizer(self):
        return torch.optim.Adagrad(self.parameters(), 0.1)


class TwoTowers(Problem):
    """Two wide encoders learn to match two noisy views of a thing, at a learned temperature."""

    nodes, rounds, steps, batch, test_batch = 6, 25, 6, 64, 4000
    views = fixed(25, 2, 12, 128) / 3

    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList(mlp(128, 256, 32) for _ in self.views)
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def draw(self, site, size):
        things = torch.randn(size, 12) + (0 if site == TEST_SITE else fixed(600 + site, 12) / 2)
        return tuple((things @ self.views).tanh() + torch.randn(2, size, 128))

    def logits(self, *views):
        left, right = (normalize(tower(x)) for tower, x in zip(self.towers, views, strict=True))
        return self.log_scale.exp() * left @ right.T

    def loss(self, *views):
        return cross_entropy(self.logits(*views), torch.arange(len(views[0])))


PROBLEMS = [Sorting, Topics, QLearning, Clicks, TwoTowers]
