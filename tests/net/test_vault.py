"""A relay's store of deposits, while the plan changes under an upload."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from beer_flwr.net.vault import Vault
from beer_flwr.protocol.handover import UNDER_WAY, ticket_bytes
from beer_flwr.protocol.identity import Identity, dns_name
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.chunks import CHUNK_BYTES, cut
from beer_flwr.wire.codec import encode_layout
from beer_flwr.wire.exports import seal_export
from tests.protocol.world import LAYOUT, key_of


@pytest.mark.parametrize("meanwhile", ["nothing", "it is revoked", "another is asked"])
def test_an_upload_ends_once_it_is_no_longer_wanted(tmp_path, meanwhile):
    identity, state = Identity(dns_name("node-0", "node"), None), pb.RelayState()
    state.plan.roster[identity.dns_name] = ""
    state.membership.layout.CopyFrom(encode_layout(LAYOUT))
    handover = state.membership.handover
    handover.state, handover.node, handover.ticket = UNDER_WAY, "node-0", 7
    head = pb.Export(name="node-0", challenge=ticket_bytes(handover))
    parts = seal_export(head, bytes(3 * CHUNK_BYTES), key_of("node-0"), [])
    chunks = cut(parts, 1)

    async def read():
        if meanwhile == "it is revoked":
            state.plan.roster.clear()
        elif meanwhile == "another is asked":
            handover.node = "node-1"
        return next(chunks).SerializeToString()

    vault = Vault(SimpleNamespace(state=state), tmp_path, lambda _: identity)
    context = SimpleNamespace(read=read, abort=mock.AsyncMock())
    asyncio.run(vault.handlers()["Deposit"].stream_unary(None, context))
    if meanwhile == "nothing":
        stored = (tmp_path / "final.sealed").read_bytes()
        assert stored == b"beer deposit 1\n" + np.concatenate(parts).tobytes()
    else:
        assert context.abort.called and not [*tmp_path.iterdir()]
        assert [*chunks], "the next node's deposit had to wait for all of this one"
