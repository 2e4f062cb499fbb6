"""What we use of Flower beyond its public API."""

import re
import subprocess
import sys

from tests.support.processes import ROOT

PUBLIC = {"app", "clientapp", "common", "server", "serverapp"}
PUBLIC |= {"server.workflow", "serverapp.strategy"}


def test_one_file_imports_flowers_internals():
    for path in (ROOT / "beer_flwr").rglob("*.py"):
        imported = re.findall(r"^ *(?:from|import) flwr\.([\w.]+)", path.read_text(), re.MULTILINE)
        assert path.name == "internals.py" or set(imported) <= PUBLIC, path


def test_a_release_that_moves_one_is_named_with_the_fix():
    move = "import flwr.supercore.object_ref as module; del module.load_app"
    code = f"import flwr.server, flwr.clientapp; {move}; import beer_flwr.flower"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    last_line = error.stderr.splitlines()[-1]
    assert re.search(r"does not work with flwr \d.*load_app.*pip install", last_line)


def test_no_class_of_flowers_is_patched():
    sources = "".join(path.read_text() for path in (ROOT / "beer_flwr" / "flower").rglob("*.py"))
    assert not re.search(r"unittest\.mock|setattr\(|__class__ =|import ast|getsource", sources)
