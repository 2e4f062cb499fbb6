import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from hypothesis import given
from hypothesis import strategies as st

from beer_flwr.errors import PayloadError
from beer_flwr.fleet.certificates import new_key
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import CHUNK_BYTES, Collector
from beer_flwr.wire.exports import export_head, open_export, seal_export
from beer_flwr.wire.parcels import Parcel
from beer_flwr.wire.seal import Key, decrypt, read, seal

KEY = Key(3)
SIZES = st.sampled_from([0, 1, 7, CHUNK_BYTES - 24, CHUNK_BYTES - 16, CHUNK_BYTES, 70_003])


def parcel_of(*sizes, kind="model"):
    rng = np.random.default_rng(sizes)
    parts = (rng.integers(256, size=size, dtype=np.uint8) for size in sizes)
    return Parcel.of(pb.Header(**{kind: {"round": 5}}), *parts)


def assembled(chunks):
    chunks = [pb.Chunk.FromString(chunk.SerializeToString()) for chunk in chunks]
    assert max(len(chunk.data) for chunk in chunks) <= CHUNK_BYTES
    collector = Collector()
    *early, body = (collector.add(chunk, 1 << 20) for chunk in chunks)
    assert all(each is None for each in early) and body is not None
    return body


@given(st.lists(SIZES, min_size=3, max_size=3), st.sampled_from(["model", "delta"]))
def test_a_sealed_parcel_opens_as_the_parts_it_was(sizes, kind):
    parcel = parcel_of(*sizes, kind=kind)
    opened = read(decrypt(assembled(seal(parcel, KEY, 9)), KEY.secret, 9))
    assert opened.header == parcel.header
    assert all(map(np.array_equal, opened.parts, parcel.parts))


def test_the_seal_is_plain_aes_gcm():
    parcel = parcel_of(70_000)
    body = assembled(seal(parcel, KEY, 9)).tobytes()
    text = AESGCM(KEY.secret).decrypt((9).to_bytes(12), body, None)
    header = parcel.header.SerializeToString()
    assert text == parcel.parts[0].tobytes() + header + len(header).to_bytes(2)


@pytest.mark.parametrize("change", ["key", "serial", "first", "last", "cut", "empty"])
def test_nothing_else_opens(change):
    body = assembled(seal(parcel_of(100), KEY, 9))
    body[0] ^= change == "first"
    body[-1] ^= change == "last"
    body = body[: {"cut": -1, "empty": 0}.get(change)]
    secret = Key().secret if change == "key" else KEY.secret
    with pytest.raises(PayloadError, match="seal is broken"):
        decrypt(body, secret, 9 + (change == "serial"))


@given(st.binary(max_size=12))
def test_any_plaintext_is_read_or_refused(text):
    try:
        parcel = read(np.frombuffer(text, np.uint8))
    except PayloadError:
        return
    assert [part.size for part in parcel.parts] == list(parcel.header.sizes)


def test_the_tail_of_another_parcel_is_not_spliced_on():
    first, _ = seal(parcel_of(CHUNK_BYTES), KEY, 1)
    _, tail = seal(parcel_of(CHUNK_BYTES), KEY, 2)
    collector = Collector()
    assert collector.add(first, 1 << 20) is None
    assert collector.add(tail, 1 << 20) is None


def test_an_export_opens_for_its_readers_alone_and_only_as_its_senders():
    sender, readers, stranger = new_key(), [new_key(), new_key()], new_key()
    head = pb.Export(round=7, name="a")
    parts = seal_export(head, b"the model", sender, [each.public_key() for each in readers])
    body = np.concatenate(parts)
    assert b"the model" not in body.tobytes() and export_head(body).round == 7
    for reader in readers:
        assert open_export(body.copy(), sender.public_key(), reader).tobytes() == b"the model"
    with pytest.raises(PayloadError, match="sealed for others"):
        open_export(body.copy(), sender.public_key(), stranger)
    with pytest.raises(PayloadError, match="has not signed"):
        open_export(body.copy(), stranger.public_key(), readers[0])
    for index in range(0, body.size, 7):
        altered = body.copy()
        altered[index] ^= 1
        with pytest.raises(PayloadError):
            open_export(altered, sender.public_key(), readers[0])


def test_a_header_cannot_be_longer_than_its_parcel():
    header = pb.Header(sync=pb.Sync(ask=True)).SerializeToString()
    with pytest.raises(PayloadError, match="longer than its parcel"):
        read(np.frombuffer(header + (len(header) + 1).to_bytes(2), np.uint8))
