"""Whatever is in a state_dict is trained, shared, kept local by choice, or refused by name."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim
from torch.nn.functional import mse_loss

from beer_flwr.errors import ConfigError
from beer_flwr.torch import TorchTask
from tests.support.processes import beer
from tests.torch.support import ALONE, assert_same, line, seeded, slope, train


def together(fleet, make, rounds=40, values=None, loader=line, **options):
    """The models of two nodes that are seeded apart."""
    models = [seeded(make, seed) for seed in range(2)]
    fleet.start(2, rounds, values)

    def node(index):
        model = models[index]
        with fleet.join(index, model, optim.SGD(model.parameters(), 0.4), **options) as optimizer:
            train(optimizer, model, loader(index))

    fleet.run(node)
    return models


def saved(fleet, index=1):
    return load_file(fleet.deployment.out(index) / "model.safetensors")


def refusal(fleet, model, **options):
    fleet.start(1, 5)
    with (
        pytest.raises(ConfigError) as caught,
        fleet.join(0, model, optim.SGD(model.parameters()), **options) as optimizer,
    ):
        train(optimizer, model, line(1))
    return str(caught.value)


def holding(**buffers):
    model = nn.Linear(1, 1)
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    return model


@pytest.mark.parametrize("topology", ["complete", "ring"])
def test_random_tensors_that_are_no_finite_floats_become_one(fleet, topology):
    def make():
        model = holding(
            order=torch.randperm(9),
            keys=torch.randint(-(2**62), 2**62, (2, 2)),
            seed=torch.randint(2**40, 2**41, ()),
            keep=torch.rand(7) > 0.5,
            mask=torch.rand(5, 5).round().log().bfloat16(),
            nothing=torch.zeros(0, dtype=torch.int32),
        )
        model.levels = nn.Parameter(torch.randint(-99, 99, (3,), dtype=torch.int8), False)
        return model

    first, second = together(fleet, make, values={"fleet.topology": topology})
    assert_same(second, first)
    assert slope(second) == pytest.approx(2, abs=0.1)
    expected, loaded = seeded(make), make()
    loaded.load_state_dict(saved(fleet))
    assert_same(loaded, second)
    for name, buffer in expected.named_buffers():
        assert torch.equal(second.get_buffer(name), buffer)


class Codebook(nn.Linear):
    """Its `center` follows the data without a gradient, and it counts its batches."""

    def __init__(self):
        super().__init__(1, 1)
        self.center = nn.Parameter(torch.zeros(1), requires_grad=False)
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("started", torch.tensor(False))

    def forward(self, x):
        if self.training:
            self.center.data.lerp_(x.mean(0) + 1, 0.5)
            self.calls += 1
            self.started.fill_(True)
        return super().forward(x)


def test_a_parameter_that_changes_without_a_gradient_is_refused_by_name(fleet):
    assert "averaged=['center']" in refusal(fleet, Codebook())
    task = TorchTask(Codebook(), line(0), mse_loss)
    with pytest.raises(ConfigError, match="'center' has changed"):
        task.gradient(task.initial_parameters())


def test_and_is_averaged_on_request(fleet):
    def shifted(index):
        return [(x + index / 2, y) for x, y in line(0)]

    first, second = together(fleet, Codebook, loader=shifted, averaged="center")
    assert_same(second, first)
    assert (first.center.item(), first.calls, first.started) == (pytest.approx(1.25), 40, True)
    assert saved(fleet)["calls"].dtype == torch.int64


def test_a_change_late_in_the_run_is_noticed_too(fleet):
    model = holding(table=torch.arange(3))
    fleet.start(1, 7)
    with fleet.join(0, model, optim.SGD(model.parameters())) as optimizer:
        train(optimizer, model, line(0), until=5)
        model.table[0] = 9
        with pytest.raises(ConfigError, match="'table' has changed"):
            train(optimizer, model, line(0))


@pytest.mark.parametrize("local_steps", [1, 2])
def test_local_parameters_learn_from_their_nodes_data_alone(fleet, local_steps):
    def offset(index):
        return [(x, y + 5 * index) for x, y in line(index)]

    values = {"training.local-steps": local_steps}
    models = together(fleet, lambda: nn.Linear(1, 1), 60, values, offset, local=["bias"])
    assert torch.equal(models[0].weight, models[1].weight)
    assert slope(models[0]) == pytest.approx(2, abs=0.05)
    assert [saved(fleet, i)["bias"].item() for i in range(2)] == pytest.approx([0, 5], abs=0.01)


class Notes(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.notes = {"seen": 0}

    def forward(self, x):
        self.notes["seen"] += len(x)
        return super().forward(x)

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_local_entries_survive_a_restart_and_are_not_pulled(fleet, tmp_path):
    def run(seed, until=None):
        model = seeded(Notes, seed)
        model.register_buffer("graph", torch.rand(2, 2).to_sparse())
        local = ["bias", "_extra_state", "graph"]
        with fleet.join(0, model, optim.Adam(model.parameters(), 0.1), local=local) as optimizer:
            train(optimizer, model, line(0), until=until)
            if until:
                beer("pull", fleet.deployment.bundles / "admin", "--out", tmp_path / "pulled")
        return model

    fleet.start(1, 8, ALONE)
    expected = run(0)
    fleet.start(1, 8)
    run(0, until=3)
    assert_same(run(1), expected)
    assert load_file(tmp_path / "pulled" / "model.safetensors").keys() == {"weight"}
    assert saved(fleet, 0).keys() == {"weight", "bias"}


def hooked(hook):
    model = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1))
    model._register_state_dict_hook(lambda _, entries, *__: hook(entries))
    return model


def quantized():
    from torch.ao import quantization

    model = nn.Sequential(nn.Linear(1, 4), nn.AdaptiveAvgPool1d(1))
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
    return quantization.prepare_qat(model)


class Growing(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("queue", torch.zeros(0))

    def forward(self, x):
        self.queue = torch.cat([self.queue, x[0]])
        return super().forward(x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: holding(graph=torch.eye(2).to_sparse()), "'graph' is sparse"),
        (lambda: holding(graph=torch.eye(2).to_sparse_csr()), "'graph' is sparse"),
        (
            lambda: holding(q=torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)),
            "'q' is quantized",
        ),
        (Notes, "local=['_extra_state']"),
        (lambda: hooked(lambda entries: entries | {"sum": torch.ones(1)}), "'sum' is in the"),
        (lambda: hooked(lambda entries: {k: v + 1 for k, v in entries.items()}), "hook changes"),
        (quantized, "has seen no data"),
        (Growing, "'queue' no longer has the shape (0,)"),
    ],
)
def test_what_cannot_be_shared_is_refused_by_name(fleet, make, message):
    assert message in refusal(fleet, make())


def calibrated():
    model = quantized()
    model(torch.randn(8, 1))
    return model


def bf16_gradients():
    model = nn.Linear(1, 1)
    if not hasattr(model.weight, "grad_dtype"):
        pytest.skip("needs a newer PyTorch")
    model.weight.grad_dtype = torch.bfloat16
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.jit.script(nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1))),
        lambda: hooked(lambda entries: {k: v.detach().clone() for k, v in entries.items()}),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(1, 1), "weight"),
        lambda: holding(scales=torch.rand(4).to(torch.float8_e4m3fn)),
        lambda: holding(ones=torch.ones(1).expand(3), places=torch.arange(3).expand(2, 3)),
        calibrated,
        bf16_gradients,
    ],
    ids=[
        "scripted",
        "cloning-hook",
        "spectral-norm",
        "float8",
        "expanded",
        "qat",
        "bf16-gradients",
    ],
)
def test_unusual_modules_end_as_one_model_that_has_learned(fleet, make):
    def loader(index):
        return [(x * (1 + index / 2), x * (1 + index / 2) + 1) for x, _ in line(0)]

    first, second = together(fleet, make, 60, loader=loader)
    assert_same(second, first)
    loaded = saved(fleet)
    assert all(
        torch.equal(loaded[k].to(v).double(), v.double()) for k, v in first.state_dict().items()
    )
    assert first.eval()(torch.zeros(1, 1)).item() == pytest.approx(1, abs=0.1)
    assert saved(fleet).get("0.running_var", 0) < 0.9


def test_of_the_frozen_tensors_only_those_that_differ_travel(fleet):
    def make():
        model = nn.Linear(1, 1)
        model.base = nn.Parameter(torch.ones(100_000), requires_grad=False)
        model.extra = nn.Parameter(torch.rand(1_000), requires_grad=False)
        return model

    first, second = together(fleet, make, 5, save="trained")
    assert_same(second, first)
    received = (fleet.deployment.summary(i)["nodes"][0]["bytes_received"] for i in range(2))
    assert 4_000 < max(received) < 8_000
    assert saved(fleet).keys() == {"weight", "bias"}
