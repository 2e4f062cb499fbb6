"""Splitting a labelled data set over the nodes of a fleet."""

import math
from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike

from beer_flwr.core.layout import Array
from beer_flwr.errors import ConfigError, suggestion
from beer_flwr.tasks.task import NodeInfo
from beer_flwr.text import are, counted


def partition(labels: ArrayLike, node: NodeInfo, scheme: str = "by-label") -> Array:
    """The indices of this node's examples. Over all nodes, each example is taken exactly once.

    `scheme` is "iid", "by-label" or "dirichlet:ALPHA". No node is left empty.
    """
    labels = np.asarray(labels)
    if len(labels) < node.count:
        examples = f"{counted(len(labels), 'example')} {are(len(labels))}"
        raise ConfigError(f"{examples} too few for {counted(node.count, 'node')}.")
    kind, _, argument = str(scheme).strip().lower().replace("_", "-").partition(":")
    rng = np.random.default_rng(node.seed)
    if kind == "iid":
        order = rng.permutation(len(labels))
    elif kind in ("by-label", "label"):
        order = np.argsort(labels, kind="stable")
    elif kind == "dirichlet":
        owners = _dirichlet_owners(labels, node.count, _concentration(argument), rng)
        return np.flatnonzero(owners == node.index)
    else:
        known = ["iid", "by-label", "dirichlet:0.3"]
        raise ConfigError(f"{scheme!r} is not a partition. {suggestion(kind, known)}")
    size, larger = divmod(len(order), node.count)
    start = node.index * size + min(node.index, larger)
    # A copy: with a view, every node would keep the whole order in memory.
    return order[start : start + size + (node.index < larger)].copy()


def _concentration(argument: str) -> float:
    with suppress(ValueError):
        if 0 < float(argument) < math.inf:
            return float(argument)
    raise ConfigError(
        f"'dirichlet' needs a number above 0, as in 'dirichlet:0.3', not {argument!r}."
    )


def _dirichlet_owners(labels: Array, nodes: int, alpha: float, rng: np.random.Generator) -> Array:
    owners = np.empty(len(labels), np.intp)
    for label in np.unique(labels):
        examples = rng.permutation(np.flatnonzero(labels == label))
        bounds = np.cumsum(rng.dirichlet(np.full(nodes, alpha)))[:-1] * len(examples)
        owners[examples] = np.searchsorted(bounds, np.arange(len(examples)) + 0.5)
    sizes = np.bincount(owners, minlength=nodes)
    for empty in np.flatnonzero(sizes == 0):
        richest = sizes.argmax()
        owners[np.argmax(owners == richest)] = empty
        sizes[richest] -= 1
    return owners
