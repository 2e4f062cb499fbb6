"""scripts/check-proto, on an edited copy of the .proto file."""

import shutil
import subprocess

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("npx"), reason="buf comes from npm")

LAST_FIELD = "  uint64 pull = 6;\n"


@pytest.fixture
def check(tmp_path):
    for folder in ("proto", "scripts", "clients/minimal_client"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "buf.yaml", tmp_path)
    original = (ROOT / "proto/beer/v1/beer.proto").read_text()
    assert LAST_FIELD in original

    def check(replacement, *arguments):
        """What it objects to, if anything."""
        edited = original.replace(LAST_FIELD, replacement)
        (tmp_path / "proto/beer/v1/beer.proto").write_text(edited)
        command = [tmp_path / "scripts/check-proto", *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        return result.stdout + result.stderr if result.returncode else None

    return check


def test_a_breaking_change_cannot_be_accepted(check):
    assert "changed type" in check("  fixed64 pull = 6;\n", "--accept")


def test_a_name_in_the_wrong_style_is_refused(check):
    assert "lower_snake_case" in check(LAST_FIELD + "  bool newField = 900;\n")


def test_an_addition_is_protected_once_it_is_accepted(check):
    added = LAST_FIELD + "  bool new_field = 900;\n"
    assert "--accept" in check(added)
    assert check(added, "--accept") is None
    assert "was deleted" in check(LAST_FIELD)
