"""BeerGrid: a strategy or loop sees whole models, while compressed ones travel."""

import copy
import logging
from functools import cache

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerAppComponents, ServerConfig, workflow
from flwr.server import strategy as legacy
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp import strategy as modern
from flwr.serverapp.strategy import FedAvg

from beer_flwr.errors import ConfigError
from beer_flwr.flower import BeerGrid, BeerStrategy, wrap
from beer_flwr.flower.arrays import from_record, to_record
from beer_flwr.flower.grid.coding import ANSWER, ORDER
from beer_flwr.flower.internals import encoded_size
from tests.flower import known, toy
from tests.flower.grid import FaultyGrid
from tests.support.manual import Page

DENSE = known.regression.initial["w"].nbytes


def regression(nodes=4, meddle=None):
    return FaultyGrid(wrap(known.client(known.regression)), nodes, meddle=meddle)


def trained(grid, rounds=8, strategy=None):
    strategy = strategy or FedAvg(fraction_evaluate=0)
    return from_record(strategy.start(grid, to_record(known.regression.initial), rounds).arrays)[
        "w"
    ]


@cache
def uncompressed():
    return trained(regression())


def assert_as_good(ours, theirs, within=1.3):
    """After 8 rounds the loss is a twelfth of its first, and still falls fast."""
    assert known.regression_loss(ours) < within * known.regression_loss(theirs)


def whole_models(grid):
    return [(c.round, c.partition) for c in grid.calls if encoded_size(c.message) > DENSE]


def ask(grid, node, arrays, kind="train"):
    content = RecordDict({"arrays": to_record(arrays), "config": ConfigRecord({"server-round": 1})})
    return Message(content, node, kind)


def test_it_is_a_grid_and_hands_on_what_it_does_not_know():
    inner = regression()
    inner.later_feature = lambda: "there"
    inner.pull_messages = lambda *, correlation: [] if correlation == 7 else None
    grid = BeerGrid(inner)
    assert isinstance(grid, Grid) and grid.run is inner.run and grid.later_feature() == "there"
    assert grid.pull_messages(correlation=7) == []
    with pytest.raises(ConfigError, match="Did you mean 'lowrank'"):
        BeerGrid(inner, "lowrang")


def test_only_a_nodes_first_model_travels_whole_and_every_byte_is_counted():
    plain, inner = regression(), regression()
    grid = BeerGrid(inner)
    assert_as_good(trained(grid, strategy=FedAvg()), trained(plain, strategy=FedAvg()))
    assert sorted(whole_models(inner)) == [(1, partition) for partition in range(4)]
    assert max(encoded_size(call.reply) for call in inner.calls) < DENSE / 5

    def moved(calls):
        return [sum(encoded_size(getattr(c, end)) for c in calls) for end in ("reply", "message")]

    traffic = grid.traffic
    counted = traffic.uploaded.total(), traffic.downloaded.total()
    assert counted == pytest.approx(moved(inner.calls), rel=0.002)  # a Grid adds each message's id
    assert (traffic.plain_uploaded, traffic.plain_downloaded) == pytest.approx(
        moved(plain.calls), 0.002
    )


def test_none_leaves_every_message_as_it_is():
    inner = regression()
    np.testing.assert_allclose(trained(BeerGrid(inner, "none")), uncompressed(), atol=1e-6)
    assert not any(ORDER in call.message.content for call in inner.calls)


def test_nodes_that_disagree_reach_the_optimum():
    grid = BeerGrid(FaultyGrid(wrap(toy.message_app()), 4), "lowrank:30%")
    result = FedAvg(fraction_evaluate=0).start(grid, ArrayRecord(toy.initial()), 150)
    assert toy.error(result.arrays, range(4)) < 1e-3


def test_an_app_that_all_but_solves_its_task_in_each_round_does_not_swing():
    """A step that reaches the nodes late makes such an app overshoot."""
    assert_as_good(trained(BeerGrid(regression()), 36), trained(regression(), 36), within=1.1)


def test_a_tenth_of_a_hundred_nodes_download_less_than_a_tenth():
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(128, 64)), rng.normal(size=(64, 256))

    def step(arrays, node, round_):
        """Each node has its own optimum, and a few directions matter most, as in a network."""
        optimum = left * np.random.default_rng(node).normal(1, 1, 64) / np.arange(1, 65) @ right
        arrays["w"] += (0.2 * (optimum - arrays["w"])).astype("f")
        return 1

    grid = BeerGrid(FaultyGrid(wrap(known.client(step)), 100))
    strategy = FedAvg(fraction_train=0.1, fraction_evaluate=0)
    strategy.start(grid, to_record({"w": np.zeros((128, 256), "f")}), 20)
    traffic = grid.traffic
    later_models = traffic.plain_downloaded - traffic.downloaded["joining"]
    assert traffic.downloaded["training"] < later_models / 10


