"""SplitMix64, the protocol's random generator: a few lines in any language, the same everywhere."""

import numpy as np
from numpy.typing import NDArray

Seeds = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def outputs(seeds: Seeds, count: int, skip: int = 0) -> Seeds:
    """Outputs `skip` to `skip + count - 1` of each seed's generator, along a new last axis."""
    z: Seeds = seeds[..., None] + np.arange(skip + 1, skip + count + 1, dtype=np.uint64) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    return z


def uniform(seeds: Seeds, count: int, skip: int = 0) -> NDArray[np.float64]:
    bits = (outputs(seeds, count, skip) >> np.uint64(11)).view(np.int64)
    return np.multiply(bits, 2.0**-53, dtype=np.float64)


def node_seed(run_seed: int, index: int) -> Seeds:
    """The seed, as a 0-d array, from which a node's compressors draw."""
    return outputs(np.array(run_seed, np.uint64), 1, skip=index)[..., 0]
