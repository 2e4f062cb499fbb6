"""Networks that are trained by gradients, on made-up data with a known truth."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, one_hot, softplus

from benchmarks.zoo.problem import TEST_SITE, Problem, fixed, mlp

FEATURES, CLASSES = 64, 10
CENTRES = 0.55 * fixed(1, 3 * CLASSES, FEATURES)
UNITS = 10 ** (2 * torch.erf(fixed(2, FEATURES)))  # from a hundredth to a hundred


def accuracy(logits, labels):
    return {"accuracy": (logits.argmax(1) == labels).float().mean().item()}


class Clusters(Problem):
    """An MLP tells apart ten classes of three clusters each. Each site has its favourites."""

    hidden = (96,)

    def __init__(self):
        super().__init__()
        self.net = mlp(FEATURES, *self.hidden, CLASSES)

    def mixture(self, site):
        return torch.ones(CLASSES) if site == TEST_SITE else fixed(100 + site, CLASSES).exp()

    def draw(self, site, size):
        clusters = torch.multinomial(self.mixture(site).repeat(3), size, replacement=True)
        return CENTRES[clusters] + torch.randn(size, FEATURES), clusters % CLASSES

    def loss(self, x, y):
        return cross_entropy(self.net(x), y)

    def score(self, x, y):
        return accuracy(self.net(x), y)


class ThreeRounds(Clusters):
    rounds, steps = 3, 60


class Sampled(Clusters):
    nodes, sampled = 20, 0.2


class SampledBriefly(Clusters):
    nodes, sampled, rounds = 20, 0.1, 5

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), 0.03, momentum=0.9)


class LongRun(Clusters):
    nodes, rounds, steps = 2, 2000, 0

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class TwoClassesEach(Clusters):
    nodes, rounds, steps = 5, 200, 0

    def mixture(self, site):
        return (torch.arange(CLASSES) // 2 == site) + 1.0 * (site == TEST_SITE)

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


class LocalSteps(TwoClassesEach):
    rounds, local_steps = 30, 10

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class RawTable(Clusters):
    """The columns are in their own units, and so are the weights that read them."""

    rounds, steps = 200, 0

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(FEATURES, 4 * CLASSES)
        self.net.weight.data.zero_()

    def logits(self, x):
        return self.net(x * UNITS.clamp(max=1)).unflatten(1, (4, -1)).logsumexp(1)

    def loss(self, x, y):
        return cross_entropy(self.logits(x), y)

    def score(self, x, y):
        return accuracy(self.logits(x), y)

    def optimizer(self):
        return torch.optim.Adam(self.parameters(), 0.1, fused=True)


class QuietHead(Clusters):
    """A regression in large units trains beside the classifier."""

    nodes, rounds, steps = 3, 200, 0

    def __init__(self):
        super().__init__()
        self.price = mlp(FEATURES, 32, 1)

    def loss(self, x, y):
        return super().loss(x, y) + mse_loss(self.price(x), 300 * (2 + x[:, :1].abs()))


class SharedHead(Clusters):
    """One matrix predicts 40 noisy targets, whose losses have weights a million times apart."""

    nodes, rounds, steps = 3, 200, 0
    truth, weights = fixed(3, FEATURES, 40) / 8, 10 ** torch.linspace(-3, 3, 40)

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(FEATURES, 40)

    def errors(self, x):
        return (self.net(x) - x @ self.truth - 0.5 * torch.randn(len(x), 40)).square().mean(0)

    def loss(self, x, y):
        return self.errors(x) @ self.weights

    def score(self, x, y):
        return {"loss": self.errors(x).mean().item()}

    def optimizer(self):
        return torch.optim.Adam(self.parameters(), 0.01, fused=True)


class Pruned(Clusters):
    nodes, rounds, steps = 3, 200, 0
    mask = fixed(4, 96, FEATURES) > 1

    def __init__(self):
        super().__init__()
        self.net[0].weight.data *= self.mask

    def after_backward(self):
        self.net[0].weight.grad *= self.mask

    def score(self, x, y):
        is_still_pruned = self.net[0].weight[~self.mask] == 0
        return super().score(x, y) | {"pruned": is_still_pruned.all().float().item()}

    def optimizer(self):
        return torch.optim.Adam(self.parameters(), 0.01, fused=True)


class PrunedApp(Pruned):
    rounds, steps = 15, 20


class ClippedSpikes(Clusters):
    """Two nodes clip their gradients, since a few records are corrupt."""

    nodes, rounds, steps = 2, 300, 0

    def draw(self, site, size):
        x, y = super().draw(site, size)
        if site != TEST_SITE and torch.rand(()) < 0.05:
            x[0], y[0] = 1000 * x[1], (y[1] + 1) % CLASSES
        return x, y

    def after_backward(self):
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)


class NoisyUpdates(Clusters):
    """Each node clips its update and adds three times as much noise, and tells us nothing of it."""

    nodes = 8

    def fit(self, site):
        before = nn.utils.parameters_to_vector(self.parameters()).detach()
        loss = super().fit(site)
        update = nn.utils.parameters_to_vector(self.parameters()).detach() - before
        update *= min(1, 1.5 / update.norm())
        noisy = before + update + 4.5 * torch.randn_like(update) / len(update) ** 0.5
        sizes = [weights.numel() for weights in self.parameters()]
        for weights, values in zip(self.parameters(), noisy.split(sizes), strict=True):
            weights.data.copy_(values.view_as(weights))
        return loss


class WideNoisyUpdates(NoisyUpdates):
    """Here the fleet is told of the noise, as it is by the Flower adapter and by [privacy]."""

    is_noisy = True
    hidden, steps = (256, 256), 10


class WideThreeRounds(ThreeRounds):
    hidden, steps = (256, 256), 30


class WideSampled(Sampled):
    hidden, steps = (256, 256), 10


class StaleStatistics(Clusters):
    """A net with BatchNorm, whose statistics come from data in other units."""

    nodes, rounds, steps = 3, 15, 50

    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(96, momentum=0.02))
        optimizer = self.optimizer()
        for _ in range(150):
            x, y = self.draw(TEST_SITE, 32)
            optimizer.zero_grad()
            self.loss(20 * x, (y + 1) % CLASSES).backward()
            optimizer.step()

    def score(self, x, y):
        return super().score(x, y) | {"valid": (self.net[1].running_var > 0).all().float().item()}


class Autoencoder(Clusters):
    """A variational one."""

    def __init__(self):
        super().__init__()
        self.net, self.decoder = mlp(FEATURES, 64, 2 * 12), mlp(12, 64, FEATURES)

    def loss(self, x, y):
        mean, log_variance = self.net(x).chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1)
        return ((self.decoder(code) - x).square().sum(1) + divergence).mean() / 2

    score = Problem.score


class Gan(Problem):
    """Its score is the energy score of the generator, which the true distribution minimizes."""

    rounds, steps, batch, test_batch = 20, 15, 64, 2000
    mixing, centre = fixed(5, 4, 16) / 2, fixed(6, 16)

    def __init__(self):
        super().__init__()
        self.generator, self.critic = mlp(8, 64, 16), mlp(16, 96, 1)

    def draw(self, site, size):
        return self.centre + torch.randn(size, 4) @ self.mixing, torch.randn(size, 8)

    def loss(self, real, noise):
        fake = self.generator(noise)
        fixed_critic = {key: value.detach() for key, value in self.critic.named_parameters()}
        fooling = softplus(-torch.func.functional_call(self.critic, fixed_critic, fake))
        return (
            fooling + softplus(-self.critic(real)) + softplus(self.critic(fake.detach()))
        ).mean()

    def score(self, real, noise):
        fake = self.generator(noise)
        return {"loss": (torch.cdist(fake, real) - torch.cdist(fake, fake) / 2).mean().item()}

    def optimizer(self):
        groups = [{"params": self.critic.parameters(), "lr": 0.004, "weight_decay": 0.01}]
        groups += [{"params": self.generator.parameters()}]
        return torch.optim.Adam(groups, 0.001, betas=(0.5, 0.99), fused=True)


class Recurrent(Problem):
    """A GRU predicts the next symbol of a Markov chain of the second order."""

    rounds, steps, batch, test_batch = 15, 8, 16, 1000
    chances = (2.5 * (fixed(7, 20, 1, 20) + fixed(8, 1, 20, 20))).softmax(2)

    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.GRU(20, 48), nn.Linear(48, 20)

    def draw(self, site, size):
        symbols = list(torch.randint(20, (2, size)))
        for _ in range(10):
            symbols.append(torch.multinomial(self.chances[symbols[-2], symbols[-1]], 1)[:, 0])
        return (torch.stack(symbols),)

    def loss(self, symbols):
        states, _ = self.cell(one_hot(symbols[:-1], 20).float())
        return cross_entropy(self.out(states[1:]).flatten(0, 1), symbols[2:].flatten())

    def optimizer(self):
        return torch.optim.Adam(self.parameters(), 0.01, fused=True)


class Recommender(Problem):
    """Each site has its own users. A few items are popular, and most rows rest in most rounds."""

    rounds, steps, batch = 300, 0, 256
    tastes, traits = fixed(9, 400, 3), fixed(10, 1000, 3) / 2
    popularity = 1 / torch.arange(10.0, 1010)

    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(400, 8), nn.Embedding(1000, 8)
        for table in self.children():
            nn.init.normal_(table.weight, std=0.1)

    def draw(self, site, size):
        home = torch.randint(self.nodes, (size,)) if site == TEST_SITE else site
        users = 100 * home + torch.randint(100, (size,))
        items = torch.multinomial(self.popularity, size, replacement=True)
        return (
            users,
            items,
            (self.tastes[users] * self.traits[items]).sum(1) + torch.randn(size) / 2,
        )

    def loss(self, users, items, ratings):
        return mse_loss((self.users(users) * self.items(items)).sum(1), ratings)

    def optimizer(self):
        return torch.optim.Adam(self.parameters(), 0.02, fused=True)


class RecommenderApp(Recommender):
    rounds, steps = 20, 20


class PolicyGradient(Problem):
    """REINFORCE steers a point to the origin in six moves. Its loss is the squared distance."""

    nodes, rounds, steps, batch = 3, 150, 0, 32
    moves = torch.cat([torch.eye(3), -torch.eye(3)]) / 2

    def __init__(self):
        super().__init__()
        self.policy = mlp(3, 48, 48, 6)

    def draw(self, site, size):
        return (torch.randn(size, 3),)

    def play(self, place):
        costs, log_chances = [], []
        for _ in range(6):
            choices = self.policy(place).log_softmax(1)
            action = torch.multinomial(choices.exp(), 1)
            place = place + self.moves[action[:, 0]]
            costs.append(place.square().sum(1))
            log_chances.append(choices.gather(1, action)[:, 0])
        return torch.stack(costs), torch.stack(log_chances)

    def loss(self, place):
        costs, log_chances = self.play(place)
        changes = costs.diff(dim=0, prepend=place.square().sum(1)[None])
        return (log_chances * (changes - changes.mean())).mean()

    def score(self, place):
        return {"loss": self.play(place)[0].mean().item()}


PROBLEMS = [Clusters, ThreeRounds, Sampled, SampledBriefly, LongRun, TwoClassesEach, LocalSteps]
PROBLEMS += [RawTable, QuietHead, SharedHead, Pruned, PrunedApp, ClippedSpikes, NoisyUpdates]
PROBLEMS += [StaleStatistics, Autoencoder, Gan, Recurrent, Recommender, RecommenderApp]
PROBLEMS += [PolicyGradient, WideNoisyUpdates, WideThreeRounds, WideSampled]
