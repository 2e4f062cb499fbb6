"""What a problem of the zoo is, and the two ways in which a fleet trains one."""

from itertools import count, pairwise

import numpy as np
import torch
from torch import nn

from beer_flwr.torch import TorchTask

TEST_SITE = 99


def fixed(seed: int, *shape: int) -> torch.Tensor:
    """Normal values that are the same on every node and in every run."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def mlp(*widths: int) -> nn.Sequential:
    layers = [each for n, m in pairwise(widths) for each in (nn.Linear(n, m), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Problem(nn.Module):
    """A model, its data and its loss. `draw` takes its random numbers from torch's generator."""

    nodes = 4
    rounds = 20
    batch = 32
    test_batch = 8000
    steps = 20  # of a new optimizer in each round, as in a Flower app. With 0, a loop as in `join`
    sampled = 1.0  # the share of the nodes that train in a round
    is_noisy = False
    local_steps = 1  # of a loop

    def draw(self, site: int, size: int) -> tuple[torch.Tensor, ...]:
        raise NotImplementedError

    def loss(self, *batch: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def score(self, *batch: torch.Tensor) -> dict[str, float]:
        """An accuracy, a loss or several of them. Each must match the uncompressed run's."""
        return {"loss": self.loss(*batch).item()}

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.003, fused=True)

    def after_backward(self) -> None:
        """Where a loop masks or clips its gradients."""

    def fit(self, site: int) -> float | None:
        """One round's local training, in place. Returns its last loss, if it has one."""
        optimizer = self.optimizer()
        for _ in range(self.steps):
            optimizer.zero_grad()
            loss = self(site)
            loss.backward()
            self.after_backward()
            optimizer.step()
        return loss.item()

    def forward(self, site: int) -> torch.Tensor:
        return self.loss(*self.draw(site, self.batch))

    def test(self) -> dict[str, float]:
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)
            return self.score(*self.draw(TEST_SITE, self.test_batch))


class Loop(TorchTask):
    """One gradient a round, for the problem's own optimizer."""

    shared_evaluation = True

    def __init__(self, problem: Problem, site: int) -> None:
        batches = (site for _ in count())
        super().__init__(problem, batches, lambda loss, _: loss, optimizer=problem.optimizer())

    def gradient(self, parameters):
        loss, gradients = super().gradient(parameters)
        if type(self.model).after_backward is not Problem.after_backward:
            for name, weights in self.model.named_parameters():
                weights.grad = torch.from_numpy(gradients[name])
            self.model.after_backward()
            self.model.zero_grad()
        return loss, gradients

    def evaluate(self, parameters):
        self.load(parameters)
        return self.model.test()


class App:
    """A whole local training in each round. As in a Keras app, no tensor is known by its role."""

    lr = 1.0
    is_app = True
    shared_evaluation = True

    def __init__(self, problem: Problem, site: int, seed: int) -> None:
        self._problem, self._site, self._seed = problem, site, seed
        state = problem.state_dict().values()
        self._arrays = {str(i): t.numpy() for i, t in enumerate(state) if t.is_floating_point()}
        self.is_sampled, self.is_noisy = problem.sampled < 1, problem.is_noisy
        self.num_examples = 1

    def initial_parameters(self):
        return {key: array.copy() for key, array in self._arrays.items()}

    def begin_round(self, number):
        problem = self._problem
        order = np.random.default_rng([self._seed, number]).permutation(problem.nodes)
        self.num_examples = int(self._site in order[: round(problem.sampled * problem.nodes)])

    def gradient(self, parameters):
        if not self.num_examples:
            return None
        loss = self._loaded(parameters).train().fit(self._site)
        return loss, {key: parameters[key] - array for key, array in self._arrays.items()}

    def evaluate(self, parameters):
        return self._loaded(parameters).eval().test()

    def _loaded(self, parameters):
        for key, array in parameters.items():
            self._arrays[key][...] = array
        return self._problem


def make_task(kind: type[Problem], node) -> Loop | App:
    with torch.random.fork_rng():
        torch.manual_seed(node.seed)
        problem = kind()
    return App(problem, node.index, node.seed) if kind.steps else Loop(problem, node.index)
