"""FedProx, with three nodes of ten in each round."""

from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedProx

from benchmarks.flower_apps.common import serving
from benchmarks.flower_apps.with_torch import accuracy, drawn, loaded, mlp, train_by_sgd

client = ClientApp()


@client.train()
def train(message, context):
    model, mu = loaded(mlp, message.content["arrays"]), message.content["config"]["proximal-mu"]
    pairs = [(each, each.detach().clone()) for each in model.parameters()]

    def penalty():
        return mu / 2 * sum((now - first).square().sum() for now, first in pairs)

    return train_by_sgd(model, message, context, penalty)


server = serving(
    lambda: FedProx(fraction_train=0.3, fraction_evaluate=0, proximal_mu=0.1),
    drawn(mlp),
    lambda arrays: accuracy(loaded(mlp, arrays)),
    lr=0.03,
)
