"""Steps in which the admin pulls the subject's model."""

import os

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from beer_flwr.conformance.client.mirror import require_close
from beer_flwr.conformance.client.steps.stream import StreamSteps
from beer_flwr.conformance.client.watch import NAME, N
from beer_flwr.conformance.script import Failure, require, show
from beer_flwr.errors import PayloadError
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire.exports import export_head, open_export


class ExportSteps(StreamSteps[N]):
    async def do_pull(self) -> None:
        wanted = pb.ExportWanted(pull=self._stream.sent + 1, challenge=os.urandom(20))
        self._send(pb.RelayFrame(export_wanted=wanted))
        await self.until(lambda: wanted.pull in self.exports, f"an export with pull={wanted.pull}")
        body = np.frombuffer(self.exports.pop(wanted.pull), np.uint8).copy()
        try:
            head = export_head(body)
            file = open_export(body, self.signer, self.stage.keys("admin", "admin").signer)
            tensors = safetensors.numpy.load(file.tobytes())
        except (PayloadError, SafetensorError, KeyError) as error:
            raise Failure("a safetensors file, sealed for the admin", show(error)) from None
        due = {
            "round": self.mirror.round,
            "run": self.view.run,
            "name": NAME,
            "challenge": wanted.challenge,
            "certificate": self.stage.keys(NAME, "node").der,
        }
        for field, value in due.items():
            seen = getattr(head, field)
            require(seen == value, None, f"the {field} {show(value)} in the Export", seen)
        layout = self.task.layout
        shapes = {tensor.name: tensor.shape for tensor in layout.tensors}
        seen = {name: array.shape for name, array in tensors.items()}
        require(seen == shapes, None, f"the tensors {show(shapes)}", seen)
        require_close(layout.flatten(tensors), self.mirror.x, None, "the exported x")
