"""What we use of Flower beyond its public API."""

import re
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

PUBLIC = {"app", "clientapp", "common", "server", "serverapp"}
PUBLIC |= {"server.client_proxy", "serverapp.strategy"}


def test_one_file_imports_flowers_internals():
    for path in (ROOT / "beer_flwr").rglob("*.py"):
        imported = re.findall(r"^ *(?:from|import) flwr\.([\w.]+)", path.read_text(), re.MULTILINE)
        assert path.name == "internals.py" or set(imported) <= PUBLIC, path


@pytest.mark.parametrize(
    "move",
    [
        "import flwr.supercore.object_ref as module; del module.load_app",
        "import flwr.serverapp.server_app as module; del module.start_grid",
    ],
)
def test_a_release_that_moves_one_is_named_with_the_fix(move):
    code = f"import flwr.server, flwr.clientapp; {move}; import beer_flwr.flower"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    last_line = error.stderr.splitlines()[-1]
    assert re.search(r"does not work with flwr \d.*(load_app|start_grid).*pip install", last_line)
