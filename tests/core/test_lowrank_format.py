"""The product's decoders beside the minimal client's, which follows docs/lowrank.md on its own."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from beer_flwr.conformance.catalog import vectors
from beer_flwr.core.compressors.lowrank import LowRank, native
from beer_flwr.core.layout import Layout, Tensor
from beer_flwr.errors import PayloadError

MINIMAL_CLIENT = Path(__file__).parents[2] / "clients" / "minimal_client"
DECODE = """
import json, sys
import numpy as np
from lowrank import LowRank
from wire import Violation, pb

np.seterr(all="ignore")
for entry in json.load(sys.stdin):
    codec = LowRank(pb.Layout(tensors=[pb.Tensor(shape=shape) for shape in entry["shapes"]]))
    total = np.zeros(codec.size // 4, np.float32)
    try:
        for payload, weight in zip(entry["payloads"], entry["weights"]):
            total = codec.apply(bytes.fromhex(payload), total, weight)
        print(json.dumps(total[-512:].tobytes().hex()))
    except Violation:
        print("null")
"""


def by_the_page(entries):
    output = subprocess.check_output(
        [sys.executable, "-c", DECODE], input=json.dumps(entries), cwd=MINIMAL_CLIENT, text=True
    )
    return list(map(json.loads, output.splitlines()))


def layout_of(shapes):
    return Layout(tuple(Tensor(str(i), tuple(shape)) for i, shape in enumerate(shapes)))


def by_the_product(entry):
    layout = layout_of(entry["shapes"])
    total = np.zeros(layout.size(), np.float32)
    payloads = [np.frombuffer(bytes.fromhex(each), np.uint8) for each in entry["payloads"]]
    try:
        LowRank(layout, 1).add_all(total, payloads, entry["weights"])
    except PayloadError:
        return None
    return total[-512:].tobytes().hex()


def entry_of(shapes, payload):
    return {"shapes": shapes, "payloads": [bytes(payload).hex()], "weights": [0.37]}


@pytest.mark.parametrize("entry", vectors("lowrank"), ids=lambda entry: entry["name"])
def test_both_decoders_of_the_product_give_the_golden_vectors(entry, monkeypatch):
    assert by_the_product(entry) == entry["total"]
    monkeypatch.setattr(native, "is_built", lambda: False)
    assert by_the_product(entry) == entry["total"]


def test_the_page_gives_the_golden_vectors():
    assert by_the_page(vectors("lowrank")) == [entry["total"] for entry in vectors("lowrank")]


@pytest.mark.parametrize(
    ("shapes", "share"),
    [
        ([(784, 10), (10,), (16, 4, 3, 3), (9, 1)], 0.99),
        ([(4, 4096)], 0.9),
        ([(4500, 2)], 0.99999),  # whose columns' sums reach their cap
        ([(512, 512), (20, 10)], 0.01),
    ],
)
def test_the_page_decodes_what_the_encoder_makes(shapes, share):
    layout, rng = layout_of(shapes), np.random.default_rng(0)
    z = np.sin(np.arange(layout.size()) / 30) + 0.2 * rng.normal(size=layout.size())
    z[::16] *= 1000
    payload = LowRank(layout, share).compress(z.astype(np.float32), np.array(1, np.uint64), {})
    entry = entry_of(shapes, payload)
    assert by_the_page([entry])[0] == by_the_product(entry) is not None


def test_the_page_and_the_product_agree_on_random_bytes():
    rng, shapes = np.random.default_rng(0), [(3, 36), (20,), (16, 2)]
    entries = [entry_of(shapes, rng.bytes(rng.integers(1, 24))) for _ in range(400)]
    outcomes = by_the_page(entries)
    assert outcomes == list(map(by_the_product, entries))
    assert 40 < outcomes.count(None) < 360
