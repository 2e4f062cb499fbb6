"""Running `beer` with one of its functions replaced by a faulty one."""

import sys

from beer_flwr.cli import main


class Faults:
    def __init__(self):
        self.faults = {}

    def __call__(self, owner, name):
        """The decorated fault stands in for this attribute, and is handed the right one first."""

        def register(fault):
            right = getattr(owner, name)
            self.faults[fault.__name__] = owner, name, lambda *a, **k: fault(right, *a, **k)

        return register

    def run(self, command):
        """The first argument names the fault, and the others are the command's."""
        setattr(*self.faults[sys.argv[1]])
        sys.argv[1] = command
        main()
