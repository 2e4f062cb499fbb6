"""scripts/offline, which holds Ray and Flower's servers during tests."""

import subprocess
import sys

import psutil
import pytest

from tests.support.processes import eventually

REPORT = """
import os, socket
print([name for _, name in socket.if_nameindex()], os.listdir(os.environ["HOME"]))
exit(3)
"""
LEAVES_A_DAEMON = "setsid sleep 600 & echo ready; read line"


def test_a_command_has_only_loopback_and_a_home_for_ray(offline):
    result = subprocess.run([offline, sys.executable, "-c", REPORT], capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("['lo'] ['ray_bootstrap_config.yaml']\n", 3)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("caller_is_killed", [False, True])
def test_nothing_outlives_the_command_or_its_caller(offline, caller_is_killed):
    command = ["sh", "-c", '"$@"; true', "caller", offline, "sh", "-c", LEAVES_A_DAEMON]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
        assert caller.stdout.readline() == b"ready\n"
        started = psutil.Process(caller.pid).children(recursive=True)
        assert len(started) == 4  # unshare, process 1, the command and its daemon
        if caller_is_killed:
            caller.kill()
        else:
            caller.stdin.close()
        eventually(lambda: all(map(is_gone, started)), "every process to end")
