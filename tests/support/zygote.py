"""Python processes that fork from a server which has done their imports, and so start at once.

A request comes over a Unix socket, with the three standard streams. The server answers with the
child's process id, and later with its exit status.
"""

import atexit
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

BEER = (
    "beer_flwr.cli.status",
    "beer_flwr.conformance.runner",
    "beer_flwr.net.admin.pull",
    "beer_flwr.net.client.device",
    "beer_flwr.net.relay.server",
    "beer_flwr.report.page",
    "beer_flwr.simulate.compare",
    "beer_flwr.simulate.relay.engine",
    "beer_flwr.simulate.relay.hosted_node",
    "beer_flwr.simulate.vector.engine",
    "beer_flwr.tasks.conformance",
    "cryptography.hazmat.backends.openssl.backend",
    "grpc._channel",
    "matplotlib.backends.backend_svg",
    "networkx",
)
FLOWER = (*BEER, "beer_flwr.flower.task", "beer_flwr.simulate.grid.engine")
TORCH = (
    *BEER,
    "beer_flwr.torch",
    "torch._dynamo",
    "transformers.models.bert.modeling_bert",
    "peft",
)

modules = BEER  # those of the server that a process forks from, unless it asks for others
_home = None  # in a forked process, the address of the server that it came from
_Popen = subprocess.Popen


class Forked(_Popen):
    """A Popen for `python [-P] SCRIPT` or `python [-P] -m MODULE`. `seed` is for torch."""

    def __init__(self, command, *arguments, modules=None, seed=0, **options):
        self._modules, self._seed = modules, seed
        super().__init__(command, *arguments, **options)

    def _execute_child(self, command, _, __, ___, ____, cwd, env, *rest):
        pipes, new_session = rest[3:9], rest[14]
        request = {
            "command": [*map(str, command)],
            "cwd": str(Path(cwd or ".").absolute()),
            "environment": dict(env or os.environ),
            "new_session": new_session,
            "seed": self._seed,
        }
        # They are the child's end of the input pipe, and of the two output pipes.
        streams = [own if end < 0 else end for own, end in enumerate(pipes[i] for i in (0, 3, 5))]
        self._connection = socket.socket(socket.AF_UNIX)
        self._connection.connect(_home or _server(self._modules or modules)[0])
        socket.send_fds(self._connection, [b"."], streams)
        self._connection.sendall(json.dumps(request).encode() + b"\n")
        self._close_pipe_fds(*pipes)
        self.pid = _read_number(self._connection)

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            waiting = select.poll()
            waiting.register(self._connection, select.POLLIN)
            if not waiting.poll(None if timeout is None else max(0, 1000 * timeout)):
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = _read_number(self._connection, socket.MSG_PEEK)  # for any thread
        return self.returncode

    def __del__(self):
        with suppress(AttributeError):
            self._connection.close()


class ForkingOurWorkers(_Popen):
    """Stands in for Popen. It forks the processes that the package starts for its own modules."""

    def __new__(cls, args, *arguments, **options):
        if isinstance(args, list) and args[:3] == [sys.executable, "-P", "-m"]:
            return Forked(args, *arguments, **options)
        return super().__new__(cls)


@cache
def _server(modules):
    """Its address and its process, which ends when ours does."""
    address = str(Path(tempfile.mkdtemp(prefix="zygote-"), "socket"))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(128)
        command = [sys.executable, "-P", __file__, str(listener.fileno()), *modules]
        streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return address, _Popen(
            command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], **streams
        )


def _read_number(connection, flags=0):
    """If the server has gone, the child counts as killed."""
    content = connection.recv(4, flags)
    return int.from_bytes(content, signed=True) if content else -signal.SIGKILL


def _write_number(connection, number):
    with suppress(OSError):  # nobody waits for it any more
        connection.sendall(number.to_bytes(4, signed=True))


def _serve(listener):
    """Returns a request, in the child that is to carry it out."""
    connections = {}

    def report_ends(*_):
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with connections.pop(ended[0]) as connection:
                    _write_number(connection, os.waitstatus_to_exitcode(ended[1]))

    signal.signal(signal.SIGCHLD, report_ends)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        connection = listener.accept()[0]
        streams = socket.recv_fds(connection, 1, 3)[1]
        with connection.makefile() as lines:
            request = json.loads(lines.readline())
        if pid := os.fork():
            connections[pid] = connection
        else:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if request.pop("new_session"):
                os.setsid()
            _write_number(connection, os.getpid())  # only now, when signals reach its group
            for each in (listener, connection, *connections.values()):
                each.close()
        for descriptor, stream in enumerate(streams):
            if not pid:
                os.dup2(stream, descriptor)
            os.close(stream)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        if not pid:
            return request
    (address := Path(listener.getsockname())).unlink()
    address.parent.rmdir()
    os._exit(0)


def _run(command, cwd, environment, seed):
    """Does what Python does as it starts, and then runs the command."""
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True)
    import_module("numpy.random").seed()
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
        torch.multiprocessing.set_start_method("fork", force=True)  # for loaders, beside gRPC
    subprocess.Popen = ForkingOurWorkers
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.orig_argv, words = command, [word for word in command[1:2] if word != "-P"] + command[2:]
    is_module = words[0] == "-m"
    if command[1] != "-P":
        sys.path[:0] = [cwd] if is_module else [str(Path(words[0]).absolute().parent), cwd]
    sys.argv = words[is_module:]
    if is_module:
        if "." in words[1]:
            sys.modules.pop(words[1], None)  # or runpy warns that it has been imported
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], run_name="__main__")


def _exit_at_once():
    """After the other exit handlers. To free the server's modules would copy all their pages."""
    if isinstance(status, int):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


if __name__ == "__main__":
    status, listener = None, socket.socket(fileno=int(sys.argv[1]))
    _home = listener.getsockname()
    atexit.register(_exit_at_once)
    gc.disable()
    for name in sys.argv[2:]:
        with suppress(ImportError):  # a test that needs it is skipped
            import_module(name)
    gc.freeze()
    gc.enable()
    try:
        _run(**_serve(listener))
        status = 0
    except SystemExit as ending:
        status = ending.code or 0
        raise
