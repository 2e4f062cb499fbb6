"""The peak memory of a `beer simulate`, over all its processes, and its rounds a second.

    python benchmarks/relay_scale.py --set fleet.nodes=256 --set training.rounds=20

The arguments are those of `beer simulate`. Memory is the sum of the resident sets, so that
libraries count once for each process that maps them.
"""

import json
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil


def measure(out: Path, arguments: list[str]) -> dict[str, float]:
    began = time.monotonic()
    command = [sys.executable, "-m", "beer_flwr", "simulate", "--out", str(out), *arguments]
    run = psutil.Popen(command, stdout=sys.stderr)
    peak = processes = 0
    while run.poll() is None:
        with suppress(psutil.Error):
            family = [run, *run.children(recursive=True)]
            peak = max(peak, sum(process.memory_info().rss for process in family))
            processes = max(processes, len(family))
        time.sleep(0.1)
    if run.returncode:
        sys.exit(run.returncode)
    summary = json.loads((out / "summary.json").read_text())
    rounds = summary["rounds"] + summary["consensus_rounds"]
    return {
        "nodes": len(summary["nodes"]),
        "processes": processes,
        "peak_megabytes": round(peak / 1e6),
        "rounds_a_second": round(rounds / summary["seconds"], 1),
        "seconds_in_all": round(time.monotonic() - began, 1),
    }


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        print(json.dumps(measure(Path(folder), sys.argv[1:])))
