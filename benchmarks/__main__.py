"""Measures each line of docs/performance.md beside its baseline. Run it on an idle machine."""

import argparse
import importlib
import os
import platform

from benchmarks.results import markdown

NAMES = ["zoo", "whole_runs", "language_model", "upload", "guard", "pace", "privacy"]
NAMES += ["slow_link", "overlap", "step", "round_rate", "vector_scale", "relay", "mesh_fleet"]
NAMES += ["memory", "join", "commands", "large_model", "exchange"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}")
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"{unknown.pop()!r} is not one of {', '.join(NAMES)}")
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    rows = [["Measure", "BEER", "Baseline", "Ratio", "Target", ""]]
    for name in names:
        for result in importlib.import_module(f"benchmarks.{name}").measure():
            rows.append(result.row)
            print(f"\n{result.measure}: {result.ratio:.3g}", flush=True)
            if result.table:
                print(f"\n{markdown(result.table)}", flush=True)
    print(f"\n{markdown(rows)}")


if __name__ == "__main__":
    main()
