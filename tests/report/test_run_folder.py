from pathlib import Path

import pytest

from beer_flwr.cli.display import reporting
from beer_flwr.errors import TaskError
from beer_flwr.report.run_folder import RunFolder


@pytest.mark.parametrize(("out", "stays"), [("new", False), (".", True), ("../link", True)])
def test_tidying_up_after_a_failure_does_not_hide_it(tmp_path, monkeypatch, out, stays):
    (tmp_path / "here").mkdir()
    (tmp_path / "link").symlink_to("here")
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(TaskError), reporting(RunFolder.create(Path(out))):
        raise TaskError("boom")
    assert Path(out).exists() == stays
