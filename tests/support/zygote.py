"""`beer` commands that fork from a server which has done their imports, and so start at once.

The server imports no more than a device or a relay does. It reads one request a line: a command to
start, or the id of a process whose exit status is wanted.
"""

import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from functools import cache
from importlib import import_module
from pathlib import Path

COMMANDS = ("relay", "client", "status", "pull", "apply", "stop", "promote")

_MODULES = ("cli.status", "net.admin.pull", "net.client.device", "net.relay.server")
_ASKING = threading.Lock()


class Forked:
    """The part of Popen that the tests use. `command` begins with `python -m beer_flwr`."""

    def __init__(self, command, stdout, stderr, cwd=None):
        self._server, self.returncode = _server(os.environ.get("PYTHONPATH")), None
        streams = [os.devnull, str(stdout), str(stderr)]
        self.pid = self._ask([command, streams, str(Path(cwd or ".").absolute()), {**os.environ}])

    def poll(self):
        if self.returncode is None:
            self.returncode = self._ask(self.pid)
        return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:  # Until it is polled, no other process can get its id.
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _ask(self, request):
        with _ASKING:
            print(json.dumps(request), file=self._server.stdin, flush=True)
            return json.loads(self._server.stdout.readline())


@cache
def _server(python_path):
    """One for each PYTHONPATH, which Python reads only as it starts. It ends with our pipe."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([sys.executable, "-P", __file__], text=True, **pipes)


def _serve():
    """Returns a command and its setting, in the child that is to run it."""
    for module in _MODULES:
        import_module(f"beer_flwr.{module}")
    gc.freeze()
    for request in map(json.loads, sys.stdin):
        if isinstance(request, int):
            ended, status = os.waitpid(request, os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        elif not (answer := os.fork()):
            return request
        print(json.dumps(answer), flush=True)
    sys.exit()


def _run(command, streams, cwd, environment):
    for descriptor, path in enumerate(streams):
        opened = os.open(path, os.O_RDWR | os.O_APPEND)
        os.dup2(opened, descriptor)
        os.close(opened)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    import_module("numpy.random").seed()
    sys.orig_argv, sys.argv, sys.path = command, command[2:], [cwd, *sys.path]
    runpy.run_module(command[2], run_name="__main__")


if __name__ == "__main__":
    _run(*_serve())
