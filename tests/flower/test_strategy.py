"""BeerStrategy and wrapped apps while nothing goes wrong."""

import logging

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.server import Server, SimpleClientManager
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg, Result

from beer_flwr.errors import ConfigError, TaskError
from beer_flwr.flower import BeerStrategy, wrap
from beer_flwr.flower.arrays import from_record, to_record
from beer_flwr.flower.graph.messages import OWN
from beer_flwr.flower.internals import encoded_size
from tests.flower import toy
from tests.flower.grid import RING, FaultyGrid, train

BOTH_APIS = pytest.mark.parametrize("make", [toy.message_app, toy.numpy_app])


@BOTH_APIS
def test_it_reaches_the_optimum_that_fedavg_reaches(make, route):
    result = train(FaultyGrid(wrap(make()), 4), 40, fraction_evaluate=0, **route)
    assert toy.error(result.arrays, range(4)) < 0.03


def test_uniform_weighting_counts_each_node_once(route):
    result = train(
        FaultyGrid(wrap(toy.message_app()), 3),
        30,
        weighting="uniform",
        fraction_evaluate=0,
        **route,
    )
    assert toy.error(result.arrays, range(3), weighted=False) < 0.03


def test_a_numpy_client_without_data_may_return_no_arrays(route):
    class Client(toy.Client):
        def fit(self, parameters, config):
            weights, examples, metrics = super().fit(parameters, config)
            return (weights, examples, metrics) if self.partition < 2 else ([], 0, metrics)

    app = ClientApp(lambda context: Client(context).to_client())
    result = train(FaultyGrid(wrap(app), 3), 30, fraction_evaluate=0, **route)
    assert toy.error(result.arrays, range(2)) < 0.03


def test_without_compression_or_momentum_its_mean_model_is_fedavgs():
    fedavg = FedAvg().start(FaultyGrid(wrap(toy.message_app()), 3), ArrayRecord(toy.initial()), 1)
    beer = train(FaultyGrid(wrap(toy.message_app()), 3), 1, algorithm="gt", schedule="constant")
    np.testing.assert_allclose(toy.flat(beer.arrays), toy.flat(fedavg.arrays), atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"compressor": name, **RING}
        for name in ("none", "quant:4", "topk:30%", "randk:50%", "gsgd:6", "topsign:50%")
    ]
    + [{"algorithm": "choco"}, {"algorithm": "dsgd"}, {"topology": "star"}]
    + [{}, {"compressor": "none"}, {"compressor": "topk:30%"}],
    ids=str,
)
def test_other_settings_learn_too(settings):
    result = train(FaultyGrid(wrap(toy.message_app()), 3), 20, fraction_evaluate=0, **settings)
    start, end = (toy.flat(a) - toy.optimum(range(3)) for a in (toy.initial(), result.arrays))
    assert np.linalg.norm(end) < 0.2 * np.linalg.norm(start)


@pytest.mark.parametrize(
    ("topology", "neighbours"),
    [
        ("ring", {0: {1, 4}, 1: {0, 2}, 2: {1, 3}, 3: {2, 4}, 4: {3, 0}}),
        ([(0, 3), (3, 1), (3, 2), (2, 4)], {0: {3}, 1: {3}, 2: {3, 4}, 3: {0, 1, 2}, 4: {2}}),
    ],
)
def test_a_delta_reaches_the_neighbours_and_nobody_else(topology, neighbours):
    grid = FaultyGrid(wrap(toy.message_app()), 5)
    train(grid, 3, topology=topology, fraction_evaluate=0)
    author = {
        call.reply.content["beer.arrays"][OWN].data: call.partition
        for call in grid.calls
        if call.is_step(2)
    }
    received = {
        call.partition: {author[parcel.data] for parcel in call.arrays.values()}
        for call in grid.calls
        if call.is_step(3)
    }
    assert received == neighbours


def test_on_a_graph_dense_weights_travel_only_at_the_start_and_at_the_end():
    app = toy.app_of(lambda arrays, partition: {"w": 0.9 * arrays["w"] + partition})
    initial = {"w": np.random.default_rng(0).normal(size=20_000).astype(np.float32)}
    grid, strategy, dense = FaultyGrid(wrap(app), 4), BeerStrategy(**RING), initial["w"].nbytes
    strategy.start(grid, to_record(initial), 5, evaluate_fn=lambda *_: None)

    def large(message, share):
        return sum(r.count_bytes() for r in message.content.array_records.values()) > dense * share

    downloads = [call.order.kind for call in grid.calls if large(call.message, 0.5)]
    assert downloads == ["step"] * 4 + ["evaluate"] * 4
    assert [call.order.kind for call in grid.calls if large(call.reply, 0.15)] == ["collect"] * 4
    uploaded = strategy.traffic.uploaded
    assert uploaded["training"] < 4 * 5 * dense / 10
    assert uploaded["closing"] < 4 * dense


