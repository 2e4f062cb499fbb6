"""Apps that fit their model by a formula or a solver, as scikit-learn's estimators do."""

import torch
from torch.nn.functional import cross_entropy, one_hot

from benchmarks.zoo.networks import accuracy
from benchmarks.zoo.problem import TEST_SITE, Problem, fixed

COLUMNS, CLASSES = 300, 10
CENTRES = 0.2 * fixed(11, CLASSES, COLUMNS)
UNITS = 10 ** (2 * torch.erf(fixed(12, COLUMNS)))


class Fit(Problem):
    """A table whose columns are in their own units. Each site's instruments are a little off."""

    rounds, batch, test_batch = 10, 600, 4000

    def __init__(self, **tensors):
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def draw(self, site, size):
        seed, labels = 200 + site, torch.arange(size) % CLASSES
        offset = 0 if site == TEST_SITE else 0.3 * fixed(seed + 100, COLUMNS)
        return (CENTRES[labels] + offset + fixed(seed, size, COLUMNS)) * UNITS, labels

    def fit(self, site):
        self.solve(*self.draw(site, self.batch))
        return


class NaiveBayes(Fit):
    def __init__(self):
        super().__init__(mean=torch.zeros(CLASSES, COLUMNS), variance=torch.ones(CLASSES, COLUMNS))

    def solve(self, x, labels):
        by_class = x.unflatten(0, (-1, CLASSES))
        self.mean[:], self.variance[:] = by_class.mean(0), by_class.var(0)

    def score(self, x, labels):
        costs = ((x[:, None] - self.mean).square() / self.variance + self.variance.log()).sum(2)
        return accuracy(-costs, labels) | {"valid": (self.variance > 0).all().float().item()}


class Ridge(Fit):
    rounds = 5

    def __init__(self):
        super().__init__(weights=torch.zeros(COLUMNS, CLASSES))

    def solve(self, x, labels):
        scales = x.std(0)
        scaled, targets = x / scales, one_hot(labels) - 1 / CLASSES
        gram = scaled.T @ scaled + 300 * torch.eye(COLUMNS)
        self.weights[:] = torch.linalg.solve(gram, scaled.T @ targets) / scales[:, None]

    def score(self, x, labels):
        return accuracy(x @ self.weights, labels)


class Logistic(Fit):
    """The solver starts from the fleet's model, and scales each column's step by its variance."""

    rounds = 20

    def __init__(self):
        super().__init__(weights=torch.zeros(CLASSES, COLUMNS), bias=torch.zeros(CLASSES))

    def solve(self, x, labels):
        for _ in range(10):
            errors = (x @ self.weights.T + self.bias).softmax(1) - one_hot(labels)
            self.weights -= 0.5 * errors.T @ x / len(x) / x.var(0) + 0.02 * self.weights
            self.bias -= 0.5 * errors.mean(0)

    def score(self, x, labels):
        logits = x @ self.weights.T + self.bias
        return accuracy(logits, labels) | {"loss": cross_entropy(logits, labels).item()}


class KMeans(Fit):
    """One of Lloyd's steps in each round."""

    def __init__(self):
        super().__init__(centres=0.1 * torch.randn(CLASSES, COLUMNS))

    def draw(self, site, size):
        x, labels = super().draw(site, size)
        return (x / UNITS + 4 * CENTRES[labels],)

    def solve(self, x):
        members = one_hot(torch.cdist(x, self.centres).argmin(1), CLASSES).float()
        self.centres[:] = (members.T @ x + self.centres) / (members.sum(0)[:, None] + 1)

    def score(self, x):
        return {"loss": torch.cdist(x, self.centres).amin(1).square().mean().item()}


class Prototypes(Fit):
    """The means of 300 classes. Unlike a network's updates, these have no low rank to exploit."""

    rounds, batch, test_batch = 20, 900, 6000
    truth = 0.33 * fixed(13, 300, COLUMNS)

    def __init__(self):
        super().__init__(means=torch.zeros_like(self.truth))

    def draw(self, site, size):
        labels = torch.arange(size) % len(self.truth)
        return self.truth[labels] + fixed(200 + site, size, COLUMNS), labels

    def solve(self, x, labels):
        self.means[:] = x.unflatten(0, (-1, len(self.truth))).mean(0)

    def score(self, x, labels):
        return accuracy(-torch.cdist(x, self.means), labels)


PROBLEMS = [NaiveBayes, Ridge, Logistic, KMeans, Prototypes]
