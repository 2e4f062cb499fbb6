"""What a simulation records of each node's data and loss."""

from types import SimpleNamespace

import numpy as np
import pytest

from beer_flwr.core.step.settings import Preferences
from beer_flwr.errors import TaskError
from beer_flwr.report.history import History
from beer_flwr.report.node_losses import NodeLosses
from beer_flwr.report.run_folder import RunFolder
from beer_flwr.simulate.engines import run_engine
from beer_flwr.simulate.observer import Observer
from beer_flwr.tasks.census import MAX_COUNTED_NODES, MAX_LABELS, census
from tests.simulate.vector.problems import fleet


def test_both_engines_record_the_same(tmp_path):
    values = {"fleet.nodes": 3, "fleet.topology": "ring", "training.rounds": 10}
    found = []
    for engine in ("relay", "vector"):
        summary = run_engine(engine, fleet(values), RunFolder.create(tmp_path / engine), Observer())
        nodes = summary.model_dump()["nodes"]
        steps = History.load(tmp_path / engine).steps
        assert [sum(node["labels"].values()) for node in nodes] == [479] * 3
        assert [node["examples"] for node in nodes] == [479] * 3
        assert "0" in nodes[0]["labels"] and "0" not in nodes[2]["labels"]
        losses = [node["loss"] for node in nodes]
        assert steps[9].loss == pytest.approx(np.mean(losses))
        assert steps[9].loss_range == (min(losses), max(losses))
        found.append(losses)
    assert found[0] == pytest.approx(found[1], rel=1e-4)


def test_a_node_without_a_loss_counts_for_nothing():
    losses = NodeLosses(3, rounds=20)
    for round_, row in ((18, [9, 9, np.nan]), (19, [1, np.nan, np.nan]), (20, [2, 4, np.nan])):
        losses.add(round_, row)
    assert losses.take_range() == (4, 6.5) and losses.take_range() is None
    assert losses.at_the_end() == [1.5, 4, None]


def objective(given, **others):
    plain = {"name": "pi", "examples": 1, "ledger": None, "preferences": Preferences()}
    return SimpleNamespace(task=SimpleNamespace(label_counts=given), **plain | others)


def labels(given, index=0, nodes=1):
    return census(objective(given), index, nodes)["labels"]


def test_a_private_node_tells_no_count_and_a_sampled_one_no_size():
    assert census(objective([1], ledger=object()), 0, 1) == {}
    assert census(objective([1], preferences=Preferences(rests=True)), 0, 1)["examples"] is None


def test_label_counts_are_a_dict_or_a_list_and_are_bounded():
    assert labels(np.bincount([0, 2, 2])) == labels({0: 1, 2: np.int64(2)}) == {"0": 1, "2": 2}
    assert len(labels(range(5000))) == MAX_LABELS
    assert sum(bool(labels([1], i, 2500)) for i in range(2500)) <= MAX_COUNTED_NODES


@pytest.mark.parametrize("given", [3, ["cat"], {"cat": -1}, {"cat": np.inf}])
def test_other_label_counts_are_refused(given):
    with pytest.raises(TaskError, match="pi: label_counts must be"):
        labels(given)
