import shutil

import numpy as np
import pytest

from beer_flwr.core.layout import Layout, Model, Role, Tensor
from beer_flwr.errors import ConfigError
from beer_flwr.fleet.checkpoints import Checkpoint, Checkpoints

LAYOUT = Layout.of([Tensor("x", (3,)), Tensor("f", (2, 3), Role.FROZEN)])
FROZEN = {"f": np.arange(6, dtype=np.float32).reshape(3, 2).T}


def save(store, *rounds):
    for round_ in rounds:
        model = Model(np.full(3, round_, np.float32), np.zeros(0, np.float32), FROZEN)
        store.save(Checkpoint(round_, model, {"adam/step": np.array(round_)}))
    return store.folder / "checkpoint.safetensors"


def test_all_of_it_comes_back(tmp_path):
    save(Checkpoints(tmp_path, "run", LAYOUT), 5, 10)
    loaded = Checkpoints(tmp_path, "run", LAYOUT).load()
    assert (loaded.round, loaded.model.x.tolist()) == (10, [10] * 3)
    assert loaded.private["adam/step"].shape == () and loaded.private["adam/step"] == 10
    assert np.array_equal(loaded.model.frozen["f"], FROZEN["f"])


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:20], lambda b: b[:-1], lambda b: b[:-1] + b"\x01"]
)
def test_a_damaged_one_gives_way_to_the_one_before_and_never_replaces_it(tmp_path, caplog, damage):
    newest = save(Checkpoints(tmp_path, "run", LAYOUT), 5, 10)
    for _ in range(2):
        newest.write_bytes(damage(newest.read_bytes()))
        store = Checkpoints(tmp_path, "run", LAYOUT)
        assert store.load().round == 5
        save(store, 15)
    assert f"ignoring the checkpoint {newest}" in caplog.text


def test_another_runs_or_models_checkpoint_is_not_used(tmp_path):
    save(Checkpoints(tmp_path, "yesterday", LAYOUT), 5)
    shutil.copytree(tmp_path / "yesterday", tmp_path / "today")
    assert Checkpoints(tmp_path, "today", LAYOUT).load() is None
    assert Checkpoints(tmp_path, "yesterday", Layout.flat(3)).load() is None


def test_a_relay_cannot_name_a_folder_outside_the_state(tmp_path):
    with pytest.raises(ConfigError, match="no valid name"):
        Checkpoints(tmp_path, "../run", LAYOUT)


def train(store, first_round, losses):
    """With a checkpoint every ten rounds."""
    for round_, loss in enumerate(losses, first_round):
        store.losses.note(loss)
        if round_ % 10 == 0:
            save(store, round_)


def test_those_from_before_a_collapse_are_kept_across_restarts_and_used(tmp_path):
    train(Checkpoints(tmp_path, "run", LAYOUT), 1, [2.3] * 5 + [0.2] * 23 + [2.2] * 50)
    for _ in range(2):
        store = Checkpoints(tmp_path, "run", LAYOUT)
        assert store.load().round == 20  # that of round 30 has the beginning of the collapse
        train(store, 81, [2.2] * 30)  # as in a fleet that has gone on
    train(store, 111, [0.3] * 20)
    assert Checkpoints(tmp_path, "run", LAYOUT).load().round == 130


def test_after_a_divergence_the_newest_is_passed_over(tmp_path):
    store = Checkpoints(tmp_path, "run", LAYOUT)
    save(store, 5, 10)
    store.distrust_newest()
    assert Checkpoints(tmp_path, "run", LAYOUT).load().round == 5


@pytest.mark.parametrize(
    "losses",
    [
        np.linspace(1, 9, 40),
        np.linspace(-1, -9, 40),
        [2.3] * 5 + [0.001] * 15 + [0.1] * 20,
        (1.5 - 2.5 * 0.7 ** np.arange(40)) ** 2,
        (1.5 - 2.5 * 0.995 ** np.arange(800)) ** 2,
    ],
    ids=["rising", "negative", "small and noisy", "through zero", "slowly through zero"],
)
def test_other_losses_are_no_collapse(tmp_path, losses):
    train(Checkpoints(tmp_path, "run", LAYOUT), 1, losses)
    assert Checkpoints(tmp_path, "run", LAYOUT).load().round == len(losses)
