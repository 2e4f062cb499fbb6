import gc
import os
import re
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

# Many processes share few cores, where BLAS threads would only spin. NumPy reads these on import.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from tests.support import zygote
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


def fail_unexpected_skip(report):
    """With BEER_EXPECTED_SKIPS, a regular expression, a skip for any other reason is a failure."""
    expected = os.environ.get("BEER_EXPECTED_SKIPS")
    if expected is not None and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not (expected and re.search(expected, reason)):
            report.outcome = "failed"
            report.longrepr = f"BEER_EXPECTED_SKIPS does not allow this. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_unexpected_skip((yield))


@pytest.fixture(autouse=True)
def small_heap():
    """Hides what is there already from the garbage collector, which `join` and Flower both run."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def private_state_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "default-state"))


@pytest.fixture(autouse=True)
def forked_workers(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", zygote.ForkingOurWorkers)


@pytest.fixture(autouse=True)
def seeded_torch():
    """Or a rare initial model would fail a test of what is learned."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(autouse=True)
def forget_the_tests_modules(tmp_path):
    """Several tests write a module of the same name."""
    known = set(sys.modules)
    yield
    for name in sys.modules.keys() - known:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if str(file).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def deployment(tmp_path):
    """Real `beer` processes. Their logs are shown if the test fails."""
    with Deployment(tmp_path) as deployed:
        yield deployed
