"""Processes that fork from a server which has imported the slow libraries once."""

import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import active_count

context = multiprocessing.get_context("forkserver")
_preloaded, _spawn = [__name__], subprocess.run


def preload(*modules):
    """Call it while the tests are collected. Modules that are not installed are passed over."""
    _preloaded.extend(modules)
    context.set_forkserver_preload(_preloaded)


def run(command, **options):
    """As `subprocess.run`, but `python -m beer_flwr...` is forked, and so is any that it runs."""
    words = [*map(str, command)]
    ours = words[words.index("-m") + 1 :] if words[0] == sys.executable and "-m" in words else []
    if not (ours and ours[0].startswith("beer_flwr")):
        return _spawn(command, **options)
    with TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("in", "out", "err")]
        streams[0].write_bytes(options.get("input", b""))
        place = options.get("cwd") or Path.cwd(), dict(options.get("env", os.environ))
        process = _starter().Process(target=_run_module, args=(ours, streams, *place))
        process.start()
        try:
            process.join(options.get("timeout"))
        finally:
            process.kill()
        out, err = (stream.read_text() for stream in streams[1:])
    if not options.get("capture_output"):
        print(out, err)
    return subprocess.CompletedProcess(command, process.exitcode, out, err)


def _starter():
    """A forked command forks itself where that is safe. A server of its own would import anew."""
    is_forked = multiprocessing.parent_process()
    return multiprocessing.get_context("fork") if is_forked and active_count() == 1 else context


def _run_module(arguments, streams, cwd, environment):
    sys.stdin = streams[0].open()
    for descriptor in (1, 2):
        os.dup2(os.open(streams[descriptor], os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.update(environment)
    sys.argv, subprocess.run = arguments, run
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
