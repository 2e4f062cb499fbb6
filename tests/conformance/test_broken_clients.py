"""Each fault is one edit of the minimal client, and the case meant for it catches it."""

import re
import shutil
import sys
from typing import NamedTuple

import pytest

from tests.conformance.support import MANUAL, MINIMAL_CLIENT, assert_caught, play
from tests.support.processes import PATIENCE


class Fault(NamedTuple):
    right: str
    wrong: str
    case: str
    symptom: str
    timeout: float = PATIENCE  # short for a fault that shows only in an answer that never comes


FAULTS = {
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
        "no delta before round 3 of a",
    ),
    "updates-h-from-the-uncompressed-value": Fault(
        "self.codec.apply(q, self.h), self",
        "node.x, self",
        "own-copies-follow-payloads",
        "rule A2",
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
    "ignores-decay": Fault("recipe.rounds * recipe.decay", "0", "step-with-decay", "q of round 5"),
    "ignores-damping": Fault(
        "- 1) and recipe.damping:", "- 1) and False:", "step-with-damping", "q of round 1"
    ),
    "leaves-the-flows-out-of-round-1": Fault(
        "and (t - 2) %", "and t >= 2 and (t - 2) %", "step-with-damping", "q of round 1"
    ),
    "takes-a-momentum-of-its-own": Fault(
        "if self.m is not None and recipe.momentum:",
        "recipe.momentum = recipe.momentum or 0.9\n        if self.m is not None:",
        "mesh-default-recipe",
        "rule Z8",
    ),
    "ignores-local-steps": Fault(
        "range(1, recipe.local_steps)", "()", "step-with-local-steps", "q of round 1"
    ),
    "ignores-its-examples": Fault(
        "if self.recipe.weigh_examples", "if False", "step-with-weights", "rule A10"
    ),
    "ignores-its-neighbours-examples": Fault(
        "if link.n < self.n", "if False", "step-with-weights", "q of round 1"
    ),
    "never-mixes-after": Fault(
        "self.weight, recipe.mix_after", "self.weight, False", "step-mixes-after", "q_g of round 2"
    ),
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
    "replays-to-a-plain-member": Fault(
        "and not may_be_packed", "", "mesh-member-that-cannot-inflate", "rule P9"
    ),
    "closes-without-weights": Fault(
        "weight / total if total else 0) * (", "0.5) * (", "closing-as-an-inner-node", "rule F2"
    ),
    "uses-a-mean-of-a-past-era": Fault(
        "n.mean and n.mean[0] == self.era", "n.mean", "closing-in-a-new-era", "rule F4"
    ),
    "restarts-without-its-estimate": Fault(
        " + f32(phi) * self.g",
        "",
        "mesh-crash-cuts-a-round-short",
        "q of round 4",
    ),
    "keeps-its-estimates-when-shares-change": Fault(
        "if self.shares in (None, shares):", "if True:", "mesh-weights", "checksum"
    ),
    "counts-a-joiners-offer": Fault(" if not offer.joining]", "]", "mesh-another-joins", "rule E3"),
    "never-asks-for-a-replay": Fault(
        'return "replay" if', 'return "model" if', "mesh-catches-up-by-replay", "rule E3"
    ),
    "forgets-its-state-when-set-aside": Fault(
        "self.mesh or (Mesh", "(Mesh", "mesh-returns-after-many-rounds", "rule E3"
    ),
    "rounds-sizes-down": Fault(" + 0xFFFFF) >> 20", ") >> 20", "mesh-default-recipe", "rule G1"),
    "steps-before-it-knows-the-sizes": Fault(
        "if untold and", "if False and", "probes-before-its-first-step", "rule G4"
    ),
    "never-excludes-a-member": Fault(
        "if strikes[j] >= most:", "if False:", "mesh-clips-and-excludes", "q of round 23"
    ),
    "believes-any-length": Fault("if audited and", "if False and", "mesh-false-lengths", "rule G6"),
    "skips-the-final-era": Fault(
        'rounds else "trained"', 'rounds else "finished"', "mesh-final-era", "rule E10"
    ),
    "misreads-lowrank-patches": Fault(
        "(side**2, -1).T", "(-1, side**2)", "mesh-lowrank", "checksum"
    ),
    "sends-no-checksum": Fault("None if t % 16", "None if t", "whole-run", "rule L12"),
    "ignores-a-checksum": Fault(
        "delta.checksum != checksum(link.h, link.g)", "False", "wrong-checksum", "rule L13"
    ),
    "ignores-a-pause": Fault(" or self.view.paused", "", "pause", "no delta during a pause"),
    "donates-x-for-h": Fault(
        "self.send_model(link, self.h)",
        "self.send_model(link, self.node.x)",
        "donates-its-model",
        "of the trained values of the Model",
    ),
    "takes-a-model-that-was-not-offered": Fault(
        'raise Violation("a model that it did not offer")',
        "pass",
        "join-loses-its-donor",
        "rule J1",
    ),
    "follows-a-stale-view": Fault("if not stale:", "if True:", "stale-views", "its offer"),
    "ignores-offsets": Fault(
        "(chunk.serial, chunk.offset) != (first.serial, len(link.body))",
        "chunk.serial != first.serial",
        "chunks-out-of-place",
        "no Sync for a",
    ),
    "sends-large-chunks": Fault("CHUNK = 32768", "CHUNK = 65536", "large-parcels", "rule P1"),
    "changes-its-session": Fault(
        "time.sleep(0.2)", "time.sleep(0.2); self.hello.session ^= 2", "reconnect", "the session"
    ),
    "takes-any-relay-of-the-fleet": Fault(
        "{relay.name}.relay", "relay-9.relay", "relay-of-another-name", "PRI * HTTP/2.0"
    ),
    "claims-success-early": Fault(
        "return self.node.final",
        "return True",
        "missed-the-end",
        "an exit status that means failure",
    ),
    "gives-up-on-its-dead-self": Fault(
        "self.silence, self.duplicate_since = 10.0,",
        "self.silence, self.duplicate_since = 0.5,",
        "refused-before-any-welcome",
        "tries for 15 s",
    ),
    "never-returns-to-an-epoch": Fault(
        "sign_of_life <= self.past_epochs.get(view.epoch, -1)",
        "view.epoch in self.past_epochs",
        "stale-views",
        "has_round=false round=7",
        5,
    ),
    "ignores-privacy": Fault(
        '.get("privacy")', ".get(0)", "bundle-that-asks-for-privacy", "rule B3", 5
    ),
    "keeps-its-wrapping-key": Fault(
        "X25519PrivateKey.generate()",
        "X25519PrivateKey.from_private_bytes(sha256(key))",
        "old-plan-after-a-restart",
        "rule W1",
    ),
    "takes-an-unsigned-plan": Fault(
        "if not is_signed(self.authority,", "if False and (0,", "unsigned-plans", "rule W2"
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
    **{
        f"ignores-the-plans-signature-{form}": Fault(
            'if not is_signed(self.authority, b"beer plan',
            'if False and (self.authority, b"beer plan',
            case,
            "rule W2",
        )
        for form, case in {
            "on-a-graph": "unsigned-plans",
            "on-the-mesh": "mesh-unsigned-plans",
        }.items()
    },
    "sorts-by-locale-on-the-mesh": Fault(
        "sorted([*senders, self.node.name])",
        "sorted([*senders, self.node.name], key=str.lower)",
        "mesh-names-are-ordered-as-bytes",
        "rule ",
    ),
    "checks-no-proof": Fault(
        "if digest != self.charter.root:", "if False:", "invented-neighbours", "rule W5"
    ),
    "checks-no-credentials": Fault(
        "if len(key) == 32 and is_signed(", "if (", "invented-neighbours", "rule W5"
    ),
    "bridges-without-a-gap": Fault(
        " and self.planned - peers.keys()", "", "unplanned-links", "rule W6"
    ),
    "listens-under-an-old-plan": Fault(
        "if ahead > 0:  # W7", "if False:", "plan-ahead-of-its-view", "rule W7", 5
    ),
    "trusts-a-revoked-relay": Fault(
        'if relay.renewals else ""', 'if False else ""', "relay-key-is-revoked", "rule T1", 5
    ),
    "stays-at-the-old-address": Fault(
        "(relay.address, *relay.earlier_addresses)",
        "relay.earlier_addresses or [relay.address]",
        "relay-moves",
        "a new call of Join",
        5,
    ),
    "seals-without-the-era": Fault(
        "self.view.era * self.view.recipe.mesh", "0", "mesh-seal-and-keys", "rule Q1"
    ),
    "signs-no-wraps": Fault(
        "sign(self.signer, text + grant.wraps)", "sign(self.signer, text)", "whole-run", "rule Q2"
    ),
    "keeps-its-key-when-one-goes": Fault(
        "(readers, revision) == (self.readers, self.revision)",
        "revision == self.revision and readers <= self.readers",
        "keys-follow-the-neighbours",
        "rule Q3",
    ),
    "grants-only-once": Fault("if header.sync.ask:", "if False:", "grants-again", "rule Q4"),
    "takes-an-unsigned-grant": Fault(
        "if not is_signed(peer.signer,", "if False and (0,", "false-grants", "rule L8"
    ),
    "takes-an-earlier-key": Fault(" or grant.key <= peer.number", "", "false-grants", "rule L8"),
    "takes-a-parcel-of-another-link": Fault(
        "not {link.id, era or link.id} & {*header.links}",
        "False",
        "misrouted-parcels",
        "rule Q6",
        5,
    ),
    "takes-a-replay": Fault(" and chunk.serial > peer.serial", "", "replayed-parcel", "no Sync"),
    "blames-the-sender-for-a-broken-seal": Fault(
        "return None, None", "raise Violation('junk')", "altered-parcels", "no complaint"
    ),
    "exports-without-the-challenge": Fault(
        "head.challenge = wanted.challenge", "pass", "export", "the challenge"
    ),
    "does-not-acknowledge-a-pause": Fault(
        '"version": view.version,', "", "schedule-changes", "a Report with", 5
    ),
    "keeps-its-first-recipe": Fault(
        "self.exchange.recipe = view.recipe", "pass", "mesh-schedule-changes", "q of round 5"
    ),
    "counts-closing-as-training": Fault(
        " - view.reopens", "", "more-rounds-after-closing", "an offer of round 3"
    ),
    "publishes-past-a-stop": Fault(
        "self.own[0].round <= self.recipe.rounds",
        "self.own[0].round",
        "mesh-stops-within-a-round",
        "rule E10",
    ),
    "writes-into-its-bundle": Fault(
        "self.silence, self.duplicate_since = 10.0, None",
        "self.silence, self.duplicate_since = 10.0, (bundle / 'lock').touch()",
        "whole-run",
        "changes to ['lock']",
    ),
}


def play_broken(fault, folder):
    shutil.copytree(MINIMAL_CLIENT, folder, ignore=shutil.ignore_patterns("__pycache__"))
    [file] = [file for file in folder.glob("*.py") if fault.right in file.read_text()]
    before, after = file.read_text().split(fault.right)
    file.write_text(before + fault.wrong + after)
    return play("client", fault.case, [sys.executable, folder / "client.py"], fault.timeout)


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_broken_client_is_caught(fault, tmp_path):
    assert_caught(play_broken(fault, tmp_path / "client"), fault.symptom)


def test_a_client_may_forget_the_key_of_a_neighbour_that_has_gone(tmp_path):
    right = "        bridges = charter.bridge"
    forgets = """\
        for gone in {*self.peers.values()} - {*peers.values()}:
            gone.key, gone.number = None, -1
"""
    variant = Fault(right, forgets + right, "mesh-neighbour-returns", "")
    result = play_broken(variant, tmp_path / "client")
    assert result.verdict == "passed", "\n".join(result.details)


def without_numbers(text):
    return re.sub(r"-?\d[\d.]*", "N", text)


def test_the_manual_shows_a_real_failure(tmp_path):
    result = play_broken(FAULTS["keeps-a-closed-links-flow"], tmp_path / "client")
    shown = without_numbers(MANUAL.text)
    for line in result.details[1:]:
        assert without_numbers(line) in shown, result.details


def test_a_client_with_a_small_buffer_is_sent_small_frames(tmp_path):
    """Not a fault: it asks for them, and its gRPC refuses any other."""
    right = "options = [\n"
    small = f'self.hello.small_frames = True; {right}("grpc.max_receive_message_length", 8448),'
    result = play_broken(Fault(right, small, "large-parcels", ""), tmp_path / "client")
    assert result.verdict == "passed", "\n".join(result.details)
