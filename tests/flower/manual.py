"""The samples of docs/flower.md."""

import re

from tests.support.processes import ROOT

PAGE = (ROOT / "docs" / "flower.md").read_text()


def sample(language, containing=""):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
    (block,) = [block for block in blocks if containing in block]
    return block


def apply_diff(folder):
    for part in sample("diff").split("--- ")[1:]:
        name, _, hunks = part.partition("\n")
        text = (folder / name).read_text()
        for lines in (hunk.splitlines(keepends=True) for hunk in hunks.split("@@\n")):
            old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
            assert text.count(old) == 1
            text = text.replace(old, new)
        (folder / name).write_text(text)
