"""The command under test, as a process."""

import asyncio
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, STDOUT, Popen

import psutil

from beer_flwr.errors import ConfigError
from beer_flwr.wire.codec import printable

_STOP_SECONDS = 2
_TAIL_BYTES = 4000
_TAIL_LINES = 12


class Subject:
    """The command's process. Its state and its output go to `folder`, and outlast a restart."""

    def __init__(self, command: Sequence[str], bundle: Path, folder: Path) -> None:
        self._command = [*command, str(bundle)]
        self._log = folder / "output.log"
        self._log.touch()
        self._state = folder / "state"
        self._process: Popen[bytes] | None = None

    @property
    def started(self) -> bool:
        return self._process is not None

    @property
    def status(self) -> int | None:
        """The exit status, or None until it has exited."""
        return self._process.poll() if self._process else None

    def start(self) -> None:
        self._state.mkdir(exist_ok=True)
        with self._log.open("ab") as log:
            try:
                self._process = Popen(
                    self._command,
                    stdin=DEVNULL,
                    stdout=log,
                    stderr=STDOUT,
                    env=os.environ | {"XDG_STATE_HOME": str(self._state)},
                    start_new_session=True,  # so that a wrapper's children can be ended too
                )
            except OSError as error:
                raise ConfigError(f"cannot run {self._command[0]!r}: {error.strerror}.") from None

    def kill(self) -> None:
        """Ends the process at once, as a power cut would."""
        if self._process:
            self.signal(gently=False)
            self._process.wait()
            self._process = None

    async def stop(self) -> None:
        """Ends the process, gently at first, so that a wrapper can pass that on to a container."""
        try:
            self.signal(gently=True)
            deadline = time.monotonic() + _STOP_SECONDS
            while self.started and self.status is None and time.monotonic() < deadline:
                await asyncio.sleep(0.02)
        finally:
            self.kill()

    def last_output(self) -> list[str]:
        with self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - _TAIL_BYTES))
            lines = log.read(_TAIL_BYTES).decode(errors="replace").splitlines()
        return [printable(line) for line in lines[-_TAIL_LINES:]]

    def signal(self, *, gently: bool) -> None:
        """Asks the process and all its children to end, or kills them."""
        if not self._process:
            return
        with suppress(ProcessLookupError, PermissionError, psutil.Error):
            if os.name == "posix":
                os.killpg(self._process.pid, signal.SIGTERM if gently else signal.SIGKILL)
            else:
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
                self._process.kill()
