import numpy as np

from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.digits import Digits


def tasks(count=5):
    return [Digits(NodeInfo(f"n{i}", i, count, 3, {"batch-size": 7})) for i in range(count)]


def test_a_stack_gives_the_very_gradients_of_its_nodes():
    alone, stack = tasks(), Digits.stack(tasks())
    rng = np.random.default_rng(0)
    shapes = {key: array.shape for key, array in alone[0].initial_parameters().items()}
    for _ in range(40):  # past the batches that are drawn ahead
        models = {key: rng.normal(size=(5, *shape)).astype("f4") for key, shape in shapes.items()}
        losses, gradients = stack.gradient(models)
        for i, task in enumerate(alone):
            loss, own = task.gradient({key: array[i] for key, array in models.items()})
            assert loss == losses[i]
            for key in shapes:
                np.testing.assert_array_equal(own[key], gradients[key][i])


def test_the_gradient_is_the_slope_of_the_loss():
    model = tasks()[0].initial_parameters()
    gradient = tasks()[0].gradient(model)[1]
    for key in model:
        step = 1e-6 * np.random.default_rng(1).normal(size=model[key].shape)
        up, down = (tasks()[0].gradient(model | {key: model[key] + s})[0] for s in (step, -step))
        np.testing.assert_allclose((up - down) / 2, np.vdot(gradient[key], step), rtol=1e-4)
