"""Five rounds. In the second every reply is lost. After the third, `drill.sh` kills
a SuperNode and starts it again."""

import json
import time
from pathlib import Path

from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from beer_flwr.flower import BeerGrid, wrap
from beer_flwr.flower.arrays import to_record
from beer_flwr.flower.proxy import GridProxy
from tests.flower import known

client = wrap(known.client(known.regression))
server = ServerApp()


class ImpatientGrid(GridProxy):
    hangs_up, whole = False, 0

    def send_and_receive(self, messages, timeout):
        self.whole += sum("w" in message.content["arrays"] for message in messages)
        if not self.hangs_up:
            return self.inner.send_and_receive(messages, timeout=timeout)
        self.hangs_up = False
        self.inner.send_and_receive(messages, timeout=timeout)
        return []


@server.main()
def main(grid, context):
    folder, grid = Path(context.run_config["folder"]), ImpatientGrid(grid)
    replies, whole = [], []

    class Counting(FedAvg):
        def aggregate_train(self, server_round, results):
            replies.append(sum(reply.has_content() for reply in results))
            whole.append(grid.whole)
            grid.whole, grid.hangs_up = 0, server_round == 1
            if server_round == 3:
                (folder / "kill").touch()
                known_nodes = set(grid.get_node_ids())
                while set(grid.get_node_ids()) <= known_nodes:
                    time.sleep(1)
            return super().aggregate_train(server_round, results)

    strategy = Counting(fraction_evaluate=0, min_train_nodes=3, min_available_nodes=3)
    result = strategy.start(BeerGrid(grid), to_record(known.regression.initial), 5)
    loss = known.regression_loss(result.arrays["w"].numpy())
    text = json.dumps({"replies": replies, "whole models": whole, "loss": loss})
    (folder / "result.json").write_text(text)
