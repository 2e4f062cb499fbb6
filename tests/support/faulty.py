"""The digits, on devices with something wrong. Each option is a list of the nodes that it befalls.

`bright` has pixels 255 times too large, `steep` gradients 1,000 times too large, `nan` a NaN in
every seventh batch and `all-nan` in every batch. Each gradient takes `seconds`.
"""

import time
from dataclasses import replace

import numpy as np

from beer_flwr.tasks.digits import Digits


class Faulty(Digits):
    max_loss = None

    def __init__(self, node):
        super().__init__(replace(node, options={"partition": "iid"}))
        self.seconds = node.options.get("seconds", 0)
        self.faults = {k for k, v in node.options.items() if k != "seconds" and node.index in v}
        self.calls = 0
        if "bright" in self.faults:
            self.train = 255 * self.train[0], self.train[1]

    def gradient(self, parameters):
        time.sleep(self.seconds)
        self.calls += 1
        loss, gradients = super().gradient(parameters)
        if "steep" in self.faults:
            return loss, {name: 1000 * each for name, each in gradients.items()}
        if "all-nan" in self.faults or ("nan" in self.faults and self.calls % 7 == 0):
            return np.nan, {name: np.nan * each for name, each in gradients.items()}
        return loss, gradients
