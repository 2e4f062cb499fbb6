"""Starts a subject by forking a process that has done the imports, which cost most of a case."""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        __name__,
        "beer_flwr.cli",
        "beer_flwr.net.client.device",
        "beer_flwr.net.relay.server",
        "beer_flwr.tasks.conformance",
    ]
)


def _become(words, output, state, ready):
    os.setsid()
    ready.close()
    os.environ["XDG_STATE_HOME"] = state
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), stream.fileno())
    sys.argv = words
    if words[0] == "beer":
        runpy.run_module("beer_flwr", run_name="__main__")
    else:
        sys.path.insert(0, str(Path(words[0]).parent))
        runpy.run_path(words[0], run_name="__main__")


def fork(words, *, stdout, env, **_):
    """Stands in for `subprocess.Popen`. The command is `beer` or the path of a Python script."""
    waiting, ready = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(
        target=_become, args=(words, stdout.name, env["XDG_STATE_HOME"], ready)
    )
    process.start()
    ready.close()
    waiting.poll(None)  # It has its own process group now, so signals reach it.
    return SimpleNamespace(pid=process.pid, poll=lambda: process.exitcode, wait=process.join)
