"""A network in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from benchmarks.flower_apps.common import own_data, reply, seed_of, serving, test_set

client = ClientApp()


def initial(seed):
    first, second = jax.random.split(jax.random.key(seed))
    layers = [jax.random.normal(first, (196, 96)) / 10, jnp.zeros(96)]
    layers += [jax.random.normal(second, (96, 10)) / 10, jnp.zeros(10)]
    return ArrayRecord([np.asarray(each) for each in layers])


def logits(layers, images):
    return jax.nn.relu(images @ layers[0] + layers[1]) @ layers[2] + layers[3]


@jax.jit
def step(layers, images, labels):
    def loss(layers):
        return -jax.nn.log_softmax(logits(layers, images))[jnp.arange(len(labels)), labels].mean()

    return [
        each - 0.1 * gradient for each, gradient in zip(layers, jax.grad(loss)(layers), strict=True)
    ]


@client.train()
def train(message, context):
    layers, (images, labels) = message.content["arrays"].to_numpy_ndarrays(), own_data(context)
    for batch in np.random.default_rng(seed_of(message, context)).integers(
        len(labels), size=(40, 32)
    ):
        layers = step(layers, images[batch], labels[batch])
    return reply(message, len(labels), ArrayRecord([np.asarray(each) for each in layers]))


def accuracy(arrays):
    images, labels = test_set()
    return float(np.mean(logits(arrays.to_numpy_ndarrays(), images).argmax(1) == labels))


server = serving(lambda: FedAvg(fraction_evaluate=0), initial, accuracy)
