import asyncio
from unittest.mock import AsyncMock

from beer_flwr.fleet.bundle import Bundle
from beer_flwr.fleet.config import load_fleet
from beer_flwr.fleet.provision import provision
from beer_flwr.net.admin.admin import Admin
from beer_flwr.net.admin.steering import Steering
from beer_flwr.wire import beer_pb2 as pb


def test_a_dry_run_gives_the_relay_no_plan_that_it_could_enact(tmp_path):
    provision(load_fleet(None, ["fleet.nodes=2"]), tmp_path)
    admin = Admin(Bundle.load(tmp_path / "admin", "admin"))
    signed, _ = Bundle.load(tmp_path / "relays/relay-0", "relay").signed_plan()
    admin.status = AsyncMock(return_value=pb.StatusResponse(plan=signed))
    admin.apply = AsyncMock(return_value=["add node-1"])
    asyncio.run(Steering(admin, print).apply(dry_run=True))
    [request] = [call.args[0] for call in admin.apply.await_args_list]
    assert pb.Plan.FromString(request.plan.plan) == admin.plan
    assert not request.plan.signature
