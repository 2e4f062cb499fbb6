import logging
import os

import pytest

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"


@pytest.fixture(autouse=True)
def quiet_flower(caplog):
    caplog.set_level(logging.WARNING, "flwr")
