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

WIDTH, LAYERS = 2000, 5
COPY_MB = 4e-6 * LAYERS * WIDTH**2
MEMORY_STEPS, LOCAL_STEPS, ROUNDS, BATCH, PIXELS = 12, 20, 4, 32, 32
RING_COPIES = 5 + 3 * 2  # the step's state at degree 2


def train(kind: str, bundle: str | None, state: str | None, out: str | None) -> None:
    """Prints the seconds of its steps, and the process's peak in MB."""
    import torch
    from torch import nn

    from beer_flwr.torch import join
    from benchmarks import networks

    torch.manual_seed(0)
    if kind == "memory":
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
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
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        seconds = time.perf_counter() - began
    print(f"result: {seconds} {memory_of('self')['VmHWM']}")


def _worst(logs: list[str]) -> tuple[float, float]:
    figures = [log.partition("result:")[2].split()[:2] for log in logs]
    return max(float(each[0]) for each in figures), max(float(each[1]) for each in figures)


def plain(kind: str, count: int) -> tuple[float, float]:
    """As many at once as the fleet has nodes, since they share the machine's memory bus."""
    command = [sys.executable, "-m", __name__, kind]
    loops = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(count)]
    return _worst([loop.communicate()[0] for loop in loops])


def joined(kind: str, settings: dict[str, object]) -> tuple[float, float]:
    with deploy({"fleet.pace": "slowest"} | settings) as fleet:
        fleet.train(sys.executable, "-m", __name__, kind)
        return _worst([Path(fleet.folder, f"{name}.log").read_text() for name in fleet.fleet.names])


def memory() -> list[Result]:
    results, baseline = [], plain("memory", 1)[1]
    for topology, allowed in (("complete", 5.5), ("ring", RING_COPIES)):
        settings = {"fleet.nodes": 3, "fleet.topology": topology, "training.rounds": MEMORY_STEPS}
        peak = joined("memory", settings | {"fleet.checkpoint-rounds": 4})[1]
        name = f"Peak memory of `join` above the plain loop, AdamW, `{topology}`"
        results.append(
            Result.within(name, (peak - baseline) / COPY_MB, allowed, "{:.1f} copies".format)
        )
    return results


def wall_time() -> Result:
    settings = {"fleet.nodes": 2, "training.rounds": ROUNDS, "training.local-steps": LOCAL_STEPS}
    # What `auto` is in a run of the usual length, which has a checkpoint in few of its rounds.
    settings |= {"training.compressor": "lowrank:30%", "fleet.checkpoint-rounds": ROUNDS}
    ours, theirs = joined("time", settings)[0], plain("time", 2)[0]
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
