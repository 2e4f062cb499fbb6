"""Each fault is one edit of the minimal client, and the case meant for it catches it."""

import re
import runpy
import shutil
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pytest

from beer_flwr.conformance import catalog
from beer_flwr.wire import beer_pb2 as pb
from tests.conformance.support import MANUAL, MINIMAL_CLIENT, assert_all_caught, assert_passed, play


class Fault(NamedTuple):
    right: str
    wrong: str
    case: str
    symptom: str


ASTRAY = "to hold the leader's model"

OF_A_MEMBER = {
    # The stream
    "counts-only-heartbeats": Fault(
        "received, heard = received + 1,",
        "received, heard = max(1, received + bool(frame and frame.HasField('heartbeat'))),",
        "heartbeats-and-byte-counts",
        "rule S4",
    ),
    "reports-no-bytes": Fault(
        "= self.bytes_sent, self.bytes_received\n",
        "= 0, 0\n",
        "heartbeats-and-byte-counts",
        "rule N14",
    ),
    "changes-its-session": Fault(
        "time.sleep(0.2)", "time.sleep(0.2); self.hello.session ^= 2", "sends-again", "rule S7"
    ),
    "takes-any-relay-of-the-fleet": Fault(
        "{relay.name}.relay", "relay-9.relay", "relay-of-another-name", "PRI * HTTP/2.0"
    ),
    "gives-up-on-its-dead-self": Fault(
        "self.silence, self.duplicate_since = 10.0,",
        "self.silence, self.duplicate_since = 0.5,",
        "refused-before-any-welcome",
        "tries for 15 s",
    ),
    "ignores-privacy": Fault(
        '.get("privacy")', ".get(0)", "bundle-that-asks-for-privacy", "the command to exit"
    ),
    "writes-into-its-bundle": Fault(
        "self.silence, self.duplicate_since = 10.0, None",
        "self.silence, self.duplicate_since = 10.0, (bundle / 'lock').touch()",
        "whole-run",
        "changes to ['lock']",
    ),
    "trusts-a-revoked-relay": Fault(
        'if relay.renewals else ""', 'if False else ""', "relay-key-is-revoked", "renew-relay"
    ),
    "stays-at-the-old-address": Fault(
        "(relay.address, *relay.earlier_addresses)",
        "relay.earlier_addresses or [relay.address]",
        "relay-moves",
        "a new call of Join",
    ),
    # Plans and views
    "keeps-its-wrapping-key": Fault(
        "X25519PrivateKey.generate()",
        "X25519PrivateKey.from_private_bytes(sha256(key))",
        "old-plan-after-a-restart",
        "rule W1",
    ),
    "ignores-the-plans-signature": Fault(  # It gets no log key with the false plan, and so stalls.
        "if not is_signed(self.authority,", "if False and (0,", "unsigned-plans", "train 3"
    ),
    "takes-an-old-plan": Fault(
        "if ahead > 0:\n            self.signed",
        "if ahead:\n            self.signed",
        "old-plan",
        "rule W",
    ),
    "keeps-the-newer-plan-to-itself": Fault(
        "plan=self.trust.signed", "plan=pb.SignedPlan()", "old-plan", "rule W3"
    ),
    "forgets-its-plan": Fault(
        "if self.file.exists():", "if False:", "old-plan-after-a-restart", "a Hello of plan 6"
    ),
    "checks-no-proof": Fault(
        " if digest == charter.root else None", "", "invented-neighbours", "rule W5"
    ),
    "checks-no-credentials": Fault(
        "if len(key) == 32 and is_signed(", "if (", "invented-neighbours", "rule W5"
    ),
    "takes-any-parent": Fault(
        "= not entry.may_not_aggregate", "= True", "parent-that-may-not-aggregate", "rule Y6"
    ),
    "follows-a-stale-view": Fault(
        "if not stale:", "if True:", "stale-views", "its input for round"
    ),
    "never-returns-to-an-epoch": Fault(
        "sign_of_life <= self.past_epochs.get(view.epoch, -1)",
        "view.epoch in self.past_epochs",
        "stale-views",
        "open a",
    ),
    "does-not-acknowledge-a-pause": Fault(
        '"version": view.version,', "", "schedule-changes", "reschedule rounds=12"
    ),
    "claims-success-early": Fault(
        "return self.node.final", "return True", "missed-the-end", "status that means failure"
    ),
    "exports-without-the-challenge": Fault(
        "head.challenge = wanted.challenge", "pass", "export", "the challenge"
    ),
    # Parcels
    "sends-large-chunks": Fault("CHUNK = 32768", "CHUNK = 65536", "large-parcels", "rule P1"),
    "ignores-offsets": Fault(
        "(chunk.serial, chunk.offset) != (first.serial, len(link.body))",
        "chunk.serial != first.serial",
        "chunks-out-of-place",
        "no Sync for a",
    ),
    "signs-no-wraps": Fault(
        "sign(self.signer, text + grant.wraps)", "sign(self.signer, text)", "whole-run", "rule Q2"
    ),
    "keeps-its-key-for-a-new-parent": Fault(
        "return False\n        self.number, self.key = self.number + 1, os.urandom(16)",
        "return False\n        self.number, self.key = 0, self.key or os.urandom(16)",
        "keys-follow-the-neighbour",
        "rule Q3",
    ),
    "grants-only-once": Fault("if header.sync.ask:", "if False:", "grants-again", "rule Q4"),
    "takes-an-unsigned-grant": Fault(
        "if not is_signed(peer.signer,", "if False and (0,", "false-grants", "expect-ask a"
    ),
    "takes-an-earlier-key": Fault(
        " or grant.key <= peer.number", "", "false-grants", "expect-ask a"
    ),
    "takes-a-parcel-of-another-link": Fault(
        "link.id not in header.links", "False", "misrouted-parcels", "expect-ask a"
    ),
    "takes-a-replay": Fault(" and chunk.serial > peer.serial", "", "replayed-parcel", "no Delta"),
    "blames-the-sender-for-a-broken-seal": Fault(
        "return None, None", "raise Violation('junk')", "altered-parcels", "no complaint"
    ),
    # The log
    "takes-any-log-key": Fault(
        ' if sha256(b"beer log check" + key) == charter.log_key_check else None',
        "",
        "false-log-key",
        "rule H1",
    ),
    "uses-the-newest-key-for-all-terms": Fault(
        "cut(self.key(term >> 32) + old.hash)",
        "cut(self.node.log_key + old.hash)",
        "finishes-without-being-admitted",
        "a digest",
    ),
    "checks-no-signature-of-an-entry": Fault(
        'require(is_signed(leader, b"beer entry',
        '((leader, b"beer entry',
        "false-entries",
        "round 2",
    ),
    "stops-at-the-heads-round": Fault(
        "order(self.position) <= order(head) and self.position.hash != head.hash",
        "order(self.position) < order(head)",
        "arrives-after-the-end",
        "expect-exit success",
    ),
    "takes-any-leader": Fault(
        " and not entry.may_not_aggregate)",
        ")",
        "leader-that-may-not-aggregate",
        "false-opening leader",
    ),
    "takes-an-opening-of-another-run": Fault(
        " and charter.run == trust.charter.run", "", "false-openings", "false-opening run"
    ),
    "keeps-its-first-recipe": Fault(
        "self.use(opening.recipe)", "pass", "schedule-changes", "round 5"
    ),
    "ignores-a-restart": Fault(
        "if opening.restarts:", "if False:", "estimates-restart", "q of round"
    ),
    "ignores-a-digest": Fault(
        " and entry.digest == self.digest()", "", "digest-differs", "following=NEEDS_SNAPSHOT"
    ),
    "finishes-before-the-check": Fault(
        "self.is_checked and position.round", "position.round", "final-check", "rule H9"
    ),
    "finishes-at-the-rounds-of-an-old-term": Fault(
        " and position.round >= view.recipe.rounds", "", "misses-an-extension", "means failure"
    ),
    "refuses-an-unknown-part": Fault(
        'and "state" in parts)',
        'and "state" in parts and "unknown" not in parts)',
        "lost-branch",
        "following=CAUGHT_UP round=5",
    ),
    "checks-no-signature-of-a-snapshot": Fault(
        'require(is_signed(leader, b"beer snapshot',
        '((leader, b"beer snapshot',
        "false-snapshots",
        "following=NEEDS_SNAPSHOT",
    ),
    "loses-what-a-snapshot-withholds": Fault(
        'if f"withheld/{n}" in parts else 0',
        "if False else 0",
        "joins-by-a-snapshot",
        "q of round 11",
    ),
    # The step
    "ignores-decay": Fault("recipe.rounds * recipe.decay", "0", "step-with-decay", "q of round 5"),
    "ignores-local-steps": Fault(
        "range(1, recipe.local_steps)", "()", "step-with-local-steps", "q of round 1"
    ),
    "ignores-its-examples": Fault(
        "if recipe.weigh_examples", "if False", "step-with-weights", "rule A10"
    ),
    "takes-a-momentum-of-its-own": Fault(
        "if self.m is not None and recipe.momentum:",
        "recipe.momentum = recipe.momentum or 0.9\n        if self.m is not None:",
        "whole-run",
        "q of round 2",
    ),
    "rounds-sizes-down": Fault(" + 0xFFFFF) >> 20", ") >> 20", "default-recipe", "rule G1"),
    "steps-in-doubles": Fault(
        "node.x - f32(lr) * v, t", "f32(node.x - lr * v.astype(float)), t", "whole-run", ASTRAY
    ),
    "forgets-the-peak-weight": Fault(
        "max(self.peak, self.W), Q.copy()", "self.W, Q.copy()", "step-with-weights", "q of round"
    ),
    "moves-idle-tensors": Fault(
        'int.from_bytes(total.idle, "little")', "0", "idle-tensors", "q of round"
    ),
    "does-not-fade-its-estimate": Fault(
        "self.fade(self.fades + 1)", "pass", "estimates-fade", "q of round 9"
    ),
    "ignores-what-the-guard-kept": Fault(
        'if receipt.HasField("kept"):', "if False:", "receipts", "q of round 4"
    ),
    "publishes-before-its-round-has-come": Fault(
        "self.awaited_round <= self.node.round", "self.node.round", "receipts", "rule Y"
    ),
    "sends-what-its-parent-holds": Fault(
        " and self.pending[0].serial != sync.holds", "", "sends-again", "no Delta"
    ),
    "sends-before-the-sync": Fault(" if link.has_synced]", "]", "waits-for-its-parent", "rule Y1"),
    "misreads-lowrank-patches": Fault("(side**2, -1).T", "(-1, side**2)", "lowrank", ASTRAY),
    "multiplies-56-bits-in-doubles": Fault(
        "((self.high - self.low) * zero >> 24)",
        "int(float(self.high - self.low) * zero / 2**24)",
        "lowrank",
        "its input for round 6",
    ),
}

