"""Each fault is one edit of the minimal client, and the case meant for it catches it."""

import re
import shutil
import sys
from typing import NamedTuple

import pytest

from tests.conformance.support import MANUAL, MINIMAL_CLIENT, assert_caught, play


class Fault(NamedTuple):
    right: str
    wrong: str
    case: str
    symptom: str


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
        "compressor.apply(q_h, self.h), t",
        "self.x, t",
        "own-copies-follow-payloads",
        "rule A2",
    ),
    "keeps-a-closed-links-flow": Fault(
        "v = sum(n.flow for n in links)",
        "v = sum(n.flow for n in vars(self).setdefault('ever', {*links}))",
        "closed-link-loses-its-flow",
        "of the q_g of round 5",
    ),
    "reads-bits-backwards": Fault(
        '"u1"), bitorder="little")', '"u1"), bitorder="big")', "compressor-sign", "checksum differs"
    ),
    "truncates-levels": Fault("np.rint(", "np.trunc(", "reference-bits-dense", "rule C4"),
    "ignores-decay": Fault("if recipe.decay", "if False", "step-with-decay", "q_h of round 5"),
    "ignores-damping": Fault("if damping:", "if False:", "step-with-damping", "q_h of round 1"),
    "takes-packed-bytes-as-they-are": Fault(
        "self.unpack(part)", "part.ljust(self.size)", "packed-payloads", "a checksum differs"
    ),
    "sends-no-checksum": Fault("None if t % 16", "None if t", "whole-run", "rule L12"),
    "ignores-a-checksum": Fault(
        "delta.checksum != checksum(link.h, link.g)", "False", "wrong-checksum", "rule L13"
    ),
    "ignores-a-pause": Fault(" or self.view.paused", "", "pause", "no delta during a pause"),
    "donates-x-for-h": Fault(
        '(self.h.tobytes(), b"", b"")',
        '(self.x.tobytes(), b"", b"")',
        "donates-its-model",
        "of the h of the Model",
    ),
    "takes-a-model-that-was-not-offered": Fault(
        'raise Violation("a model that it did not offer")',
        "pass",
        "join-loses-its-donor",
        "rule J1",
    ),
    "follows-a-stale-view": Fault("if not behind and", "if", "stale-views", "its offer"),
    "ignores-offsets": Fault(
        "(chunk.serial, chunk.offset) != (link.serial, len(link.body))",
        "chunk.serial != link.serial",
        "chunks-out-of-place",
        "no complaint of this link",
    ),
    "sends-large-chunks": Fault("CHUNK = 32768", "CHUNK = 65536", "large-parcels", "rule P1"),
    "changes-its-session": Fault(
        "time.sleep(0.2)", "time.sleep(0.2); self.hello.session ^= 2", "reconnect", "the session"
    ),
    "takes-any-relay-of-the-fleet": Fault(
        "{relay['name']}.relay", "relay-9.relay", "relay-of-another-name", "PRI * HTTP/2.0"
    ),
    "claims-success-early": Fault(
        "return self.node.round == self.node.last",
        "return True",
        "missed-the-end",
        "an exit status that means failure",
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
    return play("client", fault.case, [sys.executable, folder / "client.py"])


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_broken_client_is_caught(fault, tmp_path):
    assert_caught(play_broken(fault, tmp_path / "client"), fault.symptom)


def without_numbers(text):
    return re.sub(r"-?\d[\d.]*", "N", text)


def test_the_manual_shows_a_real_failure(tmp_path):
    result = play_broken(FAULTS["keeps-a-closed-links-flow"], tmp_path / "client")
    shown = without_numbers(MANUAL.text)
    for line in result.details[1:]:
        assert without_numbers(line) in shown, result.details
