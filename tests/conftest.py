import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.support.processes import Deployment

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Many processes share few cores, where BLAS threads would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def private_state_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "default-state"))


@pytest.fixture(autouse=True)
def forget_the_tests_modules(tmp_path):
    """Several tests write a module of the same name."""
    yield
    own = str(tmp_path)
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(own):
            del sys.modules[name]


@pytest.fixture
def deployment(tmp_path):
    """Real `beer` processes. Their logs are shown if the test fails."""
    with Deployment(tmp_path) as deployed:
        yield deployed
