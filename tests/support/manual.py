"""Following a page of the manual as its reader would."""

import re
import shlex
import sys

from tests.support.processes import BEER, ROOT


class Page:
    def __init__(self, *paths):
        self.text = "".join((ROOT / path).read_text() for path in paths)

    def samples(self, language):
        return re.findall(rf"^```{language}\n(.*?)^```", self.text, re.DOTALL | re.MULTILINE)

    def sample(self, language, containing=""):
        [block] = [block for block in self.samples(language) if containing in block]
        return block

    def arguments(self, containing):
        """Those of the one command that has these words."""
        return shlex.split(self.sample("sh", containing).replace("\\\n", ""))[1:]


def follow(deployment, script, folder, *, wait=True):
    """Runs each line in `folder`, and returns the processes. A line with & runs beside the next.

    With `wait`, all but the relays must then succeed.
    """
    processes, clients = [], []
    for line in script.splitlines():
        program, *arguments = shlex.split(line.removesuffix("&"))
        known = {"beer": [*BEER, *arguments], "python": [sys.executable, *arguments]}
        process = deployment.start(program, known.get(program, ["sh", "-c", line]), cwd=folder)
        processes.append(process)
        if not line.endswith("&"):
            assert process.wait() == 0, process.log
        elif arguments[0] != "relay":
            clients.append(process)
    for process in clients if wait else ():
        process.ends()
    return processes
