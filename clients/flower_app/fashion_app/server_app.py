"""An ordinary ServerApp, in which the setting `strategy` picks FedAvg or BEER."""

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from beer_flwr.flower import BeerStrategy
from fashion_app import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    run = context.run_config

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
        test_set = task.load_split(run["data-dir"], "t10k")
        return MetricRecord(task.test(arrays.to_numpy_ndarrays(), *test_set))

    if run["strategy"].lower() == "beer":
        strategy = BeerStrategy.from_run_config(run, fraction_evaluate=run["fraction-evaluate"])
    elif run["strategy"].lower() == "fedavg":
        strategy = FedAvg(fraction_evaluate=run["fraction-evaluate"])
    else:
        raise ValueError(f"strategy must be 'beer' or 'fedavg', not {run['strategy']!r}.")

    result = strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(task.initial_weights(run["seed"])),
        num_rounds=run["num-server-rounds"],
        train_config=ConfigRecord({"lr": run["lr"]}),
        evaluate_fn=evaluate,
    )
    if run["save-to"]:
        np.savez(run["save-to"], *result.arrays.to_numpy_ndarrays())