class Halving(FedAvg):
    def halve(self, arrays):
        for key in list(arrays):
            arrays[key] = Array(arrays[key].numpy() / 2)

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        self.halve(arrays)
        return arrays, metrics


def test_what_a_strategy_does_to_the_model_in_a_helper_is_kept():
    grid = FaultyGrid(wrap(known.client(known.add_one)), 2)
    result = BeerStrategy(Halving()).start(grid, to_record(known.add_one.initial), 3)
    np.testing.assert_allclose(toy.flat(result.arrays), 0.875, atol=1e-6)


@pytest.mark.parametrize("pushes", [False, True])
@pytest.mark.parametrize("fault", ["restart", "lost reply", "stale state"])
def test_a_node_that_is_out_of_step_gets_the_model_again_and_trains_once(fault, pushes):
    states = {}

    def meddle(call, deliver):
        if call.is_step(2, 1):
            states["old"] = copy.deepcopy(inner.contexts[call.node].state)
        if call.is_step(3, 1) and fault == "lost reply":
            return deliver(call) and None
        if call.is_step(4, 1) and fault != "lost reply" and "old" in states:
            old = states.pop("old")
            inner.contexts[call.node].state = RecordDict() if fault == "restart" else old
        return deliver(call)

    class Pushing(BeerGrid):
        def send_and_receive(self, messages, timeout):
            ids = set(self.push_messages(messages))
            replies = [*self.pull_messages(ids), *self.pull_messages(ids)]
            assert {reply.metadata.reply_to_message_id for reply in replies} <= ids
            return replies

    class Counting(FedAvg):
        def aggregate_train(self, server_round, replies):
            counts.append(len(replies))
            return super().aggregate_train(server_round, replies)

    inner, counts = regression(meddle=meddle), []
    model = trained(
        (Pushing if pushes else BeerGrid)(inner), strategy=Counting(fraction_evaluate=0)
    )
    assert whole_models(inner)[4:] == [(4, 1)]
    assert counts == [4, 4, 3 if fault == "lost reply" else 4, 4, 4, 4, 4, 4]
    assert_as_good(model, uncompressed())


def test_an_exception_reaches_the_strategy_and_costs_no_whole_model():
    def step(arrays, node, round_):
        assert (node, round_) != (1, 3), "the disk was busy"
        return known.regression(arrays, node, round_)

    inner = FaultyGrid(wrap(known.client(step)), 4)
    trained(BeerGrid(inner))
    [failed] = [call.reply for call in inner.calls if call.reply.has_error()]
    assert "the disk was busy" in failed.error.reason and len(whole_models(inner)) == 4


@pytest.mark.parametrize(
    "damage",
    [
        {"update": b"\xff" * 9},
        {"format": 0},
        {"compressor": 7},
        {"key": "other"},
        {"outline": ["U99:w"]},
    ],
    ids=str,
)
def test_a_reply_that_cannot_be_read_becomes_an_error(damage):
    def spoil(call, deliver):
        reply = deliver(call)
        reply.content[ANSWER].update(damage)
        return reply

    grid = BeerGrid(regression(1, spoil))
    [reply] = grid.send_and_receive([ask(grid, *grid.get_node_ids(), known.regression.initial)])
    assert "BEER cannot read its reply" in reply.error.reason


def test_an_app_that_is_not_wrapped_trains_uncompressed_and_is_told_so(caplog):
    model = trained(BeerGrid(FaultyGrid(known.client(known.regression), 4)))
    np.testing.assert_allclose(model, uncompressed(), atol=1e-6)
    assert caplog.text.count("Is the ClientApp wrapped") == 1


def test_a_loop_may_give_each_node_a_model_of_its_own():
    def personal(grid):
        models = dict.fromkeys(grid.get_node_ids(), known.regression.initial)
        for _ in range(8):
            for reply in grid.send_and_receive([ask(grid, *each) for each in models.items()]):
                models[reply.metadata.src_node_id] = from_record(reply.content["arrays"])
        return [model["w"] for model in models.values()]

    ours, theirs = personal(BeerGrid(inner := regression(3))), personal(regression(3))
    assert len(whole_models(inner)) == 3
    for own, right, other in zip(ours, theirs, np.roll(theirs, 1, axis=0), strict=True):
        assert np.linalg.norm(own - right) < np.linalg.norm(own - other) / 3


