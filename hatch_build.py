"""Compiles the kernels when the package is built. Without a C compiler it stays pure Python."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES, LIBRARY = "beer_flwr/core", "beer_flwr/core/libkernels.so"
FLAGS = ["-O3", "-ffp-contract=off", "-shared", "-fPIC"]


class Kernels(BuildHookInterface):
    def initialize(self, version, build_data):
        compiler = shlex.split(os.environ.get("CC", "cc"))
        Path(self.root, LIBRARY).unlink(missing_ok=True)
        sources = sorted(Path(self.root, SOURCES).rglob("*.c"))
        command = [*compiler, *FLAGS, *sources, "-o", LIBRARY, "-lm"]
        try:
            subprocess.run(command, cwd=self.root, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"No compiled kernels, so NumPy does their work: {error}")
            return
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["tag"] = f"py3-none-{platform}"  # a plain library, which any Python can load
        build_data["pure_python"] = False
        build_data["artifacts"].append(LIBRARY)
