"""Following a page of the manual as its reader would."""

import re
import shlex
import shutil
import sys

from beer_flwr.net.ports import free_address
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

    def command(self, start):
        """The words of the one line that starts so."""
        [line] = re.findall(f"^{re.escape(start)}.*$", self.text, re.MULTILINE)
        return shlex.split(line, comments=True)

    def write_files(self, folder):
        """The samples whose first line is a comment with a file's name."""
        for block in [*self.samples("python"), *self.samples("toml")]:
            if named := re.match(r"# (\S+)\n", block):
                (folder / named[1]).write_text(block)

    def apply_diff(self, folder):
        for part in self.sample("diff").split("--- ")[1:]:
            name, _, hunks = part.partition("\n")
            text = (folder / name).read_text()
            for lines in (hunk.splitlines(keepends=True) for hunk in hunks.split("@@\n")):
                old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
                assert text.count(old) == 1
                text = text.replace(old, new)
            (folder / name).write_text(text)


def use_free_port(fleet_file):
    """And patience, so that a busy machine leaves no node out of the run or of a round."""
    text = re.sub(r"^relays = .*\n", "", fleet_file.read_text(), flags=re.MULTILINE)
    section = f'[fleet]\nrelays = ["{free_address()}"]\ngrace = 300\npace = "slowest"'
    fleet_file.write_text(text.replace("[fleet]", section))


def start_plainly(deployment, line, folder, **options):
    program, *arguments = shlex.split(line)
    known = {"beer": [*BEER, *arguments], "python": [sys.executable, *arguments]}
    return deployment.start(program, known.get(program, ["sh", "-c", line]), cwd=folder, **options)


def follow(deployment, script, folder, *, wait=True, start=start_plainly):
    """Runs each line in `folder`, and returns the processes. A line with & runs beside the next.

    With `wait`, all but the relays must then succeed.
    """
    processes, clients = [], []
    for line in script.splitlines():
        processes.append(process := start(deployment, line.removesuffix("&"), folder))
        if not line.endswith("&"):
            process.ends()
        elif not line.startswith("beer relay"):
            clients.append(process)
    for process in clients if wait else ():
        process.ends()
    return processes


def follow_readme(deployment, client, block, *, start=start_plainly):
    """In a copy of the client's folder, which it returns."""
    folder = shutil.copytree(ROOT / "clients" / client, deployment.folder / f"my {client}")
    use_free_port(folder / "fleet.toml")
    follow(deployment, Page(folder / "README.md").samples("sh")[block], folder, start=start)
    return folder
