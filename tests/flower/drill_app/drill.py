"""Five rounds. In the second every reply is late, and after it `drill.sh` kills two SuperNodes."""

import json
import time
from pathlib import Path

from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp

from beer_flwr.flower import BeerStrategy, wrap
from tests.flower import toy

client = wrap(toy.message_app(noise=0.1))
server = ServerApp()


class ImpatientGrid:
    def __init__(self, grid):
        self.grid, self.get_node_ids = grid, grid.get_node_ids
        self.hang_up = False

    def send_and_receive(self, messages, timeout):
        hang_up, self.hang_up = self.hang_up, False
        return self.grid.send_and_receive(messages, timeout=0 if hang_up else timeout)


@server.main()
def main(grid, context):
    folder, grid, models = Path(context.run_config["folder"]), ImpatientGrid(grid), []

    def after(round_, arrays):
        models.append(toy.flat(arrays).tolist())
        grid.hang_up = round_ == 1
        if round_ == 2:
            (folder / "kill").touch()
            known = set(grid.get_node_ids())
            while set(grid.get_node_ids()) <= known:
                time.sleep(1)

    strategy = BeerStrategy(fraction_evaluate=0, min_available_nodes=1, grace=600)
    result = strategy.start(grid, ArrayRecord(toy.initial()), 5, evaluate_fn=after)
    calls = [metrics["calls"] for metrics in result.train_metrics_clientapp.values()]
    (folder / "result.json").write_text(json.dumps({"models": models, "calls": calls}))
