from types import SimpleNamespace

import numpy as np
import pytest

from beer_flwr.core.layout import Model, Role
from beer_flwr.errors import ConfigError, DivergedError, TaskError
from beer_flwr.factories import make_task
from beer_flwr.fleet.task_source import TaskSource
from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.digits import Digits
from beer_flwr.tasks.objective import LocalSteps, Objective

NODE = NodeInfo("node-3", 3, 8)
W = np.ones((2, 3))


def objective(gradient, initial=None, **attributes):
    task = SimpleNamespace(
        initial_parameters=lambda: initial or {"w": W}, gradient=gradient, **attributes
    )
    return Objective(task, "node-3")


def one_gradient(*arguments, **attributes):
    made = objective(*arguments, **attributes)
    return made.gradient(made.initial, LocalSteps(0.1))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (
            (0, {"w": W.T}),
            "the gradient of 'w' has shape (3, 2), but the parameter has shape (2, 3)",
        ),
        ((0, {"w": W[0]}), "has shape (3,)"),
        ((0, {}), "returned nothing for 'w'"),
        ((0, {"W": W}), "Did you mean 'w'?"),
        ((0, {"w": None}), "not as real numbers"),
        ((0, [W]), "a dict from names to arrays"),
        ({"w": W}, "the loss and a dict of gradients"),
    ],
)
def test_a_wrong_gradient_gets_one_line(result, message):
    with pytest.raises(TaskError) as raised:
        one_gradient(lambda _: result)
    assert str(raised.value).startswith("node-3: ")
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


def test_an_integer_parameter_with_a_gradient_is_a_mistake():
    with pytest.raises(TaskError, match="'b' holds integers"):
        one_gradient(lambda p: (0, p), {"w": W, "b": np.array([0, 0])})


def test_a_task_cannot_change_the_model_behind_the_trackers_back():
    with pytest.raises(TaskError, match="read-only"):
        one_gradient(lambda p: p["w"].fill(0))


@pytest.mark.parametrize("result", [(np.nan, {"w": W}), (0, {"w": W * 1e300})])
def test_a_non_finite_result_is_divergence(result):
    with pytest.raises(DivergedError):
        one_gradient(lambda _: result)


def test_roles_decide_what_travels():
    initial = {"w": W, "table": np.ones((9, 4)), "mean": W, "base": W, "count": np.array(3)}
    made = objective(
        lambda _: None, initial, roles={"table": "embedding", "mean": "buffer", "base": "frozen"}
    )
    assert [made.layout.size(role) for role in Role] == [42, 6, 6]
    assert made.layout.block_lengths.tolist() == [4] * 9 + [6]
    assert made.export(made.initial).keys() == initial.keys()


def test_the_digits_gradient_matches_finite_differences():
    def at(x):
        made = Objective(Digits(NODE), "")  # anew, so that it draws the same batch
        return made.gradient(Model(np.float32(x), made.initial.buffers, {}), LocalSteps(0))

    x = Objective(Digits(NODE), "").initial.x
    gradient = at(x)[1]
    slope = (at(x + 1e-3 * gradient)[0] - at(x - 1e-3 * gradient)[0]) / 2e-3
    assert slope == pytest.approx(gradient @ gradient, rel=0.01)


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        ("mine.py:mak", ConfigError, "Did you mean 'make'?"),
        ("no_such_module:make", ConfigError, "there is no module 'no_such_module'"),
        ("mine.py:make", TaskError, "No module named 'not_installed'"),
    ],
)
def test_a_factory_that_cannot_run_says_why(tmp_path, monkeypatch, use, error, message):
    monkeypatch.syspath_prepend(tmp_path)  # and so restored afterwards
    (tmp_path / "mine.py").write_text("def make(node):\n    import not_installed\n")
    with pytest.raises(error) as raised:
        make_task(TaskSource.parse(use, tmp_path), NODE)
    assert message in str(raised.value)