@BOTH_APIS
def test_both_kinds_of_evaluation_work_and_end_on_the_returned_model(make, route):
    def evaluate_fn(server_round, arrays):
        return MetricRecord(
            {"error": float(np.abs(toy.flat(arrays) - toy.optimum(range(3))).max())}
        )

    result = BeerStrategy(**route).start(
        FaultyGrid(wrap(make()), 3), ArrayRecord(toy.initial()), 10, evaluate_fn=evaluate_fn
    )
    central, federated = result.evaluate_metrics_serverapp, result.evaluate_metrics_clientapp
    assert list(central) == list(range(11))
    assert central[0]["error"] > central[5]["error"] > central[10]["error"]
    assert central[10]["error"] == pytest.approx(evaluate_fn(10, result.arrays)["error"], abs=1e-6)
    assert [metrics["round"] for metrics in federated.values()] == pytest.approx(range(1, 11))
    losses = [toy.distance(result.arrays, partition) for partition in range(3)]
    assert federated[10]["loss"] == pytest.approx(
        np.average(losses, weights=[10, 20, 30]), 1e-6 if route is RING else 0.01
    )
    assert result.train_metrics_clientapp[10]["loss"] < result.train_metrics_clientapp[1]["loss"]


def test_the_app_trains_once_a_round_and_keeps_its_state():
    metrics = train(FaultyGrid(wrap(toy.message_app()), 3), 4).train_metrics_clientapp
    assert [m["calls"] for m in metrics.values()] == pytest.approx([1, 2, 3, 4])
    assert [m["round"] for m in metrics.values()] == pytest.approx([1, 2, 3, 4])


@BOTH_APIS
def test_the_apps_own_mods_see_ordinary_messages_and_only_their_own_state(make):
    seen = []

    def mod(message, context, call_next):
        (record,) = message.content.array_records.values()
        seen.append((message.metadata.message_type, len(record), [*context.state.array_records]))
        context.state.clear()
        return call_next(message, context)

    train(FaultyGrid(wrap(make([mod])), 2), 3)
    assert sorted(seen) == [("evaluate", 2, [])] * 6 + [("train", 2, [])] * 6


def test_wrapping_keeps_the_lifespan_and_later_handlers():
    app, events = wrap(wrap(toy.message_app())), []

    @app.lifespan()
    def lifespan(context):
        events.append("enter")
        yield
        events.append("exit")

    @app.query()
    def query(message, context):
        return Message(RecordDict({"said": ConfigRecord({"hi": True})}), reply_to=message)

    grid = FaultyGrid(app, 1)
    (reply,) = grid.send_and_receive([Message(RecordDict(), grid.node_of(0), "query")])
    assert reply.content["said"]["hi"]
    assert events == ["enter", "exit"]


def test_a_subclass_sets_the_config_as_it_would_for_fedavg():
    class Resting(BeerStrategy):
        def configure_train(self, server_round, arrays, config, grid):
            config["lr"] = 0.0
            return super().configure_train(server_round, arrays, config, grid)

    result = Resting().start(FaultyGrid(wrap(toy.message_app()), 2), ArrayRecord(toy.initial()))
    np.testing.assert_array_equal(toy.flat(result.arrays), toy.flat(toy.initial()))


def test_a_subclass_can_ask_the_nodes_its_own_questions():
    app, heard = toy.message_app(), []

    @app.query()
    def query(message, context):
        return Message(RecordDict({"beer": ConfigRecord(context.node_config)}), reply_to=message)

    class Asking(BeerStrategy):
        def configure_train(self, server_round, arrays, config, grid):
            questions = [Message(RecordDict(), node, "query") for node in grid.get_node_ids()]
            heard.extend(
                r.content["beer"]["partition-id"] for r in grid.send_and_receive(questions)
            )
            return super().configure_train(server_round, arrays, config, grid)

    Asking().start(FaultyGrid(wrap(app), 2), ArrayRecord(toy.initial()), 2)
    assert heard == [0, 1, 0, 1]


def test_an_apps_own_record_keys_are_kept():
    app = ClientApp()

    @app.train()
    def step(message, context):
        weights = message.content["model"].to_numpy_ndarrays()
        weights[0] += message.content["beer"]["by"] * context.node_config["partition-id"]
        count = MetricRecord({"n": 1 + 2 * context.node_config["partition-id"]})
        return Message(RecordDict({"out": ArrayRecord(weights), "m": count}), reply_to=message)

    keys = {"arrayrecord_key": "model", "configrecord_key": "beer", "weighted_by_key": "n"}
    result = BeerStrategy(**keys, **RING).start(
        FaultyGrid(wrap(app), 2),
        ArrayRecord([np.zeros(1)]),
        1,
        train_config=ConfigRecord({"by": 4}),
    )
    assert toy.flat(result.arrays) == [3]
    assert not result.evaluate_metrics_clientapp