OF_A_GRAPH_NODE = {
    "applies-a-duplicate": Fault(
        "if delta.round == link.needed:",
        "if delta.round <= link.needed:",
        "duplicate-delta",
        "a checksum differs",
    ),
    "jumps-a-gap": Fault(
        "if delta.round == link.needed:",
        "if delta.round >= link.needed:",
        "delta-after-a-gap",
        "no step before round 3 of a",
    ),
    "updates-h-from-the-uncompressed-value": Fault(
        "self.codec.apply(q, self.h), self", "node.x, self", "own-copies-follow-payloads", "rule A2"
    ),
    "keeps-a-closed-links-flow": Fault(
        "n.flow for n in links)",
        "n.flow for n in vars(self).setdefault('ever', {*links}))",
        "closed-link-loses-its-flow",
        "of the q_g of round 5",
    ),
    "reads-bits-backwards": Fault(
        '"u1"), bitorder="little")', '"u1"), bitorder="big")', "compressor-sign", "checksum differs"
    ),
    "truncates-levels": Fault("np.rint(z", "np.trunc(z", "reference-bits-dense", "rule C4"),
    "sorts-names-by-locale": Fault(
        "key=lambda entry: entry.name",
        "key=lambda entry: entry.name.lower()",
        "names-are-ordered-as-bytes",
        "rule C4",
    ),
    "ignores-damping": Fault(
        "- 1) and recipe.damping:", "- 1) and False:", "step-with-damping", "q of round 1"
    ),
    "leaves-the-flows-out-of-round-1": Fault(
        "and (t - 2) %", "and t >= 2 and (t - 2) %", "step-with-damping", "q of round 1"
    ),
    "ignores-its-neighbours-examples": Fault(
        "if link.n < self.n", "if False", "step-with-weights", "q of round 1"
    ),
    "never-mixes-after": Fault(
        "self.weight, recipe.mix_after", "self.weight, False", "step-mixes-after", "q_g of round 2"
    ),
    "trains-on-when-cut-off": Fault("not cut_off and ", "", "alone-without-a-view", "rule N6"),
    "hides-that-it-cannot-inflate": Fault(
        "header.sync.plain = True", "pass", "packed-payloads", "a payload that is packed"
    ),
    "packs-for-a-plain-neighbour": Fault(
        'self.send(links, (q, q_g, b""), delta=delta)',
        "import zlib; self.send(links, (zlib.compress(q, wbits=-15), q_g, b''), delta=delta)",
        "neighbour-that-cannot-inflate",
        "rule P9",
    ),
    "closes-without-weights": Fault(
        "weight / total if total else 0) * (", "0.5) * (", "closing-as-an-inner-node", "rule F2"
    ),
    "uses-a-mean-of-a-past-era": Fault(
        "n.mean and n.mean[0] == self.era", "n.mean", "closing-in-a-new-era", "rule F4"
    ),
    "steps-before-it-knows-the-sizes": Fault(
        "if untold and", "if False and", "probes-before-its-first-step", "rule G4"
    ),
    "sends-no-checksum": Fault("None if t % 16", "None if t", "whole-run", "rule L12"),
    "ignores-a-checksum": Fault(
        "delta.checksum != checksum(link.h, link.g)", "False", "wrong-checksum", "rule L13"
    ),
    "ignores-a-pause": Fault(" or self.node.view.paused", "", "pause", "no delta during a pause"),
    "donates-x-for-h": Fault(
        '(self.h.tobytes(), b"", b""), model',
        '(self.node.x.tobytes(), b"", b""), model',
        "donates-its-model",
        "of the trained values of the Model",
    ),
    "takes-a-model-that-was-not-offered": Fault(
        'raise Violation("a model that it did not offer")',
        "pass",
        "join-loses-its-donor",
        "rule J1",
    ),
    "ignores-the-plans-signature": OF_A_MEMBER["ignores-the-plans-signature"]._replace(
        symptom="rule W2"
    ),
    "bridges-without-a-gap": Fault(
        " and self.planned - peers.keys()", "", "unplanned-links", "rule W6"
    ),
    "listens-under-an-old-plan": Fault(
        "if ahead > 0:  # W7", "if False:", "plan-ahead-of-its-view", "expect-ask a"
    ),
    "keeps-its-key-when-one-goes": Fault(
        "(readers, revision) == (self.readers, self.revision)",
        "revision == self.revision and readers <= self.readers",
        "keys-follow-the-neighbours",
        "rule Q3",
    ),
    "counts-closing-as-training": Fault(
        " - view.reopens", "", "more-rounds-after-closing", "an offer of round 3"
    ),
}