def test_a_reply_that_is_no_update_and_a_query_travel_as_they_are():
    rng, seen = np.random.default_rng(0), []
    gradient = {"w": rng.normal(0, 1e-3, (100, 100)).astype(np.float32)}
    app = toy.app_of(lambda arrays, _: seen.append(arrays["w"]) or gradient)
    app.query()(lambda message, _: Message(message.content, reply_to=message))
    grid = BeerGrid(FaultyGrid(wrap(app), 1))
    for kind in ("train", "train", "query"):
        model = {"w": rng.normal(size=(100, 100)).astype(np.float32)}
        [reply] = grid.send_and_receive([ask(grid, *grid.get_node_ids(), model, kind)])
        returned = from_record(reply.content["arrays"])["w"]
        np.testing.assert_array_equal(returned, (model if kind == "query" else gradient)["w"])
        np.testing.assert_array_equal(returned if kind == "query" else seen[-1], model["w"])


@pytest.mark.parametrize("key", ["arrays", "model"])
def test_a_record_of_the_models_size_before_it_stays_exact(key):
    """As SCAFFOLD's control variate must. The model is compressed if its key tells it."""
    app, seen = ClientApp(), []

    @app.train()
    def train(message, context):
        seen.append(from_record(message.content["control"])["w"])
        known.regression(model := from_record(message.content[key]), 0, 0)
        content = {"control": to_record({"w": 0.9 * seen[-1]}), key: to_record(model)}
        return Message(RecordDict(content), reply_to=message)

    grid = BeerGrid(inner := FaultyGrid(wrap(app), 1))
    model = to_record(known.regression.initial)
    for control in np.random.default_rng(0).normal(size=(3, 300, 32)).astype("f"):
        content = RecordDict({"control": to_record({"w": control}), key: model})
        [reply] = grid.send_and_receive([Message(content, *grid.get_node_ids(), "train")])
        np.testing.assert_array_equal(seen[-1], control)
        np.testing.assert_array_equal(from_record(reply.content["control"])["w"], 0.9 * control)
        model = reply.content[key]
    assert (encoded_size(inner.calls[-1].reply) < 1.5 * DENSE) == (key == "arrays")


def test_integers_are_as_the_strategy_makes_them():
    def step(arrays, node, round_):
        arrays["counts"] = arrays["counts"].astype(int) + 2 * node
        arrays["steps"] = np.array(int(arrays["steps"]) + node)
        return known.regression(arrays, node, round_)

    def end(grid):
        initial = known.regression.initial | {"counts": np.arange(3), "steps": np.array(0)}
        return from_record(FedAvg().start(grid, to_record(initial), 3).arrays)

    inner = FaultyGrid(wrap(known.client(step)), 2)
    ours, theirs = end(BeerGrid(inner)), end(FaultyGrid(known.client(step), 2))
    assert list(ours) == list(theirs)
    for name in ("counts", "steps"):
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-12)
    assert len(whole_models(inner)) == 2


def test_a_strategy_that_widens_the_type_costs_no_whole_model():
    inner = regression()
    assert (
        trained(BeerGrid(inner), 4, modern.FedAdam()).dtype
        == trained(regression(), 4, modern.FedAdam()).dtype
    )
    assert len(whole_models(inner)) == 4


def test_a_small_model_travels_as_it_is():
    inner = FaultyGrid(wrap(toy.message_app()), 2)
    FedAvg().start(BeerGrid(inner), ArrayRecord(toy.initial()), 2)
    assert not any(ORDER in call.message.content for call in inner.calls)


def test_variances_stay_positive_and_pruned_weights_zero():
    mask = np.random.default_rng(0).random((300, 32)) < 0.5

    def step(arrays, node, round_):
        assert not arrays["w"][mask].any() and (arrays["0"] >= 0).all()
        examples = known.regression(arrays, node, round_)
        arrays["w"][mask] = 0
        arrays["0"] = 10 ** np.random.default_rng([node, round_]).uniform(-6, 0, 200).astype("f")
        return examples

    inner = FaultyGrid(wrap(known.client(step)), 3)
    initial = to_record(known.regression.initial | {"0": np.ones(200, "f")})
    final = from_record(FedAvg(fraction_evaluate=0).start(BeerGrid(inner), initial, 12).arrays)
    assert not any(call.reply.has_error() for call in inner.calls)
    assert not final["w"][mask].any() and (final["0"] > 0).all()


def test_a_node_that_sends_garbage_costs_the_others_no_whole_model():
    def step(arrays, node, round_):
        examples = known.regression(arrays, node, round_)
        arrays["w"] *= np.nan if node == 4 else 1
        return examples

    class Careful(FedAvg):
        def aggregate_train(self, server_round, replies):
            sound = [r for r in replies if np.isfinite(toy.flat(r.content["arrays"])).all()]
            assert len(sound) == 4
            return super().aggregate_train(server_round, sound)

    inner = FaultyGrid(wrap(known.client(step)), 5)
    assert_as_good(trained(BeerGrid(inner), strategy=Careful(fraction_evaluate=0)), uncompressed())
    assert len(whole_models(inner)) == 5


