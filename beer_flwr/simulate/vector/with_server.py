"""Baselines with a server. `C` is the compressor, and a mean is weighted like the nodes."""

import math
from abc import abstractmethod

import numpy as np

from beer_flwr.core.compressors import Codec, make_codec
from beer_flwr.core.layout import Array, Role, Vector
from beer_flwr.core.step.stages import round_seeds
from beer_flwr.simulate.vector.base import Algorithm, Setup, mean_of, require_finite
from beer_flwr.simulate.vector.sparsifiers import block_top_k, sparse_ternary

_ERROR_DECAY = 0.95


class WithServer(Algorithm):
    """An algorithm with a server, whose model is every row of `x`.

    `uploads` and `download` are the bytes of the last round. By default they are the dense model.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.codec: Codec = make_codec(setup.recipe.compressor, setup.layout)
        self.download = 4 * setup.layout.size()
        self.uploads = [self.download] * len(self.x)
        self._hints: list[dict[str, Array]] = [{} for _ in self.x]

    @abstractmethod
    def update(self, lr: float) -> Vector:
        """What the server takes from `x`."""

    def step(self, lr: float) -> None:
        update, buffers = self.update(lr), self.setup.model.buffers
        if self.recipe.own_optimizer and self.weights.any():
            self.descend_all(self.x[0], update / lr, self.recipe.lr_factor(self.round + 1))
            self.x[1:] = self.x[0]
        else:
            self.x -= update * self.weights.any()
        buffers[:] = self.mean(buffers)
        self.setup.traffic.count_served(self.round + 1, self.weights, self.uploads, self.download)

    def mean(self, z: Vector) -> Vector:
        return mean_of(z, self.weights)

    def compress(self, z: Vector) -> Vector:
        """What the server decodes of each node's row. It also sets `uploads`."""
        seeds, decoded = round_seeds(self.setup.seeds, self.round + 1), np.zeros_like(z)
        for index, values in enumerate(require_finite(z)):
            self.codec.observe(self.x[index], values, self._hints[index])
            payload = self.codec.compress(values, seeds[index, ...], self._hints[index])
            self.codec.add_all(decoded[index], [payload], [1.0])
            self.uploads[index] = payload.size
        return decoded


class DirectCompression(WithServer):
    """x -= lr * mean C(grad)"""

    def update(self, lr: float) -> Vector:
        return lr * self.mean(self.compress(self.direction()))


class ErrorFeedback(WithServer):
    """c = C(e + lr * grad);  e += lr * grad - c;  x -= mean c"""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.e = np.zeros_like(self.x)

    def update(self, lr: float) -> Vector:
        self.e += lr * self.direction()
        c = self.compress(self.e)
        self.e -= c
        return self.mean(c)


class Stc(ErrorFeedback):
    """Error feedback with sparse ternary compression.

    The server passes the uploads on while they are shorter than the model. The method's authors
    compress their mean again, which saves download and costs rounds.
    """

    def sparsify(self, values: Vector) -> tuple[Vector, int]:
        return sparse_ternary(values, self.setup.fleet.file.training.stc_share)

    def compress(self, z: Vector) -> Vector:
        decoded = np.empty_like(z)
        for index, values in enumerate(require_finite(z)):
            decoded[index], self.uploads[index] = self.sparsify(values)
        self.download = min(round((len(z) - 1) * np.mean(self.uploads)), z[0].nbytes)
        return decoded


class SparseLoCo(Stc):
    """e = 0.95 e + lr * grad;  c = C(e);  e -= c;  x -= mean c, over the nodes that sent the value

    `C` keeps the largest values of each block, in 2 bits each. Uploads travel as under `stc`.
    """

    def sparsify(self, values: Vector) -> tuple[Vector, int]:
        setup = self.setup
        return block_top_k(values, setup.layout, setup.fleet.file.training.sparseloco_share)

    def update(self, lr: float) -> Vector:
        self.e = _ERROR_DECAY * self.e + lr * self.direction()
        c = self.compress(self.e)
        self.e -= c
        senders = self.mean((c != 0).astype(np.float32))
        return (self.mean(c) / np.where(senders, senders, 1)).astype(np.float32)


class PowerSgd(ErrorFeedback):
    """For each matrix:  e += lr * grad;  P = orthonormal(mean e Q);  Q = mean e' P

    Then:  x -= P Q';  e -= P P' e.  Vectors, and matrices that it would not shorten, travel whole.
    (Vogels, Karimireddy and Jaggi, 2019.) All values are float32, and a round has two exchanges.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.q: dict[str, Vector] = {}
        rank = setup.fleet.file.training.powersgd_rank
        rng = np.random.default_rng(setup.recipe.seed)
        for tensor in setup.layout.select(Role.TRAINED):
            rows, columns = (tensor.shape or [1])[0], math.prod(tensor.shape[1:])
            if (saved := tensor.size - rank * (rows + columns)) > 0:
                self.q[tensor.name] = rng.standard_normal((columns, rank), np.float32)
                self.download -= 4 * saved
        self.uploads = [self.download] * len(self.x)

    def update(self, lr: float) -> Vector:
        self.e += lr * self.direction()
        update, layout = self.mean(require_finite(self.e)), self.setup.layout
        means = layout.views(update)
        for name, errors in layout.views(self.e).items():
            if name not in self.q:
                errors[...] = 0
                continue
            mean = means[name].reshape(-1, len(self.q[name]))
            p = np.linalg.qr(mean @ self.q[name])[0]
            q = mean.T @ p
            self.q[name] = np.where(q.any(axis=0), q, self.q[name])  # zeros would stay for ever
            mean[...] = p @ q.T
            errors -= (p @ (p.T @ errors.reshape(-1, *mean.shape))).reshape(errors.shape)
        return update


class Ef21(WithServer):
    """g += C(grad - g);  x -= lr * mean g"""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.g = np.zeros_like(self.x)

    def update(self, lr: float) -> Vector:
        self.g += self.compress(self.direction() - self.g)
        return lr * self.mean(self.g)


class FedAvg(WithServer):
    """The mean model after the local steps:  x -= lr * mean(the gradients summed along them)"""

    def update(self, lr: float) -> Vector:
        return lr * self.mean(self.direction())
