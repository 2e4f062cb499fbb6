"""Python scripts that fork from a server that has imported torch once."""

import sys
from functools import partial

from tests.support import zygote
from tests.support.manual import start_plainly

start_forked = partial(start_plainly, modules=zygote.TORCH)


def Script(deployment, folder, *command):
    """`python SCRIPT ARGUMENTS...` in a process of its own, which ends with the deployment."""
    return deployment.start("script", [sys.executable, *command], cwd=folder, modules=zygote.TORCH)
