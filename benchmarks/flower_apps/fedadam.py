"""Adam on the server."""

from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAdam

from benchmarks.flower_apps.common import serving
from benchmarks.flower_apps.with_torch import accuracy, drawn, loaded, mlp, train_by_sgd

client = ClientApp()


@client.train()
def train(message, context):
    return train_by_sgd(loaded(mlp, message.content["arrays"]), message, context)


server = serving(
    lambda: FedAdam(fraction_evaluate=0, eta=0.03),
    drawn(mlp),
    lambda arrays: accuracy(loaded(mlp, arrays)),
    lr=0.03,
)
