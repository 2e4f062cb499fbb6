import pytest

from beer_flwr.errors import PayloadError
from beer_flwr.fleet.certificates import new_key
from beer_flwr.protocol.charter import proven_entry
from beer_flwr.protocol.keyring import Keyring
from beer_flwr.wire import beer_pb2 as pb


@pytest.mark.parametrize("path", [[], [b""], [b"short"], [bytes(32)]])
def test_nothing_is_proven_to_a_node_that_has_no_plan_yet(path):
    entry = pb.Entry(name="a", key=b"no point").SerializeToString()
    with pytest.raises(PayloadError, match="not in the signed plan"):
        proven_entry(pb.Proof(entry=entry, path=path), pb.Charter())


def test_a_wrapping_key_of_low_order_costs_only_its_holder_the_grant():
    sender, reader = (Keyring(new_key(), b"") for _ in range(2))
    signer = reader.signer.public_key()
    readers = [sender.peer(key, signer) for key in (bytes(32), reader.credentials.wrapping_key)]
    [grant] = sender.grants(readers)
    peer = reader.peer(sender.credentials.wrapping_key, sender.signer.public_key())
    reader.accept(peer, grant)
    assert peer.key == sender.key
