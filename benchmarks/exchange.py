"""A round's exchange at 82 million values: how long a device waits for it, and what overlap costs.

Two real nodes run `join`. Their local steps wait as they would for a GPU, on a fixed gradient.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from statistics import fmean, median
from unittest.mock import patch

import numpy as np

from beer_flwr.core.compressors import make_codec
from beer_flwr.core.layout import Layout, Tensor
from benchmarks.fleet import SEEDS, Settings, deploy
from benchmarks.results import Result

SHAPE, LAYERS, RANK = (768, 3072), 35, 32
STEPS, ROUNDS, BITS_A_SECOND = 10, 7, 20e6
LOSS_STEPS, LOSS_ROUNDS = 12, 25


def gradient_of_a_layer(rng: np.random.Generator) -> np.ndarray:
    """A few strong directions and some noise, as in fine-tuning."""
    left, right = (rng.standard_normal((side, RANK), np.float32) for side in SHAPE)
    strengths = 1 / np.arange(1, RANK + 1, dtype=np.float32)
    return (left * strengths) @ right.T + rng.standard_normal(SHAPE, np.float32) / 2


def waiting(bundle: str, overlap: int, seconds: float, **folders: str) -> float:
    """The idle share of the rounds between the first and the last. Their steps take `seconds`."""
    import torch

    from beer_flwr.torch import join, node_info

    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.randn(SHAPE) for _ in range(LAYERS))
    rng, began, costs = np.random.default_rng(node_info(bundle).index), [], []
    for layer in model:
        layer.grad = torch.from_numpy(gradient_of_a_layer(rng))
    sgd = torch.optim.SGD(model.parameters(), 1e-4)
    with join(bundle, model, sgd, overlap=overlap, **folders) as optimizer:
        while not optimizer.finished:
            began.append(time.monotonic())
            optimizer.step()
            # On a GPU, the passes of an ordinary step would be a part of those seconds.
            costs.append(time.monotonic() - began[-1])
            time.sleep(max(0, seconds / STEPS - median(costs)))
    return 1 - (ROUNDS - 2) * seconds / (began[-STEPS] - began[STEPS])


def learning(bundle: str, overlap: int, **folders: str) -> float:
    """The final test loss of a small transformer. Each node reads another package."""
    import torch

    from beer_flwr.torch import join, node_info
    from benchmarks.language_model import FromNothing
    from benchmarks.zoo.problem import TEST_SITE

    class Small(FromNothing):
        nodes, width = 3, 64

    node = node_info(bundle)
    torch.manual_seed(node.seed)
    model = Small()
    torch.manual_seed(node.seed + 10 * node.index)
    adam = torch.optim.AdamW(model.parameters(), 3e-3)
    with join(bundle, model, adam, overlap=overlap, **folders) as optimizer:
        while not optimizer.finished:
            optimizer.zero_grad()
            model.loss(*model.draw(node.index, model.batch)).backward()
            optimizer.step()
    return model.loss(*model.draw(TEST_SITE, 0)).item()


def worst(job: list[object], settings: Settings, **link: float) -> float:
    with deploy({"fleet.pace": "slowest"} | settings, **link) as fleet:
        fleet.train(sys.executable, "-m", __name__, *job)
        logs = [Path(fleet.folder, f"{name}.log").read_text() for name in fleet.fleet.names]
    return max(float(log.partition("result:")[2].split()[0]) for log in logs)


def idle_time(seconds: float) -> Result:
    settings = {"fleet.nodes": 2, "training.rounds": ROUNDS, "training.local-steps": STEPS}
    settings |= {"training.compressor": "lowrank:15-30%"}  # the default of a longer run
    link = {"up": BITS_A_SECOND, "down": BITS_A_SECOND}
    ours, plain = (worst([n, "--seconds", seconds], settings, **link) for n in (STEPS, 0))
    name = f"Idle time with `overlap`, {seconds:g} s of local steps"
    return Result(name, f"{ours:.0%}", f"{plain:.0%} without", ours, 0.1, at_most=True)


def loss_of(overlap: int) -> float:
    """The link is so slow that all of `overlap` is used."""
    settings = {"fleet.nodes": 3, "training.rounds": LOSS_ROUNDS}
    settings |= {"training.local-steps": LOSS_STEPS}
    runs = (settings | {"training.seed": seed} for seed in SEEDS)
    return fmean(worst([overlap], each, delay=0.1 * bool(overlap)) for each in runs)


def losses() -> list[Result]:
    plain, results = loss_of(0), []
    for overlap in (LOSS_STEPS // 4, LOSS_STEPS // 2, LOSS_STEPS):
        ours, name = loss_of(overlap), f"Loss with {overlap} of {LOSS_STEPS} steps overlapped"
        figures = f"{ours:.3f}", f"{plain:.3f} without"
        results.append(Result(name, *figures, ours / plain, 1.01, at_most=True))
    return results


def coding_by_cores() -> Result:
    layout = Layout.of(Tensor(str(number), SHAPE) for number in range(LAYERS))
    codec, rng = make_codec("lowrank:30%", layout), np.random.default_rng(0)
    update = np.concatenate([gradient_of_a_layer(rng).ravel() for _ in range(LAYERS)])
    seconds, total = [], update.copy()
    for cores in (1, os.cpu_count()):
        with patch.dict(os.environ, OMP_NUM_THREADS=str(cores)):
            began = time.perf_counter()
            codec.add_all(total, [codec.compress(update, np.array(0, np.uint64), {})], [1])
            seconds.append(time.perf_counter() - began)
    name, (one, all_) = f"Encoding and decoding on {os.cpu_count()} cores", seconds
    return Result(name, f"{all_:.1f} s", f"{one:.1f} s on one", all_ / one, 1, at_most=True)


def measure() -> list[Result]:
    return [coding_by_cores(), idle_time(2), idle_time(5), *losses()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("overlap", type=int)
    parser.add_argument("--seconds", type=float, default=argparse.SUPPRESS)
    for word in ("bundle", "--state", "--out"):
        parser.add_argument(word)
    arguments = vars(parser.parse_args())
    print("result:", (waiting if "seconds" in arguments else learning)(**arguments))
