"""How many processes the relay engine spreads a fleet over, and whether they fit in memory."""

from dataclasses import dataclass

from beer_flwr.core.step.settings import MESH
from beer_flwr.core.threads import usable_cores
from beer_flwr.fleet.config import Fleet
from beer_flwr.simulate.memory import available_memory, require_memory

OWN_PROCESS_NODES = 16

# Measured with benchmarks/relay_scale.py, and rounded up.
_PROCESS_BYTES = 120_000_000  # Python, NumPy and gRPC
_CONNECTION_BYTES = 700_000  # a node's thread and keys, and both ends of its TLS stream
_LINK_BYTES = 20_000
_COMPRESSED_MESSAGE = 0.15  # of a vector


@dataclass(frozen=True)
class Footprint:
    """The size of a node's model, and the memory that its worker was measured to take."""

    parameters: int = 0
    buffers: int = 0
    evaluates: bool = False
    process: int = _PROCESS_BYTES  # a worker that has made one task
    task: int = 0  # what a second task adds to it


class Placement:
    """Chooses the number of workers, and refuses a fleet that would not fit in memory."""

    def __init__(self, fleet: Fleet, asked: int | None) -> None:
        self._fleet, self._nodes = fleet, len(fleet.names)
        self._is_mesh = fleet.training.algorithm == MESH
        self._available = available_memory()
        cores = usable_cores()
        self._fewest = self._most = min(self._nodes, asked or cores)
        if not asked and not fleet.task.built_in and self._nodes <= OWN_PROCESS_NODES:
            self._most = self._nodes
        self.threads = max(1, cores // self._most)
        self.at_once = min(self._fewest, cores)  # these start before anything is measured
        self.require_room(self._fewest, Footprint())

    def processes(self, footprint: Footprint) -> int:
        """A process for each node if that takes at most half the memory, and else the fewest."""
        roomy = self.estimate(self._most, footprint) <= self._available / 2
        return self._most if roomy else self._fewest

    def require_room(self, processes: int, footprint: Footprint) -> None:
        model = f" with {footprint.parameters:,} parameters" if footprint.parameters else ""
        links = "" if self._is_mesh else f" and {len(self._fleet.topology.edges):,} links"
        require_memory(
            self.estimate(processes, footprint),
            f"{self._nodes:,} nodes{model}{links}",
            "Use fewer nodes or links, or --engine vector, which needs less.",
            available=self._available,
        )

    def estimate(self, processes: int, footprint: Footprint) -> int:
        """The peak over all processes, in bytes."""
        fleet, training = self._fleet, self._fleet.training
        tracking = training.algorithm in ("beer", "gt")
        dense = training.algorithm in ("gt", "dsgd") or training.compressor == "none"
        message = (1 + tracking) * (1 if dense else _COMPRESSED_MESSAGE)
        if self._is_mesh:
            # A member holds x, G, g, e, a gradient, a step's vectors and a long vector's units.
            # Its update and the round's sum are each on their way, sealed and opened.
            ends, vectors = 2 * self._nodes, self._nodes * (16 + 6 * message)
        else:
            # A node holds m, h, a gradient and g. A link's end holds h, and g and a flow. A step
            # needs a few more for a moment, and two messages wait at either end of every link.
            ends = 2 * len(fleet.topology.edges)
            vectors = self._nodes * (6 + tracking + 2 * message)
            vectors += ends * (1 + 2 * tracking + 2 * message)
        floats = vectors * footprint.parameters + 3 * (self._nodes + ends) * footprint.buffers
        return round(
            4 * floats
            + processes * footprint.process
            + (self._nodes - processes) * footprint.task
            + (1 + len(fleet.file.fleet.relays)) * _PROCESS_BYTES
            + self._nodes * _CONNECTION_BYTES
            + ends * _LINK_BYTES
        )
