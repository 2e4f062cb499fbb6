"""The samples of docs/simulation.md and docs/run-folder.md."""

import re
import shlex

from tests.support.processes import ROOT

PAGES = "".join((ROOT / "docs" / name).read_text() for name in ("simulation.md", "run-folder.md"))


def sample(language, containing=""):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", PAGES, re.DOTALL | re.MULTILINE)
    (block,) = [block for block in blocks if containing in block]
    return block


def arguments(containing):
    """Those of the one command that has these words."""
    return shlex.split(sample("sh", containing).replace("\\\n", ""))[1:]
