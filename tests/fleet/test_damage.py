"""One flipped bit in any stored file is noticed, or changes nothing that is read from it."""

import os
import random
from types import SimpleNamespace

import numpy as np
import pytest

from beer_flwr.core.layout import Layout
from beer_flwr.errors import ConfigError
from beer_flwr.fleet.accountants import Accountants
from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.checkpoints import Checkpoints, newest_tensors
from beer_flwr.fleet.ledger import Ledger, Record, Share
from beer_flwr.fleet.relay_state import RelayStore
from beer_flwr.fleet.schema import PrivacySection
from tests.fleet.test_checkpoints import LAYOUT, save


def flipped(path):
    """Leaves the file with one bit flipped, in each of its bytes in turn."""
    content, bits = path.read_bytes(), random.Random(0)
    with path.open("r+b", buffering=0) as file:
        for place, byte in enumerate(content):
            os.pwrite(file.fileno(), bytes([byte ^ 1 << bits.randrange(8)]), place)
            yield place
            os.pwrite(file.fileno(), bytes([byte]), place)


def assert_noticed(path, read):
    whole, refused = read(), 0
    for place in flipped(path):
        try:
            assert read() == whole, f"byte {place} of {path.name}"
        except ConfigError:
            refused += 1
    assert refused > 0.9 * path.stat().st_size


@pytest.mark.parametrize(
    ("folder", "file", "read"),
    [
        ("nodes/node-0", "bundle.json", lambda bundle: bundle.manifest),
        ("nodes/node-0", "cert.pem", lambda bundle: bundle.keys.der),
        ("nodes/node-0", "key.pem", lambda bundle: bundle.keys.key),
        ("nodes/node-0", "ca.pem", lambda bundle: bundle.authority),
        ("relays/relay-0", "signed-plan.json", Bundle.signed_plan),
        ("admin", "plan.json", Bundle.plan),
        ("admin", "lineage.json", Bundle.lineage),
    ],
)
def test_in_a_bundle(deployment, folder, file, read):
    deployment.init({"fleet.nodes": 2})
    path, role = deployment.bundles / folder, folder.split("s/")[0]
    assert_noticed(path / file, lambda: read(Bundle.load(path, role)))


def test_in_a_relays_state(deployment, tmp_path):
    run = deployment.init({"fleet.nodes": 1}).run
    store = RelayStore(tmp_path, Bundle.load(deployment.bundles / "relays/relay-0", "relay"))
    state = store.load()
    state.newest_checkpoint, state.membership.run, state.membership.recipe.lr = 120, run, 0.25
    store.save(state)
    assert_noticed(tmp_path / "relay.json", store.load)


def test_in_a_privacy_ledger(tmp_path):
    ledger = Ledger("node", PrivacySection(), tmp_path / "ledger.json")
    share = Share(run="a", noise_multiplier=2, sample_rate=0.1, allowed=900, charged=777)
    ledger.write(Record(epsilon=1.5, examples=100, count_noise=5, order=2, shares=[share]))
    assert_noticed(ledger.path, lambda: ledger.open("a") or ledger.record)

    ledger.path.write_text(ledger.path.read_text().replace("777", "77"))
    with pytest.raises(ConfigError, match="has spent is unknown") as raised:
        ledger.open("a")
    assert "Restore" not in str(raised.value)  # An older copy would grant spent privacy again.


def test_in_an_accountants_history(tmp_path):
    def history(before):
        own = Accountants(tmp_path / "accountants.json")
        own.follow("mine", accountant := SimpleNamespace(history=before, get_epsilon=None))
        if before:
            own.write()
        return accountant.history

    history([(np.float64(2), 0.1, 777)])
    assert_noticed(tmp_path / "accountants.json", lambda: history([]))


def test_a_checkpoint_gives_way_to_the_one_before(tmp_path):
    def described(checkpoint):
        private = {key: value.tolist() for key, value in checkpoint.private.items()}
        return checkpoint.round, checkpoint.model.x.tolist(), private

    newest = save(Checkpoints(tmp_path, "run", LAYOUT), 120, 520)
    either = [(round_, [round_] * 3, {"adam/step": round_}) for round_ in (120, 520)]
    found = []
    for _ in flipped(newest):
        found.append(either.index(described(Checkpoints(tmp_path, "run", LAYOUT).load())))
        round_, tensors = newest_tensors(tmp_path, "run", Layout.flat(1))
        assert tensors["x"].tolist() == [round_] * 3
    assert sum(found) < 0.05 * len(found)
