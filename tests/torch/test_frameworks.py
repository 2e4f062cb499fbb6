"""The run's length replaces the framework's own. test_manual.py runs the manual's samples."""

from importlib.util import find_spec

import pytest

from beer_flwr.report.history import History
from tests.torch.scripts import Script

TRAINER = """
import sys, torch
from transformers import Trainer, TrainingArguments
from beer_flwr.torch.transformers import train

class Model(torch.nn.Linear):
    '''Each label costs 3. Like a language model, it divides by the labels of the whole step.'''

    def forward(self, labels, num_items_in_batch=None, **_):
        return {"loss": (3 + 0 * self.bias.sum()) * len(labels) / num_items_in_batch}

options = {"gradient_accumulation_steps": 2, "logging_steps": 0.5, "save_strategy": "no"}
rows = [{"labels": 1}] * 32
trainer = Trainer(Model(1, 1), TrainingArguments("logs", **options), train_dataset=rows)
train(trainer, sys.argv[1], out="out")
print("logged at", [row["step"] for row in trainer.state.log_history if "loss" in row])
"""

LIGHTNING = """
import sys, lightning, torch
from beer_flwr.torch.lightning import Join

class Model(lightning.LightningModule):
    def training_step(self, batch):
        return self.line(batch).square().sum()

    def configure_optimizers(self):
        sgd = torch.optim.SGD(self.parameters())
        length = self.trainer.estimated_stepping_batches
        return [sgd], [torch.optim.lr_scheduler.CosineAnnealingLR(sgd, length)]

model = Model()
model.line = torch.nn.Linear(1, 1)
trainer = lightning.Trainer(max_steps=4, callbacks=[Join(sys.argv[1])], barebones=True)
trainer.fit(model, torch.utils.data.DataLoader(torch.ones(3, 1)))
print("ended after", trainer.global_step)
"""


def log_of(fleet, framework, script):
    """Runs the script as the only node, for six rounds."""
    if not find_spec(framework):
        pytest.skip(f"needs {framework}")
    deployment = fleet.deployment
    (deployment.folder / "node.py").write_text(script)
    fleet.start(1, 6)
    return Script(deployment, deployment.folder, "node.py", deployment.node_bundle(0)).ends()


def test_trainer_logs_after_a_share_of_the_run_and_reports_a_whole_steps_loss(fleet):
    assert "logged at [3, 6]" in log_of(fleet, "transformers", TRAINER)
    assert {step.loss for step in History.load(fleet.deployment.folder / "out").steps} == {3}


def test_lightning_trains_past_max_steps_and_says_that_its_schedule_is_too_short(fleet):
    log = log_of(fleet, "lightning", LIGHTNING)
    assert "ended after 6" in log and "has planned for 4" in log and "pass max_steps=6" in log
