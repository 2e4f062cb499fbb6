"""The files that a run starts from and ends with are the module's, whatever it holds."""

import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file, save_file, save_model
from torch import distributed, nn, optim
from torch.nn.functional import mse_loss
from torch.nn.utils import prune

from beer_flwr.errors import ConfigError
from beer_flwr.fleet.saved_models import decode_tensors
from beer_flwr.torch import TorchTask
from tests.simulate.vector.problems import simulation
from tests.torch.support import assert_same, line, train

needs_complex_files = pytest.mark.skipif(
    "C64" not in safetensors.torch._TYPES, reason="needs a newer safetensors"
)


def saved(fleet):
    return load_file(fleet.deployment.out(0) / "model.safetensors")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_file_is_the_module_at_the_end_of_the_block(fleet, dtype):
    model = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1)).to(dtype)
    fleet.start(1, 3)
    with fleet.join(0, model, optim.SGD(model.parameters(), 0.1), local="1.bias") as optimizer:
        train(optimizer, model, [(x.to(dtype), y.to(dtype)) for x, y in line(0)])
        torch.testing.assert_close(saved(fleet), model.state_dict(), rtol=0, atol=0)
        model[1].weight.data /= 3  # as a schedule-free optimizer's eval() does
        model(torch.randn(8, 1, dtype=dtype))
    torch.testing.assert_close(saved(fleet), model.state_dict(), rtol=0, atol=0)
    assert fleet.deployment.pull()[0]["1.weight"].itemsize == dtype.itemsize


def test_a_module_that_the_block_rebuilds_leaves_the_fleets_model_in_the_file(fleet):
    model = nn.Linear(1, 1)
    fleet.start(1, 3)
    with fleet.join(0, model, optim.SGD(model.parameters(), 0.1)) as optimizer:
        train(optimizer, model, line(0))
        weight = model.weight.clone()
        prune.l1_unstructured(model, "weight", 1)
    assert torch.equal(saved(fleet)["weight"], weight)


class Turning(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(3, dtype=torch.cfloat))
        self.fixed = nn.Parameter(torch.randn((), dtype=torch.cfloat), requires_grad=False)
        self.register_buffer("table", torch.polar(torch.ones(3), torch.rand(3)))

    def forward(self, _):
        return torch.view_as_real(self.gain * self.table + self.fixed)


@needs_complex_files
@pytest.mark.parametrize("local_steps", [1, 2])
def test_complex_tensors_train_restart_and_are_saved(fleet, local_steps):
    def node(index):
        for until in (5, None) if index else (None,):
            model = Turning()
            with fleet.join(index, model, optim.SGD(model.parameters(), 0.2, 0.5)) as optimizer:
                train(optimizer, model, [(None, torch.full((3, 2), 2.0 * index))], until=until)
        return model

    fleet.start(2, 100, {"training.local-steps": local_steps})
    first, second = fleet.run(node)
    assert_same(first, second)
    torch.testing.assert_close(first(None), torch.ones(3, 2), rtol=0, atol=0.1)
    torch.testing.assert_close(saved(fleet), first.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", safetensors.torch._TYPES.values(), ids=str)
def test_every_value_of_every_type_is_read_as_torch_reads_it(dtype):
    content = torch.arange(256, dtype=torch.uint8).repeat_interleave(dtype.itemsize)
    tensor = (content % 2 if dtype is torch.bool else content).view(dtype).view(16, 16)
    read = torch.tensor(decode_tensors(safetensors.torch.save({"t": tensor}), "it")["t"])
    expected = tensor.to(read.dtype)
    if dtype.is_floating_point:
        read, expected = (each.nan_to_num(7, 7, 7) for each in (read, expected))
    assert read.numpy().tobytes() == expected.numpy().tobytes()


def tied():
    model = nn.ModuleDict({"tokens": nn.Embedding(5, 3), "head": nn.Linear(3, 5, bias=False)})
    model.head.weight = model.tokens.weight
    return model


def tied_task(node):
    return TorchTask(tied(), line(0), mse_loss)


@pytest.mark.parametrize("kept", ["by save_model", "tokens.weight", "head.weight"])
def test_a_run_starts_from_tied_weights_under_either_name(fleet, tmp_path, kept):
    published, path, model = tied().bfloat16(), tmp_path / "published.safetensors", tied()
    if kept == "by save_model":
        save_model(published, path)
    else:
        save_file({kept: published.head.weight}, path)
    start = {"training.start-from": str(path)}
    fleet.start(1, 1, start)
    with fleet.join(0, model, optim.SGD(model.parameters())):
        assert_same(model, published.float())
    run = simulation(start | {"task.use": f"{__file__}:tied_task", "fleet.nodes": 2})
    assert run.mean_model().x.tolist() == published.head.weight.flatten().tolist()


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ddp_is_unwrapped_and_fsdp_is_refused_by_name(fleet, process_group, dtype):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, dtype=dtype))
    fleet.start(1, 3)
    with fleet.join(0, model, optim.SGD(model.parameters(), 0.1)) as optimizer:
        train(optimizer, model, [(x.to(dtype), y.to(dtype)) for x, y in line(0)])
    torch.testing.assert_close(saved(fleet), model.module.state_dict(), rtol=0, atol=0)
    sharded = fully_shard(nn.Linear(1, 1), mesh=init_device_mesh("cpu", (1,)))
    with pytest.raises(ConfigError, match="sharded, by FSDP"):
        TorchTask(sharded, line(0), mse_loss)
