"""Without compression, a loop ends with the same weights under `join` as under real DDP."""

from pathlib import Path

import pytest
import torch

from tests.support.processes import Deployment
from tests.torch.loops import FEATURES, NODES, OPTIMIZERS, RATES, SEEDS, STEPS, Loop, Network
from tests.torch.scripts import Script

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")


@pytest.fixture(scope="module")
def under_ddp(tmp_path_factory):
    """Each loop's final parameters, from processes that talk through Gloo on loopback."""
    folder, script = tmp_path_factory.mktemp("ddp"), Path(__file__).with_name("loops.py")
    with Deployment(folder) as deployment:
        for rank in [Script(deployment, folder, script, rank, folder) for rank in range(NODES)]:
            rank.ends()
    return torch.load(folder / "0.pt")


def test_the_seeds_draw_everything_more_than_once():
    loops = [*map(Loop.drawn, SEEDS)]
    drawn = [name for loop in loops for name in (loop.optimizer, loop.rate, *loop.features)]
    assert all(drawn.count(name) > 1 for name in (*OPTIMIZERS, *RATES, *FEATURES))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_loop_ends_as_under_ddp(fleet, under_ddp, seed):
    print(loop := Loop.drawn(seed))

    def node(index):
        model = Network(loop)
        own = loop.optimizers(model)
        with fleet.join(index, model, own, **loop.options) as optimizer:
            batches = optimizer.batches(loop.batches(index))
            for _ in loop.train(index, model, model, own, batches, clip=lambda _: None):
                optimizer.end_batch()
        return dict(model.named_parameters())

    fleet.start(NODES, STEPS, {"training.compressor": "none", "training.schedule": "constant"})
    for parameters in fleet.run(node):
        torch.testing.assert_close(parameters, under_ddp[seed], rtol=0, atol=1e-5)
    assert (Network(loop).head.bias - under_ddp[seed]["head.bias"]).abs().max() > 1e-3
