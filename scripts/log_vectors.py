"""Golden vectors for the mesh's log: its keys, a short chain of entries, and a snapshot."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from trust_vectors import KEYS, point

from beer_flwr.core.compressors import make_codec
from beer_flwr.core.layout import Role
from beer_flwr.core.step.clipping import Typical
from beer_flwr.core.step.decision import Proposal
from beer_flwr.core.step.mesh import Common, Sum
from beer_flwr.core.step.settings import Recipe
from beer_flwr.core.step.stages import sgd
from beer_flwr.protocol.charter import Roll, sign_plan
from beer_flwr.protocol.log import snapshots
from beer_flwr.protocol.log.entries import TERM_SHIFT, LogEntry, Term
from beer_flwr.protocol.log_keys import LogKeys
from beer_flwr.protocol.node.mesh.state import state_parts
from beer_flwr.tasks import NodeInfo
from beer_flwr.tasks.conformance import Conformance
from beer_flwr.wire import beer_pb2 as pb
from beer_flwr.wire import frozen
from beer_flwr.wire.codec import encode_recipe
from beer_flwr.wire.seal import TAG_BYTES

RUN, OPTIONS, SALT = "c0ffee", {"extras": True}, bytes(range(16))
TASK = Conformance(NodeInfo("", 0, 3, options=OPTIONS))
RECIPE = Recipe(
    mesh=True,
    compressor="none",
    rounds=4,
    lr=0.1,
    decay=True,
    momentum=0,
    local_steps=1,
    outer_lr=1,
    weigh_examples=True,
    own_optimizer=False,
    seed=7,
    beta=0.1,
    kappa=1,
)


def _plan(revision):
    """`c` may not aggregate."""
    plan = pb.Plan(revision=revision, run=RUN, nodes="abc", aggregators="ab")
    plan.keys[:] = map(point, "abc")
    return Roll(plan), sign_plan(plan, KEYS["authority"])


class _Log:
    """It writes entries as a leader does, and applies them as a member does."""

    def __init__(self, keys):
        self.keys, self.common = keys, Common(RECIPE, TASK.layout, TASK.initial_model())
        self.position = pb.Position(hash=self.digest())
        self.entries = []

    def marks(self):
        model = self.common.model
        frozen_marks = frozen.marks(TASK.layout, model.frozen)
        return snapshots.marks_of(TASK.layout, model, frozen_marks, self.keys.salt)

    def digest(self):
        return snapshots.model_digest(self.common.round, self.marks())

    def opening(self, leader, revision, *, restarts=False):
        roll, signed = _plan(revision)
        opening = pb.Opening(
            term=(revision << TERM_SHIFT) + 1,
            previous=self.position.hash,
            plan=pb.SignedPlan(charter=signed.charter, signature=signed.signature),
            proof=roll.key_proof(leader),
            recipe=encode_recipe(RECIPE),
            salt=SALT,
            restarts=restarts,
        )
        return pb.LogEntry(round=self.common.round, opening=opening, digest=self.digest())

    def open(self, leader, revision, *, restarts=False):
        message, self.leader = self.opening(leader, revision, restarts=restarts), KEYS[leader]
        self.term = Term.check(message.opening, KEYS["authority"].public_key(), RUN, self.keys)
        self.common.began = self.common.began or message.opening.term
        self.write("opening", message)

    def round(self, name, weight, *, payloads=1, buffers=(), idle=0, fades=False):
        t, codec = self.common.round + 1, make_codec(RECIPE.compressor, TASK.layout)
        vectors = (np.roll(TASK.target, 7 * t + i) / np.float32(3) for i in range(payloads))
        parts = tuple(codec.compress(z, np.uint64(0), {}) for z in vectors)
        numbers = 0.0, Typical(weight=20.0), Proposal(idle=idle), fades
        total = Sum(t, parts, weight, np.float32(buffers), *numbers)
        self.common.apply(total, sgd(RECIPE.lr))
        self.write(name, pb.LogEntry(round=t, sealed=self.term.seal(total, self.position.hash)))

    def write(self, name, message):
        entry, common = LogEntry.write(message, self.position.hash, self.leader), self.common
        self.position = entry.after(self.position)
        state = {"hash": self.position.hash, "digest": self.digest(), "G": common.G.tobytes()}
        state |= {"x": common.model.x.tobytes(), "buffers": common.model.buffers.tobytes()}
        hexadecimal = {key: value.hex() for key, value in state.items()}
        self.entries.append({"name": name, "entry": entry.data.hex()} | hexadecimal)

    def snapshot(self):
        layout, model = TASK.layout, self.common.model
        tensors = layout.views(model.x) | layout.views(model.buffers, Role.BUFFER) | model.frozen
        pieces = snapshots.pieces_of(layout)
        parts = {name: snapshots.as_part(piece.of(tensors)) for name, piece in pieces.items()}
        parts |= state_parts(self.common)
        manifest = pb.Manifest(position=self.position, ticket=9)
        for name, part in parts.items():
            mark = snapshots.mark_of(part, self.keys.salt)
            manifest.parts.add(name=name, size=part.size + TAG_BYTES, mark=mark)
        with patch.object(snapshots, "os", SimpleNamespace(urandom=lambda _: SALT)):
            _, pieces = snapshots.write_snapshot(manifest, parts.values(), self.term, self.leader)
        return {"after": len(self.entries), "bytes": b"".join(pieces).hex()}

    def refused(self):
        """Entries that link to the position, and are invalid."""
        check = pb.LogEntry(round=self.common.round, digest=self.digest())
        messages = {
            "signed-by-another-member": (check, "c"),
            "leader-may-not-aggregate": (self.opening("c", 3), "c"),
            "plan-is-not-yet-known": (self.opening("a", 4), "a"),
        }
        messages["leader-may-not-aggregate"][0].opening.term += 1
        for name, (message, signer) in messages.items():
            entry = LogEntry.write(message, self.position.hash, KEYS[signer])
            yield {"name": name, "entry": entry.data.hex()}


def log_vectors():
    roll, signed = _plan(3)
    signed.log_key = roll.log_key("c", signed)
    keys = LogKeys.issue(KEYS["authority"], RUN, 3)
    log = _Log(keys)
    start = {"marks": [mark.hex() for mark in log.marks().values()], "digest": log.digest().hex()}
    log.open("a", 2, restarts=True)
    log.round("two-payloads-and-buffers", 60.0, payloads=2, buffers=[0.5, 1, 2, 4])
    log.round("idle-table-and-fading", 20.0, idle=0b010, fades=True)
    snapshot = log.snapshot()
    log.open("b", 3)
    log.round("no-weight", 0.0, payloads=0)
    log.round("last", 50.0)
    log.write("check", pb.LogEntry(round=RECIPE.rounds, digest=log.digest()))
    return {
        "node": "c",
        "options": OPTIONS,
        "signed_plan": signed.SerializeToString().hex(),
        "keys": [keys.at(revision).hex() for revision in range(4)],
        "start": start,
        "entries": log.entries,
        "snapshot": snapshot,
        "invalid": [*log.refused()],
    }