# Privacy


@pytest.mark.parametrize("side", ["Server", "Client"])
def test_central_privacy_clips_and_adds_noise_as_it_does_alone(side):
    """Each model is the last, plus the mean of updates no longer than the bound, plus the noise."""
    bound, noises, lengths = 0.05, [], []

    class Watching(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            self.sent = toy.flat(arrays)
            return super().configure_train(server_round, arrays, config, grid)

        def aggregate_train(self, server_round, replies):
            lengths.extend(
                np.linalg.norm(toy.flat(r.content["arrays"]) - self.sent) for r in replies
            )
            arrays, metrics = super().aggregate_train(server_round, replies)
            self.mean = toy.flat(arrays)
            return arrays, metrics

    def run(compressor):
        app = known.client(known.regression, mods=[fixedclipping_mod] * (side == "Client"))
        inner = Watching(fraction_evaluate=0)
        private = getattr(modern, f"DifferentialPrivacy{side}SideFixedClipping")(
            inner, 0.1, bound, 4
        )
        np.random.seed(0)
        private.start(
            BeerGrid(FaultyGrid(wrap(app), 4), compressor),
            to_record(known.regression.initial),
            6,
            evaluate_fn=lambda n, arrays: (
                noises.append(toy.flat(arrays) - inner.mean) if n else None
            ),
        )

    run("none"), run("auto")
    assert max(lengths) <= bound * (1 + 1e-5) and min(lengths) > bound / 2
    np.testing.assert_allclose(noises[6:], noises[:6], atol=1e-7)
    assert np.std(noises) == pytest.approx(0.1 * bound / 4, rel=0.02)


def test_secure_aggregation_passes_through_and_the_log_says_so(caplog):
    given = []

    class Client(toy.Client):
        def fit(self, parameters, config):
            given.append(toy.flat(parameters))
            return toy.pulled(parameters, self.partition, 0.2), 1, {}

    def evaluate_fn(number, arrays, config):
        models.append(toy.flat(arrays))

    server, models = ServerApp(), []

    @server.main()
    def main(grid, context):
        initial = ndarrays_to_parameters(toy.initial())
        strategy = legacy.FedAvg(
            fraction_evaluate=0, initial_parameters=initial, evaluate_fn=evaluate_fn
        )
        context = LegacyContext(context, ServerConfig(num_rounds=3), strategy)
        workflow.DefaultWorkflow(workflow.SecAggPlusWorkflow(3, 2, max_weight=1))(grid, context)

    client = wrap(ClientApp(lambda context: Client(context).to_client(), mods=[secaggplus_mod]))
    wrap(server)(FaultyGrid(client, 3), Context(1, 1, {}, RecordDict(), {}))
    np.testing.assert_array_equal(given, np.repeat(models[:3], 3, axis=0))
    optimum = toy.optimum(range(3), weighted=False)
    np.testing.assert_allclose(models[3], optimum + 0.8**3 * (models[0] - optimum), atol=1e-4)
    assert caplog.text.count("were not compressed") == 1


# The older API


def test_an_app_with_a_server_fn_needs_only_wrap(caplog):
    caplog.set_level(logging.INFO, "flwr")

    class Client(NumPyClient):
        def __init__(self, context):
            self.node = context.node_config["partition-id"]

        def get_parameters(self, config):
            return [known.regression.initial["w"]]

        def fit(self, parameters, config):
            examples = known.regression(arrays := {"w": parameters[0].copy()}, self.node, 0)
            return [arrays["w"]], examples, {}

    def server_fn(context):
        strategy = legacy.FedAvg(
            fraction_evaluate=0, evaluate_fn=lambda _, a, __: models.append(a[0])
        )
        return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=8))

    models = []
    grid = FaultyGrid(wrap(ClientApp(lambda context: Client(context).to_client())), 4)
    wrap(ServerApp(server_fn=server_fn))(grid, Context(1, 1, {}, RecordDict(), {}))
    assert_as_good(models[-1], uncompressed())
    assert len(whole_models(grid)) == 4
    assert "times as much" in caplog.text


def test_the_manuals_own_loop_prints_its_bytes(capsys):
    names = {"app": ServerApp(), "train_in_my_own_way": trained}
    exec(Page("docs/flower.md").sample("python", "BeerGrid"), names)
    names["app"](regression(), Context(1, 1, {}, RecordDict(), {}))
    assert "times as much" in capsys.readouterr().out


def test_a_main_may_be_registered_on_a_wrapped_server_app():
    app, grids = wrap(ServerApp(), compressor="sign"), []
    app.main()(lambda grid, context: grids.append(grid))
    app(regression(), Context(1, 1, {}, RecordDict(), {}))
    assert isinstance(grids[0], BeerGrid)