def edited(right, wrong, folder):
    """The command for a copy of the minimal client, with this one text replaced."""
    shutil.copytree(MINIMAL_CLIENT, folder, dirs_exist_ok=True)
    [file] = [file for file in folder.glob("*.py") if right in file.read_text()]
    before, after = file.read_text().split(right)
    file.write_text(before + wrong + after)
    return [folder / "client.py"]


@pytest.mark.parametrize(
    ("profile", "faults"), [("member", OF_A_MEMBER), ("graph", OF_A_GRAPH_NODE)]
)
def test_each_broken_client_is_caught(profile, faults, tmp_path):
    assert_all_caught(
        {
            name: (edited(right, wrong, tmp_path / name), f"{profile}/{case}", symptom)
            for name, (right, wrong, case, symptom) in faults.items()
        }
    )


def test_the_vectors_catch_a_decoder_that_transposes_square_matrices(tmp_path, monkeypatch):
    """The conformance task has no square matrix."""
    edited("if rows > columns", "if rows >= columns", tmp_path)
    monkeypatch.syspath_prepend(MINIMAL_CLIENT)

    def misreads(folder):
        decoder = runpy.run_path(folder / "lowrank.py")["LowRank"]
        for vector in filter(itemgetter("total"), catalog.vectors("lowrank")):
            codec = decoder(pb.Layout(tensors=[{"shape": shape} for shape in vector["shapes"]]))
            total = np.zeros(codec.size // 4, np.float32)
            for payload, weight in zip(vector["payloads"], vector["weights"], strict=True):
                total = codec.apply(bytes.fromhex(payload), total, weight)
            if total[-512:].tobytes().hex() != vector["total"]:
                return True
        return False

    assert misreads(tmp_path) and not misreads(MINIMAL_CLIENT)


@pytest.mark.parametrize("profile", ["member", "graph"])
def test_a_client_may_forget_the_key_of_a_neighbour_that_has_gone(profile, tmp_path):
    right = "        bridges = charter.bridge"
    forgets = """\
        for gone in {*self.peers.values()} - {*peers.values()}:
            gone.key, gone.number = None, -1
"""
    assert_passed(play(profile, "neighbour-returns", edited(right, forgets + right, tmp_path)))


def test_the_manual_shows_a_real_failure(tmp_path):
    def without_numbers(text):
        return re.sub(r"-?\d[\d.]*", "N", text)

    right, wrong, case, _ = OF_A_GRAPH_NODE["keeps-a-closed-links-flow"]
    details = play("graph", case, edited(right, wrong, tmp_path)).details
    assert details and all(
        without_numbers(line) in without_numbers(MANUAL.text) for line in details[1:]
    )


@pytest.mark.parametrize("profile", ["member", "graph"])
def test_a_client_with_a_small_buffer_is_sent_small_frames(profile, tmp_path):
    """Not a fault: it asks for them, and its gRPC refuses any other."""
    right = "options = [\n"
    small = f'self.hello.small_frames = True; {right}("grpc.max_receive_message_length", 8448),'
    assert_passed(play(profile, "large-parcels", edited(right, small, tmp_path)))
