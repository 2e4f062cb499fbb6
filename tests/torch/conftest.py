import pytest

from tests.torch.support import Fleet


@pytest.fixture
def fleet(deployment):
    fleet = Fleet(deployment)
    yield fleet
    fleet.stop()
