import importlib

import pytest

from tests.support.processes import ROOT


@pytest.fixture
def paper(monkeypatch):
    """Imports a module of paper/, as a script in that folder would."""
    monkeypatch.syspath_prepend(ROOT / "paper")
    return importlib.import_module
