"""Collecting the nodes' models into a folder."""

from collections.abc import Callable, Sequence

import numpy as np
from safetensors.numpy import load_file

from beer_flwr.core.kernels import is_finite
from beer_flwr.errors import ConfigError, suggestion
from beer_flwr.net.admin import Admin, UnreachableError
from beer_flwr.report.averages import mean_model
from beer_flwr.report.run_folder import RunFolder
from beer_flwr.wire import beer_pb2 as pb


async def pull_models(
    admin: Admin, folder: RunFolder, names: Sequence[str], say: Callable[[str], None]
) -> None:
    """Those of `names`, or of every node that holds the fleet's model. Then their mean."""
    status = await admin.status()
    nodes = {node.name: node for node in status.nodes}
    for name in set(names) - nodes.keys():
        raise ConfigError(f"there is no node {name!r}. {suggestion(name, nodes)}")
    pulled: list[str] = []
    shapes = None
    for name in dict.fromkeys(names or [n.name for n in status.nodes if _is_current(n, status)]):
        try:
            round_, tensors = await admin.pull(nodes[name], status)
            # A mask holds infinities, but then it does on every node.
            own = {key: (array.shape, is_finite(array)) for key, array in tensors.items()}
            if own != (shapes or own) or any(np.isnan(array).any() for array in tensors.values()):
                raise UnreachableError("its tensors differ from the others', or are not finite.")
        except UnreachableError as error:
            if names:
                raise
            say(f"{name}: left out: {error}")
            continue
        shapes = own
        folder.write_model(tensors, name)
        pulled.append(name)
        say(f"{name}: round {round_}")
    if not pulled:
        raise UnreachableError(
            "no connected node holds the fleet's model, and relays keep none. "
            + (
                "The run has ended: start a device again with `beer client --stay`."
                if status.ended
                else "`beer status` shows what the fleet is waiting for."
            )
        )
    mean, disagreement = mean_model(load_file(folder.model_path(name)) for name in pulled)
    folder.write_model(mean)
    say(f"The mean of {len(pulled)} is {folder.model_path()} (disagreement {disagreement:.1e}).")


def _is_current(node: pb.NodeStatus, status: pb.StatusResponse) -> bool:
    final = node.report.round >= status.recipe.rounds + status.recipe.closes
    return bool(node.relay) and (final if status.ended else node.member and node.report.has_round)
