"""Python scripts that fork from a server that has imported torch once."""

import multiprocessing
import os
import runpy
import shlex
import sys

import torch

from tests.support import forked
from tests.support.manual import start_plainly
from tests.support.processes import PATIENCE, ROOT

forked.preload("torch._dynamo", "transformers.models.bert.modeling_bert", "peft", __name__)


class Script:
    """`python SCRIPT ARGUMENTS...` in a process of its own, which ends with the deployment."""

    def __init__(self, deployment, folder, *command):
        self.log_path = deployment.folder / f"{len(deployment.processes):02}-script.log"
        self.log_path.touch()
        arguments = [*map(str, command)], folder, dict(os.environ), self.log_path
        arguments += (len(deployment.processes),)  # no two are seeded alike
        self._process = forked.context.Process(target=_run, args=arguments)
        self._process.start()
        self.pid = self._process.pid
        deployment.processes.append(self)

    @property
    def log(self):
        return self.log_path.read_text()

    def ends(self, status=0):
        self._process.join(PATIENCE)
        assert self._process.exitcode == status, self.log
        return self.log

    def crash(self):
        self._process.kill()
        self._process.join()


def _run(command, folder, environment, log_path, seed):
    torch.manual_seed(seed)
    with log_path.open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(folder)
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # DataLoader workers fork beside gRPC
    sys.argv, sys.path = command, [str(folder), *sys.path]
    runpy.run_path(command[0], run_name="__main__")


def start_forked(deployment, line, folder):
    """For `follow`: a command that imports torch becomes a Script."""
    program, *arguments = shlex.split(line)
    if program == "python":
        return Script(deployment, folder, *arguments)
    if "--engine vector" in line:
        return Script(deployment, folder, ROOT / "beer_flwr" / "__main__.py", *arguments)
    return start_plainly(deployment, line, folder)
