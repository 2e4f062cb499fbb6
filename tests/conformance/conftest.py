import os
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def commands_as_installed(monkeypatch):
    """`beer` and `python` are this environment's, and they do not compile anew at each start."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
