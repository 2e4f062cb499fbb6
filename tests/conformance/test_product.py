"""`beer client` and `beer relay` pass every case, and each profile's cases reach all its rules."""

import re
import tomllib
from itertools import chain, repeat

import pytest

from beer_flwr.conformance import catalog
from tests.conformance.lagging import lagging
from tests.conformance.support import MANUAL, assert_conforms, assert_passed, play, run_documented
from tests.support.processes import ROOT

PROFILES = ["member", "graph", "aggregator", "relay"]
CASES = catalog.cases("client") + catalog.cases("relay")


def rules_of(part):
    return {number for number, rule in catalog.rules().items() if rule["part"] == part}


def named_rules(suite):
    return {rule for case in catalog.cases(suite) for rule in case.rules}


@pytest.mark.parametrize("profile", PROFILES)
def test_the_product_conforms(profile):
    passed = assert_conforms(profile, "beer", "relay" if profile == "relay" else "client")
    assert passed == [case.name for case in CASES if case.profile == profile]


@pytest.mark.parametrize(
    ("command", "case"),
    [("member -- beer client", "whole-run"), ("relay -- beer relay", "forwards-along-links")],
)
def test_the_manuals_commands_work(command, case):
    output = run_documented(MANUAL, f"beer conformance {command}", "--case", case)
    assert output.endswith("\n1 passed.\n")


@pytest.mark.parametrize(
    ("case", "delays"),
    [
        ("apply", [(0, 0), (0, 0), (0.3, 0)]),  # c hears of the old run when the new has begun
        ("non-neighbour", [(0, 0), (0, 0.3), (0, 0.3)]),  # only a has reported when it is refused
    ],
)
def test_a_right_relay_passes_when_streams_lag(case, delays):
    with lagging(chain(delays, repeat((0, 0))).__next__):
        assert_passed(play("relay", case, ["beer", "relay"]))


@pytest.mark.parametrize("profile", PROFILES)
def test_a_profile_tests_all_of_its_own_rules(profile):
    assert rules_of(profile)
    assert rules_of(profile) - named_rules(profile) == set()


def test_a_member_is_tested_by_its_own_part_alone():
    """Only an optional feature may bring in a rule from elsewhere."""
    required = {
        rule for case in catalog.cases("member") if not case.features for rule in case.rules
    }
    assert required - rules_of("member") - rules_of("optional") == set()


def test_a_graph_node_is_tested_by_the_rules_that_it_shares_with_a_member():
    of_the_mesh = re.compile(r"[HY]\d+|A16|A17|A22|Z8")
    shared = {rule for rule in rules_of("member") if not of_the_mesh.fullmatch(rule)}
    assert shared - named_rules("graph") == set()


def test_every_rule_has_a_case_and_every_case_a_rule():
    assert named_rules("client") | named_rules("relay") == set(catalog.rules())
    assert all(case.rules for case in CASES)


def test_each_must_stands_in_a_rule_with_a_number_of_its_own():
    text = (ROOT / "docs" / "protocol.md").read_text().partition("## Part 1")[2]
    numbers = re.findall(r"^- \*\*([A-Z]\d+)\*\* ", text, re.MULTILINE)
    assert numbers == list(catalog.rules())
    assert text.count("MUST") == sum(r["text"].count("MUST") for r in catalog.rules().values())


def test_a_rule_of_a_feature_binds_only_those_who_declare_it():
    for case in CASES:
        for rule in case.rules:
            features = re.findall(r"^\(feature `(.+?)`\)", catalog.rules()[rule]["text"])
            assert set(features) <= set(case.features), case.title


@pytest.mark.parametrize("suite", ["client", "relay"])
def test_the_manual_lists_the_features(suite):
    [row] = re.findall(f"^\\| A {suite} \\|(.*)", MANUAL.text, re.MULTILINE)
    assert sorted(re.findall("`(.+?)`", row)) == catalog.features(suite)


def test_the_manuals_case_is_a_real_one():
    [(name, keys)] = tomllib.loads(MANUAL.sample("toml")).items()
    assert catalog.Case(profile="graph", name=name, **keys) in CASES
