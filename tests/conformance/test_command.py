"""`beer conformance` itself: choosing cases, reporting, and commands that exit or hang."""

import signal
import subprocess
from xml.etree import ElementTree

import psutil
import pytest

from beer_flwr.conformance import catalog
from beer_flwr.conformance.client.graph.steps import GraphScript
from beer_flwr.errors import ConfigError
from tests.conformance.support import MANUAL, play, run_documented
from tests.support.processes import BEER, PATIENCE, beer, eventually


def hanging(pids):
    """A wrapper that ignores SIGTERM, with a child that does too."""
    return ["sh", "-c", 'trap "" TERM; sleep 600 & echo $! >> "$0"; wait', pids]


def assert_gone(pids):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    eventually(lambda: not any(map(runs, map(int, pids.read_text().split()))), "their end")


def test_cases_are_chosen_by_name_or_by_rule(tmp_path):
    report = tmp_path / "new-folder" / "junit.xml"
    output = run_documented(MANUAL, "beer conformance graph --case", "--junit", report)
    assert output.endswith("\n2 passed.\n")
    cases = ElementTree.parse(report).findall("testsuite/testcase")
    assert [case.get("name") for case in cases] == [
        "graph/chunks-out-of-place",
        "graph/duplicate-delta",
    ]
    assert [child.tag for case in cases for child in case] == ["properties"] * 2


def test_the_list_has_every_case():
    lines = run_documented(MANUAL, "beer conformance relay --list").splitlines()
    assert [line.split()[0] for line in lines] == [case.title for case in catalog.cases("relay")]


@pytest.mark.parametrize("suite", ["client", "relay"])
def test_a_command_that_exits_ends_the_run_with_its_last_words(suite, tmp_path):
    report = tmp_path / "junit.xml"
    command = ["sh", "-c", r"printf 'no <config> \033[31m\377\n'"]  # and its status is 0
    output = beer("conformance", suite, "--junit", report, "--", *command, status=1).stdout
    assert "it exited with status 0" in output
    assert "Stopped early: the command was never heard from." in output
    assert "\033" not in output and "passed" not in output

    group = ElementTree.parse(report).find("testsuite")
    assert int(group.get("failures")) + int(group.get("errors")) == len(catalog.cases(suite))
    assert r"no <config> \x1b[31m" in group.find("testcase/failure").text


def test_a_command_that_hangs_ends_the_run_and_is_ended(tmp_path):
    pids = tmp_path / "pids"
    output = beer("conformance", "client", "--timeout", 1, "--", *hanging(pids), status=1).stdout
    assert "after 1 s, nothing" in output
    assert "Stopped early" in output
    assert len(pids.read_text().split()) <= 8, "no case began after the first had failed"
    assert_gone(pids)


def test_being_terminated_leaves_no_process_behind(tmp_path):
    """The runner starts with SIGINT ignored, as a shell's background job does."""
    pids = tmp_path / "pids"
    in_background = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
    command = [*in_background, *BEER, "conformance", "relay", "--", *hanging(pids)]
    with subprocess.Popen(command) as runner:
        eventually(lambda: pids.exists() and pids.read_text(), "a start")
        runner.send_signal(signal.SIGTERM)
        assert runner.wait(PATIENCE) == 128 + signal.SIGINT
    assert_gone(pids)


def test_what_the_runner_cannot_follow_fails_that_case_alone(monkeypatch):
    monkeypatch.setattr(GraphScript, "do_start", lambda self, name, other: {}[name])
    result = play("graph", "whole-run", ["beer"])
    assert result.verdict == "failed" and "KeyError('a')" in result.summary


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name what to test"),
        (["--", "no-such-program"], "cannot run 'no-such-program'"),
        (["--features", "none", "--case", "pull", "--", "true"], "needs a feature"),
    ],
)
def test_a_run_that_would_test_nothing_is_an_error(arguments, message):
    assert message in beer("conformance", "relay", *arguments, status=ConfigError.exit_code).stderr


def test_features_and_patterns_are_checked():
    assert catalog.declared("client", "TopK, randk") == {"topk", "randk"}
    with pytest.raises(ConfigError, match="checkpoint"):
        catalog.declared("client", "chekpoint")
    with pytest.raises(ConfigError, match="no relay case matches 'join-"):
        catalog.select("relay", ["r2", "join-*"])