def test_a_strategy_can_start_again_on_the_same_nodes(route):
    grid, strategy = FaultyGrid(wrap(toy.message_app()), 3), BeerStrategy(**route)
    first, second = (strategy.start(grid, ArrayRecord(toy.initial()), 4) for _ in range(2))
    np.testing.assert_allclose(toy.flat(first.arrays), toy.flat(second.arrays), atol=1e-3)


def test_each_kind_of_array_comes_back_as_it_should(route):
    initial = {
        "z.half": np.ones(40, np.float16),
        "bn.running_var": np.ones(3, np.float32),
        "bn.num_batches_tracked": np.array(0),
        "scalar": np.array(1.0),
        "empty": np.zeros((0, 4), np.float32),
        "unused": np.random.default_rng(0).normal(size=100_000).astype(np.float32),
    }

    def step(arrays, partition):
        assert [(k, a.shape) for k, a in arrays.items()] == [
            (k, a.shape) for k, a in initial.items()
        ]
        assert all(arrays[k].dtype == a.dtype for k, a in initial.items() if a.dtype.kind == "f")
        assert (arrays["bn.running_var"] > 0).all()
        return arrays | {
            "z.half": arrays["z.half"] * np.float16(0.8),
            "bn.running_var": np.full(3, [1e-6, 4][partition], np.float32),
            "bn.num_batches_tracked": arrays["bn.num_batches_tracked"] + 5,
            "scalar": arrays["scalar"] * 0.8,
        }

    strategy = BeerStrategy(**route)
    result = strategy.start(FaultyGrid(wrap(toy.app_of(step)), 2), to_record(initial), 30)
    final = from_record(result.arrays)
    step(final, 0)
    assert final["bn.num_batches_tracked"] == 150
    np.testing.assert_allclose(final["bn.running_var"], 2, rtol=1e-3)
    assert np.abs(final["z.half"]).max() < 0.05 > abs(final["scalar"])
    np.testing.assert_array_equal(final["unused"], initial["unused"])
    assert strategy.traffic.uploaded["training"] / 60 < 1200  # not the 31,250 of 2.5 bits each


def test_on_a_graph_frozen_arrays_travel_only_in_the_first_round():
    initial = {"body.w": np.arange(50_000, dtype=np.float32), "head.w": np.ones(4, np.float32)}
    app = toy.app_of(lambda arrays, _: arrays | {"head.w": arrays["head.w"] / 2})
    strategy, grid = BeerStrategy(frozen=["body.*"], **RING), FaultyGrid(wrap(app), 2)
    final = from_record(strategy.start(grid, to_record(initial)).arrays)
    np.testing.assert_array_equal(final["body.w"], initial["body.w"])
    assert sum(strategy.traffic.uploaded.values()) < 5000
    carrying = [call.round for call in grid.calls if "body.w" in call.arrays]
    assert carrying == [1, 1]
    with pytest.raises(TaskError, match=r"changed 'head.w'. Take it out of `frozen`"):
        BeerStrategy(frozen=["head.w"], **RING).start(FaultyGrid(wrap(app), 2), to_record(initial))


def test_the_log_ends_with_the_verdict(caplog, route):
    caplog.set_level(logging.INFO, "flwr")
    strategy, grid = BeerStrategy(**route), FaultyGrid(wrap(toy.message_app()), 3)
    strategy.start(grid, ArrayRecord(toy.initial()), 10)
    verdict = strategy.verdict
    assert caplog.messages[-3:] == [f"BEER: {line}" for line in verdict.lines]
    assert verdict.agreed and verdict.learned
    assert verdict.bytes_sent == round(sum(encoded_size(call.reply) for call in grid.calls) / 3)
    assert verdict.bytes_received == round(strategy.traffic.downloaded.total() / 3)
    assert verdict.fedavg_bytes == pytest.approx(10 * 4 * 647, rel=0.25)


@pytest.mark.parametrize(
    ("settings", "moved"),
    [({"lr": 0.5}, 2), ({"schedule": "decay"}, 3.5), ({"momentum": 0.5}, 1.875)],
)
def test_its_own_settings_change_the_step(settings, moved):
    """The app adds 1 a round. With momentum, it does so only in the first."""

    def step(arrays, _):
        return {"w": arrays["w"] + ("momentum" not in settings or not arrays["w"].any())}

    grid, initial = FaultyGrid(wrap(toy.app_of(step)), 2), to_record({"w": np.zeros(4, "f")})
    result = BeerStrategy(fraction_evaluate=0, **settings).start(grid, initial, 4)
    np.testing.assert_allclose(toy.flat(result.arrays), moved, atol=0.01)


