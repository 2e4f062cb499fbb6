"""log.json against sections 1.9 and 1.10 of the specification, with none of the product's code."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from beer_flwr.conformance.catalog import vectors
from beer_flwr.wire import beer_pb2 as pb
from tests.conformance.test_trust_vectors import (
    CURVE,
    is_signed,
    key,
    point,
    proven,
    sha256,
)
from tests.support.manual import Page

f32 = np.float32
GOLDEN = vectors("log")
SIGNED = pb.SignedPlan.FromString(bytes.fromhex(GOLDEN["signed_plan"]))
CHARTER = pb.Charter.FromString(SIGNED.charter)
KEYS = [*map(bytes.fromhex, GOLDEN["keys"])]
TRAINED = {"bias": slice(0, 5), "table": slice(5, 125), "weight": slice(125, 195)}


class Invalid(Exception):
    pass


def cut(data):
    return sha256(data)[:16]


def mark(data):
    return cut(KEYS[0] + cut(data))


def floats(data):
    return np.frombuffer(data, "<f4").copy()


def leader_of(opening):
    charter = pb.Charter.FromString(opening.plan.charter)
    assert is_signed("authority", b"beer plan\0" + opening.plan.charter, opening.plan.signature)
    assert (charter.run, charter.revision) == (CHARTER.run, opening.term >> 32)
    entry = proven(opening.proof, charter)
    if entry.may_not_aggregate or charter.revision > CHARTER.revision:
        raise Invalid
    assert entry.key == key(entry.name, "public")
    return entry.name


class Follower:
    """It begins with the initial model of the conformance task."""

    def __init__(self):
        self.x = f32(((7 * np.arange(195)) % 17 - 8) / 8)
        self.b, self.frozen = f32([1, 2, 3, 4]), f32([-1, -2, -3])
        self.G, self.withheld = np.zeros(195, f32), {}
        self.round = self.term = self.peak = self.fades = 0
        self.hash = self.digest()

    def marks(self):
        bias, table, weight = (self.x[place] for place in TRAINED.values())
        return [mark(each.tobytes()) for each in (bias, self.b, self.frozen, table, weight)]

    def digest(self):
        return sha256(self.round.to_bytes(8) + b"".join(self.marks()))

    def enter(self, opening):
        self.leader, self.term, self.recipe = leader_of(opening), opening.term, opening.recipe

    def follow(self, text):
        data, previous = bytes.fromhex(text), self.hash
        entry, self.hash = pb.LogEntry.FromString(data[:-64]), sha256(previous + data[:-64])
        assert entry.round == self.round + bool(entry.sealed)
        if entry.HasField("opening"):
            assert entry.opening.previous == previous
            assert entry.opening.term >> 32 >= self.term >> 32
            self.enter(entry.opening)
        else:
            assert entry.follows == previous[:4]
        if not is_signed(self.leader, b"beer entry\0" + self.hash, data[-64:]):
            raise Invalid
        if entry.sealed:
            cipher = AESGCM(cut(KEYS[self.term >> 32] + previous))
            text = cipher.decrypt(bytes(12), entry.sealed, b"")
            header = pb.Header.FromString(text[-2 - int.from_bytes(text[-2:]) : -2])
            ends = pairwise(accumulate(header.sizes, initial=0))
            self.advance(header.sum, *(floats(text[a:b]) for a, b in ends))
        assert entry.digest == (b"" if entry.sealed else self.digest())

    def advance(self, total, buffers, *payloads):
        recipe, W, self.round = self.recipe, total.weight, self.round + 1
        v = Q = sum(payloads, np.zeros(195, f32))
        self.peak = max(self.peak, W)
        if W:
            phi = min(1, 2 * (recipe.rounds - self.round + 1) / recipe.rounds)
            v = (Q + f32(phi * (W / max(W, self.peak / 2))) * self.G) / f32(W)
            self.G = self.G + f32(recipe.beta) * Q
        for n, place in enumerate(TRAINED.values()):
            v[place] += self.withheld.pop(n, 0)
            if int.from_bytes(total.idle, "little") >> n & 1:
                self.withheld[n], v[place] = v[place].copy(), 0
        self.x = self.x - f32(recipe.lr) * v
        self.b = buffers if buffers.size else self.b
        if total.fades:
            self.G, self.peak = f32(0.96875) * self.G, float(f32(0.96875 * self.peak))
            self.fades += 1

    def take(self, snapshot):
        end = 4 + int.from_bytes(snapshot[:4])
        manifest, at, parts = pb.Manifest.FromString(snapshot[4:end]), end + 64, {}
        self.enter(manifest.opening)
        assert is_signed(self.leader, b"beer snapshot\0" + snapshot[4:end], snapshot[end:at])
        cipher = AESGCM(cut(KEYS[self.term >> 32] + manifest.salt))
        for n, part in enumerate(manifest.parts):
            parts[part.name] = cipher.decrypt(n.to_bytes(12), snapshot[at : at + part.size], b"")
            assert mark(parts[part.name]) == part.mark
            at += part.size
        state = pb.CommonState.FromString(parts["state"])
        assert (at, manifest.position.term, state.began) == (len(snapshot), self.term, self.term)
        self.hash, self.round = manifest.position.hash, manifest.position.round
        self.x = floats(b"".join(parts[f"tensor/{name}"] for name in TRAINED))
        self.b, self.G = floats(parts["tensor/mean"]), floats(parts["estimate"])
        self.withheld = {1: floats(parts["withheld/1"])}
        self.peak, self.fades = state.peak_weight, state.fades

    def follow_all(self, entries):
        for each in entries:
            self.follow(each["entry"])
            state = {"hash": self.hash, "digest": self.digest(), "G": self.G.tobytes()}
            state |= {"x": self.x.tobytes(), "buffers": self.b.tobytes()}
            assert state == {name: bytes.fromhex(each[name]) for name in state}, each["name"]
        assert (self.round, self.fades) == (self.recipe.rounds, 1)


def test_the_log_key_unwraps_and_gives_the_earlier_ones():
    own = ec.derive_private_key(int.from_bytes(key(GOLDEN["node"], "private")), CURVE)
    shared = own.exchange(ec.ECDH(), point(key("authority", "public")))
    mask = cut(b"beer log wrap" + shared + CHARTER.revision.to_bytes(8) + CHARTER.run.encode())
    assert bytes(a ^ b for a, b in zip(SIGNED.log_key, mask, strict=True)) == KEYS[3]
    assert sha256(b"beer log check" + KEYS[3]) == CHARTER.log_key_check
    assert sha256(SIGNED.log_keys) == CHARTER.log_keys_digest
    assert KEYS[:-1] == [*map(cut, KEYS[1:])]


def test_the_entries_lead_on_from_the_initial_model():
    follower = Follower()
    assert [each.hex() for each in follower.marks()] == GOLDEN["start"]["marks"]
    assert follower.hash.hex() == GOLDEN["start"]["digest"]
    follower.follow_all(GOLDEN["entries"])


def test_the_entries_lead_on_from_the_snapshot():
    follower, snapshot = Follower(), GOLDEN["snapshot"]
    follower.take(bytes.fromhex(snapshot["bytes"]))
    follower.follow_all(GOLDEN["entries"][snapshot["after"] :])


@pytest.mark.parametrize("entry", GOLDEN["invalid"], ids=lambda entry: entry["name"])
def test_an_invalid_entry_is_found_out(entry):
    follower = Follower()
    follower.follow_all(GOLDEN["entries"])
    with pytest.raises(Invalid):
        follower.follow(entry["entry"])


def test_a_members_part_of_the_specification_stays_short():
    assert len(Page("docs/protocol.md").text.partition("\n## Part 2")[0].split()) <= 5000
