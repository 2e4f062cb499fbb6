"""What FedAvg would have moved in a run's rounds."""

from beer_flwr.report.history import History


def fedavg_so_far(history: History) -> float:
    """The mean that a node would have sent, and received, by the last round on record."""
    return history.fedavg_bytes(history.steps[-1])
