"""Logistic regression by scikit-learn."""

import numpy as np
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from sklearn.linear_model import SGDClassifier

from benchmarks.flower_apps.common import own_data, reply, seed_of, serving, test_set

client = ClientApp()


def model_of(parameters, seed=0):
    model = SGDClassifier("log_loss", learning_rate="constant", eta0=0.02, random_state=seed)
    model.classes_ = np.arange(10)
    model.coef_, model.intercept_ = (array.copy() for array in parameters)
    return model


@client.train()
def train(message, context):
    parameters, data = message.content["arrays"].to_numpy_ndarrays(), own_data(context)
    model = model_of(parameters, seed_of(message, context)).partial_fit(*data)
    return reply(message, len(data[1]), ArrayRecord([model.coef_, model.intercept_]))


server = serving(
    lambda: FedAvg(fraction_evaluate=0),
    lambda _: ArrayRecord([np.zeros((10, 196), np.float32), np.zeros(10, np.float32)]),
    lambda arrays: model_of(arrays.to_numpy_ndarrays()).score(*test_set()),
)
