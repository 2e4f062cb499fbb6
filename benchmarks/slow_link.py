"""Wall time to 83% with real clients on slow links, against the least that FedAvg could take."""

import time
from dataclasses import replace

from safetensors.numpy import load_file

from beer_flwr.core.layout import Model
from beer_flwr.report.run_folder import RunFolder, mean_model
from beer_flwr.simulate.vector.simulation import Simulation
from benchmarks import upload
from benchmarks.fleet import deploy, make_fleet
from benchmarks.results import Result

UP, DOWN, ROUND_TRIP = 1e6, 10e6, 0.05


def measure() -> list[Result]:
    with upload.workers() as pool:
        (ours, our_reach), (theirs, their_reach) = (
            upload.tuned(pool, upload.MILD, name, upload.MILD_CHOICES[name])
            for name in ("beer", "fedavg")
        )
    settings = replace(ours, rounds=int(our_reach.round)).settings("constant")
    recipe = Simulation(make_fleet(ours.settings("constant"))).recipe  # `auto` heeds the rounds
    settings["training.tracker-interval"] = recipe.tracker_interval
    settings["training.outer-lr"] = recipe.outer_lr
    settings["training.consensus-rounds"] = 0
    with deploy(settings, up=UP, down=DOWN, delay=ROUND_TRIP / 2) as fleet:
        seconds = max(summary.seconds for summary in fleet.train())
        paths = [RunFolder(fleet.folder / "out" / name).model_path() for name in fleet.fleet.names]
        mean = mean_model(map(load_file, paths))[0]

    objective = Simulation(make_fleet(theirs.settings("constant"))).objectives.first
    model = Model(objective.layout.flatten(mean), objective.initial.buffers, {})
    accuracy = objective.evaluate(model)["accuracy"]
    assert accuracy >= upload.GOAL, f"the real fleet reached only {accuracy:.1%}"

    began = time.perf_counter()  # as if every FedAvg node had a core to itself
    for _ in range(int(their_reach.round)):
        objective.gradient(objective.initial, theirs.lr, theirs.local_steps)
    bound = time.perf_counter() - began + their_reach.round * ROUND_TRIP
    bound += 8 * their_reach.sent / UP + 8 * their_reach.received / DOWN
    name = "Time to 83% at 1 Mbit/s up, 10 down and 50 ms"
    return [
        Result(name, f"{seconds:.1f} s", f"{bound:.1f} s or more on FedAvg", bound / seconds, 5)
    ]