class Stopping(FedAvg):
    """With the `should_stop` that Flower 1.43 adds, and rounds that push and pull."""

    def start(self, grid, initial_arrays, num_rounds=3, timeout=3600, should_stop=None):
        result = Result(arrays=initial_arrays)
        for number in range(1, num_rounds + 1):
            asked = self.configure_train(number, result.arrays, ConfigRecord(), grid)
            replies = grid.pull_messages(grid.push_messages(asked))
            result.arrays, _ = self.aggregate_train(number, replies)
            if should_stop(number, result):
                break
        return result


def test_an_argument_of_a_later_flower_is_passed_on_and_a_stop_stops(route):
    grid = FaultyGrid(wrap(toy.app_of(lambda arrays, _: {"w": arrays["w"] + 1})), 2)
    result = BeerStrategy(Stopping(), **route).start(
        grid, to_record({"w": np.zeros(4, "f")}), 6, should_stop=lambda number, _: number == 2
    )
    np.testing.assert_allclose(toy.flat(result.arrays), 2, atol=0.01)


def test_the_verdict_warns_of_nodes_that_were_far_apart(caplog):
    strategy = BeerStrategy(topology="ring", fraction_evaluate=0)
    strategy.start(FaultyGrid(wrap(toy.message_app()), 12), ArrayRecord(toy.initial()), 3)
    assert strategy.verdict.agreed is False
    assert "The nodes disagreed before closing" in caplog.messages[-1]


@pytest.mark.parametrize(("guard", "clipped"), [("auto", True), (0, False)])
def test_a_graphs_guard_can_be_turned_off(guard, clipped):
    app = toy.app_of(lambda arrays, node: {"w": arrays["w"] + (1 if node else 1001)})
    initial = to_record({"w": np.zeros(4, np.float32)})
    result = BeerStrategy(guard=guard, **RING).start(FaultyGrid(wrap(app), 5), initial, 3)
    assert (toy.flat(result.arrays) != pytest.approx([603] * 4, rel=0.01)) == clipped


def test_settings_come_from_the_run_config():
    run_config = {"lr": 9, "beer.topology": "[[0, 2], [2, 1]]", "beer.fraction-evaluate": 0.0}
    grid = FaultyGrid(wrap(toy.message_app()), 3)
    strategy = BeerStrategy.from_run_config(run_config, topology="star", compressor="none")
    result = strategy.start(grid, ArrayRecord(toy.initial()))
    assert grid.heard(3) == {0: {2}, 1: {2}, 2: {0, 1}}
    assert not result.evaluate_metrics_clientapp


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"topology": "rng"}, "topology: 'rng' is not a topology. Did you mean 'ring'?"),
        ({"topology": [[0, 1], [2, 3]]}, "no path leads from partition 0 to partition 2"),
        ({"topology": [["a", "b"]]}, "an edge list joins partition-ids"),
        ({"compressor": "topk"}, "'topk' needs a count"),
        ({"compresor": "sign"}, "Did you mean 'compressor'?"),
        ({"gamma": 2}, "must be a number above 0 and at most 1"),
        ({"strategy": "FedProx"}, "takes a strategy from flwr.serverapp.strategy"),
        ({"strategy": FedAvg(), "fraction_train": 0.5}, "give it to FedAvg instead"),
        ({"rounds": 5}, "Pass num_rounds to start()."),
        ({"algorithm": "fedavg"}, "choose from beer-mesh, beer, choco, gt, dsgd"),
        ({"guard": 3}, "Use one such as FedTrimmedAvg"),
        ({"retries": -1}, "retries: must be a whole number from 0"),
    ],
)
def test_a_wrong_setting_is_refused_at_once(settings, message):
    with pytest.raises(ConfigError) as error:
        BeerStrategy(**settings)
    assert message in str(error.value)


def test_it_cannot_be_driven_by_another_strategy():
    private = DifferentialPrivacyServerSideFixedClipping(BeerStrategy(), 1, 1, 2)
    with pytest.raises(ConfigError, match=r"only through its own start\(\)"):
        private.start(FaultyGrid(wrap(toy.message_app()), 2), ArrayRecord(toy.initial()))


def test_the_server_of_a_server_fn_is_told_what_to_write():
    server = Server(client_manager=SimpleClientManager(), strategy=BeerStrategy())
    with pytest.raises(ConfigError, match=r"wrap\(ServerApp\(server_fn"):
        server.fit(num_rounds=1, timeout=None)


def test_wrap_takes_only_a_client_app():
    with pytest.raises(ConfigError, match=r"wrap\(ClientApp\(client_fn\)\)"):
        wrap(toy.Client)


@BOTH_APIS
def test_on_a_graph_an_app_that_was_not_wrapped_is_told_so(make):
    with pytest.raises(TaskError, match="Is the ClientApp wrapped"):
        train(FaultyGrid(make(), 2), 3, **RING)
