"""What this client trains. Put your own model and data here."""

import json
import math

import numpy as np
from wire import f32, pb


class Task:
    """The conformance task of section 5.3."""

    def __init__(self, node):
        size = node["options"].get("size", 70)
        tensors = [("bias", [5], False), ("table", [3, 40], True), ("weight", [size], False)]
        self.layout = pb.Layout()
        for name, shape, by_row in tensors:  # M1
            self.layout.tensors.add(name=name, shape=shape, role="ROLE_TRAINED", by_row=by_row)
        self.examples = 10 * (node["index"] + 1)
        i = np.arange(125 + size)
        self.initial = (((7 * i) % 17 - 8) / 8).astype(f32)
        self.target = (((5 * i + 11 * node["index"]) % 23 - 11) / 4).astype(f32)

    def gradient(self, x):
        return x - self.target

    def file(self, x):
        """The model as a safetensors file."""
        head, start = {}, 0
        for tensor in self.layout.tensors:
            end = start + 4 * math.prod(tensor.shape)
            head[tensor.name] = {
                "dtype": "F32",
                "shape": [*tensor.shape],
                "data_offsets": [start, end],
            }
            start = end
        encoded = json.dumps(head).encode()
        return len(encoded).to_bytes(8, "little") + encoded + x.tobytes()
