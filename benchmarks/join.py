"""What `join` adds to a plain PyTorch loop, in peak memory and in time. Needs Linux."""

import argparse
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

from benchmarks.fleet import deploy
from benchmarks.memory import memory_of
from benchmarks.results import Result

WIDTH, LAYERS = 3000, 8
COPY_MB = 4e-6 * LAYERS * WIDTH**2
MEMORY_STEPS, LOCAL_STEPS, ROUNDS, BATCH, PIXELS = 6, 20, 4, 32, 32
RING_COPIES = 5 + 3 * 2  # the step's state at degree 2


def train(kind: str, bundle: str | None, state: str | None, out: str | None) -> None:
    """Prints the seconds of its steps, and the process's peak in MB. `kind` may be a dtype."""
    import torch
    from torch import nn

    from beer_flwr.torch import join
    from benchmarks import networks

    torch.manual_seed(0)
    dtype = torch.bfloat16 if kind == "bfloat16" else torch.float32
    if kind != "time":
        layers = (nn.Linear(WIDTH, WIDTH, bias=False, dtype=dtype) for _ in range(LAYERS))
        model = nn.Sequential(*layers)
        optimizer, shape, steps = torch.optim.AdamW(model.parameters()), [WIDTH], MEMORY_STEPS
    else:
        model, shape, steps = networks.resnet18(), [3, PIXELS, PIXELS], LOCAL_STEPS * ROUNDS
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    torch.seed()
    fleet = bundle and join(bundle, model, optimizer, state=state, out=out)
    with fleet or nullcontext(optimizer) as optimizer:
        began = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            labels = torch.randint(10, [BATCH])
            inputs = torch.randn(BATCH, *shape) + labels.view(-1, *[1] * len(shape)) / 10
            nn.functional.cross_entropy(model(inputs.to(dtype)), labels).backward()
            optimizer.step()
        seconds = time.perf_counter() - began
    print(f"result: {seconds} {memory_of('self')['VmHWM']}")


def _figures(log: str) -> tuple[float, float]:
    seconds, peak = log.partition("result:")[2].split()[:2]
    return float(seconds), float(peak)


def plain(kind: str, count: int) -> list[tuple[float, float]]:
    """As many at once as the fleet has nodes, since they share the machine's memory bus."""
    command = [sys.executable, "-m", __name__, kind]
    loops = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(count)]
    return [_figures(loop.communicate()[0]) for loop in loops]


def joined(kind: str, settings: dict[str, object]) -> list[tuple[float, float]]:
    """The figures of each node. On the mesh, the first one aggregates."""
    with deploy({"fleet.pace": "slowest"} | settings) as fleet:
        fleet.train(sys.executable, "-m", __name__, kind)
        logs = (Path(fleet.folder, f"{name}.log") for name in fleet.fleet.names)
        return [_figures(log.read_text()) for log in logs]


def copies(kind: str, steps: int, settings: dict[str, object]) -> list[float]:
    """Each node's peak above the plain loop's, in float32 copies of the model."""
    [(_, baseline)] = plain(kind, 1)
    fleet = {"fleet.nodes": 3, "fleet.checkpoint-rounds": 2}
    fleet |= {"training.rounds": MEMORY_STEPS // steps, "training.local-steps": steps}
    return [(peak - baseline) / COPY_MB for _, peak in joined(kind, fleet | settings)]


def memory() -> list[Result]:
    results, text = [], "{:.1f} copies".format
    for kind, steps in (("float32", 1), ("float32", 2), ("bfloat16", 2)):
        # These are the defaults of a run of the usual length.
        compressor = {"training.compressor": "lowrank:70%" if steps == 1 else "lowrank:15-30%"}
        aggregator, *members = copies(kind, steps, compressor | {"fleet.aggregators": ["node-0"]})
        name = f"Peak memory of `join`, {kind}, local-steps = {steps}"
        results += [Result.within(f"{name}, a member", max(members), 4.5, text)]
        results += [Result.within(f"{name}, the aggregator", aggregator, 5.5, text)]
    on_a_ring = max(copies("float32", 1, {"fleet.topology": "ring"}))
    return [*results, Result.within("The same on a ring", on_a_ring, RING_COPIES, text)]


def wall_time() -> Result:
    settings = {"fleet.nodes": 2, "training.rounds": ROUNDS, "training.local-steps": LOCAL_STEPS}
    # What `auto` is in a run of the usual length, which has a checkpoint in few of its rounds.
    settings |= {"training.compressor": "lowrank:30%", "fleet.checkpoint-rounds": ROUNDS}
    ours, theirs = max(joined("time", settings))[0], max(plain("time", 2))[0]
    name = f"Time of `join`, ResNet-18, {LOCAL_STEPS} local steps of {BATCH}"
    figures = f"{ours:.1f} s", f"{theirs:.1f} s for the plain loop"
    return Result(name, *figures, ours / theirs, 1.1, at_most=True)


def measure() -> list[Result]:
    return [*memory(), wall_time()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for word in ("kind", "--state", "--out"):
        parser.add_argument(word)
    parser.add_argument("bundle", nargs="?")
    train(**vars(parser.parse_args()))
