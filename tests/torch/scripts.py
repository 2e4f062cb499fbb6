"""Running a page's commands. Python scripts fork from a server that has imported torch once."""

import multiprocessing
import os
import runpy
import shlex
import sys
from pathlib import Path

from tests.support.processes import BEER, PATIENCE, ROOT, free_address

_context = multiprocessing.get_context("forkserver")
# Those that are not installed are passed over.
_context.set_forkserver_preload(
    ["torch._dynamo", "transformers.models.bert.modeling_bert", "transformers.pipelines", __name__]
)


class Script:
    """`python SCRIPT ARGUMENTS...` in a process of its own, which ends with the deployment."""

    def __init__(self, deployment, folder, *command):
        self.log_path = deployment.folder / f"{len(deployment.processes):02}-script.log"
        self.log_path.touch()
        arguments = [*map(str, command)], folder, dict(os.environ), self.log_path
        self._process = _context.Process(target=_run, args=arguments)
        self._process.start()
        deployment.processes.append(self)

    @property
    def log(self):
        return self.log_path.read_text()

    def ends(self, status=0):
        self._process.join(2 * PATIENCE)
        assert self._process.exitcode == status, self.log
        return self.log

    def crash(self):
        self._process.kill()
        self._process.join()


def _run(command, folder, environment, log_path):
    with log_path.open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(folder)
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # DataLoader workers fork beside gRPC
    sys.argv, sys.path = command, [str(folder), *sys.path]
    runpy.run_path(command[0], run_name="__main__")


def follow(deployment, commands, folder):
    """Returns when every command but a relay has ended well."""
    background = []
    for line in commands.splitlines():
        program, *arguments = shlex.split(line.removesuffix("&"))
        if program == "python":
            process = Script(deployment, folder, *arguments)
        elif "--engine vector" in line:  # it imports torch too
            process = Script(deployment, folder, ROOT / "beer_flwr" / "__main__.py", *arguments)
        else:
            assert program == "beer"
            process = deployment.start(arguments[0], [*BEER, *arguments], cwd=folder)
        if not line.endswith("&"):
            process.ends()
        elif arguments[0] != "relay":
            background.append(process)
    for process in background:
        process.ends()


def use_free_port(fleet_file: Path):
    """And a long grace, so that a slow machine starts no run before every node is there."""
    relays = f'[fleet]\nrelays = ["{free_address()}"]\ngrace = 300'
    fleet_file.write_text(fleet_file.read_text().replace("[fleet]", relays))
