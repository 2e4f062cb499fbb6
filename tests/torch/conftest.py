import pytest


def pytest_pycollect_makemodule():
    pytest.importorskip("torch")  # skips this whole folder


@pytest.fixture
def fleet(deployment):
    from tests.torch.support import Fleet

    fleet = Fleet(deployment)
    yield fleet
    fleet.stop()
