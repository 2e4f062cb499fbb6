import os
import re
import shutil
import subprocess
import sys

from tests.support.processes import ROOT

TESTS = """
import pytest

@pytest.mark.skip(reason="needs a moon")
def test_expected(): ...

def test_unexpected():
    pytest.skip("needs a sun")
"""


def test_a_skip_that_is_not_expected_fails(tmp_path):
    shutil.copy(ROOT / "tests" / "conftest.py", tmp_path)
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_all.py").write_text("import pytest\npytest.importorskip('no_such_module')")
    # With the usual temporary folder, it would spend its time removing what earlier runs have left.
    options = ["--continue-on-collection-errors", "--basetemp", tmp_path / "temporary"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *options],
        cwd=tmp_path,
        env=os.environ | {"BEER_EXPECTED_SKIPS": "a moon|a star", "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert re.search("1 failed, 1 skipped, .*1 error", result.stdout), result.stdout
